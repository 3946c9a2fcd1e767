"""The kinds of term that hold more than their operands. Integers are unbounded until wrapped."""

from __future__ import annotations

from typing import TypeGuard

import numpy as np

from lowering.formula.core.arrays import Cell
from lowering.formula.core.terms import Kind, Term, Var, term_class, walk


@term_class
class Lin(Term):
    """`offset` plus each operand, or atom, times its factor."""

    op, kind = "lin", "int"
    args: tuple[Term, ...]
    offset: int
    factors: tuple[int, ...]


@term_class
class Div(Term):
    """Floor division. `x % m` is written `x - m * (x // m)`."""

    op, kind = "div", "int"
    args: tuple[Term]
    divisor: int


@term_class
class Signed(Term):
    """`wrap` (modulo 2^32), `to_int`, `shift_right`, `quotient` or `remainder`, in i32 or u32."""

    kind = "int"
    args: tuple[Term, ...]
    op: str
    signed: bool


@term_class
class Field(Term):
    """`width` bits of the first operand, from the bit that the second gives."""

    op, kind = "field", "int"
    args: tuple[Term, Term]
    width: int
    signed: bool


class Table:
    """A constant vector that compares by contents."""

    __slots__ = ("values", "_key")

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self._key = (values.dtype.str, values.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._key == other._key


@term_class
class Lookup(Term):
    op = "table"
    args: tuple[Term]
    kind: Kind
    table: Table


@term_class
class Load(Term):
    """The cell at the address, in bits, that the operand gives."""

    op = "load"
    args: tuple[Term]
    kind: Kind
    cell: Cell


@term_class
class Binder(Term):
    """Ranges over the points of `variables` where its first operand, the guard, holds.

    `reduce(guard, body)` combines `body` by `name`: add, max and so on.
    `argmax(guard, body)` is a point at which `body` is greatest: by its name the "first" or the
    "last", or if it is "ranked", the one at which a third operand is least.
    `sorted(guard, body, place, count)` is the value at `place`, below `count`, of `body` in falling
    order. An `argmax` with those operands, named "sorted", is its point; of equals the first.
    """

    args: tuple[Term, ...]
    op: str
    kind: Kind
    name: str
    variables: tuple[Var, ...]

    def __post_init__(self) -> None:
        Term.__post_init__(self)
        self.free = self.free.difference(self.variables)
        self.height = max(self.height, self.variables[0].level)


@term_class
class Part(Term):
    """One component of a tuple that `monoid` has combined."""

    op = "part"
    args: tuple[Term]
    kind: Kind
    monoid: str
    position: int


def is_reduction(term: Term, name: str) -> TypeGuard[Binder]:
    return term.op == "reduce" and isinstance(term, Binder) and term.name == name


def loads_of(*roots: Term) -> list[Load]:
    return [term for term in walk(*roots) if isinstance(term, Load)]
