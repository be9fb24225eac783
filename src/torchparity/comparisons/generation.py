"""What a difference in a generated sequence means, in words and text."""

from dataclasses import replace

import torch

from torchparity.calls.observe import Observation
from torchparity.comparisons.elements import Comparison, Mismatch
from torchparity.comparisons.reference.reference import Answer, Reference
from torchparity.models.decoding import DECODER_IDS, TOKENS, Decoder, greedy
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

_SHOWN_PROMPT, _SHOWN_AFTER = 24, 16  # tokens


def answer_with_cache(comparison: Comparison, answer: Answer) -> Answer:
    """For a back end that differs from the reference. It is not to blame where eager's own cache does so too."""
    reference, generation = comparison.reference, comparison.reference.loaded.generation
    assert generation
    cached = reference.observe(generation.decoder(), answer.calls)
    wrong = [name for name, expected in answer.values.items() if expected.measure(cached.values[name]).ratio > 1]
    if not wrong:
        return answer
    if not generation.depends_on_length:
        detail = f"on input '{answer.name}', eager's logits at step {wrong[0].call} differ with its cache and without"
        raise CaseFailed(Status.EAGER_TWO_RUNS_DIFFER, Stage.REFERENCE, detail)
    why = "the rotary scaling changes with the length, and cached keys keep the old one"
    comparison.notes[f"on '{answer.name}' the reference is eager with its cache, because {why}"] = None
    values = {name: replace(each, centre=cached.values[name].to(each.centre)) for name, each in answer.values.items()}
    return replace(answer, values=values)


def first_tie(answer: Answer, got: Observation, pad: int | None) -> int | None:
    """For logits that are right: the first step at which the back end would pick another token.

    Until then it is fed its own choices, so running free it gives eager's text. There, two logits are within tolerance.
    """
    tokens = answer.inputs.kwargs[TOKENS].cpu()
    picks = ((name.call, greedy(logits, pad)) for name, logits in got.values.items())
    return next((step for step, picked in picks if (picked != tokens[:, step - 1]).any()), None)


def describe(reference: Reference, mismatch: Mismatch, decoder: Decoder) -> str:
    """The step, the prompt, and how each side goes on when it runs free."""
    generation, given = reference.loaded.generation, dict(mismatch.answer.inputs.kwargs)
    assert generation
    (name, deviation), tokens = next(iter(mismatch.wrong.items())), given.pop(TOKENS)
    row = deviation.place[0] if deviation.place else 0
    first = "the first step is wrong already" if name.call == 1 else "the first step is right"
    where = f"step {name.call} of {tokens.shape[1]} is wrong on input '{mismatch.answer.name}', and {first}"
    parts = [f"{where}. Its logits{deviation.message}"]
    if "input_ids" in given:
        prompt = given["input_ids"][row][given["attention_mask"][row].bool()]
        parts.append(f"Prompt: {'... ' * (len(prompt) > _SHOWN_PROMPT)}{generation.text(prompt[-_SHOWN_PROMPT:])}")
    else:
        parts.append(f"Prompt: {generation.text(given[DECODER_IDS][row])}, after the encoder's input")
    count = min(tokens.shape[1], name.call + _SHOWN_AFTER)
    with torch.no_grad(), reference.loaded.autocast():
        theirs = greedy(decoder.run(given, count, pad=generation.pad), generation.pad)[row]
    texts = (generation.text(each[max(0, count - 2 * _SHOWN_AFTER) : count]) for each in (tokens[row], theirs))
    return ". ".join([*parts, "Eager continues {}, and the back end {}".format(*texts)])
