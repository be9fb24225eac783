"""A half-precision graph is also checked as a device computes it, and OpenVINO's model as it is usually saved."""

import platform
from contextlib import nullcontext

import onnxruntime
import pytest
import torch
import torchvision
from torch import nn

import decoders
import halves
import onnx
from torchparity import Target
from torchparity.backends import openvino, registry
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation

OVERFLOWING = {"sum of squares": "Mul", "exp": "Exp", "residual stream": "Add"}


@pytest.fixture
def check(tmp_path):
    def run(model, backend, **options):
        target = Target(model, (halves.example(),)) if isinstance(model, nn.Module) else model
        return run_check(target, backend, CaseOptions(**options), Workspace(tmp_path / "out"))

    return run


@pytest.mark.parametrize("name", halves.LAYERS)
def test_a_sound_float16_file_passes_with_no_flag_and_reports_its_headroom(check, tmp_path, name):
    model = halves.net(name, is_sound=True)
    outcome = check(model, halves.half_file(model, tmp_path / "half.onnx", keep_io_types=name != "exp"))
    assert outcome.status == "pass", outcome.detail
    assert outcome.accuracy.precision == "float16"
    assert any("headroom" in note for note in outcome.accuracy.notes)
    if name == "sum of squares":
        largest = model.blocks[1].widen(model.blocks[0](halves.example())).abs().max().item()
        assert outcome.accuracy.headroom == pytest.approx(65504 / largest**2, rel=0.01)


@pytest.mark.parametrize(("name", "dynamo"), [*((name, False) for name in OVERFLOWING), ("sum of squares", True)])
def test_an_overflow_that_the_cpu_provider_hides_fails_with_its_node_and_module(check, tmp_path, name, dynamo):
    model = halves.net(name, is_sound=False)
    outcome = check(model, halves.half_file(model, tmp_path / "half.onnx", dynamo=dynamo))
    assert outcome.status == "fail_accuracy"
    assert f"({OVERFLOWING[name]}) in module blocks.1.layer: its value is" in outcome.detail
    assert "CPU provider hides this" in outcome.detail
    assert outcome.culprit.value > 65504


@pytest.mark.parametrize("name", halves.LAYERS)
@pytest.mark.parametrize("is_sound", [True, False])
def test_an_export_in_float16_is_held_against_the_float32_model(check, name, is_sound):
    outcome = check(halves.net(name, is_sound=is_sound), registry.create("torchscript-onnx"), dtype="float16")
    assert outcome.status == ("pass" if is_sound else "fail_accuracy"), outcome.detail
    assert is_sound or name == "phase" or "in module blocks.1.layer: its value" in outcome.detail


def test_a_loss_above_five_percent_fails_although_rounding_explains_it(check, tmp_path):
    model = halves.net("phase", is_sound=False)
    outcome = check(model, halves.half_file(model, tmp_path / "half.onnx"))
    assert outcome.status == "fail_accuracy"
    assert "may cost at most 5% of the output's scale" in outcome.detail


class Table(nn.Module):
    """float16 stores these angles in steps of a half."""

    def __init__(self, start):
        super().__init__()
        self.register_buffer("angles", start + torch.linspace(0, 3, 16))

    def forward(self, x):
        return torch.where(x > 0, self.angles, 0).sin() * x


def test_the_rounding_of_the_weights_counts_as_a_loss(check):
    assert check(Table(1000), registry.create("export"), dtype="float16").status == "fail_accuracy"
    assert check(Table(0), registry.create("export"), dtype="float16").status == "pass"


def test_an_overflow_that_does_no_harm_passes_with_a_note(check, tmp_path):
    model = halves.Net(halves.NaiveSigmoid(), 20)
    outcome = check(model, halves.half_file(model, tmp_path / "half.onnx"))
    assert outcome.status == "pass", outcome.detail
    assert outcome.accuracy.headroom < 1
    assert any("within their limits" in note for note in outcome.accuracy.notes)


