"""Rebuilding terms from new operands, substitution, and the opening and closing of binders."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from lowering.formula.core import bits, index, logic, scalar
from lowering.formula.core.evaluate import OPERATIONS
from lowering.formula.core.linear import combine
from lowering.formula.core.nodes import Binder, Div, Field, Lin, Lookup, Signed
from lowering.formula.core.ranges import Facts
from lowering.formula.core.terms import (
    FALSE,
    Operation,
    Term,
    Var,
    extent,
    integer,
    located,
    node,
    variable,
    with_operands,
)


def rebuild(term: Term, args: Sequence[Term], facts: Facts | None = None) -> Term:
    """`term`'s operation on `args`, simplified."""
    return located(_construct(term, args, facts), term.span)


def _construct(term: Term, args: Sequence[Term], facts: Facts | None) -> Term:
    if isinstance(term, Lin):
        return combine(term.offset, zip(args, term.factors, strict=True))
    if isinstance(term, Operation):
        return _operation(term, args, facts)
    match term:
        case Div():
            return index.floor_divide(args[0], term.divisor, facts)
        case Lookup():
            return index.lookup(term.table.values, args[0])
        case Field():
            return bits.field(args[0], args[1], term.width, term.signed, facts)
        case Signed(op="wrap"):
            return index.wrap(args[0], term.signed, facts)
        case Signed(op="to_int"):
            return scalar.to_int(args[0], term.signed, facts)
        case Signed(op="shift_right"):
            return bits.shift_right(args[0], args[1], term.signed, facts)
        case Signed():
            return bits.divide(term.op, args[0], args[1], term.signed, facts)
    return with_operands(term, tuple(args))


def _operation(term: Operation, args: Sequence[Term], facts: Facts | None) -> Term:
    op, first = term.op, args[0] if args else term
    match op:
        case "ge0":
            return logic.at_least_zero(first, facts)
        case "eq0":
            return logic.is_zero(first, facts)
        case "and":
            return logic.all_of(*args)
        case "or":
            return logic.any_of(*args)
        case "not":
            return logic.negate(first)
        case "select":
            return scalar.select(*args)
        case "shift_left":
            return bits.shift_left(*args)
        case "bit_and" | "bit_or" | "bit_xor":
            return bits.bitwise(op, first, args[1], facts)
        case "float_bits" | "from_bits" | "half_bits" | "from_half":
            return bits.reinterpret(op, first)
        case "add" | "mul" | "min" | "max":
            return scalar.join(op, first, args[1], facts)
    if op in OPERATIONS or op == "to_float":
        return scalar.apply(op, *args)
    return with_operands(term, tuple(args))


def substitute(term: Term, values: Mapping[Term, Term]) -> Term:
    """`term` with variables replaced."""
    return Substitution(values)(term)


class Substitution:
    """Replaces variables in any number of terms, and shares the work between them."""

    def __init__(self, values: Mapping[Term, Term]) -> None:
        self._done = {var: value for var, value in values.items() if var.free and var is not value}
        self._variables = frozenset(self._done)

    def __call__(self, term: Term) -> Term:
        if self._variables.isdisjoint(term.free):
            return term
        found = self._done.get(term)
        if found is None:
            found = self._done[term] = rebuild(term, [self(arg) for arg in term.args])
        return found


def transform(term: Term, rule: Callable[[Term], Term | None]) -> Term:
    """`term` with each outermost subterm for which `rule` gives a term replaced by that."""
    done: dict[Term, Term] = {}

    def visit(part: Term) -> Term:
        found = done.get(part)
        if found is None:
            found = rule(part)
            if found is None:
                args = tuple(visit(arg) for arg in part.args)
                found = part if args == part.args else rebuild(part, args)
            done[part] = found
        return found

    return visit(term)


def opened(binder: Term, *, fresh: bool = False) -> tuple[list[Term], list[Term]]:
    """Variables of its own for those that `binder` binds, and its operands in terms of them.

    Nothing may be built from the operands of a closed binder: its variables would be captured.
    A binder always opens to the same terms, so work on them is shared, unless `fresh` is asked.
    """
    assert isinstance(binder, Binder)
    if fresh or binder.opened is None:
        rename = Substitution({var: variable(extent(var)) for var in binder.variables})
        parts = tuple(map(rename, binder.variables)), tuple(map(rename, binder.args))
        if fresh:
            return list(parts[0]), list(parts[1])
        binder.opened = parts
    return list(binder.opened[0]), list(binder.opened[1])


def bind(op: str, name: str, variables: Sequence[Term], args: Sequence[Term]) -> Term:
    """A binder over `variables`, which get the names that its height gives them."""
    height = max(arg.height for arg in args) + 1
    names = {var: node(Var, extent(var), number, height) for number, var in enumerate(variables)}
    rename = Substitution(names)
    kind = "int" if op == "argmax" else args[1].kind
    return node(Binder, tuple(map(rename, args)), op, kind, name, tuple(names.values()))


def reduction(op: str, variables: Sequence[Term], guard: Term, body: Term) -> Term:
    """`body` combined over the points of `variables` where `guard` holds, as it is written."""
    variables = [var for var in variables if var.op == "var"]
    nothing = scalar.identity(op, body.kind)
    if guard is FALSE or body is nothing:
        return nothing
    if not variables:
        return scalar.select(guard, body, nothing)
    return located(bind("reduce", op, variables, (guard, body)), body.span)


def at_each_point(axes: Sequence[Term]) -> Iterator[Substitution]:
    for point in itertools.product(*(range(extent(axis)) for axis in axes)):
        yield Substitution(dict(zip(axes, map(integer, point), strict=True)))


def spelled_out(term: Binder) -> Term:
    """A short reduction as a tree of its operation."""
    axes, (guard, body) = opened(term)
    each = scalar.select(guard, body, scalar.identity(term.name, term.kind))
    return scalar.join_all(term.name, (at(each) for at in at_each_point(axes)))
