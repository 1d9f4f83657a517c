"""Imports point downwards through the layers in docs/architecture.md, and form no cycle."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "tmlc_dist"
LAYER_TABLE = re.search(r"(^\|.*\n)+", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)[0]  # the first table
LAYERS = re.findall(r"^\| [\w ]+ \| (`.*?) \|", LAYER_TABLE, re.MULTILINE)
LAYER_INDEX = {name: index for index, modules in enumerate(LAYERS) for name in re.findall(r"\w+", modules)}
LAYER_INDEX |= {"__init__": 0, "__main__": 0}
ALLOWED_IMPORTERS = {"ray": "distributed", "faiss": "support/faiss_index.py", "numba": "cpu_kernels"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}


def iter_imports(tree):
    """Yield the dotted name of every import, including those in functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_downwards(module):
    path = MODULES[module]
    package = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for name in iter_imports(TREES[module]):
        library, *submodules = name.split(".")
        allowed_importer = ALLOWED_IMPORTERS.get(library, "")
        assert path.is_relative_to(PACKAGE / allowed_importer), f"{library} belongs in {allowed_importer}"
        if library == "tmlc_dist" and submodules[0] != package:
            assert LAYER_INDEX[submodules[0]] >= LAYER_INDEX[package], f"{package} imports {submodules[0]}"


def test_modules_form_no_import_cycle():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in iter_imports(tree)}
        for module, tree in TREES.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_annotations_of_nested_functions_can_be_evaluated():
    """Ray pickles a nested function by value, which evaluates its annotations."""
    undefined = set()
    for module, tree in TREES.items():
        guards = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
        guarded_names = {name.rpartition(".")[2] for guard in guards for name in iter_imports(guard)}
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)] if guards else []
        for nested in (node for function in functions for node in ast.walk(function) if node is not function):
            if isinstance(nested, ast.FunctionDef):
                signature = [*ast.walk(nested.args), *(ast.walk(nested.returns) if nested.returns else ())]
                names = {node.id for node in signature if isinstance(node, ast.Name)}
                undefined |= {(module, nested.name, name) for name in names & guarded_names}
    assert not undefined
