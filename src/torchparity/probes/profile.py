"""What the probes know about a model: how it uses its inputs, and what a call costs.

Work is counted from the model's own operators, never by the clock, so every machine tries the same inputs.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping

import torch

from torchparity.calls.trial import Trial
from torchparity.common.errors import describe
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.inputs import Inputs
from torchparity.probes import boundaries
from torchparity.probes.watch import Place, Watch

_OVERHEAD, _USUAL_TENSORS = 1e6, 8  # of trying one input that has up to so many tensors
_SIZE_WORDS = ("window", "position", "len", "chunk", "block", "seq", "max")


class Profile:
    """One for each reference. Its back ends share it."""

    def __init__(self, reference: Reference) -> None:
        self.reference, self.loaded = reference, reference.loaded
        self.sizes = {bound.axis.name: bound.size(self.loaded.example) for bound in self.loaded.axes}
        self.lost_track = ""  # why the watch could not follow the model to its end
        self._decisions: dict[str, dict[Place, str]] = {}

    @functools.cached_property
    def watch(self) -> Watch:
        """Of the example."""
        watch = Watch(list(self.sizes.values()))
        try:
            self.reference.observe(self.loaded.module, self.loaded.example, watch)
        except Exception as error:
            self.lost_track = describe(error, 120)
        watch.settings = _settings(self.loaded.module, self.loaded.weights == "user")
        return watch

    @functools.cached_property
    def real_input(self) -> Inputs | None:
        """The first batch of the data, if there is any."""
        return next(self.loaded.data.batches()).inputs if self.loaded.data else None

    def decisions_on(self, trial: Trial) -> dict[Place, str]:
        """What Python reads from tensors on this input."""
        if trial.name not in self._decisions:
            self.reference.try_eager(trial.calls, watch := Watch())
            self._decisions[trial.name] = {place: read.text for place, read in watch.decisions.items()}
        return self._decisions[trial.name]

    @functools.cached_property
    def work(self) -> float:
        """Of one call. Layers that the watch cannot see into, such as scripted ones, count by their weights."""
        weights = sum(parameter.numel() for parameter in self.loaded.module.parameters())
        return max(self.watch.work(), weights * 0.1) * (5 if self.loaded.training else 1)

    def runs_within(self, budget: float, fewest: int, most: int) -> int:
        return max(fewest, min(most, int(budget / (self.work + _OVERHEAD / 20))))

    def growth(self, sizes: Mapping[str, int]) -> list[float]:
        """How many times its size in the example each axis is."""
        return [max(sizes.get(name, size), 1) / max(size, 1) for name, size in self.sizes.items()]

    def cost(self, sizes: Mapping[str, int]) -> float:
        """Of one call on both sides, at these sizes."""
        work = self.work * self.watch.work(self.growth(sizes)) / max(self.watch.work(), 1)
        return 2 * work + _OVERHEAD * max(1, len(self.loaded.example.tensors()) / _USUAL_TENSORS)

    def numbers(self, first_files: set[str]) -> list[float]:
        """Those in the model's code and settings, any of which may be a boundary."""
        functions = sorted(self.watch.constants.items(), key=lambda item: item[0].co_filename not in first_files)
        settings = (number for _, number in self.watch.settings)
        return [*itertools.chain.from_iterable(numbers for _, numbers in functions), *settings]

    def windows(self) -> dict[int, str]:
        return {int(n): f"the model's {key}" for key, n in self.watch.settings if "window" in key and type(n) is int}

    def compared(self, files: Iterable[str]) -> list[tuple[Place, int]]:
        """The numbers that lines of these files compare with. A decision on a value has a probe of its own."""
        named, decisions = dict([*self.watch.globals, *self.watch.settings]), {p[:2] for p in self.watch.decisions}
        found = (each for file in sorted(set(files)) for each in boundaries.compared_in(file, named))
        return [(place, number) for place, number in found if place[:2] not in decisions]


def _settings(module: torch.nn.Module, is_users: bool) -> list[tuple[str, float]]:
    """The numbers among the attributes of the model's own layers and of their config. Torch's layers hold widths."""
    own = [layer for layer in module.modules() if not type(layer).__module__.startswith("torch.")]
    holders = {id(each): each for layer in own for each in (layer, getattr(layer, "config", layer))}.values()
    items = (item for holder in holders for item in (vars(type(holder)) | getattr(holder, "__dict__", {})).items())
    numbers = (
        (str(key), value) for key, value in items if type(value) in (int, float) and not str(key).startswith("__")
    )
    return [(key, n) for key, n in dict.fromkeys(numbers) if is_users or any(word in key for word in _SIZE_WORDS)]
