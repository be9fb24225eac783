"""Generation: which tokens the back end picks, and what a difference in its logits means in words and text."""

from contextlib import suppress
from dataclasses import replace

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.trial import Trial
from torchparity.comparisons.base import Comparison
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.models.decoding import DECODER_IDS, TOKENS, Decoder, greedy
from torchparity.models.loaded import LoadedModel
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

RESCALED = "the rotary scaling changes with the length, and cached keys keep the old one"
_SHOWN_PROMPT, _SHOWN_AFTER = 24, 16  # tokens


def answer_with_cache(reference: Reference, answer: Answer) -> Answer | None:
    """A back end that differs from the reference is not to blame where eager's own cache does so too."""
    generation = reference.loaded.generation
    if generation is None:
        return None
    cached = reference.observe(generation.decoder(), answer.calls)
    wrong = [name for name, expected in answer.values.items() if expected.measure(cached.values[name]).ratio > 1]
    if not wrong:
        return None
    if not generation.depends_on_length:
        detail = f"on input '{answer.name}', eager's logits at step {wrong[0].call} differ with its cache and without"
        raise CaseFailed(Status.EAGER_TWO_RUNS_DIFFER, Stage.REFERENCE, detail)
    values = {name: replace(each, centre=cached.values[name].to(each.centre)) for name, each in answer.values.items()}
    return replace(answer, values=values)


class Tokens(Comparison):
    """A back end that picks eager's token at every step also writes eager's text when it runs free."""

    @classmethod
    def applies(cls, loaded: LoadedModel) -> bool:
        return loaded.generation is not None

    def add(self, trial: Trial, got: Observation) -> None:
        """With right logits, it can pick another token only where two are within tolerance."""
        assert self.loaded.generation
        if self.loaded.states_loss or not trial.is_thorough:
            return
        tokens, pad = trial.inputs.kwargs[TOKENS].cpu(), self.loaded.generation.pad
        for name, logits in got.values.items():
            if (
                logits.shape == trial.eager.values[name].shape
                and (greedy(logits, pad) != tokens[:, name.call - 1]).any()
            ):
                note = f"on '{trial.name}' two tokens tie at step {name.call}, so the greedy texts may part there"
                self.notes[note] = None
                return

    def reword(self, conclusion: Conclusion) -> Conclusion:
        self.notes.clear()  # The logits are wrong, so another token is no sign of a tie.
        if conclusion.quantities:
            with suppress(Exception):  # Running free, the back end may raise.
                return replace(conclusion, reason=self._describe(conclusion))
        return conclusion

    def _describe(self, conclusion: Conclusion) -> str:
        """The step, the prompt, and how each side goes on when it runs free."""
        generation, trial, name = self.loaded.generation, conclusion.trial, conclusion.quantities[0]
        assert generation and trial and self.sides.backend
        given = dict(trial.inputs.kwargs)
        tokens, row = given.pop(TOKENS), conclusion.place[0] if conclusion.place else 0
        first = "the first step is wrong already" if name.call == 1 else "the first step is right"
        where = f"step {name.call} of {tokens.shape[1]} is wrong on input '{trial.name}', and {first}"
        parts = [f"{where}. Its logits{conclusion.deviation}"]
        if "input_ids" in given:
            prompt = given["input_ids"][row][given["attention_mask"][row].bool()]
            parts.append(f"Prompt: {'... ' * (len(prompt) > _SHOWN_PROMPT)}{generation.text(prompt[-_SHOWN_PROMPT:])}")
        else:
            parts.append(f"Prompt: {generation.text(given[DECODER_IDS][row])}, after the encoder's input")
        count = min(tokens.shape[1], name.call + _SHOWN_AFTER)
        with self.sides.backend.running() as decoder, torch.no_grad(), self.loaded.autocast():
            assert isinstance(decoder, Decoder)
            theirs = greedy(decoder.run(given, count, pad=generation.pad), generation.pad)[row]
        texts = (generation.text(each[max(0, count - 2 * _SHOWN_AFTER) : count]) for each in (tokens[row], theirs))
        return ". ".join([*parts, "Eager continues {}, and the back end {}".format(*texts)])
