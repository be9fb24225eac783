"""Where only one side has a gradient at all. The gradients' values are compared by element."""

from dataclasses import replace

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind, Quantity
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison, Sides
from torchparity.comparisons.conclusion import Conclusion
from torchparity.models.loaded import LoadedModel

_MOST_NAMED = 4


class Gradients(Comparison):
    def __init__(self, sides: Sides) -> None:
        super().__init__(sides)
        self._one_sided: dict[str, set[Quantity]] = {}  # by input

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return loaded.training

    def add(self, trial: Trial, got: Observation) -> None:
        self._one_sided[trial.name] = trial.eager.with_gradient ^ got.with_gradient
        if self.notes or trial.calls.loss_on:
            return
        parameters = dict(self.loaded.module.named_parameters())
        gained = [name for name in got.with_gradient - trial.eager.with_gradient if name.kind == Kind.GRADIENT]
        idle = sorted({name.path for name in gained if name.path in parameters and not got.values[name].any()})
        if idle:
            names = ", ".join(idle[:_MOST_NAMED]) + (", ..." if len(idle) > _MOST_NAMED else "")
            note = (
                f"the back end gives zeros where eager's gradient is None ({names}), as torch.compile does for every "
                "model: an optimizer with weight decay or momentum then moves these parameters"
            )
            self.notes[note] = None

    def reword(self, conclusion: Conclusion) -> Conclusion:
        """Names the cause of a wrong gradient, where one side has none."""
        trial = conclusion.trial
        if trial is None or not conclusion.quantities or conclusion.quantities[0].kind != Kind.GRADIENT:
            return conclusion
        wrong, one_sided = conclusion.quantities[0], self._one_sided[trial.name]
        outputs = sorted(name for name in one_sided if name.kind == Kind.OUTPUT)
        lost = [name for name in outputs if name in trial.eager.with_gradient]
        if lost:
            cause = f"{lost[0]} has lost its gradient: it requires one in eager, but the back end returns it detached"
        elif outputs:
            cause = f"{outputs[0]} is detached in eager, but the back end lets a gradient through it"
        elif wrong in one_sided and wrong in trial.eager.with_gradient:
            cause = f"the {wrong} is lost: the back end leaves it None"
        else:
            return conclusion
        return replace(conclusion, reason=f"on input '{trial.name}', {cause}; {wrong}{conclusion.deviation}")