def test_the_precision_of_a_file_can_be_overridden(check, tmp_path):
    model = halves.net("exp", is_sound=True)
    backend = halves.half_file(model, tmp_path / "half.onnx").model_copy(update={"precision": "float32"})
    assert check(model, backend).status == "fail_accuracy"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on ARM the CPU provider keeps some nodes in float16")
def test_an_ort_file_that_keeps_a_float16_graph_in_float32_passes_with_no_flag(check, tmp_path):
    """Its source overflows. This file has the weights of float16, and the arithmetic of float32 on any provider."""
    model, options = halves.net("sum of squares", is_sound=False), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "half.ort")
    onnxruntime.InferenceSession(halves.half_file(model, tmp_path / "half.onnx").file, options)
    outcome = check(model, registry.create("onnx-file", file=str(tmp_path / "half.ort")))
    assert (outcome.status, outcome.accuracy.precision) == ("pass", "float16"), outcome.detail
    assert any("the file that it was made from" in note for note in outcome.accuracy.notes)


def test_weights_in_a_file_of_their_own_are_read(check, tmp_path):
    model = halves.net("exp", is_sound=False)
    backend = halves.half_file(model, tmp_path / "half.onnx", save_as_external_data=True, size_threshold=64)
    assert "overflows first" in check(model, backend).detail


@pytest.mark.parametrize("gain", [1, 50])
def test_under_requirements_an_overflow_in_one_example_fails(check, tmp_path, gain):
    model, rows = halves.net("sum of squares", is_sound=True), torch.randn(64, 4, 16)
    rows[40] *= torch.tensor([gain, 1, 1, 1])[:, None]
    backend = halves.half_file(model, tmp_path / "half.onnx")
    outcome = check(model, backend, data=[(each,) for each in rows], require=("cosine>=0.9",))
    assert outcome.status == ("pass" if gain == 1 else "fail_accuracy"), outcome.detail
    assert gain == 1 or "overflows first at node /blocks/blocks.1/layer/Mul" in outcome.detail


@pytest.mark.parametrize("gain", [1, 30_000])
def test_generation_is_checked_in_true_float16(check, tmp_path, gain):
    model = decoders.mistral()
    model.model.embed_tokens.weight.data *= 10
    model.model.layers[0].mlp.down_proj.weight.data *= gain
    model.model.layers[0].mlp.up_proj.weight.data *= 100
    backend = halves.converted(decoders.export_decoder(model, tmp_path / "model.onnx"), keep_io_types=False)
    options = {"generate": True, "max_new_tokens": 3}
    outcome = check(generation.build(model, "user", CaseOptions(**options)), backend, **options)
    assert outcome.status == ("pass" if gain == 1 else "fail_accuracy"), outcome.detail
    assert gain == 1 or "(Pow) in module model.layers.1.input_layernorm" in outcome.detail


@pytest.mark.parametrize(("name", "is_sound"), [("sum of squares", True), ("phase", False)])
def test_a_bfloat16_file_is_emulated_where_the_cpu_provider_has_no_kernels(check, tmp_path, name, is_sound):
    path, example = tmp_path / "half.onnx", (halves.example().bfloat16(),)
    torch.onnx.export(halves.net(name, is_sound=is_sound).bfloat16(), example, path, dynamo=False, opset_version=22)
    backend = registry.create("onnx-file", file=str(path))
    outcome = check(halves.net(name, is_sound=is_sound), backend)
    assert outcome.status == ("pass" if is_sound else "fail_accuracy"), outcome.detail
    assert "only in emulation" in outcome.accuracy.notes[0] and outcome.prepared.why_not_timed()
    assert check(halves.net(name, is_sound=is_sound), backend.on_provider("cpu")).status == "fail_to_run"


