"""The workaround for a quantised file that misses its requirements: the nodes to leave in float, at the least size."""

import bisect
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich import filesize

from torchparity.backends.onnx.file import PreparedFiles
from torchparity.backends.onnx.layout import outline
from torchparity.check.outcome import Outcome
from torchparity.common.errors import describe
from torchparity.common.files import write_text
from torchparity.results.record import Status
from torchparity.workflows.explain.onnx_file.quantisers import Quantised, Quantiser
from torchparity.workflows.explain.onnx_file.repairs import Attempt, Repairs, undecided
from torchparity.workflows.explain.record import EXCLUSIONS, REPAIRED, LayerError

_STEP = 1.01  # Of two choices whose files are closer in size than this, only the better is tried.
_KNOWN = "quantize_dynamic, quantize_static or MatMulNBitsQuantizer"


@dataclass(frozen=True)
class Choice:
    layers: tuple[int, ...] = ()
    float_bytes: int = 0
    removed: float = 0.0  # of the squared error of the outputs


def choices(layers: Sequence[LayerError], file_bytes: int) -> list[Choice]:
    """For each size, from the least up, the layers that remove the most error. The last choice has them all."""
    best = [Choice()]
    for number, layer in enumerate(layers):
        gain = layer.effect**2
        more = [Choice((*c.layers, number), c.float_bytes + layer.float_bytes, c.removed + gain) for c in best]
        best = _thinned([*best, *more], file_bytes, _STEP**0.1)
    everything = Choice(tuple(range(len(layers))), sum(layer.float_bytes for layer in layers))
    return [each for each in _thinned(best, file_bytes, _STEP) if 0 < len(each.layers) < len(layers)] + [everything]


def _thinned(choices: Sequence[Choice], file_bytes: int, step: float) -> list[Choice]:
    kept: list[Choice] = []
    limit = 0.0
    for choice in sorted(choices, key=lambda each: (each.float_bytes, -each.removed)):
        if kept and choice.removed <= kept[-1].removed:
            continue
        if file_bytes + choice.float_bytes > limit:
            kept.append(choice)
            limit = step * (file_bytes + choice.float_bytes) if choice.layers else 0
        else:
            kept[-1] = choice
    return kept


def find(
    repairs: Repairs, whole: Outcome, layers: Sequence[LayerError], suggested: Sequence[str], float_file: Path | None
) -> None:
    """``suggested`` are the nodes that the layers' own errors point to. They stand if nothing can be checked."""
    prepared = repairs.prepared(repairs.checks.backend)
    assert isinstance(prepared, PreparedFiles)
    blamed = layers[0].module
    layers, size = [layer for layer in layers if layer.nodes], prepared.file_bytes
    grown = size + sum(layer.float_bytes for layer in layers if layer.nodes[0] in suggested)
    unchecked = (
        f"The nodes in {EXCLUSIONS} are not checked. Leaving them unquantised would take the file "
        f"from {filesize.decimal(size)} to about {filesize.decimal(grown)}."
    )
    if whole.status == Status.PASS:
        repairs.record(advice=unchecked if layers else "")
    elif not layers:
        repairs.record(advice="No quantised node with a name was found, so none can be excluded.")
    elif not repairs.checks.options.require:
        repairs.record(advice=f"{unchecked} State the quality that you need with --require, to have a list checked.")
    elif len(prepared.sessions) > 1:
        repairs.record(advice=f"{unchecked} A model of several files cannot be quantised again here.")
    elif float_file is None:
        repairs.record(advice=f"{unchecked} Give the float file with --float-onnx FILE, to have the least list found.")
    else:
        repairs.record(advice=unchecked)
        quantiser = _reproduced(repairs, prepared, float_file)
        if isinstance(quantiser, str):
            repairs.record(advice=f"{unchecked} {quantiser}.")
        else:
            _search(repairs, *quantiser, layers, size, float_file, blamed)


