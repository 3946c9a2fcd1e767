"""Behaviour analysis (specification section 9.7): the ways in which control leaves a block."""

from collections.abc import Collection

from grammar import ir
from grammar.diagnostics import InvalidSource, Unsupported
from grammar.walk import walk

_JUMPS: dict[type, str] = {ir.Break: "break", ir.Continue: "continue", ir.Return: "return"}


def check_flow(function: ir.Function) -> None:
    if "next" in _exits(function.body) and function.result is not None:
        raise InvalidSource(
            f"`{function.name}` can end without returning {function.result}",
            function.span,
            help="add a `return` at its end",
        )


def _exits(block: ir.Block, unskippable: Collection[ir.Symbol | ir.Variable] = ()) -> set[str]:
    """Which of "next", "break", "continue" and "return" can happen."""
    exits = {"next"}
    for statement in block:
        if "continue" in exits and _declared_by(statement) in unskippable:
            raise InvalidSource(
                "a `continue` skips this declaration, which the `continuing` block uses",
                statement.span,
                help="declare it before the first `continue`",
            )
        own = _statement_exits(statement)
        if "next" in exits:
            exits = exits - {"next"} | own
    return exits


def _declared_by(statement: ir.Statement) -> ir.Symbol | ir.Variable | None:
    if isinstance(statement, ir.Let):
        return statement.symbol
    return statement.variable if isinstance(statement, ir.Declare) else None


def _statement_exits(statement: ir.Statement) -> set[str]:
    match statement:
        case ir.If():
            return _exits(statement.then) | _exits(statement.otherwise)
        case ir.Switch():
            exits = set().union(*[_exits(case.body) for case in statement.cases])
            return exits - {"break"} | {"next"} if "break" in exits else exits
        case ir.Loop():
            return _loop_exits(statement)
    return {_JUMPS.get(type(statement), "next")}


def _loop_exits(loop: ir.Loop) -> set[str]:
    used_by_continuing = {
        node.symbol if isinstance(node, ir.Use) else node.variable
        for node in walk(*loop.continuing, *([loop.break_if] if loop.break_if else []))
        if isinstance(node, ir.Use | ir.Address)
    }
    exits = _exits(loop.body, used_by_continuing)
    _exits(loop.continuing)
    ends = "break" in exits or loop.break_if is not None
    if not ends and "return" not in exits:
        raise Unsupported(
            "this loop never ends", loop.span, help="give it a condition, a `break` or a `return`"
        )
    return exits & {"return"} | ({"next"} if ends else set())
