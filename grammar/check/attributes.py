"""Attributes: where each may stand, and the values of its arguments."""

from collections.abc import Collection, Iterable

from grammar.check.expressions import Expressions
from grammar.check.type_names import word_of
from grammar.constants.numbers import INTEGERS
from grammar.diagnostics import InvalidSource
from grammar.source import syntax

STAGE_IO = ("builtin", "location", "interpolate", "invariant", "blend_src")
"""Allowed on the members of a struct and on the parameters of an entry point."""


class Attributes:
    """Those of one declaration."""

    def __init__(
        self, nodes: Iterable[syntax.Attribute], allowed: Collection[str], expressions: Expressions
    ) -> None:
        self._expressions = expressions
        self._nodes: dict[str, syntax.Attribute] = {}
        for node in nodes:
            if node.name not in allowed:
                names = ", ".join(f"@{name}" for name in allowed)
                raise InvalidSource(
                    f"`@{node.name}` is not an attribute of this declaration",
                    node.span,
                    help=f"it can have {names or 'none'}",
                )
            if node.name in self._nodes and node.name != "diagnostic":
                raise InvalidSource(f"`@{node.name}` is given twice", node.span)
            self._nodes[node.name] = node

    def arguments(self, name: str, most: int = 1) -> tuple[syntax.Node, ...]:
        """One to `most` arguments, or none if the attribute is absent."""
        node = self._nodes.get(name)
        if node and not 1 <= len(node.arguments) <= most:
            wanted = f"1 to {most} arguments" if most > 1 else "1 argument"
            raise InvalidSource(f"`@{name}` takes {wanted}", node.span)
        return node.arguments if node else ()

    def integer(self, name: str, least: int = 0) -> int | None:
        for argument in self.arguments(name):
            value = self._expressions.constant(argument, f"`@{name}`")
            if value.type in INTEGERS and isinstance(value.value, int) and value.value >= least:
                return value.value
            raise InvalidSource(f"`@{name}` needs an integer of at least {least}", argument.span)
        return None


def builtin_of(member: syntax.Member) -> str | None:
    for node in member.attributes:
        if node.name == "builtin":
            if len(node.arguments) != 1:
                raise InvalidSource("`@builtin` takes 1 argument", node.span)
            return word_of(node.arguments[0])
    return None
