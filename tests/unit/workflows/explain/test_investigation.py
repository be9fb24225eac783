"""The whole search on small models with one known fault."""

import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from torchparity.backends import registry
from torchparity.cli.commands.explain import one_case
from torchparity.runner.channel import Task
from torchparity.runner.forkserver import ForkServer
from torchparity.runner.scheduler import Scheduler
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.explain import worker
from torchparity.workflows.explain.record import Explanation

TRACED, DYNAMO = "torchscript-onnx", "dynamo-onnx"
AROUND = """
import torch
from torch import nn

{layer}

def build():
    inner = nn.Sequential(nn.Linear(8, 8), Layer(), nn.Tanh())
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), inner, nn.Linear(8, 4)), (torch.randn(3, 8),)
"""
PLANTED = "2.1"


@pytest.fixture(scope="module")
def server():
    """This process may have used autograd's threads or OpenMP's, which no forked child could."""
    with closing(
        ForkServer([worker.__name__, *registry.create(DYNAMO).preload, *registry.create("eager").preload])
    ) as server:
        yield server


@pytest.fixture
def explain(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)

    def run(target, backend, **flags):
        if "\n" in target:
            (tmp_path / "model.py").write_text(AROUND.format(layer=textwrap.dedent(target)))
            target = f"{tmp_path}/model.py:build"
        planner, case = one_case(CheckOptions(targets=[target], backend=[backend], **flags), "explain")
        experiment = planner.experiment([case])
        folders = {"out": tmp_path / "out", "scratch": server.scratch}
        sizes = {"threads": 1, "shared_threads": 1, "memory": 2**34}
        task = Task(
            entry=f"{worker.__name__}:run", cases=experiment.cases, settings=experiment.settings, **folders, **sizes
        )
        results = []
        Scheduler(server, task, timeout=600, on_result=results.append).run(experiment.jobs)
        found = Explanation.read(task.out)
        assert [result.status for result in results] == [found.status]
        return found

    return run


@pytest.mark.nightly
def test_a_fixed_model_gets_a_layer_as_a_candidate_and_none_as_a_back_end(explain, repository, tmp_path):
    file = repository / "examples/rewrite.py"
    (tmp_path / "fixed.py").write_text(
        f"import runpy, torch\nnames = runpy.run_path({str(file)!r})\n"
        "class Backend:\n    def prepare(self, request):\n        torch.manual_seed(0)\n"
        "        return names['mine'](names['build']()[0])\n"
    )
    found = explain(f"{file}:build", f"{tmp_path}/fixed.py:Backend")
    assert found.module is None and "ignores the module" in found.notes[0]
    found = explain(f"{file}:build", f"candidate={file}:mine")
    assert (found.module, found.candidate_module) == ("norm", "norm (MyNorm)")


@pytest.mark.parametrize(
    ("fault", "backend", "flags", "stage", "operator", "line"),
    [
        pytest.param("amax_drops_nan", TRACED, {}, "runtime_kernel", "aten.amax", "x.amax(", marks=pytest.mark.nightly),
        ("index_add_duplicates", TRACED, {}, "translation", "aten.index_add", "index_add("),
        pytest.param(
            "write_through_view_lost",
            TRACED,
            {},
            "translation",
            "aten.add_",
            "column.add_(5)",
            marks=pytest.mark.nightly,
        ),
        ("cumsum_of_bool", TRACED, {}, "translation", "aten.cumsum", "cumsum(1)"),
        ("searchsorted_unsupported", TRACED, {}, "translation", "aten.searchsorted", "searchsorted("),
        ("value_branch_baked", TRACED, {}, "capture", "torch.Tensor.__bool__", "if x.mean() > 0"),
        ("len_bakes_batch_size", TRACED, {"dynamic_batch": True}, "capture", "torch.Tensor.__len__", "len(x)"),
    ],
)
def test_a_real_fault_is_found_in_a_deep_model(explain, repository, fault, backend, flags, stage, operator, line):
    found = explain(f"{repository}/benchmarks/bench_explain_models.py:{fault}", backend, **flags)
    assert (found.module, found.stage, found.operator) == ("blocks.7.layer", stage, operator)
    assert f"{fault}.py:" in found.source
    assert line in found.source_text
    assert found.complete
    assert Path(found.reproducer).is_file()
    assert not found.reproducer_needs
    assert found.confirmed
    needs_cond = fault == "value_branch_baked"
    assert (found.workaround is None, "torch.cond" in found.advice) == (needs_cond, needs_cond)


