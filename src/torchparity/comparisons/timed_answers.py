"""The timed answers of a candidate that generates or keeps state, where each call depends on those before it."""

from dataclasses import replace
from typing import Any

import torch

from torchparity.calls import state
from torchparity.calls.trial import Proposal, Trial
from torchparity.comparisons.base import Sides
from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.elements import Elements
from torchparity.comparisons.reference.reference import Reference
from torchparity.models import tree
from torchparity.models.decoding import TOKENS, greedy
from torchparity.models.inputs import Calls


class TimedAnswers:
    """Keeps the answers to the example, called in a row from the start state, and judges them afterwards."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._loaded = reference, reference.loaded
        self._kept: list[Any] = []
        self._right: list[Any] = []  # the leaves of the last answers that were judged

    @staticmethod
    def applies(reference: Reference) -> bool:
        loaded = reference.loaded
        return bool(loaded.generation or reference.state) and not (loaded.requirements or loaded.training)

    def keep(self, output: Any) -> None:
        self._kept.append(tree.rebuild(output, "", lambda _, leaf: leaf.clone() if torch.is_tensor(leaf) else leaf))

    def drop(self) -> None:
        self._kept = []

    def first_wrong(self) -> Conclusion | None:
        """Of those that were kept since the last time."""
        kept, self._kept = self._kept, []
        for outputs in ([each] for each in kept) if self._loaded.generation else [kept]:
            leaves = list(tree.leaves(outputs, "").values())
            if len(leaves) <= len(self._right) and all(map(_is_same, leaves, self._right)):
                continue
            if wrong := self._judge(outputs):
                return wrong
            self._right = leaves
        return None

    def _judge(self, outputs: list[Any]) -> Conclusion | None:
        reference, loaded, answers = self._reference, self._loaded, iter(outputs)
        calls, steps = Calls((loaded.example,) * len(outputs)), len(outputs)
        if loaded.generation:  # It ran free, so its steps count up to the first token that is not eager's.
            agrees = (greedy(outputs[0], None) == loaded.example.kwargs[TOKENS]).all(0)
            trial, steps = replace(reference.trials[0]), 1 + int(agrees.cumprod(0).sum())
        else:
            eager, _ = reference.try_eager(calls)
            if eager is None:
                return None
            trial = Trial(Proposal("the timed calls", lambda: calls), calls, reference.run_eager, kept=eager)
        got = reference.observe(lambda *args, **kwargs: next(answers), calls)
        aside = {name: value for name, value in trial.eager.values.items() if name.call > steps}
        aside |= {name: value for name, value in trial.eager.values.items() if name.path in reference.random}
        elements = Elements(Sides(reference, is_handwritten=True))
        elements.add(trial, replace(got, values=got.values | aside))
        return next((each for each in elements.conclusions() if each.finding == Finding.DIFFERS), None)


def _is_same(one: Any, other: Any) -> bool:
    return state.identical(one, other) if torch.is_tensor(one) and torch.is_tensor(other) else repr(one) == repr(other)
