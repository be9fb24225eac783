"""The few examples that a report shows."""

import base64
import heapq
import io
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from torchparity.comparisons.metrics import summary
from torchparity.data import batches, images
from torchparity.models.examples import Example
from torchparity.results.record import WorstExample

_SHOWN, _PICTURE_SIDE = 5, 96


class Worst:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Example]] = []
        self._count = 0

    def add(self, badness: Iterable[float], examples: Sequence[Example]) -> None:
        for own, example in zip(badness, examples, strict=True):
            entry = (own, -self._count, replace(example, value=batches.shown(example)))
            (heapq.heappush if len(self._heap) < _SHOWN else heapq.heappushpop)(self._heap, entry)
            self._count += 1

    def examples(self, metric: str, values: np.ndarray) -> list[WorstExample]:
        """``values`` are those of all examples."""
        return [
            WorstExample(
                where=each.where, value=summary.shown(metric, values[-place]), text=each.value, picture=_picture(each)
            )
            for _, place, each in sorted(self._heap, reverse=True)
            if -place < len(values)
        ]


def _picture(example: Example) -> str:
    if example.picture is None:
        return ""
    image, file = images.read(example.picture), io.BytesIO()
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
