"""The structure of the package."""

import graphlib
import re
from pathlib import Path

import grimp

import torchparity


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("torchparity", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_only_the_runner_starts_processes():
    starts = re.compile(
        r"\b(import|from) (subprocess|multiprocessing)\b|\b(os|process)\.(fork|system|kill\w*|exec\w+)\("
    )
    package = Path(torchparity.__file__).parent
    starters = [path for path in package.rglob("*.py") if starts.search(path.read_text(encoding="utf-8"))]
    assert {path.parent for path in starters} == {package / "runner"}
