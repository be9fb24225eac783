"""The prompts on which a generative model of transformers is checked."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchparity.common.errors import UsageError
from torchparity.models.decoding import DECODER_IDS, EARLIER, Prompt

TEXTS = (
    "The lighthouse keeper climbed the stairs every evening, and",
    "To make bread you need",
    "When the committee met again on Tuesday, nobody could remember why the bridge had been closed, so they",
    "def mean(values):",
    "The three largest rivers in Europe are",
    "She opened the letter and read the first line twice:",
    "A computer stores numbers in",
    "In the winter of that year the price of coal",
    "Question: Why is the sky blue? Answer:",
    "My neighbour has two dogs and one very old",
    "The match was decided in the last minute, when",
    "Before you start the engine, check that",
    "Doctors say that a short walk after dinner",
    "The museum will be closed next week because",
    "Once upon a time there was a fox who",
    "Thank you for your order. We will",
)
_FIRST_ORDINARY_TOKEN = 5
_SEEDED_LENGTHS = (9, 5, 14)
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# In tokens times parameters, and in attention scores of one layer
_USUAL_WORK, _MOST_WORK, _MOST_SCORES = 1e10, 6e11, 3e8
_USUAL_LONG_PROMPT, _LONGEST_LONG_PROMPT, _LONGEST_FED_SINGLY = 130, 1100, 300
SAMPLE_RATE = 16_000


def padded(rows: Sequence[Sequence[int]], pad: int, *, left: bool) -> dict[str, Tensor]:
    longest = max(map(len, rows))

    def fill(row: Sequence[int], value: int) -> list[int]:
        return [*[value] * (longest - len(row)), *row] if left else [*row, *[value] * (longest - len(row))]

    masks = [fill([1] * len(row), 0) for row in rows]
    return {"input_ids": torch.tensor([fill(row, pad) for row in rows]), "attention_mask": torch.tensor(masks)}


def position_limit(config: Any) -> int | None:
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    limit = limit or getattr(config, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 and "dynamic" not in rope_kinds(config) else None


def _ropes(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict)]


def rope_kinds(config: Any) -> set[str]:
    return {rope["rope_type"] for rope in _ropes(config) if "rope_type" in rope}


def boundaries(config: Any) -> dict[int, str]:
    """The lengths past which the model computes otherwise, each with its key in the config."""
    found = {getattr(config, key, None): key for key in _WINDOWS}
    for rope in _ropes(config):
        found[rope.get("original_max_position_embeddings")] = "original_max_position_embeddings"
        if rope.get("rope_type") == "dynamic":
            found[config.max_position_embeddings] = "max_position_embeddings"
    return {length: key for length, key in found.items() if type(length) is int and length > 0}


class Prompts:
    """``tokenizer`` may be None, and then all prompts are seeded tokens."""

    def __init__(self, model: Any, tokenizer: Any, count: int, seed: int) -> None:
        self._model, self._tokenizer, self._count = model, tokenizer, count
        self._config, self._has_encoder = model.config.get_text_config(decoder=True), model.config.is_encoder_decoder
        self._generator = torch.Generator().manual_seed(seed)
        self._start = self._decoder_start() if self._has_encoder else []
        self.unchecked: list[str] = []
        limit = position_limit(self._config)
        if limit and count + max(len(self._start), 1) > limit:
            raise UsageError(f"the model has {limit} positions, too few for {count} new tokens; lower --max-new-tokens")
        self.room = (limit and limit - (0 if self._has_encoder else count)) or 2**31  # for a prompt

    def _decoder_start(self) -> list[int]:
        settings = self._model.generation_config
        first = (getattr(each, "decoder_start_token_id", None) for each in (settings, self._model.config))
        start = [next((token for token in first if token is not None), settings.bos_token_id or 0)]
        # Whisper is told the language and the task.
        start += [
            getattr(settings, "lang_to_id", {}).get("<|en|>"),
            getattr(settings, "task_to_id", {}).get("transcribe"),
        ]
        return [token for token in (*start, getattr(settings, "no_timestamps_token_id", None)) if token is not None]

    def started(self, values: Prompt) -> dict[str, Tensor]:
        rows = len(next(iter(values.values())))
        return {**values, **({DECODER_IDS: torch.tensor([self._start] * rows)} if self._has_encoder else {})}

    def of_tokens(self, rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        pad = getattr(self._config, "pad_token_id", None)
        pad = pad if pad is not None and 0 <= pad < self._config.vocab_size else 0
        return self.started(padded([row[: self.room] for row in rows], pad, left=not self._has_encoder))

    def _seeded(self, length: int) -> list[int]:
        low = min(_FIRST_ORDINARY_TOKEN, self._config.vocab_size - 1)
        return list(torch.randint(low, self._config.vocab_size, (length,), generator=self._generator).tolist())

    def _tokens(self, number: int) -> list[int]:
        if self._tokenizer is None:
            return self._seeded(_SEEDED_LENGTHS[number % len(_SEEDED_LENGTHS)])
        return list(self._tokenizer(TEXTS[number])["input_ids"])

    def _long(self, length: int) -> dict[str, Tensor]:
        text = self._tokenizer(" ".join(TEXTS))["input_ids"] if self._tokenizer else self._seeded(length)
        return self.of_tokens([(text * (length // len(text) + 1))[:length]])

    def _signal(self, rows: int) -> dict[str, Tensor]:
        """Seeded noise for a model that hears or sees."""
        name, config = self._model.main_input_name, self._model.config
        if name == "input_features" and hasattr(config, "num_mel_bins"):
            shape: tuple[int, ...] = (config.num_mel_bins, 2 * config.max_source_positions)
        elif name == "input_features":
            shape = (40, config.input_feat_per_channel)
        elif name == "pixel_values":
            shape = (3, *[config.encoder.image_size] * 2)
        else:
            shape = (SAMPLE_RATE,)
        return self.started({name: 0.5 * torch.randn(rows, *shape, generator=self._generator)})

    def many(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Single prompts, as the examples of a statistical verdict."""
        for number, text in enumerate(TEXTS):
            is_text = self._model.main_input_name == "input_ids"
            prompt = self.of_tokens([self._tokens(number)]) if is_text else self._signal(1)
            yield text if is_text and self._tokenizer else f"seeded prompt {number + 1}", prompt

    def covering(self, *, fed_singly: bool) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The example, and then prompts for the ways in which a cache goes wrong."""
        if self._model.main_input_name != "input_ids":
            yield from (("example", self._signal(1)), ("a batch of 2", self._signal(2)))
            return
        rows = [self._tokens(number) for number in range(3)]
        yield "example", self.of_tokens(rows[:1])
        uneven = [rows[1][: max(1, self.room // 2)], rows[2], rows[0][1:] or rows[0]]
        yield f"a {'' if self._has_encoder else 'left-'}padded batch of 3 prompts", self.of_tokens(uneven)
        yield "a one-token prompt", self.of_tokens([rows[1][:1]])
        parameters = sum(parameter.numel() for parameter in self._model.parameters())
        affordable = min(max(int(_USUAL_WORK / parameters), _USUAL_LONG_PROMPT), _LONGEST_LONG_PROMPT)
        if (length := min(self.room, _USUAL_LONG_PROMPT // 2 if fed_singly else affordable)) > len(rows[2]):
            yield f"a prompt of {length} tokens", self._long(length)
        heads = getattr(self._config, "num_attention_heads", 1)
        for boundary, key in sorted(boundaries(self._config).items()):
            length = max(1, boundary - self._count // 2 + 1)
            too_far = length * parameters > _MOST_WORK or heads * length**2 > _MOST_SCORES
            if boundary >= self.room + self._count - 1:
                continue  # The model has no positions beyond it.
            if too_far or (fed_singly and length > _LONGEST_FED_SINGLY) or self._has_encoder:
                self.unchecked.append(f"not checked past the {key} of {boundary} tokens, which is too far to reach")
            else:
                yield f"a prompt that reaches past the {key} of {boundary}", self._long(min(length, self.room))
        chat = self.of_tokens([rows[0] + rows[1]])
        length = chat["input_ids"].shape[1]
        if not (fed_singly or self._has_encoder) and length > 3:
            earlier = length - max(2, length // 3)
            yield f"a second turn of {length - earlier} tokens", chat | {EARLIER: torch.tensor([earlier])}
