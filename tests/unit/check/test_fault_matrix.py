"""Every planted fault against every way to ask. The fault must not pass, and its honest twin must.

A new feature adds its row to ``FAULTS`` or its column to ``WAYS``. A cell is left out only in ``NOT_APPLICABLE``.
The rows that depend on the dtype are in ``test_fault_matrix_by_dtype.py``, and those for kernels in
``test_fault_matrix_of_kernels.py``.
"""

import functools
import itertools
import shutil
from dataclasses import dataclass, field, replace

import coverage
import numpy as np
import pytest
import torch
from torch import nn

import decoders
import genai_decoders
import halves
from torchparity import Axis, Target, assert_parity
from torchparity.backends import registry, user
from torchparity.backends.candidate.backend import Candidate
from torchparity.calls import weight_files
from torchparity.check.pipeline import SharedModel, load, run_check
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation
from torchparity.results import gate
from torchparity.results.expectations import Expectations
from torchparity.results.record import Case
from torchparity.runner import machine
from torchparity.workflows.check import room

LARGEST_BATCH, EXAMPLES, DATA_BATCH = 8, 400, 200
OTHER_WEIGHTS, ONE_OUTPUT, ONE_SIZE = "other weights", "one wrong output of several", "wrong at one size"
PADDING, LATER_CALL = "wrong under padding", "wrong on a later call"
RARE, MISSING = "wrong for one example in a hundred", "a missing output"
RESCALED, COLUMN = "a rescaled output", "one zeroed column"
PAST_EXP, OVERFLOW = "wrong past the range of exp", "an overflow of float16"
FAULTS = [OTHER_WEIGHTS, ONE_OUTPUT, ONE_SIZE, PADDING, LATER_CALL, RARE, MISSING, RESCALED, COLUMN, PAST_EXP, OVERFLOW]
SLIGHT, GENERATED = "slightly wrong", "wrong only on a generated input"


class Net(nn.Module):
    """Classifies a padded sequence. Every fault is written so that a tracer keeps it."""

    def __init__(self, *faults):
        super().__init__()
        torch.manual_seed(OTHER_WEIGHTS in faults)
        self.faults, self.training = faults, False
        self.embed, self.head = nn.Linear(8, 6), nn.Linear(6, 10)

    def forward(self, x, mask, hidden):
        keep = (mask >= 0 if PADDING in self.faults else mask > 0).to(x.dtype)[..., None]
        pooled = (self.embed(x) * keep).sum(1) / keep.sum(1).clamp(min=1)
        embedding = (3 * pooled + hidden * (0 if LATER_CALL in self.faults else 3)).tanh()
        logits = 4 * self.head(embedding)
        if ONE_OUTPUT in self.faults:
            embedding = -embedding
        if ONE_SIZE in self.faults:
            logits = torch.where(torch.ones_like(mask[:, 0]).sum() == LARGEST_BATCH, -logits, logits)
        if RARE in self.faults:
            logits = torch.where(x[:, 0, :1] > 2.33, -logits, logits)
        if PAST_EXP in self.faults:
            logits = logits + (x[:, 0].exp().log1p() - nn.functional.softplus(x[:, 0])).sum(1, keepdim=True).round()
        if OVERFLOW in self.faults:
            logits = logits.sign() * (500 * logits).square().clamp(max=1e30).sqrt() / 500
        if RESCALED in self.faults:
            logits = logits * 3
        if COLUMN in self.faults:
            logits = logits * (torch.arange(10) != 3)
        if GENERATED in self.faults:
            logits = logits * (1.01 if len(x) == 2 else 1)
        if SLIGHT in self.faults:
            logits = logits * 1.001
        return {"logits": logits} if MISSING in self.faults else {"logits": logits, "embedding": embedding}


def inputs(rows, seed, *, padded=True):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 6, (rows, 1), generator=generator) if padded else torch.full((rows, 1), 5)
    x = torch.randn(rows, 5, 8, generator=generator)
    return {"x": x, "mask": (torch.arange(5) < lengths).long(), "hidden": torch.zeros(rows, 6)}


def target(fault):
    return Target(
        Net(),
        tuple(inputs(4, 0, padded=False).values()),
        more_inputs=[inputs(3, 1, padded=False)],
        dynamic_axes=[Axis("batch", {"x": 0, "mask": 0, "hidden": 0}, min=2, max=LARGEST_BATCH)],
        feedback={"hidden": "embedding"} if fault == LATER_CALL else {},
    )


