import re

import pytest
import torch
from torch import nn, randn

from torchparity import Target, assert_parity
from torchparity.backends import compiled, registry
from torchparity.backends.spec import BackendSpec
from torchparity.errors import UsageError
from torchparity.measure import devices

CPU = torch.device("cpu")


def test_a_compile_that_captured_nothing_is_no_pass(judge):
    class Opaque(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.sin()

    outcome = judge(Opaque(), randn(4), backend="eager")
    assert (outcome.status, outcome.stage) == ("fail_to_run", "compile")
    assert "no graph" in outcome.detail


def test_a_function_left_to_eager_is_no_pass(judge):
    class Looping(nn.Module):
        def forward(self, x):
            x = self.helper(x)
            for _ in range(2):
                x = x.cos()
                torch._dynamo.graph_break()
            return x

        def helper(self, x):
            return x.sin()

    outcome = judge(Looping(), randn(4), backend="eager")
    assert outcome.status == "fail_to_run"
    assert "fell back to eager" in outcome.detail


def test_suppressed_compiler_errors_come_out(judge):
    def broken(graph, inputs):
        raise ValueError("no kernel")

    with torch._dynamo.config.patch(suppress_errors=True):
        outcome = judge(torch.sin, randn(4), backend=registry.adopt(broken, BackendSpec(base="broken")))
    assert outcome.status == "fail_to_run"
    assert "no kernel" in outcome.detail


def test_what_a_compiled_call_does_to_its_arguments_is_compared(judge):
    def scribbling(graph, inputs):
        return lambda x: (graph(x), x.zero_())[0]

    outcome = judge(torch.sin, randn(4), backend=registry.adopt(scribbling, BackendSpec(base="scribbling")))
    assert "after the call is changed, but eager leaves it" in outcome.detail


def test_a_python_number_frozen_by_tracing_is_caught(judge):
    outcome = judge(lambda x: (x * 2, float(x.sum())), randn(4), backend="torchscript-onnx")
    assert outcome.accuracy.failed_output == "out[1]"


@pytest.mark.parametrize("backend", ["torchscript-onnx", "aot_eager"])
def test_torchs_own_encoder_passes_with_a_padding_mask(judge, backend):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    outcome = judge(Target(model, (randn(2, 5, 8),), padding), backend=backend)
    assert outcome.status == "pass" and "without nested tensors" in outcome.accuracy.notes[0]
    assert model.use_nested_tensor and torch.backends.mha.get_fastpath_enabled()


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if bool(x.sum() > 0) else x.cos()


def test_a_scripted_module_keeps_its_branches(judge):
    scripted = torch.jit.script(Branching())
    assert judge(scripted, randn(4), backend="torchscript-onnx").status == "pass"
    assert "takes no scripted module" in judge(scripted, randn(4), backend="dynamo-onnx").detail


def test_bfloat16_goes_through_without_numpy(judge):
    assert (
        judge(lambda x: (x.t(), x.float() > 0), randn(3, 4), backend="torchscript-onnx", dtype="bfloat16").status
        == "pass"
    )


@pytest.mark.parametrize(
    ("spec", "device", "words"),
    [
        ({"base": "inductr"}, "cpu", "Did you mean 'inductor'"),
        ({"base": "inductor", "mode": "fastest"}, "cpu", "fastest"),
        ({"base": "dynamo-onnx"}, "mps", "no execution provider is known"),
        ({"base": "dynamo-onnx", "providers": ["CPUExecutionProvidr"]}, "cpu", "Did you mean 'CPUExecutionProvider'"),
        ({"base": "dynamo-onnx", "providers": ["QNNExecutionProvider"]}, "cpu", "has no QNNExecutionProvider"),
        ({"base": "dynamo-onnx", "export_options": {"optimise": True}}, "cpu", "Did you mean 'optimize'"),
        ({"base": "dynamo-onnx", "export_options": {"do_constant_folding": False}}, "cpu", "would ignore it"),
        ({"base": "torchscript-onnx", "export_options": {"optimize": False}}, "cpu", "would ignore it"),
        ({"base": "dynamo-onnx", "export_options": {"opset_version": 17}}, "cpu", "base and opset"),
        ({"base": "dynamo-onnx", "session_options": {"enable_mem_patern": True}}, "cpu", "'enable_mem_pattern'"),
        ({"base": "dynamo-onnx", "session_options": {"execution_mode": "ORT_PARALEL"}}, "cpu", "'ORT_PARALLEL'"),
        ({"base": "dynamo-onnx", "session_options": {"intra_op_num_threads": "many"}}, "cpu", "cannot be 'many'"),
        ({"base": "math:pi"}, "cpu", "is no back end"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused(spec, device, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        registry.check(BackendSpec(**spec), torch.device(device))


def test_a_provider_that_leaves_the_whole_graph_to_the_cpu_is_no_pass(judge):
    # The one other provider in the CPU wheel. It has no kernel for any ordinary operator.
    spec = BackendSpec(base="torchscript-onnx", providers=["AzureExecutionProvider", "CPUExecutionProvider"])
    outcome = judge(nn.Linear(4, 4), randn(3, 4), backend=spec)
    assert (outcome.status, outcome.stage) == ("fail_to_run", "session")
    assert "AzureExecutionProvider takes no node" in outcome.detail


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"),
    ],
    ids=["the older switches", "the newer"],
)
def test_the_verdict_is_reached_in_true_float32_whatever_the_model_allows(allow):
    def switches():
        backends = torch.backends
        return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]

    model, seen = nn.Linear(4, 4), set()
    model.register_forward_hook(lambda *_: seen.update(switches()))
    with devices.settings_restored():
        allow()
        allowed = switches()
        assert_parity(model, randn(3, 4), backend="dynamo-onnx")
        assert switches() == allowed
    assert "tf32" in allowed and seen <= {"ieee", "none"}
    assert torch.get_float32_matmul_precision() == "highest"


def test_assert_parity_works_beside_torchs_own_test_helpers(monkeypatch):
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)  # as importing them does
    assert torch.backends.flags_frozen()
    assert_parity(nn.Linear(4, 4), randn(3, 4), backend="torchscript-onnx")


def test_inductor_without_a_compiler_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match=r"needs a C\+\+ compiler"):
        compiled.check_toolchain("inductor", CPU)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, shift):
        return {"scores": self.layer(x) - shift, "doubled": x * 2}


