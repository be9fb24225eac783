import pytest
import torch

import halves
from torchparity import Target
from torchparity.backends import registry
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner
from torchparity.workflows.fuzz import plan as fuzz
from torchparity.workflows.fuzz.options import FuzzOptions


def planned(**options):
    return Planner(CheckOptions(suite=["operators"], model=["add"], **options))


def test_a_provider_is_part_of_the_case_and_chooses_the_exporters():
    planner = planned(provider="WebGpuExecutionProvider")
    assert [(case.backend, case.variant) for case in planner.cases] == [
        (name, {"provider": "webgpu"}) for name in registry.EXPORTERS
    ]
    assert "--provider" in planner.narrowed(planner.cases[0]).flags()


def test_a_provider_leaves_other_back_ends_alone_and_must_apply_to_one():
    assert planned(provider="cuda", backend=["inductor", "dynamo-onnx"]).cases[0].variant == {}
    with pytest.raises(UsageError, match="none is selected"):
        planned(provider="cuda", backend=["inductor"])


def test_fuzz_searches_on_the_provider_and_names_it_in_its_cases(tmp_path):
    experiment = fuzz.experiment(FuzzOptions(provider="WebGpu", programs=1), 1, tmp_path)
    (case,) = experiment.cases
    assert case.case_id == "fuzz/programs-0-to-0/dynamo-onnx/provider=webgpu" and "--provider" in experiment.repeat(
        case
    )
    assert fuzz.Settings.model_validate(experiment.settings).backend.providers == ["WebGpu"]
    with pytest.raises(UsageError, match="inductor does not"):
        fuzz.experiment(FuzzOptions(backend="inductor", provider="webgpu"), 1, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"providers": ["webgup"]}, "Did you mean 'webgpu'"),
        ({"providers": ["CoreML"]}, "has no CoreMLExecutionProvider"),
        ({"providers": ["mine"], "provider_libraries": {"mine": "absent.so"}}, "cannot load the provider mine"),
    ],
)
def test_a_provider_that_cannot_run_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        registry.preflight(registry.create("dynamo-onnx", **options), torch.device("cpu"))


@pytest.mark.webgpu
@pytest.mark.parametrize("name", halves.LAYERS)
@pytest.mark.parametrize("is_sound", [True, False])
def test_webgpu_and_the_emulation_give_the_same_status_and_node(tmp_path, name, is_sound):
    model = halves.net(name, is_sound=is_sound)
    backend = halves.half_file(model, tmp_path / "half.onnx")
    emulated, real = (
        run_check(Target(model, (halves.example(),)), each, CaseOptions(), Workspace(tmp_path / "out"))
        for each in (backend, backend.on_provider("webgpu"))
    )
    assert emulated.status == real.status == ("pass" if is_sound else "fail_accuracy"), real.detail
    assert "CPU provider hides" not in real.detail
    if not is_sound and name != "phase":
        assert real.culprit.node == emulated.culprit.node


@pytest.mark.webgpu
def test_a_timing_says_whether_it_is_of_a_software_driver(cli, repository):
    target = f"{repository}/examples/half_precision.py:build"
    flags = ["--backend", "torchscript-onnx", "--provider", "webgpu", "--performance", "--repeat", "3"]
    finished = cli("check", target, *flags, code=0)
    is_software = "lvp_icd" in cli.env.get("VK_ICD_FILENAMES", "")
    assert cli.results("reports/check")[1]["performance"].get("software_driver", False) == is_software
    assert ("on a software driver" in finished.stdout) == is_software