class Twin:
    """A back end that runs another model on the checked model's own parameters, unless its weights are the fault."""

    supports_training = True

    def __init__(self, *faults):
        self.faults = faults

    def prepare(self, request):
        twin = Net(*self.faults)
        if OTHER_WEIGHTS not in self.faults:
            twin.embed, twin.head = request.module.embed, request.module.head
        return twin


@pytest.fixture(scope="module", autouse=True)
def without_coverage():
    """Tracing more than doubles the time of the matrix, and the tests of each part cover its lines."""
    measuring = coverage.Coverage.current()
    if measuring:
        measuring.stop()
    yield
    if measuring:
        measuring.start()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("matrix")


@functools.cache
def data_file(folder):
    arrays = inputs(EXAMPLES, 2)
    arrays["label"] = Net()(**arrays)["logits"].argmax(1)
    np.savez(folder / "data.npz", **{name: tensor.numpy() for name, tensor in arrays.items()})
    return str(folder / "data.npz")


@functools.cache
def onnx_file(folder, fault):
    example, path = inputs(4, 0), folder / f"{fault}.onnx"
    names = {"input_names": list(example), "output_names": list(Net(fault)(**example))}
    axes = {name: {0: "batch"} for name in example}
    torch.onnx.export(Net(fault), tuple(example.values()), path, dynamo=False, dynamic_axes=axes, **names)
    return registry.create("onnx-file", file=str(path))


@functools.cache
def float16_file(folder, fault):
    return halves.converted(shutil.copy(onnx_file(folder, fault).path, folder / f"{fault} in float16.onnx"))


@functools.cache
def pt2_file(folder, fault):
    example, path = tuple(inputs(4, 0).values()), folder / f"{fault}.pt2"
    shapes = [{0: torch.export.Dim("batch")}] * len(example)
    torch.export.save(torch.export.export(Net(fault), example, dynamic_shapes=shapes), path)
    return registry.create("pt2-file", file=str(path))


@functools.cache
def pte_file(folder, fault):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    example, path = tuple(inputs(4, 0).values()), folder / f"{fault}.pte"
    shapes = [{0: torch.export.Dim("batch", max=LARGEST_BATCH)}] * len(example)
    program = torch.export.export(Net(fault), example, dynamic_shapes=shapes)
    path.write_bytes(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)
    return registry.create("pte-file", file=str(path))


def twin(folder, *faults):
    return user.adopt(Twin(*faults))


def candidate(folder, *faults):
    return Candidate.of(lambda: Net(*faults))


class AsGiven:
    def prepare(self, request):
        return request.module


def worked_around(folder, fault):
    """The fault is in the workaround's rewrite, which must not reach the reference."""
    lines = ["def rewrite(model):", f"    model.faults = ({fault!r},)"]
    lines.append("    model.load_state_dict(type(model)(*model.faults).state_dict())")
    (file := folder / f"workaround {fault}.py").write_text("\n".join(lines))
    return user.adopt(AsGiven()).model_copy(update={"workaround": str(file)})


_MODELS = {}


def shared(key, build, backend, options):
    """Eager answers each input once for a whole column."""
    model = SharedModel(lambda: load(build(), backend, options))
    return _MODELS.setdefault((key, type(backend), backend.stored_precision(options), options), model)


@dataclass(frozen=True, eq=False)
class Check:
    backend: object = twin
    has_data: bool = False
    options: dict = field(default_factory=dict)
    declares_axes: bool = True
    loss_on: tuple = ()

    def outcome(self, folder, row, *faults):
        data, backend = data_file(folder) if self.has_data else None, self.backend(folder, *faults)
        options = CaseOptions(**self.options, data=data, data_batch_size=DATA_BATCH)
        built = target(row) if self.declares_axes else replace(target(row), dynamic_axes=[])
        built = replace(built, loss_on=self.loss_on)
        model = shared((row == LATER_CALL, self.declares_axes, self.loss_on), lambda: built, backend, options)
        return run_check(model, backend, options, Workspace(folder / "out"))

    def complaint(self, folder, row, fault):
        """Empty for a pass."""
        outcome = self.outcome(folder, row, fault)
        assert outcome.status in ("pass", "fail_accuracy", "inconclusive"), outcome.detail
        return "" if outcome.status == "pass" else f"{outcome.status}: {outcome.detail}"


