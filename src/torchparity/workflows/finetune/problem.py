"""A model and its data, ready to train: batches of one static shape, and the score that chance would get."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchparity.common.errors import UsageError
from torchparity.workflows.finetune import metrics, sources
from torchparity.workflows.finetune.corpus import Corpus, Examples
from torchparity.workflows.finetune.metrics import IGNORED
from torchparity.workflows.finetune.small import Small
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, SMALL_MODEL, Setup

MAX_TRAINING_TOKENS = 50_000_000
_CACHED_EXAMPLES = 2048
_FEWEST_BLOCKS = 10


class Family(Protocol):
    """How inputs become tensors, and how a model that takes them is made."""

    def encode(self, value: Any) -> dict[str, Tensor]:
        """One text, pair of texts or image, in the one shape that all have."""

    def tokens(self, text: str) -> list[int]: ...

    def build(self, classes: int) -> tuple[nn.Module, str]:
        """The model, from the current seed, and a word on its weights."""


@dataclass(frozen=True)
class Split:
    size: int
    item: Callable[[int], tuple[dict[str, Tensor], Tensor]]

    def batch(self, indices: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        """An index past the end fills the last batch up, and counts for nothing."""
        items = [self.item(index % self.size) for index in indices]
        labels = torch.stack([label for _, label in items])
        labels[torch.tensor(indices) >= self.size] = IGNORED
        return {name: torch.stack([inputs[name] for inputs, _ in items]) for name in items[0][0]}, labels


@dataclass(frozen=True)
class Problem:
    setup: Setup
    family: Family
    train: Split
    held_out: Split
    classes: int  # 0 for a language model
    chance: dict[str, float]
    notes: list[str]


def load(setup: Setup, processes: int = 1) -> Problem:
    corpus = sources.load(setup)
    problem = _language(setup, corpus, processes) if setup.task == LANGUAGE else _classification(setup, corpus)
    problem.train.batch(range(min(setup.schedule.batch_size, 8)))
    return problem


def _family(setup: Setup, corpus: Corpus, train: Examples) -> Family:
    if setup.model == SMALL_MODEL:
        return Small(setup, train, corpus.image_shape)
    from torchparity.workflows.finetune.pretrained import Pretrained

    return Pretrained(setup)


def _classification(setup: Setup, corpus: Corpus) -> Problem:
    train, held_out, classes = corpus.labelled_splits(setup.dataset)
    held_out = held_out.pick(range(min(len(held_out), setup.schedule.eval_examples)))
    family, number = _family(setup, corpus, train), {name: index for index, name in enumerate(classes)}

    def split(examples: Examples) -> Split:
        @functools.lru_cache(_CACHED_EXAMPLES)
        def item(index: int) -> tuple[dict[str, Tensor], Tensor]:
            return family.encode(examples.input(index)), torch.tensor(number[examples.labels[index]])

        return Split(len(examples), item)

    # Chance is always to answer with the commonest class.
    truth = torch.tensor([number[label] for label in held_out.labels])
    guess = torch.full_like(truth, Counter(truth.tolist()).most_common(1)[0][0])
    chance = metrics.of_classes(metrics.count(guess, truth, len(classes)), with_f1=setup.task != IMAGES)
    note = f"{len(classes)} classes, {len(train):,} examples to train on and {len(held_out):,} held out"
    return Problem(setup, family, split(train), split(held_out), len(classes), chance, [*corpus.notes, note])


def _language(setup: Setup, corpus: Corpus, processes: int) -> Problem:
    schedule, family = setup.schedule, _family(setup, corpus, corpus.train)
    length = schedule.seq_len

    def blocks(examples: Examples, most: int) -> Tensor:
        """Each has one token more than an input, since the labels are the inputs moved on by one."""
        stream = itertools.chain.from_iterable(map(family.tokens, _passages(examples)))
        tokens = torch.tensor(list(itertools.islice(stream, most * length + 1)), dtype=torch.long)
        return tokens.unfold(0, length + 1, length) if len(tokens) > length else tokens.new_zeros(0, length + 1)

    wanted = schedule.steps * schedule.batch_size * processes + schedule.eval_examples
    train = blocks(corpus.train, max(_FEWEST_BLOCKS, min(wanted, MAX_TRAINING_TOKENS // length)))
    if len(train) < _FEWEST_BLOCKS:
        raise UsageError(
            f"{setup.dataset} has too little text: {len(train)} block(s) of {length} tokens, where "
            f"{_FEWEST_BLOCKS} are needed. Add text, or lower --seq-len"
        )
    held_out = blocks(corpus.held_out, schedule.eval_examples) if corpus.held_out else train[:0]
    if not len(held_out):
        cut = len(train) - min(len(train) // 5, schedule.eval_examples)
        train, held_out = train[:cut], train[cut:]

    def split(rows: Tensor) -> Split:
        return Split(len(rows), lambda index: ({"input_ids": rows[index, :-1]}, rows[index, 1:]))

    # Chance is to know how common each token is, and nothing of its context.
    counts = torch.bincount(train.flatten(), minlength=int(held_out.max()) + 1).double()
    counts[held_out.unique()] += 1
    chance = {"perplexity": math.exp(-(counts / counts.sum())[held_out[:, 1:]].log().mean())}
    note = f"{len(train) * length:,} tokens to train on and {len(held_out) * length:,} held out"
    return Problem(setup, family, split(train), split(held_out), 0, chance, [*corpus.notes, note])


def _passages(examples: Examples) -> Iterator[str]:
    """Line by line, so that no more of a long text is tokenised than the run can use."""
    for index in range(len(examples)):
        for line in " ".join(examples.input(index)).split("\n"):
            if line.strip():
                yield line + "\n"
