"""The suite of operators."""

from collections.abc import Sequence

from torchparity import axes
from torchparity.errors import UsageError
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.operator_table import DTYPES, table
from torchparity.models.suites import Cost, Suite


class OperatorSuite(Suite):
    item = "operator"
    tiers = ("pull-request", "nightly")
    takes_batch_size = False
    cannot_explain = "a case of the operators suite is one operator already; `bench` names its failing sample"

    def models(self) -> Sequence[str]:
        return [name for name, operator in table().items() if not operator.excluded]

    def load(self, model: str, options: CaseOptions) -> Built:
        from torchparity.models import operator_samples

        return operator_samples.load(model, options)

    def dtypes(self, model: str, asked: Sequence[str], tier: str | None) -> Sequence[str]:
        row, valid = table()[model], (*axes.DTYPES, *DTYPES)
        chosen = [axes.choose("dtype", text, valid) for text in asked or (DTYPES if tier == "nightly" else DTYPES[:1])]
        if tier == "pull-request" and not row.pull_request:
            return []
        return [dtype for dtype in chosen if (dtype if dtype in DTYPES else "float32") in row.dtypes]

    def check_options(self, options: CaseOptions) -> None:
        if options.shapes != "static" or options.seq_len or options.reduced or options.pretrained:
            raise UsageError("operators have their own samples: shapes, sizes, --reduced and --pretrained do not apply")

    def cost(self, model: str, options: CaseOptions) -> Cost:
        return Cost(table()[model].seconds, base_bytes=0)

    def preload(self, model: str) -> Sequence[str]:
        return ["torchparity.models.operator_samples:warm_up"]