def test_a_graph_that_cannot_be_rounded_is_inconclusive(check, tmp_path):
    """BitCast reads the bits of its input, so it has no float32 form."""
    text = """<ir_version: 13, opset_import: ["" : 26]> graph (float16[8, 16] x) => (float16[8, 16] y) {
        bits = BitCast <to = 5> (x)
        y = BitCast <to = 10> (bits)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "bits.onnx")
    outcome = check(nn.Identity(), registry.create("onnx-file", file=str(tmp_path / "bits.onnx")), search="normal")
    assert outcome.status == "inconclusive"
    assert "could not be run with every value rounded to float16" in outcome.detail


IN_FLOAT32 = {"properties": {"INFERENCE_PRECISION_HINT": "f32"}}


@pytest.mark.parametrize(
    ("start", "options", "status"),
    [
        (1000, IN_FLOAT32, "fail_accuracy"),
        (1000, IN_FLOAT32 | {"compress_to_fp16": False}, "pass"),
        (0, {"device": "AUTO"}, "pass"),
    ],
)
def test_openvino_is_also_checked_with_compressed_weights(check, start, options, status):
    outcome = check(Table(start), registry.create("openvino", **options))
    assert outcome.status == status, outcome.detail
    if status == "pass":
        assert outcome.accuracy.sensitivity < 1e-2 and outcome.accuracy.precision == "float32"
    else:
        assert outcome.detail.startswith("with its weights compressed to float16")
        assert "compress_to_fp16" in outcome.cause.advice


def test_openvino_is_also_checked_in_the_precision_that_it_picks(check):
    """Only a processor with half-precision arithmetic spoils this model."""
    outcome = check(halves.net("phase", is_sound=False), registry.create("openvino", compress_to_fp16=False))
    if openvino.runtime().Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "f32":
        assert outcome.status == "pass" and "picks float32 on this device" in outcome.accuracy.notes[0]
    else:
        assert outcome.status == "fail_accuracy" and "which OpenVINO picks on this device" in outcome.detail
        assert "INFERENCE_PRECISION_HINT" in outcome.cause.advice


def test_a_long_product_passes_in_the_precision_that_openvino_picks(check):
    """ARM's kernels add it up in float16."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 3072), nn.GELU(), nn.Linear(3072, 10))
    outcome = check(model, registry.create("openvino"))
    assert outcome.status == "pass", outcome.detail


@pytest.mark.parametrize("hint", ["f16", "bf16"])
def test_a_precision_that_openvino_would_ignore_is_refused(hint):
    properties = {"INFERENCE_PRECISION_HINT": hint}
    opset = openvino.runtime().opset13
    x = opset.parameter([2])
    compiled = openvino.runtime().Core().compile_model(openvino.runtime().Model([opset.abs(x)], [x]), "CPU", properties)
    is_ignored = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != hint
    with pytest.raises(UsageError, match=f"cannot compute in {hint}") if is_ignored else nullcontext():
        registry.preflight(registry.create("openvino", properties=properties), torch.device("cpu"))


class Head(nn.Module):
    """Boxes of up to 640 pixels beside scores, or labels beside logits. Only the scores and labels pass the norm."""

    def __init__(self, gain, kind):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.kind = gain, kind
        self.norm, self.boxes, self.scores = halves.RmsNorm(), nn.Linear(16, 4), nn.Linear(16, 3)

    def forward(self, x):
        boxes, scores = self.boxes(x).sigmoid() * 640, self.scores(self.norm(x * self.gain)).sigmoid()
        if self.kind == "suppressed":
            boxes = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] / 2], 1)
            kept = torchvision.ops.nms(boxes.float(), scores[:, 0].float(), 0.5)
            return boxes[kept], scores[kept, 0]
        return torch.cat([boxes, scores], 1) if self.kind == "scores" else (boxes, scores.argmax(1))


