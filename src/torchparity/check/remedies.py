"""What a failure says beyond what differs: where its input is, and how else to judge a quantised file."""

import shlex

from torchparity.calls import saved
from torchparity.calls.trial import Trial
from torchparity.check.outcome import Outcome
from torchparity.check.workspace import Workspace
from torchparity.common.files import near
from torchparity.models.case_options import CaseOptions


def _append(outcome: Outcome, words: str) -> None:
    if outcome.cause and not outcome.cause.finding:
        outcome.cause = outcome.cause.model_copy(update={"finding": outcome.detail.rstrip(".")})
    outcome.detail = f"{outcome.detail.rstrip('.')}. {words}"


def tell_pairing(outcome: Outcome, pairing: str) -> None:
    _append(outcome, pairing[0].upper() + pairing[1:])


def suggest_metrics(outcome: Outcome, command: str, options: CaseOptions) -> None:
    assert outcome.accuracy and outcome.cause
    has_scores = any("logits" in each.name for each in outcome.accuracy.sample)
    asked = "kl<=0.01" if has_scores else "cosine>=0.98"
    examples = shlex.quote(options.data) if isinstance(options.data, str) else "EXAMPLES"
    how = f"{command} --data {examples} --require '{asked}'" if command else f"data=..., require='{asked}'"
    outcome.cause = outcome.cause.model_copy(update={"advice": ""})
    _append(outcome, f"The file is quantised, so it cannot match element by element. Judge it on real data: {how}")


def save_input(outcome: Outcome, trial: Trial, workspace: Workspace) -> None:
    """Say that the failing input is not the user's own, where it is, and how to rule such inputs out."""
    assert outcome.accuracy
    words = f"torchparity generated this input from the {'data' if trial.proposal.is_real else 'example'}"
    if workspace.saved_inputs:
        file = near(saved.save(workspace.saved_inputs(), trial.name, trial.calls).absolute())
        outcome.accuracy = outcome.accuracy.model_copy(update={"saved_input": file})
        words += f", and saved it as {file}"
    remedy = "narrow the Axis" if trial.proposal.sizes else "say so with Target(valid=...), or turn the search off"
    if trial.calls.loss_on:
        _append(outcome, f"{words}. If your loss does not need the other outputs, return them detached")
        return
    _append(outcome, f"{words}. If the model never gets such an input, {remedy}")
