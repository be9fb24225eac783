"""The default models: just large enough to learn, with the layers that compilers get wrong in larger ones."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from torchparity.data import images
from torchparity.workflows.finetune.corpus import Examples
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, TEXT, Setup

WIDTH, HEADS, DROPOUT = 32, 2, 0.1
_BYTES, _MOST_WORDS, _TEXTS_COUNTED = 256, 2000, 20_000
_PADDING, _RARE, _BETWEEN, _FIRST_WORD = range(4)
# Scripts that are written without spaces go by the character.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S")


class _Transformer(nn.Module):
    """Embeddings and one layer of attention."""

    def __init__(self, vocabulary: int, length: int, outputs: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, WIDTH)
        nn.init.normal_(self.words.weight, std=0.1)
        self.places = nn.Parameter(0.02 * torch.randn(length, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.attend = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(DROPOUT)
        self.head = nn.Linear(WIDTH, outputs)

    def hidden(self, input_ids: Tensor, visible: Tensor | None) -> Tensor:
        x: Tensor = self.dropout(self.words(input_ids) + self.places)
        query, key, value = self.attend(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
        x = x + seen.transpose(1, 2).flatten(2)
        return torch.add(x, self.mix(self.norms[1](x)))


class LanguageModel(_Transformer):
    def forward(self, input_ids: Tensor) -> Any:
        return self.head(self.hidden(input_ids, None))


class TextClassifier(_Transformer):
    def forward(self, input_ids: Tensor) -> Any:
        words = input_ids != _PADDING
        hidden = self.hidden(input_ids, words[:, None, None])
        return self.head((hidden * words[..., None]).sum(1) / words.sum(1, keepdim=True))


class ImageClassifier(nn.Module):
    def __init__(self, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        stride = max(1, shape[1] // 8)  # to a grid of 8 x 8, and then of 4 x 4
        self.layers = nn.Sequential(
            *(nn.Conv2d(shape[0], 8, 2 * stride + 1, stride, stride, bias=False), nn.BatchNorm2d(8), nn.GELU()),
            *(nn.Conv2d(8, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.GELU()),
            *(nn.Flatten(), nn.Dropout(DROPOUT), nn.Linear(16 * 4 * 4, classes)),
        )

    def forward(self, pixel_values: Tensor) -> Any:
        return self.layers(pixel_values)


class Small:
    """The classifier of texts knows the commonest words of its data; the language model reads bytes."""

    def __init__(self, setup: Setup, train: Examples, image_shape: tuple[int, int, int]) -> None:
        self._task, self._length, self._shape = setup.task, setup.schedule.seq_len, image_shape
        self._words: dict[str, int] = {}
        if setup.task == TEXT:
            some = train.shuffled()
            texts = (" ".join(some.input(index)) for index in range(min(len(some), _TEXTS_COUNTED)))
            counts = Counter(word for text in texts for word in _WORD.findall(text.casefold()))
            self._words = {word: n for n, (word, _) in enumerate(counts.most_common(_MOST_WORDS), _FIRST_WORD)}

    def encode(self, value: Any) -> dict[str, Tensor]:
        if self._task == IMAGES:
            return {"pixel_values": images.to_tensor(value, self._shape)}
        ids, share = [], max(1, self._length // len(value))
        for text in value:
            ids += [*(self._words.get(word, _RARE) for word in _WORD.findall(text.casefold())[: share - 1]), _BETWEEN]
        return {"input_ids": torch.tensor((ids + [_PADDING] * self._length)[: self._length])}

    def tokens(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def build(self, classes: int) -> tuple[nn.Module, str]:
        if self._task == IMAGES:
            return ImageClassifier(self._shape, classes), "seeded"
        if self._task == LANGUAGE:
            return LanguageModel(_BYTES, self._length, _BYTES), "seeded"
        return TextClassifier(_FIRST_WORD + len(self._words), self._length, classes), "seeded"
