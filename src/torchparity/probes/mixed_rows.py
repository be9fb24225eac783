"""A larger batch that is joined from the inputs tried so far. Copies of a row would hide that rows are mixed up."""

from collections.abc import Iterator

import torch

from torchparity.calls import state
from torchparity.calls.trial import Proposal
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.probes.base import Probe
from torchparity.probes.values.derived import laid_out


class MixedRows(Probe):
    """Resizing varies the new rows of floats. It only copies tokens, masks, single numbers and constant rows."""

    level = "off"

    def proposals(self) -> Iterator[Proposal]:
        loaded = self.loaded
        if not (loaded.probes or loaded.has_made_up_inputs) or loaded.data or loaded.generation:
            return
        for bound in loaded.axes:
            size, name = max(bound.other_sizes(self.example), default=0), bound.axis.name
            is_batch = set(bound.dims.values()) == {(0,)}
            if is_batch and size > bound.size(self.example) and (inputs := self._joined(bound, size)):
                label = f"{name} {size}, joined from other inputs"
                yield Proposal(label, inputs.clone, {name: size}, may_be_refused=bound.may_be_refused)

    def _joined(self, bound: BoundAxis, size: int) -> Inputs | None:
        """None unless it has another row where resizing has a copy."""
        example, resized = self.example.tensors(), bound.resize(self.example, size)
        copies = {name: resized.tensors()[name] for name in bound.dims}
        if not all(0 < len(example[name]) < len(rows) for name, rows in copies.items()):
            return None

        copied = [name for name, rows in copies.items() if state.identical(rows[0], rows[len(example[name])])]

        def fits(part: dict[str, torch.Tensor]) -> bool:
            pairs = [(part.get(name), example[name]) for name in copies]
            if not all(own is not None and (own.shape, own.dtype) == (like.shape, like.dtype) for own, like in pairs):
                return False
            return any(not state.identical(part[name][0], example[name][0]) for name in copied)

        tried = (trial.inputs.tensors() for trial in self.reference.trials if trial.proposal.is_typical)
        parts = [example, *filter(fits, tried)]
        if len(parts) == 1:
            return None

        def join(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in copies:
                return tensor
            rows = torch.cat([part[name].detach() for part in parts])
            return laid_out(rows[torch.arange(len(tensor)) % len(rows)], tensor)

        return resized.map(join)
