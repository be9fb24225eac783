"""Generation under requirements: padding must not change a prompt's answer.

Four bits can lose so much that a decoder which attends to its padding still meets a requirement. Comparing the decoder
with itself, on the same prompt without padding, leaves that loss out.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparity.calls.observe import Observation
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.metrics import safeguards
from torchparity.models.decoding import DECODER_IDS, Prompt, without_padding
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel


class _Limits(NamedTuple):
    """A change counts if it is larger than both."""

    of_the_spread: float
    of_a_batch: float  # times what a batch without padding changes


# Other tokens under the mask change nothing at all in a sound decoder, unless rows share the scales of their
# activations. Removing the padding changes shapes, and so the rounding too.
_HIDDEN = _Limits(of_the_spread=0.01, of_a_batch=100)
_REMOVED = _Limits(of_the_spread=0.05, of_a_batch=4)
_OF_THE_LOSS = 0.5
_ADVICE = "Make the decoder apply attention_mask, and count positions from the first token that is no padding."


class Batching(Comparison):
    found: Conclusion | None = None

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return bool(loaded.generation and loaded.requirements) and DECODER_IDS not in loaded.example.kwargs

    def add(self, trial: Trial, got: Observation) -> None:
        prompt = trial.inputs.kwargs
        if self.found or not trial.is_thorough or prompt["attention_mask"].all():
            return
        eager, together, alone = _logits(trial.eager), _logits(got), self._singly(prompt)
        if not eager.shape == together.shape == alone.shape:
            return
        ids, is_real = prompt["input_ids"], prompt["attention_mask"].bool()
        other_padding = prompt | {"input_ids": ids.where(is_real, ids[:, -1:])}
        loss, removed = _distances(alone, eager), _distances(together, alone)
        is_worse = (removed > _OF_THE_LOSS * loss) & (_distances(together, eager) > loss)
        for what, change, limits in (
            ("the padding changes", removed * is_worse, _REMOVED),
            ("other tokens in the padding change", _distances(self._answer(other_padding), together), _HIDDEN),
        ):
            row, size = int(change.argmax()), float(change.max())
            if size > limits.of_the_spread and size > limits.of_a_batch * self._change_in_a_batch(prompt):
                reason = f"on input '{trial.name}', {what} the logits of prompt {row + 1} by {size:.0%} of their spread"
                path = next(iter(got.values)).path
                conclusion = safeguards.concluded(path, "under padding, change", True, reason, size, _ADVICE)
                self.found = replace(conclusion, trial=trial)
                return

    def _change_in_a_batch(self, prompt: Prompt) -> float:
        """With all rows cut to the length of the shortest."""
        shortest = int(prompt["attention_mask"].sum(1).min())
        even = {**prompt, **{name: prompt[name][:, -shortest:] for name in ("input_ids", "attention_mask")}}
        return float(_distances(self._answer(even), self._singly(even)).max())

    def _answer(self, prompt: Prompt) -> Tensor:
        assert self.sides.backend
        with self.sides.backend.running() as decoder:
            return _logits(self.reference.observe(decoder, Inputs((), dict(prompt), ())))

    def _singly(self, prompt: Prompt) -> Tensor:
        return torch.cat([self._answer(without_padding(prompt, row)) for row in range(len(prompt["input_ids"]))])

    def conclusions(self) -> Iterable[Conclusion]:
        return [self.found] if self.found else []


def _logits(seen: Observation) -> Tensor:
    """As ``[row, step, token]``, less each step's mean, which changes no probability."""
    logits = torch.stack([each.float().nan_to_num(0, 0, 0) for each in seen.values.values()], 1)
    return logits - logits.mean(-1, keepdim=True)


def _distances(logits: Tensor, others: Tensor) -> Tensor:
    """For each row, as a share of the spread of the others."""
    return (logits - others).norm(dim=(1, 2)) / others.norm(dim=(1, 2))