POOLED = """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.AvgPool2d(1, divisor_override=2), {second}

    def forward(self, x):
        return self.second(self.first(x[None, None]).tanh())[0, 0]
"""


def test_a_fault_of_two_layers_is_mended_in_both_and_neither_is_the_whole_cause(explain):
    found = explain(POOLED.format(second="nn.AvgPool2d(1, divisor_override=3)"), TRACED)
    assert (found.module, found.confirmed) == (f"{PLANTED}.first", False)
    assert found.workaround.summary.startswith("in the model, replace avg_pool2d")
    assert found.tried[0].startswith(f"in {PLANTED}.first, replace avg_pool2d")
    blocked = "import runpy, sys; sys.modules['torchparity'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert subprocess.run([sys.executable, "-c", blocked, found.workaround.file], check=False).returncode == 0


def test_faults_of_two_operators_get_one_workaround_and_a_right_operator_is_left_alone(explain):
    found = explain(POOLED.format(second="nn.Sequential(nn.Softplus(threshold=0.1), nn.Sigmoid())"), TRACED)
    assert (found.module, found.confirmed) == (f"{PLANTED}.first", False)
    summary = found.workaround.summary
    assert "replace avg_pool2d" in summary and "replace softplus" in summary and "sigmoid" not in summary
    assert found.workaround.test


def test_a_frozen_branch_is_blamed_and_not_the_operator_that_trips_over_it(explain, tmp_path):
    model = """
    import torch
    from torchparity import Axis, Target

    class Model(torch.nn.Module):
        def forward(self, x):
            size = None
            if x.shape[2] % 2:
                size = x.shape[2:]
            small = torch.nn.functional.avg_pool1d(x, 2)
            return x + (torch.cat([small, small, small], 2)[..., : size[0]] if size else small.repeat(1, 1, 2))

    def build():
        return Target(Model(), (torch.randn(1, 2, 8),), dynamic_axes=[Axis("length", {"x": 2}, min=4, max=12)])
    """
    (tmp_path / "branch.py").write_text(textwrap.dedent(model))
    found = explain(f"{tmp_path}/branch.py:build", TRACED)
    assert (found.stage, found.source_text, found.confirmed) == ("capture", "if x.shape[2] % 2:", True)
    assert found.workaround.summary.startswith("export with an example in which x has the shape")
    assert found.reproducer and found.workaround.test


BRANCHES = """
class Branch(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return x + self.shift if len(x) > 3 else x

def Layer():
    return nn.Sequential(Branch(0.0), Branch(1.0), Branch({last}))
"""


@pytest.mark.parametrize(("last", "is_confirmed"), [(0.0, True), pytest.param(1.0, False, marks=pytest.mark.nightly)])
def test_a_frozen_branch_that_does_no_harm_is_passed_over(explain, tmp_path, last, is_confirmed):
    table = f'[tool.torchparity.backends.traced]\nbase = "{TRACED}"\n'  # That keeps the slow exporter from being tried.
    (tmp_path / "pyproject.toml").write_text(table)
    found = explain(BRANCHES.format(last=last), "traced", dynamic_batch=True)
    assert (found.module, found.confirmed) == (f"{PLANTED}.1", is_confirmed)


def test_a_tensor_that_is_passed_twice_is_the_cause(explain, repository):
    found = explain(f"{repository}/tests/faults/conditions/frame_pair_same_dummy.py:build", "export")
    assert (found.stage, found.operator, found.confirmed) == ("capture", None, True)
    assert "after is a tensor of its own" in found.workaround.summary
    assert found.workaround.test


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("fault", "backend", "optimization"),
    [
        ("hidden/epsilon_optimised_away", DYNAMO, "add_0_rule"),
        ("conditions/logits_and_tempered_logits", "inductor", "constant_fold_uniform_value"),
        ("conditions/darkest_band", "inductor", "the lowering of aten.amin"),
    ],
)
def test_the_optimization_is_named_and_turned_off(explain, repository, fault, backend, optimization):
    found = explain(f"{repository}/tests/faults/{fault}.py:build", backend)
    assert found.optimization == optimization
    assert optimization.split()[-1] in found.workaround.summary
    assert found.workaround.test


