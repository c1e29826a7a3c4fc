"""Imports point one way, and importing the package loads no extra."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "asyncpipe"

# From the top down. A part may import from its own layer and from those below it.
LAYERS = [
    {"__main__", "cli"},
    {"lightning", "huggingface"},
    {"service", "torch", "dask", "image", "testing", "tfrecord"},
    {"__init__"},
    {"batcher"},
    {"constructors", "readers"},
    {"dataset"},
    {"_sinks"},
    {"_runtime"},
    {"_report"},
    {"_tuner"},
    {"_ops"},
    {"_sources"},
    {"_index"},
    {"_formats"},
    {"_io"},
    {"_executors"},
    {"_checks"},
    {"_engine"},
    {"_checkpoint"},
    {"_fingerprint"},
    {"_codec"},
    {"_elements", "autotune"},
    {"_util"},
    {"errors"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imported(tree):
    """The package's modules that `tree` imports, inside functions and for type checkers too."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            if node.module in MODULES:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in MODULES else node.module for name in names)
        yield from imported(node)


def graph():
    return {name: set(imported(ast.parse(path.read_bytes()))) for name, path in MODULES.items()}


def test_every_part_has_a_layer():
    assert {part_of(module) for module in MODULES} == set(DEPTH)


def test_nothing_imports_upward():
    edges = [(module, other) for module, others in graph().items() for other in others]
    assert ("asyncpipe.dataset", "asyncpipe._ops.take") in edges
    assert [edge for edge in edges if DEPTH[part_of(edge[1])] < DEPTH[part_of(edge[0])]] == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(graph()).static_order()) == set(MODULES)


def test_the_model_is_pure():
    for module, path in MODULES.items():
        if part_of(module) == "autotune":
            assert "import asyncio" not in path.read_text(encoding="utf-8"), module


def test_importing_the_package_loads_no_extra():
    code = "import sys, asyncpipe; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "asyncpipe" in loaded
    assert loaded & {"aiohttp", "dask", "distributed", "fsspec", "pyarrow", "torch", "tqdm"} == set()
