"""Generating token by token with a cache, whichever back end computes the steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Prompt = Mapping[str, Tensor]  # the model's own arguments. With an encoder, `decoder_input_ids` is among them.
TOKENS = "tokens"  # In a check's inputs, beside the prompt: the tokens that both sides are fed after each step.
DECODER_IDS = "decoder_input_ids"
EARLIER = "earlier_turn"  # Beside a prompt: for each row, the length of its start that goes into the cache first.


def positions_of(mask: Tensor) -> Tensor:
    """Padding takes up no position, as in transformers' ``generate``."""
    return (mask.cumsum(-1) - 1).clamp(min=0)


def start_of(prompt: Prompt) -> tuple[Tensor, Tensor]:
    """The decoder's first tokens, and their mask."""
    if DECODER_IDS in prompt:
        return prompt[DECODER_IDS], torch.ones_like(prompt[DECODER_IDS])
    return prompt["input_ids"], prompt["attention_mask"]


def without_padding(prompt: Prompt, row: int) -> dict[str, Tensor]:
    """One row of a prompt or of a check's inputs, for a model without an encoder."""
    is_real = prompt["attention_mask"][row].bool()
    tokens = {TOKENS: prompt[TOKENS][row : row + 1]} if TOKENS in prompt else {}
    return {name: prompt[name][row, is_real][None] for name in ("input_ids", "attention_mask")} | tokens


def greedy(logits: Tensor, pad: int | None) -> Tensor:
    """The likeliest token but for padding, to which some models give no position."""
    if pad is not None:
        logits = logits.index_fill(-1, torch.tensor([pad], device=logits.device), -torch.inf)
    return logits.argmax(-1)


class Decoder(ABC):
    """Called with a check's inputs, it returns the logits of each step, as ``[batch, step, vocabulary]``."""

    takes_one_token = False  # Then a prompt is fed one token at a time.
    takes_one_row = False
    takes_later_turns = True  # It takes several tokens onto a filled cache. If not, it gets all turns at once.
    step_number = 0  # of the step that is running, from 1

    @abstractmethod
    def advance(self, prompt: Prompt, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits after ``ids``, and the next cache, which starts as None. ``mask`` covers the cache too."""

    def run(self, prompt: Prompt, count: int, tokens: Tensor | None = None, pad: int | None = None) -> Tensor:
        """Without ``tokens`` it runs free, and takes the likeliest token at each step."""
        (ids, mask), cache, steps = start_of(prompt), None, list[Tensor]()
        if self.takes_one_row and len(ids) > 1:
            rows = [slice(row, row + 1) for row in range(len(ids))]
            parts = (({k: v[row] for k, v in prompt.items()}, None if tokens is None else tokens[row]) for row in rows)
            return torch.cat([self.run(part, count, own, pad) for part, own in parts])
        self.step_number = 1
        start = 0
        for end in self._early_ends(prompt, ids.shape[1]):
            _, cache = self.advance(prompt, ids[:, start:end].contiguous(), mask[:, :end].contiguous(), cache)
            start = end
        ids = ids[:, start:]
        for self.step_number in range(1, count + 1):
            logits, cache = self.advance(prompt, ids.clone(memory_format=torch.contiguous_format), mask, cache)
            steps.append(logits[:, -1].to(mask.device, copy=True))
            ids = greedy(steps[-1], pad)[:, None] if tokens is None else tokens[:, len(steps) - 1 : len(steps)]
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
        return torch.stack(steps, 1)

    def _early_ends(self, prompt: Prompt, length: int) -> Sequence[int]:
        """Of the parts of the prompt that go into the cache before the first step."""
        if self.takes_one_token:
            return range(1, length)
        return [int(prompt[EARLIER][0])] if EARLIER in prompt and self.takes_later_turns else []

    def __call__(self, tokens: Tensor, **prompt: Tensor) -> Tensor:
        return self.run(prompt, tokens.shape[1], tokens)


@dataclass(frozen=True)
class Graph:
    """A module that a back end exports or compiles for the decoder."""

    name: str
    module: torch.nn.Module
    example: dict[str, Any]
    output: Any
    dynamic_axes: dict[str, dict[int, str]]


class Generation(Protocol):
    """A generative model's side of a check. The check's own module computes all steps at once, without a cache."""

    model: Any
    given: Any  # as the target gave it, with any adapters around it
    count: int  # of new tokens
    pad: int | None  # the token that is never generated
    depends_on_length: bool  # Its rotary scaling changes past some length, which tokens in a cache do not follow.
    unchecked: list[str]

    def inputs(self, convert: Callable[[Prompt], Prompt]) -> dict[str, dict[str, Tensor]]:
        """By name, the example first. ``convert`` moves a prompt to the model's device and dtype."""

    def with_tokens(self, prompt: Prompt) -> dict[str, Tensor]:
        """A check's inputs: the prompt, and eager's greedy continuation of it."""

    def graphs(self) -> Sequence[Graph]: ...

    def decoder(self, calls: Mapping[str, Callable[..., Any]] | None = None) -> Decoder:
        """From what a back end made of each graph, or else in eager."""

    def decoder_of(self, model: Callable[..., Any]) -> Decoder:
        """In eager, with another implementation in the place of the model."""

    def cache_shapes(self) -> dict[tuple[int, str], tuple[int, ...]]:
        """By layer and kind: ``keys``, ``values``, ``conv_states`` or ``recurrent_states``."""

    def generate(self, prompt: Prompt, count: int) -> None:
        """The library's own way, for timing."""

    def text(self, tokens: Tensor) -> str: ...
