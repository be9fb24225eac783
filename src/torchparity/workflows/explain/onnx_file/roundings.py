"""Which results of a half-precision graph must not be rounded, found by switching each one's rounding off and on."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx.inliner
from scipy.cluster.hierarchy import DisjointSet

from torchparity.backends.onnx import reading
from torchparity.backends.onnx.half.rewriting import EXACT
from torchparity.backends.onnx.half.session import Feeds, Graph, loss_of
from torchparity.backends.onnx.half.types import HALF, subgraphs
from torchparity.backends.onnx.layout import outline
from torchparity.calls.emulation import FLOAT16_MAX, HARM
from torchparity.workflows.explain.onnx_file.widening import Nodes

_WORST_RUNS = 2  # that are kept for the search
_NOISE, _MORE = 1e-3, 1.5  # A loss has risen once it is this much larger, and this many times as large.
_SMALL_LOSS = 0.005  # Below it, what fails is a column that is small beside the others.
_MOST_ADDED = 48  # sites, in one step of the search
_NEVER_KEPT = ("Shape", "Size", "Constant", "ConstantOfShape")  # They read no value.


@dataclass(eq=False)
class _Run:
    feeds: Feeds
    exact: Sequence[Any]


class Roundings:
    """Of one file. A *site* is the number of a result that is rounded, as in ``Graph.sites``."""

    def __init__(self, graph: Graph, dtype: str) -> None:
        self._graph, self._outputs = graph, outline(graph.path).outputs
        self._half = next(kind for kind, name in HALF.items() if name == dtype)
        self.sites = [number for number, site in enumerate(graph.sites) if site.dtype == dtype]
        self._limit = FLOAT16_MAX if dtype == "float16" else np.inf
        self._overflows: dict[int, tuple[float, _Run]] = {}  # each with its peak, and the run that has it
        self._worst: list[tuple[float, _Run]] = []
        model = reading.load(graph.path, with_external_data=False)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        self._nodes = [node for each in reading.graphs(model.graph) for node in each.node]
        self.node_count = len(self._nodes)

    @property
    def overflowing(self) -> set[int]:
        return set(self._overflows)

    def add(self, feeds: Feeds, exact: Sequence[Any], peaks: np.ndarray) -> None:
        """An unrounded run on one of the user's inputs."""
        run = _Run({name: array.copy() for name, array in feeds.items()}, [np.copy(each) for each in exact])
        for site in self.sites:
            if peaks[site] > self._overflows.get(site, (self._limit,))[0]:
                self._overflows[site] = peaks[site], run
        self._worst.append((self._loss(self.overflowing, [run]), run))
        self._worst = sorted(self._worst, key=lambda pair: -pair[0])[:_WORST_RUNS]

    def _loss(self, spared: Collection[int], runs: Sequence[_Run], *, by_column: bool = False) -> float:
        rounded = set(range(len(self._graph.sites))).difference(spared)
        results = (self._graph.run(run.feeds, self._outputs, rounded)[0] for run in runs)
        return max(loss_of(run.exact, got, by_column=by_column) for run, got in zip(runs, results, strict=True))

    def harmful_overflows(self) -> set[int]:
        """That leaves out those of an attention mask or a sigmoid. Emulation cannot show the harm of a sum's."""
        spared, least = self.overflowing, dict[_Run, float]()
        for site, (_, run) in sorted(self._overflows.items()):
            if self._graph.sites[site].is_sum:
                continue
            if run not in least:
                least[run] = self._loss(self.overflowing, [run])
            loss = self._loss(spared - {site}, [run])
            if loss < np.inf and loss <= _MORE * least[run] + _NOISE:
                spared.remove(site)
        return spared

    def loss(self, spared: Collection[int]) -> float:
        return self._loss(spared, [run for _, run in self._worst])

    def more_exact(self, spared: set[int], worst_loss: float) -> set[int]:
        """With the further sites that bring the loss well below ``worst_loss``, which is that of any file."""
        runs, by_column = [run for _, run in self._worst], worst_loss < _SMALL_LOSS

        def loss(sites: Collection[int]) -> float:
            return self._loss(sites, runs, by_column=by_column)

        goal, added = min(loss(spared) / 4 if by_column else worst_loss / 4, HARM / 4), set[int]()

        def is_harmed(last: int) -> bool:
            return loss({*spared, *added, *self.sites[last + 1 :]}) > goal

        while len(added) < _MOST_ADDED and loss(spared | added) > goal:
            first = self.sites[bisect.bisect_left(range(len(self.sites) - 1), True, key=is_harmed)]
            if first in spared | added:  # The harm is in a loop, or in another type.
                break
            added.add(first)
        goal = max(goal, loss(spared | added))
        for site in sorted(added):
            if loss(spared | (added - {site})) <= goal:
                added.remove(site)
        return spared | added

    def nodes(self, spared: Collection[int]) -> Nodes:
        """Those that make or read these results, each with the places of its half-precision inputs and outputs."""
        sites = [self._graph.sites[number] for number in spared]
        makers, whole = {site.node for site in sites}, {site.node for site in sites if not site.is_sum}
        readers = defaultdict[str, list[Any]](list)
        for node in filter(_can_be_kept, self._nodes):
            for value in node.input:
                readers[value].append(node)
        kept = {_name(node) for node in self._nodes if not makers.isdisjoint([node.name, *node.output])}
        wide = [
            value for node in self._nodes if not whole.isdisjoint([node.name, *node.output]) for value in node.output
        ]
        seen = set(wide)
        while wide:
            value = wide.pop()
            for node in readers[value] if self._is_half(value) else ():
                kept.add(_name(node))
                if node.op_type in EXACT:  # It passes the value on.
                    wide += set(node.output) - seen
                    seen.update(node.output)
        return {
            _name(node): (self._half_places(node.input), self._half_places(node.output))
            for node in self._nodes
            if _name(node) in kept and _can_be_kept(node)
        }

    def around(self, node_name: str, kept: Nodes) -> Nodes:
        """Those of the kept nodes that hand values in float32 to this one or take them from it, however indirectly."""
        groups = DisjointSet(kept)
        nodes = [node for node in self._nodes if _name(node) in kept]
        makers = {value: _name(node) for node in nodes for value in node.output}
        for node in nodes:
            for value in makers.keys() & set(node.input):
                groups.merge(makers[value], _name(node))
        group = groups.subset(node_name) if node_name in kept else ()
        return {name: places for name, places in kept.items() if name in group}

    def _is_half(self, value: str) -> bool:
        return self._graph.types.get(value) == self._half

    def _half_places(self, values: Sequence[str]) -> list[int]:
        return [place for place, value in enumerate(values) if self._is_half(value)]


def _name(node: Any) -> str:
    return str(node.name or node.output[0])


def _can_be_kept(node: Any) -> bool:
    """A cast takes no sequence, and the values of a subgraph have types of their own."""
    is_of_tensors = "Sequence" not in node.op_type and "Optional" not in node.op_type
    return is_of_tensors and node.op_type not in _NEVER_KEPT and not subgraphs(node)
