"""Values past the range of ``exp``, such as the log-probability of a long sentence.

In float32, ``exp`` is infinite above 89 and zero below -104. Eager's kernels for ``logaddexp``, ``softplus`` and the
like avoid that, and a translation by their plain formula does not.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from torchparity.calls.trial import Proposal
from torchparity.models.inputs import Inputs
from torchparity.probes.base import Probe, groups
from torchparity.probes.values import derived, edges

_FAR = 120
Change = Callable[[torch.Tensor], torch.Tensor]


def _stretched(values: torch.Tensor) -> torch.Tensor:
    largest = float(values.nan_to_num(0, 0, 0).abs().max())
    return values / (largest or 1) * _FAR


# Each of them keeps sorted values sorted.
_CHANGES: dict[str, Change] = {
    f"moved away from zero by {_FAR}": lambda values: values + _FAR * values.sign(),
    f"shifted down by {_FAR}": lambda values: values - _FAR,
    f"shifted up by {_FAR}": lambda values: values + _FAR,
    f"scaled to reach {_FAR}": _stretched,
}


class ExpRange(Probe):
    def budget(self) -> float:
        return 0.1

    def fewest(self) -> int:
        return 2 if self.loaded.weights == "user" else 0

    def proposals(self) -> Iterator[Proposal]:
        tensors, watch = edges.dense(self.example).items(), self.profile.watch
        floats = [name for name, t in tensors if t.is_floating_point() and not edges.is_mask(name, t, watch)]
        # Together first. Then each alone, since another input may be a probability or a variance.
        for names in [floats, *groups(floats)] if floats else []:
            subject = "every float input" if len(names) == len(floats) > 1 else " and ".join(names[:3])
            for how, change in _CHANGES.items():
                yield Proposal(f"{subject} {how}", functools.partial(self._changed, names, change), is_typical=False)

    def _changed(self, names: Sequence[str], change: Change) -> Inputs:
        return self.example.map(lambda name, t: derived.laid_out(change(t.detach()), t) if name in names else t)
