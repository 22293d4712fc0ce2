"""The rules of CONTRIBUTING.md that no linter holds."""

import ast
from collections import Counter

from tests.support.tools import ROOT

SOURCES = {
    path: path.read_text()
    for folder in ("sdk/tokenloom", "common", "services", "kernels", "cli")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".cu", ".cuh") and "_pb2" not in path.name
}


def test_no_file_is_over_400_lines():
    assert SOURCES and [path for path, text in SOURCES.items() if text.count("\n") > 400] == []


def test_no_two_classes_have_one_name():
    trees = [ast.parse(text) for path, text in SOURCES.items() if path.suffix == ".py"]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    names = Counter(node.name.lstrip("_") for node in classes)
    assert names and [name for name, count in names.items() if count > 1] == []
