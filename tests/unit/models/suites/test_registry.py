import torch

from torchparity.models import loading
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import catalogue, operator_samples, operator_table
from torchparity.models.suites import registry as suites
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

MODEL_SUITES = ("huggingface", "timm_models", "torchbench")


def test_the_suites_are_whole_and_name_real_architectures():
    assert [len(catalogue.entries(name)) for name in MODEL_SUITES] == [57, 65, 25]
    for name in MODEL_SUITES:
        for model, entry in catalogue.entries(name).items():
            loading.check_name(f"{entry.library}:{entry.architecture}")
            assert suites.get(name).cost(model, CaseOptions(reduced=name == "huggingface")).parameters, model


def test_the_operator_table_matches_this_torch(repository):
    table = operator_table.table()
    is_pinned = f"torch=={torch.__version__.partition('+')[0]}\n" in (repository / "ci/requirements.txt").read_text()
    differing = table.keys() ^ operator_samples.database().keys()
    assert len(differing) <= (0 if is_pinned else 20), "run tools/update_operator_table.py"
    assert sum(row.pull_request and "float32" in row.dtypes for row in table.values()) >= 150
    assert all(bool(row.excluded) != bool(row.dtypes) for row in table.values())


def test_operator_samples_are_capped_and_seeded():
    first, again = (operator_samples.samples("nn.functional.max_pool1d", torch.float32, "cpu") for _ in range(2))
    assert len(first) == 32
    assert all(torch.equal(a.inputs.args[0], b.inputs.args[0]) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].inputs.args[0], first[0].second.args[0])


def test_every_nightly_model_fits_a_runner_with_8_gb():
    for name in MODEL_SUITES:
        jobs = Planner(CheckOptions(suite=[name], reduced=name == "huggingface")).experiment().jobs
        assert [job.cases[0].model for job in jobs if job.memory > 7 * 2**30] == []
