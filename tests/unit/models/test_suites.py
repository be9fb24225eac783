import torch

from torchparity.models import catalogue, loading, operator_samples, operator_table, suites
from torchparity.models.case_options import CaseOptions

MODEL_SUITES = ("huggingface", "timm_models", "torchbench")


def test_the_suites_are_whole_and_name_real_architectures():
    assert [len(catalogue.entries(name)) for name in MODEL_SUITES] == [54, 65, 24]
    for name in MODEL_SUITES:
        for model, entry in catalogue.entries(name).items():
            loading.check_name(f"{entry.library}:{entry.architecture}")
            assert suites.get(name).cost(model, CaseOptions(reduced=name == "huggingface")).parameters, model


def test_the_operator_table_matches_this_torch():
    table = operator_table.table()
    assert table.keys() == operator_samples.database().keys(), "run tools/update_operator_table.py"
    assert sum(row.pull_request and "float32" in row.dtypes for row in table.values()) >= 150
    assert all(bool(row.excluded) != bool(row.dtypes) for row in table.values())


def test_operator_samples_are_capped_and_seeded():
    first, again = (operator_samples.samples("nn.functional.max_pool1d", torch.float32, "cpu") for _ in range(2))
    assert len(first) == operator_table.MAX_SAMPLES
    assert all(torch.equal(a.inputs.args[0], b.inputs.args[0]) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].inputs.args[0], first[0].second.args[0])
