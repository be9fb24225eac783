"""The text of a workaround.py that keeps some nodes in float32."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchparity.workflows.explain.onnx_file import widening
from torchparity.workflows.explain.onnx_file.repairs import Script
from torchparity.workflows.explain.record import REPAIRED, REPAIRED_FOLDER

_PLACES = "the nodes that compute in float32, each with the places of its {dtype} inputs and outputs"
_ONE_GRAPH = """
# These are {places}.
NODES = {nodes}


def repair(path):
    keep_in_float32(path, NODES, onnx.TensorProto.{type}{prefix})
"""
_SEVERAL_GRAPHS = """
# For each file, these are {places}.
NODES = {nodes}


def repair(path):
    keep_in_float32(path, NODES[Path(path).name], onnx.TensorProto.{type})
"""
_ONE_FILE = """

if __name__ == "__main__":
    repaired = Path(__file__).with_name({result!r})
    shutil.copyfile({original!r}, repaired)
    repair(repaired)
    print("wrote", repaired)
"""
_SEVERAL_FILES = """

if __name__ == "__main__":
    original, repaired = Path({original!r}), Path(__file__).with_name({result!r})
    for name in {files!r}:
        (repaired / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original / name, repaired / name)
    for name in {graphs!r}:
        repair(repaired / name)
    print("wrote", repaired)
"""


def write(
    summary: str, kept: Mapping[Path, widening.Nodes], dtype: str, given: Path, files: Sequence[Path], prefix: str
) -> Script:
    """``given`` is the user's file or folder, and ``files`` are all that it stands for, with their weights."""
    first = next(iter(kept))
    if len(kept) == 1:
        repair, nodes = _ONE_GRAPH, _listed(kept[first], "")
    else:
        each = "".join(f"    {path.name!r}: {_listed(nodes, '    ')},\n" for path, nodes in kept.items())
        repair, nodes = _SEVERAL_GRAPHS, f"{{\n{each}}}"
    repair = repair.format(
        places=_PLACES.format(dtype=dtype), nodes=nodes, type=dtype.upper(), prefix=prefix and f", prefix={prefix!r}"
    )
    if len(files) == 1:
        result = written = REPAIRED
        main = _ONE_FILE.format(original=str(first.absolute()), result=written)
    else:
        folder, written = first.parent, REPAIRED_FOLDER
        result = written if given.is_dir() else f"{written}/{given.name}"
        names, graphs = [str(file.relative_to(folder)) for file in files], [path.name for path in kept]
        main = _SEVERAL_FILES.format(original=str(folder.absolute()), result=written, files=names, graphs=graphs)
    about = f"Run this file to write {written} beside it. It needs only the package onnx, and leaves your files alone."
    code = inspect.getsource(widening).partition("\n\n")[2]
    text = f'"""{summary.capitalize()}.\n\n{about}\n"""\n\nimport shutil\n{code}\n{repair}{main}'
    return Script(summary, text, result)


def _listed(nodes: widening.Nodes, indent: str) -> str:
    lines = "".join(f"{indent}    {name!r}: {places!r},\n" for name, places in nodes.items())
    return f"{{\n{lines}{indent}}}"
