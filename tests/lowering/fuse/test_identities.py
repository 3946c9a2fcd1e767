"""The table that says why each rewrite keeps values is whole, and names only what exists."""

import ast
from pathlib import Path

import pytest

import lowering
from grammar.diagnostics import CompilerBug
from lowering.devices.rewrites import rules as device_rules
from lowering.fuse import optimizer
from lowering.fuse.editor import rule
from lowering.fuse.layout.propagation import CARRIERS
from lowering.identities.graphs import REWRITES, justified
from lowering.identities.kinds import Provided
from lowering.quantize.identities import ALWAYS, FOR_INT16
from lowering.quantize.rewrites import IN_CONTEXT

FOLDERS = ("fuse", "graph", "devices/rewrites", "quantize")


def test_the_table_lists_just_the_rewrites_in_use():
    rules = (*optimizer.FOLD, *optimizer.FUSE, *optimizer.gelu.RULES)
    used = [
        *(each.rewrite for each in (*rules, optimizer.border_after_transposing)),
        *(each.expansion for each in device_rules.RULES),
        *(each for table in (CARRIERS, ALWAYS, FOR_INT16, IN_CONTEXT) for each in table.values()),
    ]
    functions = {getattr(each, "func", each) for each in used}
    assert sorted(function.__name__ for function in functions) == sorted(REWRITES)


def names_used_by_each_function():
    uses = {}
    for folder in FOLDERS:
        for path in (Path(lowering.__file__).parent / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.FunctionDef):
                    names = (getattr(n, "id", getattr(n, "attr", None)) for n in ast.walk(node))
                    uses.setdefault(node.name, set()).update(names)
    return uses


def test_each_rewrite_calls_its_conditions():
    uses = names_used_by_each_function()
    for name, kind in REWRITES.items():
        reached = [name]
        for function in reached:
            reached.extend((uses[function] & uses.keys()) - {*reached})
        if isinstance(kind, Provided):
            assert kind.conditions and set(kind.conditions) <= set(reached), name


@pytest.mark.parametrize(
    "register",
    [
        rule("ADD"),
        lambda rewrite: device_rules.Rule("new", ["ADD"], rewrite),
        lambda rewrite: justified({"ADD": rewrite}),
    ],
)
def test_a_rewrite_that_is_not_listed_cannot_be_registered(register):
    def unheard_of(graph, op):
        return op.operands[0]

    with pytest.raises(CompilerBug, match="unheard_of"):
        register(unheard_of)
