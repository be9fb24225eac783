"""A loss on each output alone. A compiler sends zeros back through the other outputs, where eager sends nothing."""

import functools
from collections.abc import Iterator

from torchparity.calls.quantity import Kind
from torchparity.calls.training import OWN_LOSS
from torchparity.calls.trial import Proposal
from torchparity.models.inputs import Calls
from torchparity.probes.base import Probe


class Losses(Probe):
    def budget(self) -> float:
        return 0.4

    def fewest(self) -> int:
        return self.reach.is_handwritten + (3 if self.loaded.weights == "user" else 0)

    def proposals(self) -> Iterator[Proposal]:
        if not self.loaded.training:
            return
        if self.reach.is_handwritten:  # A backward kernel may assume strides too.
            make = functools.partial(Calls, (self.example,), has_strided_gradients=True)
            yield Proposal("output gradients that are not contiguous", make, has_new_values=False)
        seen = self.reference.trials[0].eager
        paths = [name.path for name in seen.values if name.kind == Kind.OUTPUT and name in seen.with_gradient]
        paths = [path for path in paths if path in (self.loaded.loss_on or paths)]
        if len(paths) < 2:
            return
        for path in paths:
            if path != OWN_LOSS:  # Every other input has that loss.
                make = functools.partial(Calls, (self.example,), loss_on=path)
                yield Proposal(f"a loss on {path} alone", make, has_new_values=False)
