"""A suite whose models are the rows of a catalogue."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from torchparity.models import names
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites.catalogue import FOLDER, entries, unavailable
from torchparity.models.suites.registry import Cost, Suite

COSTS = FOLDER / "costs.json"  # written by tools/record_costs.py


@functools.cache
def _costs() -> dict[str, Any]:
    return dict(json.loads(COSTS.read_text(encoding="utf-8")))


def cost_key(suite: str, model: str, reduced: bool = False) -> str:
    return f"{suite}/{model}" + ("/reduced" if reduced else "")


class CatalogueSuite(Suite):
    """The models of ``catalogues/NAME.toml``."""

    def models(self) -> Sequence[str]:
        return [*entries(self.name), *unavailable(self.name)]

    def skip_reason(self, model: str) -> str:
        return unavailable(self.name).get(model, "")

    def load(self, model: str, options: CaseOptions) -> Built:
        from torchparity.models import loading

        return loading.build(entries(self.name)[model], options)

    def cost(self, model: str, options: CaseOptions) -> Cost:
        """A model's other size gives the seconds when this one was never run."""
        if self.skip_reason(model):
            return Cost(0, base_bytes=0)
        sizes = (options.reduced, not options.reduced)
        own, other = (_costs().get(cost_key(self.name, model, reduced), {}) for reduced in sizes)
        return Cost(**{key: value for key, value in other.items() if key == "seconds"} | own)

    def count_parameters(self, model: str, options: CaseOptions) -> int:
        from torchparity.models import loading

        return self.cost(model, options).parameters or loading.count_parameters(entries(self.name)[model], options)

    def preload(self, model: str) -> Sequence[str]:
        return () if self.skip_reason(model) else names.LIBRARIES[entries(self.name)[model].library]


class GenerationSuite(CatalogueSuite):
    item = "generation"
    takes_batch_size = False
    generates = True