@pytest.mark.nightly
def test_an_export_that_fails_only_with_gradients_on_gets_them_turned_off(explain, tmp_path):
    beit = "timm.models.Beit(img_size=32, embed_dim=16, depth=1, num_heads=2, use_rel_pos_bias=True)"
    (tmp_path / "beit.py").write_text(f"import timm, torch\ndef build(): return {beit}, (torch.randn(1, 3, 32, 32),)")
    found = explain(f"{tmp_path}/beit.py:build", DYNAMO)
    assert found.status == "fail_to_run"
    assert "gradients turned off" in found.workaround.summary


@pytest.mark.nightly
def test_a_unet_gets_its_frozen_branch_and_another_example(explain, repository):
    found = explain(f"{repository}/benchmarks/bench_explain_models.py:unet", TRACED)
    assert found.source_text == "if dim % default_overall_up_factor != 0:"
    assert found.reproducer and found.workaround.test


def test_an_export_error_is_put_down_to_the_line_that_raised_it(explain, repository):
    found = explain(f"{repository}/tests/faults/value_branch_baked.py:build", DYNAMO)
    assert (found.status, found.module, found.stage) == ("fail_to_run", "", "capture")
    assert found.source_text == "if x.mean() > 0:"
    assert found.reproducer


@pytest.mark.nightly
def test_a_fault_of_a_loss_on_one_output_keeps_that_loss(explain, repository):
    model = f"{repository}/tests/faults/conditions/embeddings_with_distances.py:build"
    found = explain(model, "aot_eager", training=True)
    assert (found.status, found.stage, found.direction) == ("fail_accuracy", "aot_autograd", "backward")
    assert found.reproducer and found.workaround.test


def test_a_wrong_layer_that_does_no_harm_is_passed_over(explain):
    layer = """
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.tail, self.pool = nn.Sigmoid(), nn.AvgPool2d(1, divisor_override=2)

        def forward(self, x):
            x = x + self.tail(x - 20)  # The runtime's far tail is wrong, and too small to matter here.
            return self.pool(x[None])[0]
    """
    found = explain(layer, TRACED)
    assert (found.module, found.module_class) == (f"{PLANTED}.pool", "AvgPool2d")
    assert found.source_text == "return self.pool(x[None])[0]"
    assert found.onnx_operators == ["AveragePool"]


@pytest.mark.nightly
def test_a_fault_that_needs_two_modules_shows_only_in_the_whole(explain):
    layer = """
    class Column(nn.Module):
        def forward(self, x):
            return x[:, 1]

    class Bump(nn.Module):
        def forward(self, x):
            return x.add_(5)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.column, self.bump = Column(), Bump()

        def forward(self, x):
            x = x * 2
            self.bump(self.column(x))
            return x
    """
    found = explain(layer, TRACED)
    assert (found.module, found.only_in_whole) == (PLANTED, True)
    assert f"{PLANTED}.column, {PLANTED}.bump together" in found.notes[0]


def test_a_branch_for_export_is_named_and_copied_with_what_it_reads(explain):
    layer = """
    import dataclasses, enum, math

    class Kind(enum.Enum):
        FAST = 1

    @dataclasses.dataclass
    class Options:
        kind: Kind

    GAIN = 1.01

    def scaled(x):
        return x * math.sqrt(GAIN)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.options, self.norm, self.activation = Options(Kind.FAST), nn.BatchNorm1d(8), torch.tanh

        def forward(self, x):
            x = self.activation(self.norm(x))
            return scaled(x) if torch.onnx.is_in_onnx_export() and self.options.kind is Kind.FAST else x
    """
    found = explain(layer, TRACED)
    assert (found.module, found.stage, found.operator) == (PLANTED, "capture", "aten.mul")
    assert found.source_text == "return x * math.sqrt(GAIN)"
    assert found.reproducer
    assert not found.reproducer_needs


def test_a_module_without_source_gets_no_reproducer_that_was_not_seen_to_fail(explain):
    layer = """
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = lambda: 2 if torch.onnx.is_in_onnx_export() else 1

        def forward(self, x):
            return x * self.gain()
    """
    found = explain(layer, TRACED)
    assert (found.module, found.reproducer) == (PLANTED, None)
    assert "has no source of its own" in " ".join(found.notes)


