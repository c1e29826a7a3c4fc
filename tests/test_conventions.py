"""The rules of docs/architecture.md that a reader of one file cannot see being kept."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "asyncpipe"


def trees(*folders):
    found = {
        str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes())
        for folder in folders
        for path in (PACKAGE / folder).rglob("*.py")
    }
    assert len(found) >= 5 * len(folders), "a folder has moved"
    return found


def breaches(rule, *folders):
    """Each as its file and its first line of code."""
    nodes = [(name, node) for name, tree in trees(*folders).items() for node in ast.walk(tree) if rule(node)]
    return [f"{name}: {ast.unparse(node).splitlines()[0]}" for name, node in nodes]


def lacks_a_docstring(node):
    return isinstance(node, ast.ClassDef) and not ast.get_docstring(node)


def measures_or_yields(node):
    if not isinstance(node, ast.Attribute):
        return False
    is_stage_group = node.attr == "group" and ast.unparse(node.value).endswith("context")
    return is_stage_group or node.attr in ("metrics", "slicer", "timeline")


def switches_on_a_kind(node):
    if not isinstance(node, ast.Compare):
        return False
    parts = [part for side in [node.left, *node.comparators] for part in ast.walk(side)]
    has_kind = any(isinstance(part, ast.Attribute) and part.attr == "kind" for part in parts)
    is_dtype = "dtype" in ast.unparse(node)
    return has_kind and not is_dtype and any(isinstance(part, ast.Constant) for part in parts)


def looks_for_an_attribute(node):
    if not (isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")):
        return False
    if not isinstance(node.args[1], ast.Constant):  # A loop over declared fields looks for nothing.
        return False
    return ast.unparse(node.args[0]).endswith(("node", "stage", "root", "input"))


# A slot's task opens its input before it reads any port, and a long cycle starts very many such tasks at once.
EXCEPTIONS = {measures_or_yields: ["_ops/interleave/fillers.py: self._context.session.slicer"]}


@pytest.mark.parametrize(
    ("rule", "folders", "example"),
    [
        (lacks_a_docstring, ["."], "class Bare: pass"),
        (measures_or_yields, ["_ops", "_sources"], "self.context.group.name"),
        (switches_on_a_kind, ["_engine", "_runtime", "_tuner", "_report", "_ops"], "node.kind in ('map', 'take')"),
        (looks_for_an_attribute, ["."], "getattr(port.stage, 'fn', None)"),
    ],
)
def test_no_file_breaks_the_rule(rule, folders, example):
    assert any(map(rule, ast.walk(ast.parse(example))))
    assert breaches(rule, *folders) == EXCEPTIONS.get(rule, [])


def test_every_module_says_what_it_is_for():
    assert [name for name, tree in trees(".").items() if not ast.get_docstring(tree)] == []