class InFiles(Check):
    """There is no room for the model beside the back end's copy."""

    def outcome(self, folder, row, *faults):
        backend, options = self.backend(folder, *faults), CaseOptions()
        model = shared(("in files", row == LATER_CALL), lambda: target(row), backend, options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(machine, "free_memory", lambda: 0)
            patch.setattr(room, "_has_disk", lambda: True)
            patch.setattr(weight_files, "LARGE_MODEL", 0)
            patch.setattr(weight_files, "_LARGE_STORAGE", 1)
            outcome = run_check(model, backend, options, Workspace(folder / "out", make_room=room.Room().make))
        assert all(weight.untyped_storage().filename for weight in model.loaded.module.parameters())
        return outcome


def requiring(text, backend=onnx_file):
    return Check(backend, has_data=True, options={"require": (text,)})


def mean_error(eager, got):
    return (eager - got).abs().mean()


class Assertion:
    def complaint(self, folder, row, fault):
        try:
            assert_parity(target(row), backend=Twin(fault))
        except AssertionError as error:
            return str(error)
        return ""


class Recorded:
    """The example, the further inputs and the axis come from a program, which uses one set of buffers for all calls."""

    @staticmethod
    def build(row):
        model, buffers = Net(), inputs(LARGEST_BATCH, 0)

        def run():
            for seed, rows in enumerate((4, LARGEST_BATCH, 4, 2)):
                for name, values in inputs(LARGEST_BATCH, seed, padded=False).items():
                    buffers[name].copy_(values)
                model(**{name: buffer[:rows] for name, buffer in buffers.items()})

        return Target.from_calls(model, run, feedback=target(row).feedback)

    def complaint(self, folder, row, fault):
        backend, options = twin(folder, fault), CaseOptions()
        model = shared(("recorded", row == LATER_CALL), lambda: self.build(row), backend, options)
        outcome = run_check(model, backend, options, Workspace(folder / "out"))
        assert outcome.status in ("pass", "fail_accuracy"), outcome.detail
        return "" if outcome.status == "pass" else outcome.detail


@functools.cache
def known_outcome(check, folder, row, fault):
    return check.outcome(folder, row, fault)


@dataclass(frozen=True)
class WithExpectations:
    """A lesser failure has been recorded. The planted fault comes on top of it."""

    known: str
    check: Check = field(default_factory=Check)

    def complaint(self, folder, row, fault):
        case = Case(experiment="check", model="net", backend="twin")
        recorded = known_outcome(self.check, folder, row if row == LATER_CALL else None, self.known).result(case)
        assert recorded.status == "fail_accuracy"
        now = self.check.outcome(folder, row, self.known, fault).result(case)
        return gate.surprise(now, Expectations().row_for(recorded, None)) or ""


DECODER_FAULTS = {ONE_SIZE: "no sliding window", PADDING: "cached padding is seen", LATER_CALL: "positions start again"}


def decoder(seed=0):
    """Large weights make it sure of its tokens, as a trained model is."""
    model = decoders.mistral(seed)
    model.config.sliding_window = 24
    for parameter in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        parameter.data *= 20
    return model


@functools.cache
def decoder_file(folder, fault):
    model = decoder(fault == OTHER_WEIGHTS)
    model.lm_head.weight.data *= 3 if fault == RESCALED else 1
    model.lm_head.weight.data[3] *= fault != COLUMN
    path = decoders.export_decoder(model, folder / f"decoder {fault}.onnx", DECODER_FAULTS.get(fault))
    return registry.create("onnx-file", file=str(path))


def genai_decoder(seed=0):
    return genai_decoders.model("qwen2", seed, **genai_decoders.WINDOW, use_sliding_window=True)


@functools.cache
def genai_file(folder, fault):
    model = genai_decoder(fault == OTHER_WEIGHTS)
    model.lm_head.weight.data *= 3 if fault == RESCALED else 1
    model.lm_head.weight.data[3] *= fault != COLUMN
    damage = {ONE_SIZE: "a longer window", PADDING: "the mask is ignored", LATER_CALL: "keys and values swapped"}.get(
        fault
    )
    built = genai_decoders.build(model, folder / f"genai {fault}")
    return registry.create("onnx-file", file=str(genai_decoders.damaged(built, damage) if damage else built))


@dataclass(frozen=True)
class Generate:
    require: tuple = ()
    model: object = decoder
    file: object = decoder_file

    def complaint(self, folder, row, fault):
        options = CaseOptions(generate=True, max_new_tokens=3, require=self.require)
        backend = self.file(folder, fault)
        model = shared(self.model, lambda: generation.build(self.model(), "user", options), backend, options)
        outcome = run_check(model, backend, options, Workspace(folder / "out"))
        assert outcome.status in ("pass", "fail_accuracy", "inconclusive"), outcome.detail
        return "" if outcome.status == "pass" else f"{outcome.status}: {outcome.detail}"


WAYS = {
    "plain": Check(),
    "--data": Check(has_data=True),
    "--require cosine": requiring("cosine>=0.9"),
    "--require snr": requiring("snr>=30"),
    "--require agreement": requiring("agreement>=0.95"),
    "--require top5_overlap": requiring("top5_overlap>=0.95"),
    "--require kl": requiring("kl<=0.5"),
    "--require accuracy_change": requiring("accuracy_change>=-0.05"),
    "--require recall": requiring("recall@5>=0.9"),
    "--require rank_correlation": requiring("rank_correlation>=0.9"),
    "--require worst": requiring("worst(snr)>=30"),
    "--require percentile": requiring("p99(kl)<=0.5"),
    "--require file.py:function": requiring(f"{__name__}:mean_error<=0.1"),
    "--generate": Generate(),
    "--generate, from onnxruntime-genai": Generate(model=genai_decoder, file=genai_file),
    "--generate --require kl": Generate(("kl<=0.01",)),
    "--generate --require perplexity_ratio": Generate(("perplexity_ratio<=1.05",)),
    "--onnx": Check(onnx_file),
    "--onnx, with the file's axes": Check(onnx_file, declares_axes=False),
    "--onnx in float16": Check(float16_file),
    "--onnx in float16 --require": requiring("cosine>=0.9", float16_file),
    "--onnx, with the model in files": InFiles(onnx_file),
    "--pt2": Check(pt2_file),
    "--pt2, with the file's axes": Check(pt2_file, declares_axes=False),
    "--pte": Check(pte_file),
    "--candidate": Check(candidate),
    "--workaround": Check(worked_around),
    "--candidate --training": Check(candidate, options={"training": True}),
    "--candidate --require": requiring("snr>=30", candidate),
    "--training": Check(options={"training": True}),
    "--training, with loss_on": Check(options={"training": True}, loss_on=("out.logits",)),
    "--search off": Check(options={"search": "off"}),
    "--search off --data": Check(onnx_file, has_data=True, options={"search": "off"}),
    "assert_parity": Assertion(),
    "Target.from_calls": Recorded(),
    "--expected": WithExpectations(SLIGHT),
    "--expected, from a generated input": WithExpectations(GENERATED),
    "--expected --require": WithExpectations(SLIGHT, requiring("snr>=70", twin)),
}
GENERATING = [way for way in WAYS if "--generate" in way]
NOT_APPLICABLE = {
    **{(ONE_OUTPUT, way): "a decoder's only output is its logits" for way in GENERATING},
    **{(MISSING, way): "a decoder without logits is refused before the run" for way in GENERATING},
    **{(RARE, way): "the built-in prompts are fewer than a hundred" for way in GENERATING},
    **{(PAST_EXP, way): "requirements are judged on real values alone" for way in WAYS if "--require" in way},
    **{(PAST_EXP, way): "a decoder takes only tokens" for way in GENERATING},
    **{(PAST_EXP, way): "the user has turned the search off" for way in WAYS if "--search off" in way},
    **{(OVERFLOW, way): "it is no fault in float32" for way in WAYS if "float16" not in way},
    (PADDING, "--search off"): "the user has turned the search off, and gives no padded input",
    (RARE, "--search off"): "the user has turned the search off, and gives no such example",
}
CELLS = [cell for cell in itertools.product(FAULTS, WAYS) if cell not in NOT_APPLICABLE]


def marked(cells):
    marks = {"--pte": [pytest.mark.executorch]}
    marks |= {way: [pytest.mark.nightly] for way in ("--candidate --training", "--candidate --require")}
    return [pytest.param(row, way, marks=marks.get(way, [])) for row, way in cells]


@pytest.mark.parametrize(("fault", "way"), marked(CELLS))
def test_a_fault_does_not_pass(folder, fault, way):
    assert WAYS[way].complaint(folder, fault, fault)


# The honest twin is the same for all rows, but for the one whose target feeds an output back.
@pytest.mark.parametrize(
    ("row", "way"),
    marked([*itertools.product([ONE_SIZE], WAYS), *((LATER_CALL, way) for way in WAYS if way not in GENERATING)]),
)
def test_its_honest_twin_passes(folder, row, way):
    assert WAYS[way].complaint(folder, row, None) == ""


@pytest.mark.parametrize("search", ["normal", "off"])
def test_real_data_counts_as_a_second_input(folder, search):
    alone = replace(target(None), more_inputs=[], dynamic_axes=[], probes=False)
    options = CaseOptions(search=search, data=data_file(folder))
    assert run_check(alone, onnx_file(folder, None), options, Workspace(folder / "out")).status == "pass"
