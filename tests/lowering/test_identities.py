"""The table that says why each rewrite keeps values is whole, and names only what exists."""

import ast
from pathlib import Path

import pytest

import lowering
from grammar.diagnostics import CompilerBug
from lowering.devices.rewrites import rules as device_rules
from lowering.fuse import optimizer
from lowering.fuse.layout.propagation import CARRIERS
from lowering.graph.rewriting.editor import rule
from lowering.identities import terms
from lowering.identities.graphs import REWRITES, justified
from lowering.identities.kinds import Provided
from lowering.quantize.integers.identities import ALWAYS, FOR_INT16
from lowering.quantize.integers.rewrites import IN_CONTEXT

FOLDERS = ("fuse", "graph", "devices/rewrites", "quantize")
TERM_FOLDERS = ("formula", "lift", "classify")


def test_the_table_lists_just_the_rewrites_in_use():
    rules = (*optimizer.FOLD, *optimizer.FUSE, *optimizer.activations.RULES)
    used = [
        *(each.rewrite for each in (*rules, *optimizer.BEFORE_LAYOUT, *optimizer.patches.RULES)),
        *(each.expansion for each in device_rules.RULES),
        *(each for table in (CARRIERS, ALWAYS, FOR_INT16, IN_CONTEXT) for each in table.values()),
    ]
    functions = {getattr(each, "func", each) for each in used}
    assert sorted(function.__name__ for function in functions) == sorted(REWRITES)


def functions_in(folders):
    """The name of each function and method, with the names that it uses."""
    for folder in folders:
        for path in (Path(lowering.__file__).parent / folder).rglob("*.py"):
            for top in ast.parse(path.read_text(encoding="utf-8")).body:
                for node in top.body if isinstance(top, ast.ClassDef) else [top]:
                    if isinstance(node, ast.FunctionDef):
                        parts = list(ast.walk(node))
                        names = [part for part in parts if isinstance(part, ast.Name)]
                        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
                        plain = {name.id for name in names} - own
                        dotted = {part.attr for part in parts if isinstance(part, ast.Attribute)}
                        yield node.name, plain, dotted


@pytest.mark.parametrize("table, folders", [(REWRITES, FOLDERS), (terms.REWRITES, TERM_FOLDERS)])
def test_each_rewrite_calls_its_conditions(table, folders):
    uses = {}
    for name, plain, dotted in functions_in(folders):
        uses.setdefault(name, set()).update(plain, dotted)
    for name, kind in table.items():
        reached = [name]
        for function in reached:
            reached.extend((uses[function] & uses.keys()) - {*reached})
        if isinstance(kind, Provided):
            assert kind.conditions and set(kind.conditions) <= set(reached), name


def test_each_function_that_rewrites_float_terms_is_listed():
    builders = {"apply", "subtract", "product", "with_factors", "with_addends", "without_addends"}
    rewrites = {
        name
        for name, plain, dotted in functions_in(TERM_FOLDERS)
        if plain & builders and ("op" in dotted or plain & {"factors", "addends"})
    }
    assert rewrites <= terms.REWRITES.keys()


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