def shipped(path, model, inputs, outputs, dtype=torch.float32):
    example = (randn(3, 4, dtype=dtype), randn(3, 4, dtype=dtype))
    torch.onnx.export(model, example, str(path), dynamo=False, input_names=inputs, output_names=outputs)
    return BackendSpec(base="onnx-file", file=str(path))


class Reordered(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, shift, x):
        return self.model(x, shift)["scores"]


def test_a_file_is_matched_by_name_or_order(judge, tmp_path):
    model, other, args = TwoHeads(), TwoHeads(), (randn(3, 4), randn(3, 4))
    by_order = shipped(tmp_path / "a.onnx", model, ["a", "b"], ["c", "d"])
    assert judge(model, *args, backend=by_order).status == "pass"
    assert judge(other, *args, backend=by_order).status == "fail_accuracy"
    by_name = judge(model, *args, backend=shipped(tmp_path / "b.onnx", Reordered(model), ["shift", "x"], ["scores"]))
    assert by_name.status == "pass"
    assert by_name.accuracy.notes == ["not in the file, so not compared: out.doubled"]
    unmatched = judge(model, *args, backend=shipped(tmp_path / "c.onnx", Reordered(model), ["shift", "x"], ["y"]))
    assert "cannot match the file's outputs (y) to the model's (scores, doubled)" in unmatched.detail


def test_a_float16_file_needs_its_precision_stated(judge, tmp_path):
    model, half, args = TwoHeads(), TwoHeads(), (randn(3, 4), randn(3, 4))
    half.load_state_dict(model.state_dict())
    spec = shipped(tmp_path / "half.onnx", half.half(), ["x", "shift"], ["scores", "doubled"], torch.float16)
    assert "--precision" in judge(model, *args, backend=spec).detail
    stated = judge(model, *args, backend=spec, precision="float16")
    assert (stated.status, stated.accuracy.precision) == ("pass", "float16")


def test_assert_parity_says_what_is_wrong():
    model = nn.AvgPool2d(2, divisor_override=1)
    with pytest.raises(AssertionError, match=r"torchscript-onnx: fail_accuracy at compare: on input 'example', out: "):
        assert_parity(model, randn(1, 2, 4, 4), backend=["eager", "torchscript-onnx"])


def test_assert_parity_leaves_the_model_and_the_generator_alone():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), randn(9, 4)
    weight, random_state = model[0].weight.detach().clone(), torch.get_rng_state()
    assert_parity(Target(model, (x,)), backend="eager", dtype="bfloat16")
    assert_parity(model, (x,), backend=["torchscript-onnx"], dynamic_batch=True)
    assert model.training and torch.equal(model[0].weight, weight)
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "dynamo_onnx"}, "Did you mean 'dynamo-onnx'"),
        ({"backend": "dynamo-onnx", "training": True}, "nothing was checked"),
    ],
)
def test_assert_parity_refuses_a_wrong_call(options, words):
    with pytest.raises(ValueError, match=words):
        assert_parity(nn.Linear(2, 2), (randn(2, 2),), **options)


def test_assert_parity_refuses_inputs_beside_a_target():
    with pytest.raises(ValueError, match="more_inputs"):
        assert_parity(Target(nn.Linear(2, 2), (randn(2, 2),)), randn(3, 2))


def test_assert_parity_trains_under_no_grad():
    with torch.no_grad():
        assert_parity(nn.Linear(2, 2), randn(3, 2), backend="aot_eager", training=True)


def test_the_example_in_the_docs_works(repository, judge):
    (code,) = re.findall(r"```python\n(# my_backend.py\n.*?)```", (repository / "docs/own-models.md").read_text(), re.S)
    namespace = {}
    exec(code, namespace)
    backend = namespace["ReferenceEvaluator"]()
    assert judge(TwoHeads(), randn(3, 4), randn(3, 4), backend=backend, dynamic_batch=True).status == "pass"
    assert (
        judge(lambda a, b: a // b, torch.tensor([-7, 7]), torch.tensor([2, -2]), backend=backend).status
        == "fail_accuracy"
    )


def test_an_empty_complex_output_is_read_back(judge):
    outcome = judge(lambda x, y: (torch.complex(x, x), y.sin()), randn(0, 3), randn(4), backend="dynamo-onnx")
    assert outcome.status == "pass", outcome.detail
