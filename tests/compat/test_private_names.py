"""Private names of other libraries stay in compat/, so that a new release of one is met in one place."""

import ast
import re
from pathlib import Path

import trl

import trl_dpo_ext

PACKAGE = Path(trl_dpo_ext.__file__).parent
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
PUBLIC_IN_NAMED_TUPLES = {"_replace", "_fields", "_asdict"}


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return node.id if isinstance(node, ast.Name) else node.attr if is_own(node) else None
    return None


def used(node):
    """As an attribute, a method, a keyword or an import, or as text in a call such as `getattr`."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "setattr", "hasattr"):
        return getattr(node.args[1], "value", None)
    fields = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.keyword: "arg", ast.alias: "name"}
    return getattr(node, fields[type(node)]) if type(node) in fields else None


def test_private_names_of_other_libraries_are_only_in_compat():
    files = list(PACKAGE.rglob("*.py"))
    ours = {defined(node) for file in files for node in nodes(file)} - set(dir(trl.DPOTrainer))
    found = {
        f"{file.relative_to(PACKAGE)}: {name}"
        for file in files
        if file.parent.name != "compat"
        for name in map(used, nodes(file))
        if isinstance(name, str) and PRIVATE.fullmatch(name) and name not in ours | PUBLIC_IN_NAMED_TUPLES
    }
    assert not found
