"""Imports run one way, and the reference shares no code with what it checks."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "apmg_fast"
LAYERS = [("cli",), ("linking",), ("training", "retrieval"), ("models", "data", "metrics"), ("nn",), ("ops",)]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (parts[1] for parts in names if parts[0] == "apmg_fast" and len(parts) > 1)


def test_no_layer_imports_one_above_it():
    edges = {(layer, other) for layer in DEPTH for path in (PACKAGE / layer).rglob("*.py") for other in imported(path)}
    assert ("cli", "training") in edges
    assert not {(layer, other) for layer, other in edges if DEPTH.get(other, len(LAYERS)) < DEPTH[layer]}


def modules():
    for root in (PACKAGE, PACKAGE.parent / "kernels" / "apmg_kernels"):
        for path in root.rglob("*.py"):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
            yield name, ast.parse(path.read_text("utf-8"))


def imports(tree, known):
    """The modules that `tree` imports, also inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{a.name}") in known else node.module for a in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_itself_through_others():
    trees = dict(modules())
    del trees["apmg_fast"]  # which loads its names on first use
    graph = {name: set(imports(tree, trees)) & set(trees) for name, tree in trees.items()}
    assert "apmg_fast.ops.trial" in graph["apmg_fast.ops.choice"]
    graphlib.TopologicalSorter(graph).prepare()
    for name, tree in trees.items():
        if name.startswith(("apmg_kernels", "apmg_fast.reference")):
            assert not [other for other in imports(tree, trees) if other.startswith("apmg_fast")], name


def test_only_the_reference_backend_runs_the_reference():
    def uses(node):
        return {id(name) for name in ast.walk(node) if isinstance(name, ast.Name) and name.id == "reference"}

    users = 0
    for name, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("apmg_fast.reference"):
                assert [alias.asname for alias in node.names] == ["reference"], name
                users += 1
        branches = [node for node in ast.walk(tree) if isinstance(node, ast.If)]
        guarded = [line for b in branches if ast.unparse(b.test).endswith("backend == 'reference'") for line in b.body]
        assert uses(tree) == set().union(*map(uses, guarded)), name
    assert users >= 5


def test_ops_load_neither_timm_nor_the_command_line():
    code = "import sys, apmg_fast.ops; sys.exit('timm' in sys.modules or 'apmg_fast.cli' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
