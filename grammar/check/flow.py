"""Behaviour analysis (specification section 9.7): the ways in which control leaves a block."""

from grammar import ir
from grammar.diagnostics import InvalidSource
from grammar.walk import walk

_JUMPS: dict[type, str] = {ir.Break: "break", ir.Continue: "continue", ir.Return: "return"}


def check_flow(function: ir.Function) -> None:
    if "next" in _exits(function.body) and function.result is not None:
        raise InvalidSource(
            f"`{function.name}` can end without returning {function.result}",
            function.span,
            help="add a `return` at its end",
        )


def _exits(block: ir.Block) -> set[str]:
    """Which of "next", "break", "continue" and "return" can happen."""
    exits = {"next"}
    for statement in block:
        own = _statement_exits(statement)
        if "next" in exits:
            exits = exits - {"next"} | own
    return exits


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
    _check_skipped_declarations(loop)
    exits = _exits(loop.body)
    _exits(loop.continuing)
    ends = "break" in exits or loop.break_if is not None
    if not ends and "return" not in exits:
        raise InvalidSource(
            "this loop never ends", loop.span, help="give it a condition, a `break` or a `return`"
        )
    return exits & {"return"} | ({"next"} if ends else set())


def _check_skipped_declarations(loop: ir.Loop) -> None:
    """`continuing` may not use a declaration that a `continue` jumps over."""
    tail = walk(*loop.continuing, *([loop.break_if] if loop.break_if else []))
    used = {
        node.symbol if isinstance(node, ir.Use) else node.variable
        for node in tail
        if isinstance(node, ir.Use | ir.Address)
    }
    positions = [
        position
        for position, node in enumerate(loop.body)
        if (isinstance(node, ir.Let) and node.symbol in used)
        or (isinstance(node, ir.Declare) and node.variable in used)
    ]
    if positions and "continue" in _exits(loop.body[: positions[-1]]):
        raise InvalidSource(
            "a `continue` skips this declaration, which the `continuing` block uses",
            loop.body[positions[-1]].span,
            help="declare it before the first `continue`",
        )
