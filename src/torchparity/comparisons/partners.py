"""In training: the parameters and buffers that only one side has, and which are therefore not compared."""

from collections.abc import Iterator, Sequence

from torchparity.comparisons.base import Comparison
from torchparity.comparisons.conclusion import GRADIENTS, Conclusion, Finding
from torchparity.models.loaded import LoadedModel

_MOST_NAMED = 24
_ADVICE = "Give the candidate's parameters the model's names or values, or check it without --training."


class Partners(Comparison):
    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return loaded.training

    def conclusions(self) -> Iterator[Conclusion]:
        unpaired = self.sides.unpaired
        trained = [name for name, parameter in self.loaded.module.named_parameters() if parameter.requires_grad]
        if unpaired:
            reason = f"these have no partner in the candidate, by name or by value: {_listed(unpaired)}"
            has_none = bool(trained) and set(trained) <= set(unpaired)
            yield Conclusion(GRADIENTS, Finding.NOT_CHECKED if has_none else Finding.LEFT_OUT, reason, _ADVICE)
        if unfrozen := self.sides.unfrozen:
            reason = f"the candidate trains what the model does not: {_listed(unfrozen)}"
            advice = "Call requires_grad_(False) on these parameters of the candidate, or make them buffers."
            yield Conclusion(GRADIENTS, Finding.DIFFERS, reason, advice, dict.fromkeys(unfrozen, "trained"))
        if extra := self.sides.extra_parameters:
            reason = f"these parameters of the candidate, or parts of them, have no partner: {_listed(extra)}"
            yield Conclusion("the candidate's parameters", Finding.LEFT_OUT, reason, _ADVICE)


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