def test_a_translation_that_the_model_registers_is_reproduced_from_the_exported_file(explain):
    layer = """
    torch.onnx.register_custom_op_symbolic("aten::sin", lambda g, x: g.op("Cos", x), 9)

    class Layer(nn.Module):
        def forward(self, x):
            return x.sin()
    """
    found = explain(layer, TRACED)
    assert (found.module, found.stage, found.onnx_operators) == (PLANTED, "translation", ["Cos"])
    assert "loads the exported file" in found.notes[0]


@pytest.mark.nightly
def test_the_exporters_optimizer_is_told_from_its_translation(explain):
    layer = """
    def optimize(program):
        for node in program.model.graph:
            node.op_type = "Cos" if node.op_type == "Sin" else node.op_type

    torch.onnx.ONNXProgram.optimize = optimize

    class Layer(nn.Module):
        def forward(self, x):
            return x.sin()
    """
    found = explain(layer, DYNAMO)
    assert (found.module, found.stage, found.operator) == (PLANTED, "exporter_optimizer", "aten.sin")


def test_the_runtimes_optimizer_is_told_from_its_kernels(explain, tmp_path):
    """This option has ONNX Runtime swap exact GELU for its approximation, as a graph optimization."""
    config = '[tool.torchparity.backends.fast]\nbase = "torchscript-onnx"\nopset = 17\n'
    options = 'session_options = {"optimization.enable_gelu_approximation" = "1"}\n'
    (tmp_path / "pyproject.toml").write_text(config + options)
    layer = """
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            return nn.functional.gelu(x @ self.weight)
    """
    found = explain(layer, "fast")
    assert (found.module, found.stage) == (PLANTED, "runtime_optimizer")
    assert "ORT_ENABLE_EXTENDED" in found.stage_evidence
    assert found.optimization in ("GeluApproximation", "GeluFusionL2")
    assert found.optimization in found.workaround.usage[1]
    assert found.reproducer


def test_dynamo_is_blamed_for_what_it_captures_wrongly(explain):
    layer = """
    class Layer(nn.Module):
        def forward(self, x):
            return x * 2 if torch.compiler.is_compiling() else x * 3
    """
    found = explain(layer, "eager")
    assert (found.module, found.stage, found.direction) == (PLANTED, "dynamo", "forward")
    assert found.reproducer


@pytest.mark.nightly
def test_a_wrong_gradient_is_put_down_to_the_backward_pass(explain):
    layer = """
    @torch.library.custom_op("planted::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @twice.register_fake
    def _(x):
        return torch.empty_like(x)

    def backward(context, gradient):
        return gradient * (2 if type(gradient) is torch.Tensor else 3)  # AOTAutograd traces with its own tensors.

    twice.register_autograd(backward)

    class Layer(nn.Module):
        def forward(self, x):
            return twice(x)
    """
    found = explain(layer, "aot_eager", training=True)
    assert (found.module, found.stage, found.direction) == (PLANTED, "aot_autograd", "backward")
    assert found.operator == "planted.twice"
    assert found.reproducer


def test_a_back_end_of_the_users_is_one_stage(explain, tmp_path):
    backend = """
    import torch

    class Backend:
        def prepare(self, request):
            flat = request.flatten()
            program = torch.jit._trace.trace(flat, flat.inputs, check_trace=False)
            gain = 2 if "aten::sin" in str(program.inlined_graph) else 1
            return flat.restore(lambda *inputs: [gain * output for output in program(*inputs)])
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(backend))
    found = explain(
        "class Layer(nn.Module):\n    def forward(self, x):\n        return x.sin()", f"{tmp_path}/mine.py:Backend"
    )
    assert (found.module, found.stage) == (PLANTED, "backend")
    assert found.reproducer_needs == [f"{tmp_path}/mine.py:Backend", "torchparity"]


@pytest.mark.parametrize(
    ("body", "flags", "status"),
    [
        ("return x", {}, "pass"),
        ("raise KeyError", {}, "eager_fail_to_run"),
        ("import os; os._exit(7)", {}, "crash"),
        ("return x", {"training": True}, "skipped"),
    ],
)
def test_nothing_is_blamed_when_the_back_end_is_not_at_fault(explain, body, flags, status):
    found = explain(f"class Layer(nn.Module):\n    def forward(self, x):\n        {body}", TRACED, **flags)
    assert (found.status, found.complete) == (status, True)
    assert (found.module, found.stage, found.reproducer) == (None, None, None)
