"""The structure of the package."""

import graphlib

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("torchparity", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
