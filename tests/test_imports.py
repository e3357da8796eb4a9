"""The source's imports run one way. import-linter checks the packages, and this file checks single modules."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("fastvideo_core", "flows", "tasks", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises a CycleError that names any circle
    assert order.index("fastvideo_core.executor") < order.index("tasks.executor")
