"""The workaround for a graph that half precision spoils: the fewest nodes to keep in float32."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchparity.backends.diagnosis import FaultStage
from torchparity.backends.existing import FileBackend
from torchparity.backends.onnx.half.session import Graph
from torchparity.calls import saved
from torchparity.calls.emulation import HARM, Mode
from torchparity.check.outcome import Outcome
from torchparity.models.inputs import Calls
from torchparity.probes.base import Reach
from torchparity.probes.registry import probes_for
from torchparity.results.failure import Steps
from torchparity.results.record import Status
from torchparity.workflows.explain.onnx_file import half_script, widening
from torchparity.workflows.explain.onnx_file.repairs import Attempt, Repairs, undecided
from torchparity.workflows.explain.onnx_file.roundings import Roundings
from torchparity.workflows.explain.record import EXPORTED

_MOST_STEPS = 3  # towards a smaller loss, once no value overflows
_LITTLE_HEADROOM = 2
_WRAPPER = "/model"  # TorchScript's exporter begins the names of nodes with it here, and not in the user's own export.
_USAGE = ("from workaround import repair", 'repair("model.onnx")  # edits the half-precision file in place')
_Spared = Mapping[Path, set[int]]
_Kept = Mapping[Path, widening.Nodes]


def find(repairs: Repairs, whole: Outcome, dtype: str) -> None:
    """Where the check has named no node, this also finds out whether rounding is the cause."""
    backend = repairs.checks.backend
    if not isinstance(backend, FileBackend) and (repairs.reference.loaded.generation or not backend.writes_onnx):
        repairs.record(advice="Keep that part of the model in float32.")
        return
    graphs, files = _observed(repairs, whole, dtype)
    if any(path.suffix == ".ort" for path in graphs):
        repairs.record(advice="An .ort file cannot be repaired. Explain the ONNX file that it was made from.")
        return
    given = backend.path if isinstance(backend, FileBackend) else next(iter(graphs))
    wrapper = "" if isinstance(backend, FileBackend) else _WRAPPER
    total = sum(each.node_count for each in graphs.values())

    def nodes(spared: _Spared) -> _Kept:
        return {path: graphs[path].nodes(sites) for path, sites in spared.items()}

    def attempt(kept: _Kept, *, is_listed: bool = True) -> Attempt:
        summary = f"keep {sum(map(len, kept.values()))} of the {total} nodes in float32"
        return repairs.attempt(half_script.write(summary, kept, dtype, given, files, wrapper), is_listed=is_listed)

    widest = nodes({path: set(each.sites) for path, each in graphs.items()})
    if not whole.culprit:
        if not (any(widest.values()) and attempt(widest).passes):
            return
        evidence = f"the file passes if its nodes compute in float32 in place of {dtype}"
        repairs.record(stage=FaultStage.HALF_PRECISION, stage_evidence=evidence)
    for kept in (each for each in map(nodes, _candidates(graphs)) if any(each.values())):
        # What all nodes do not cure, no fewer will.
        if attempt(kept).passes or not attempt(widest).passes:
            break
    else:
        kept = widest
    best = attempt(kept)
    if best.outcome.status == Status.INCONCLUSIVE:
        repairs.record(advice=f"No fault is left if you {best.script.summary}, but {undecided(best)}")
        return
    if not best.passes:
        why = f"Either its weights, inputs or outputs do not fit {dtype}, or it has a further fault"
        advice = f"Computing in float32 does not cure this graph. {why}, which a check in float32 would show."
        repairs.record(advice=advice, confirmed=False)
        return
    repairs.adopt(best, _USAGE)
    repairs.record(_about_headroom(best.outcome))
    if not whole.culprit:
        return
    alone = {path: graphs[path].around(whole.culprit.node, each) for path, each in kept.items()}
    if any(alone.values()):
        is_whole_cause = attempt(alone, is_listed=False).passes
        note = "" if is_whole_cause else f"{dtype} also does harm at other nodes, which the workaround covers too"
        repairs.record(note, confirmed=is_whole_cause)


def _observed(repairs: Repairs, whole: Outcome, dtype: str) -> tuple[dict[Path, Roundings], Sequence[Path]]:
    """Each graph, once it has run on all of the user's own inputs with nothing rounded, and the files."""
    backend, graphs = repairs.checks.backend, dict[Path, Roundings]()
    folder = repairs.task.scratch / "given" if isinstance(backend, FileBackend) else repairs.task.out / EXPORTED
    prepared = repairs.prepared(backend, folder)

    def listener(graph: Graph, *run: Any) -> None:
        if graph.path not in graphs:
            graphs[graph.path] = Roundings(graph, dtype)
        graphs[graph.path].add(*run)

    prepared.emulation.listener = listener
    with prepared.settings(), prepared.emulation.running(Mode.UNROUNDED):
        for calls in _own_calls(repairs, whole):
            repairs.reference.observe(prepared.call, calls)
    return graphs, prepared.files or sorted(folder.iterdir())


def _own_calls(repairs: Repairs, whole: Outcome) -> Iterator[Calls]:
    search = repairs.model.search(Steps())
    probes = probes_for(search.profile, Reach(), "off")
    yield from (trial.calls for trial in search.reference.trials if trial.proposal.is_users_own)
    yield from (trial.calls for trial in search.other_trials(probes, lambda each: each.is_users_own, Steps()))
    if whole.saved_input:
        yield saved.load(Path(whole.saved_input), search.reference.loaded)[1]


def _candidates(graphs: Mapping[Path, Roundings]) -> Iterator[_Spared]:
    """From the fewest nodes up."""

    def worst_loss() -> float:
        return max(each.loss(spared[path]) for path, each in graphs.items())

    spared = {path: each.harmful_overflows() for path, each in graphs.items()}
    yield spared
    if worst_loss() < HARM:  # An overflow that seemed harmless may have spoilt a small part of an output.
        spared = {path: each.overflowing for path, each in graphs.items()}
        yield spared
    for _ in range(_MOST_STEPS):
        worst = worst_loss()
        spared = {path: each.more_exact(spared[path], worst) for path, each in graphs.items()}
        yield spared


def _about_headroom(outcome: Outcome) -> str:
    headroom = outcome.accuracy.headroom if outcome.accuracy else None
    if not (headroom and 1 <= headroom < _LITTLE_HEADROOM):
        return ""
    return (
        f"the repaired graph has a headroom of only {headroom:.2f} times on your inputs, so larger ones may overflow "
        "at other nodes; give them with --data"
    )
