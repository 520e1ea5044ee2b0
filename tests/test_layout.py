"""The order of the modules, and the separation of the library from the scripts."""

import ast
import graphlib

import pytest
from helpers import ROOT

# A module imports only from its own layer and the layers before it.
LAYERS = [
    ["pinsage.system"],
    ["pinsage.io"],
    ["pinsage.data"],
    ["pinsage.training"],
    ["pinsage.ranking"],
    ["builder", "data_utils", "process_interactions", "process_movielens1m"],
    ["sampler", "layers", "losses", "model"],
    ["inference", "evaluation", "baselines"],
    ["train"],
    ["recommender"],
    ["recommend", "approximate", "report"],
    ["pinsage.command", "companions"],
    ["benchmarks"],
]
DYNAMIC_IMPORT = "<dynamic or relative import>"
TOP_LEVEL_MODULES = {path.stem for path in ROOT.glob("*.py")}
SOURCE_PATTERNS = ("*.py", "pinsage/**/*.py", "companions/*.py", "benchmarks/*.py")


@pytest.fixture(scope="module")
def syntax_trees():
    """The syntax tree of each module, by its dotted name."""
    paths = [path for pattern in SOURCE_PATTERNS for path in ROOT.glob(pattern)]
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
        for path in paths
        if path != ROOT / "pinsage" / "__init__.py"
    }


def walk_outside_main_guard(tree):
    for statement in tree.body:
        is_guard = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if not is_guard:
            yield from ast.walk(statement)


def find_imports(tree):
    """Return the dotted names that `tree` imports, at any depth but in the `__main__` guard."""
    names = set()
    for node in walk_outside_main_guard(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level:
            names.add(DYNAMIC_IMPORT)
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif get_called_name(node).endswith(("import_module", "__import__")):
            names.add(DYNAMIC_IMPORT)
    return names


def get_called_name(node):
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def find_callers(tree, function_names):
    """Return the top-level definitions that call any of `function_names`, directly or not."""
    calls_by_definition = {}
    for statement in tree.body:
        calls = calls_by_definition.setdefault(getattr(statement, "name", "<module>"), set())
        calls |= {get_called_name(node) for node in ast.walk(statement)}
    calls_by_definition.get("<module>", set()).discard("main")  # the `__main__` guard
    callers = set()
    for _ in calls_by_definition:
        targets = callers | set(function_names)
        callers = {name for name, calls in calls_by_definition.items() if calls & targets}
    return callers


def get_layer_index(module):
    (index,) = [
        index
        for index, prefixes in enumerate(LAYERS)
        for prefix in prefixes
        if f"{module}.".startswith(f"{prefix}.")
    ]
    return index


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("if TYPE_CHECKING:\n    from model import PinSAGEModel", "model"),
        ("def f():\n    import os, train as t", "train"),
        ("from pinsage.ranking import run", "pinsage.ranking.run"),
        ("importlib.import_module('model')", DYNAMIC_IMPORT),
        ("from ..ranking import run", DYNAMIC_IMPORT),
    ],
)
def test_find_imports_detects_indirect_forms(source, expected_name):
    assert expected_name in find_imports(ast.parse(source))


def test_find_callers_follows_calls():
    tree = ast.parse("def a(): b()\ndef b(): print()\ndef c(): pass")
    assert find_callers(tree, ["print"]) == {"a", "b"}


def test_modules_import_only_from_lower_layers(syntax_trees):
    violations = [
        f"{module} imports {imported_module}"
        for module, tree in syntax_trees.items()
        for imported_module in find_imports(tree) & syntax_trees.keys()
        if get_layer_index(imported_module) > get_layer_index(module)
    ]
    assert violations == []


def test_imports_form_no_cycle(syntax_trees):
    graph = {name: find_imports(tree) & syntax_trees.keys() for name, tree in syntax_trees.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == syntax_trees.keys()


def test_only_the_command_dispatcher_imports_dynamically(syntax_trees):
    modules = [name for name, tree in syntax_trees.items() if DYNAMIC_IMPORT in find_imports(tree)]
    assert modules == ["pinsage.command"]


@pytest.mark.parametrize(
    "function_names", [("print", "sys.stdout.write", "sys.stderr.write"), ("configure_malloc",)]
)
def test_only_script_code_prints_or_configures_malloc(syntax_trees, function_names):
    """Script code is in a module with a `main`, and is not imported by another product module."""
    trees = {name: tree for name, tree in syntax_trees.items() if not name.startswith("benchmarks")}
    del trees["pinsage.system.console"]  # it prints the log on the scripts' behalf
    public_names = {"train.train", "process_interactions.prepare", "evaluation.evaluate_nn"}
    public_names = public_names.union(*map(find_imports, trees.values()))
    violations = []
    for module, tree in trees.items():
        is_script = any(getattr(statement, "name", "") == "main" for statement in tree.body)
        for caller in find_callers(tree, function_names):
            if not is_script or caller == "<module>" or f"{module}.{caller}" in public_names:
                violations.append(f"{module}.{caller}")
    assert violations == []


def test_top_level_has_the_examples_modules_and_at_most_16():
    example_modules = {"process_movielens1m", "builder", "data_utils", "sampler", "layers"}
    assert example_modules | {"model", "evaluation"} <= TOP_LEVEL_MODULES
    assert len(TOP_LEVEL_MODULES) <= 16
