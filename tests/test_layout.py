"""Rules for the source that no linter checks."""

import ast
import re
from collections import Counter

from tests.support.lab import ROOT

SOURCE = sorted((ROOT / "steadycrew").rglob("*.py"))
# Hooks that LangChain documents for subclasses, and documented names of the standard library.
DOCUMENTED = {"_run", "_arun", "_generate", "_agenerate", "_exit", "_replace", "_asdict"}
OF_THE_STANDARD_LIBRARY = {"_run_exitfuncs", "_SelectorTransport"}
PRIVATE_KEYS = re.compile(
    r"__pregel_\w+|__(interrupt|resume|error\w*)__|lc_\w+|ls_\w+|_\w+_with_cache|_defaults|__arg1"
)


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def private_names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            parts = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (part for part in parts if re.match("_[a-zA-Z]", part))
        elif isinstance(node, ast.Constant) and PRIVATE_KEYS.fullmatch(str(node.value)):
            yield node.value


def test_only_compat_uses_private_names_of_other_libraries():
    trees = {file: ast.parse(file.read_text()) for file in SOURCE}
    compat = trees.pop(ROOT / "steadycrew/compat.py")
    allowed = (
        DOCUMENTED | OF_THE_STANDARD_LIBRARY | {name for one in trees.values() for name in names_defined(one)}
    )
    assert {"_get_ls_params", "__pregel_send"} <= set(private_names_used(compat)) - allowed
    used = {(file.name, name) for file, tree in trees.items() for name in private_names_used(tree)}
    assert {(file, name) for file, name in used if name not in allowed} == set()


def test_no_folder_holds_more_than_20_modules():
    modules = Counter(file.parent for file in [*SOURCE, *(ROOT / "tests").rglob("*.py")])
    assert {folder: count for folder, count in modules.items() if count > 20} == {}


def test_the_tour_names_code_that_is_where_it_says():
    links = re.findall(r"\[`(\w+)`\]\(\.\./(\S+\.py)\)", tour := (ROOT / "docs/tour.md").read_text())
    stages = [
        (name, "steadycrew/activities/calls/tool_call.py") for name in re.findall(r"^\| `(_\w+)`", tour, re.M)
    ]
    assert links and stages
    for name, path in [*links, *stages]:
        assert re.search(rf"(def|class) {name}\b", (ROOT / path).read_text()), f"{path} has no {name}"
