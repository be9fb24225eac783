from torchparity.backends import user
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import operator_samples
from torchparity.workflows.check import samples


class Picky:
    """It cannot take vectors, and is wrong on matrices."""

    def prepare(self, request):
        if any(tensor.dim() == 1 for own in request.args[0] for tensor in own):
            raise KeyError("no vectors")
        return lambda tensors: [y + (y.dim() == 2) for y in request.module(tensors)]


def test_a_sample_that_does_not_export_hides_no_wrong_answer(tmp_path):
    def check(built):
        return pipeline.run_check(built, user.adopt(Picky()), CaseOptions(), Workspace(tmp_path))

    built = operator_samples.load("flatten", CaseOptions())
    dims = {sample.inputs.args[0].dim() for sample in built.samples.samples}
    whole = check(built)
    outcome = samples.attribute(whole, built.samples, check)
    assert 1 in dims and (whole.status, outcome.status) == ("fail_to_run", "fail_accuracy")
    assert "samples do not run" in outcome.detail and "KeyError" in outcome.cause.signature
