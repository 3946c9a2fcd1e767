"""Give overrides their values, as creating a pipeline does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grammar import ir
from grammar.check.entry_points import check_subgroup_size, check_workgroup_size
from grammar.check.expressions import require_constant
from grammar.check.properties import enforce_value_limit
from grammar.check.type_names import positive_count
from grammar.constants.fold import short_circuits
from grammar.constants.numbers import INTEGERS, NoValue, represent
from grammar.diagnostics import BadInput, InvalidSource
from grammar.limits import recursion_room
from grammar.rewrite import Rewriter
from grammar.types import Array


def specialize(
    entry: ir.EntryPoint, values: Mapping[ir.Override, bool | int | float]
) -> ir.EntryPoint:
    """`entry` with each override replaced by its value or default, and all that follows folded.

    What does not depend on an override keeps its identity, as every buffer does.
    """
    if not entry.overrides:
        return entry
    substitution = _Substitution(values)
    try:
        with recursion_room():
            specialized: ir.EntryPoint = substitution.apply(replace(entry, overrides=()))
        size = specialized.workgroup_size
        check_workgroup_size([require_constant(extent, "a workgroup's size") for extent in size])
        check_subgroup_size(specialized.subgroup_size, size[0])
    except InvalidSource as error:
        raise BadInput(
            f"with these override values: {error}",
            error.diagnostic.span,
            help="choose others with --override NAME=VALUE",
        ) from None
    return specialized


class _Substitution(Rewriter):
    def __init__(self, values: Mapping[ir.Override, bool | int | float]) -> None:
        super().__init__()
        self._values = values

    def rebuild(self, node: Any) -> Any:
        match node:
            case ir.OverrideUse():
                return replace(self.apply(node.override), span=node.span)
            case ir.Override():
                return self._value_of(node)
            case ir.Binary() if short_circuits(node.op, self.apply(node.left)):
                return self.apply(node.left)
            case Array(override_count=ir.Expression() as size):
                count = require_constant(self.apply(size), "an array's size")
                array = Array(node.element, positive_count(count, "an array's size", size.span))
                enforce_value_limit(array, size.span)
                return array
        return super().rebuild(node)

    def _value_of(self, override: ir.Override) -> ir.Expression:
        name, type_, span = override.name, override.type, override.span
        if override not in self._values:
            if override.default is None:
                raise BadInput(
                    f"the override `{name}` has no value",
                    span,
                    help=f"pass --override {name}=VALUE",
                )
            return self.apply(override.default)
        value = self._values[override]
        try:
            if type_ in INTEGERS and value % 1 != 0:
                raise NoValue(f"{value} is not an integer")
            return ir.Literal(type_, span, represent(value, type_))
        except NoValue as error:
            raise BadInput(f"the override `{name}` is {type_}, and {error}", span) from None