def _reproduced(repairs: Repairs, prepared: PreparedFiles, float_file: Path) -> tuple[Quantiser, list[str]] | str:
    """The call that makes the user's file again, with the tensors that it makes otherwise. Or why there is none."""
    ((path, session),) = prepared.sessions.items()
    if outline(float_file).is_quantised:
        return f"{float_file} is quantised itself, so it cannot be quantised again"
    with torch.no_grad():
        repairs.reference.observe(prepared.call, repairs.reference.loaded.example)
    feeds = {name: tensor.cpu().numpy() for name, tensor in (session.last_feeds or {}).items()}
    given, reason = Quantised(path), "its nodes or weights come out otherwise"
    for quantiser in given.quantisers({name: (a.shape, a.dtype.name) for name, a in feeds.items()}, float_file):
        try:
            folder = repairs.made(quantiser.script("quantise again", float_file, ()))
        except Exception as error:
            reason = f"the quantiser raised {describe(error, 200)}"
            continue
        differing = given.difference(Quantised(folder / REPAIRED))
        if differing is not None:
            return quantiser, differing
        shutil.rmtree(folder)
    return (
        f"The file could not be made again from {float_file} with ONNX Runtime's {_KNOWN}: {reason}. "
        "It may come from another float file or tool, or have been optimized before or after"
    )


def _search(
    repairs: Repairs,
    quantiser: Quantiser,
    differing: list[str],
    layers: list[LayerError],
    size: int,
    float_file: Path,
    blamed: str,
) -> None:
    """By bisection, since a larger choice removes more of the error."""
    if differing:
        listed = ", ".join(differing[:3]) + (", ..." if differing[3:] else "")
        repairs.record(f"quantising {float_file} again gives your file, except for {listed}")
    options, attempts = choices(layers, size), dict[Choice, Attempt]()

    def nodes_of(choice: Choice) -> list[str]:
        return list(dict.fromkeys(node for number in choice.layers for node in layers[number].nodes))

    def passes(choice: Choice) -> bool:
        nodes = nodes_of(choice)
        count = f"{len(nodes)} of its {len(nodes_of(options[-1]))} quantised nodes"
        about = f" with {count} left in float (about {filesize.decimal(size + choice.float_bytes)})" if nodes else ""
        attempt = repairs.attempt(quantiser.script(f"quantise again{about}", float_file, nodes))
        for larger in attempts.values() if attempt.passes else ():
            repairs.discard(larger)
        attempts[choice] = attempt
        return attempt.passes

    if differing and passes(Choice()):  # The file was damaged after it was quantised.
        best = Choice()
    else:
        best = options[min(bisect.bisect_left(options, True, key=passes), len(options) - 1)]
    attempt = attempts[best]
    if attempt.outcome.status == Status.INCONCLUSIVE:
        repairs.record(advice=f"No exclusion could be shown to pass. With every layer in float, {undecided(attempt)}")
    elif not attempt.passes:
        why = "No exclusion can help, since the file fails with every layer in float too"
        repairs.record(advice=f"{why}. Check {float_file} itself.", confirmed=False)
    elif best is options[-1]:
        why = "Only the file with every layer in float met the requirements"
        repairs.record(advice=f"{why}. Try per_channel=True or another weight type, or ship the float file.")
    else:
        nodes = [*quantiser.excluded, *nodes_of(best)]
        write_text(repairs.task.out / EXCLUSIONS, json.dumps(nodes, indent=2) + "\n")
        repairs.record(nodes_to_exclude=nodes, advice="")
        repairs.adopt(attempt, ["from workaround import NODES_TO_EXCLUDE", *quantiser.usage("NODES_TO_EXCLUDE")])
        if layers[0].module == blamed and best.layers:
            alone = quantiser.script("quantise again with the worst layer left in float", float_file, layers[0].nodes)
            repairs.record(confirmed=best.layers == (0,) or repairs.attempt(alone, is_listed=False).passes)
