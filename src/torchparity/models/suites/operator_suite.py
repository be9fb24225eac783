"""The suite of operators."""

import itertools
from collections.abc import Sequence

from torchparity.common import axes
from torchparity.common.errors import UsageError
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites.operator_table import COMPILER_DTYPES, DTYPES, table
from torchparity.models.suites.registry import Cost, Suite


class OperatorSuite(Suite):
    item = "operator"
    tiers = ("pull-request", "nightly", "compiler")
    takes_batch_size = False
    is_small = has_samples = True
    cannot_explain = "a case of the operators suite is one operator already; `bench` names its failing sample"

    def models(self) -> Sequence[str]:
        return [name for name, operator in table().items() if not operator.excluded]

    def load(self, model: str, options: CaseOptions) -> Built:
        from torchparity.models.suites import operator_samples

        return operator_samples.load(model, options)

    def modes_and_dtypes(
        self, model: str, modes: Sequence[str], dtypes: Sequence[str], tier: str | None
    ) -> Sequence[tuple[str, str]]:
        row, usual = table()[model], {"nightly": DTYPES, "compiler": COMPILER_DTYPES}.get(tier or "", DTYPES[:1])
        chosen = [axes.choose("dtype", text, (*axes.DTYPES, *DTYPES)) for text in dtypes or usual]
        if tier == "pull-request" and not row.pull_request:
            return []
        if tier != "compiler":
            chosen = [dtype for dtype in chosen if (dtype if dtype in DTYPES else "float32") in row.dtypes]
            return list(itertools.product(modes or ["inference"], chosen))
        # Training compares the outputs too, but not on NaN and infinities, where gradients mean nothing.
        runs = [("training" if dtype in row.gradients else "inference", dtype) for dtype in chosen]
        runs += [("inference", "float32")] if row.special_values and ("training", "float32") in runs else []
        return [(mode, dtype) for mode, dtype in runs if dtype in row.dtypes and (not modes or mode in modes)]

    def check_options(self, options: CaseOptions) -> None:
        if options.shapes != "static" or options.seq_len or options.reduced or options.pretrained:
            raise UsageError("operators have their own samples: shapes, sizes, --reduced and --pretrained do not apply")

    def cost(self, model: str, options: CaseOptions) -> Cost:
        return Cost(table()[model].seconds, base_bytes=0)

    def preload(self, model: str) -> Sequence[str]:
        return ["torchparity.models.suites.operator_samples:warm_up"]
