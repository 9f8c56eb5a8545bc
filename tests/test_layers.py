"""Imports run one way."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "apmg_fast"
LAYERS = [("cli",), ("training", "retrieval"), ("models", "data", "metrics"), ("nn",), ("ops",)]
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