@pytest.mark.parametrize("kind", ["scores", "labels"])
def test_an_overflow_that_eager_shares_in_float16_fails_an_export(check, kind):
    outcome = check(Head(1000, kind), registry.create("torchscript-onnx"), dtype="float16")
    assert outcome.status == "fail_accuracy"
    assert "float16 overflows first at node /model/norm/Mul (Mul) in module norm" in outcome.detail


def test_scores_that_collapse_beside_right_boxes_do_not_meet_a_requirement(check, tmp_path):
    model, rows = Head(1000, "scores"), [(each,) for each in torch.randn(16, 8, 16)]
    outcome = check(model, halves.half_file(model, tmp_path / "half.onnx"), data=rows, require=("cosine>=0.99",))
    assert outcome.status == "fail_accuracy" and outcome.culprit.module == "norm"


def test_an_export_in_float16_is_checked_on_the_data_and_leaves_the_model_in_that_type(check):
    model, rows = halves.net("sum of squares", is_sound=True), [(halves.example() * 100,)]
    outcome = check(model, registry.create("torchscript-onnx"), dtype="float16", data=rows, search="off")
    assert outcome.status == "fail_accuracy" and "On input 'the data" in outcome.detail
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


def test_the_rounding_of_an_input_counts_as_a_loss(check):
    times = Target(halves.Phase(), (torch.linspace(0, 3010, 16),))
    assert check(times, registry.create("torchscript-onnx"), dtype="float16").status == "fail_accuracy"


def test_detections_may_swap_places_where_their_scores_tie_in_float16(check, tmp_path):
    model, path, example = Head(1, "suppressed"), tmp_path / "half.onnx", (torch.randn(100, 16),)
    torch.onnx.export(model, example, path, dynamo=False)
    outcome = check(Target(model, example), halves.converted(path))
    assert outcome.status == "pass", outcome.detail
    assert any("at a tie" in note for note in outcome.accuracy.notes)


def test_a_sum_that_would_overflow_inside_a_mean_is_listed_and_fails_a_strict_check(check, tmp_path):
    model = halves.Net(halves.RmsNorm(), 200)
    outcome = check(model, halves.half_file(model, tmp_path / "half.onnx"))
    assert outcome.status == "pass", outcome.detail
    assert any("the sum inside node /blocks/blocks.1/layer/ReduceMean" in each for each in outcome.accuracy.unchecked)
    strict = check(model, halves.half_file(model, tmp_path / "half.onnx"), strict=True)
    assert strict.status == "inconclusive" and "--provider" in strict.cause.advice


def test_generation_is_exported_in_float16(check):
    options = {"generate": True, "max_new_tokens": 2, "dtype": "float16"}
    built = generation.build(decoders.mistral(), "user", CaseOptions(**options))
    outcome = check(built, registry.create("torchscript-onnx"), **options)
    assert outcome.status == "pass" and outcome.accuracy.headroom > 1, outcome.detail


@pytest.mark.parametrize("gain", [1, pytest.param(1.2, marks=pytest.mark.nightly)])
def test_a_repaired_export_is_judged_although_eager_overflows_everywhere(check, tmp_path, gain):
    """The workaround swaps the export for a graph that squares in float32, and that is right if its gain is 1."""

    class Wide(nn.Module):
        def forward(self, x):
            return gain * halves.RmsNorm()(x.float()).half()

    x = 1000 * halves.example()
    torch.onnx.export(Wide(), (x.half(),), tmp_path / "wide.onnx", dynamo=False, input_names=["x"])
    (file := tmp_path / "workaround.py").write_text(
        f"import shutil\ndef repair(path):\n    shutil.copyfile({str(tmp_path / 'wide.onnx')!r}, path)\n"
    )
    backend = registry.create("torchscript-onnx", workaround=str(file))
    outcome = check(Target(halves.RmsNorm(), (x,)), backend, search="normal", dtype="float16")
    assert outcome.status == ("pass" if gain == 1 else "fail_accuracy"), outcome.detail
