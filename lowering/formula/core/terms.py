"""The one node type of formulas. Terms are interned, so equal means identical.

| op | attr | args | meaning |
|---|---|---|---|
| `const` | the value | | |
| `var` | `Axis` | | every integer in [0, extent) |
| `lin` | (constant, coefficients) | atoms | an affine form |
| `div` | divisor | x | floor division; `x % m` is `x - m * div(x, m)` |
| `wrap` | signed | x | x modulo 2^32. Elsewhere integers are unbounded |
| `field` | (width, signed) | x, offset | a bit field |
| `table` | `Table` | index | a constant |
| `load` | `Cell` | bit address | the contents of an array |
| `ge0`, `eq0` | | x | integer comparisons; `eq0` only where x depends on data |
| `select` | | condition, a, b | |
| `reduce` | (op, variables) | guard, body | `body` combined over the points where `guard` holds |
| `argmax` | (op, (k,)) | guard, body | the first k at which `body` is greatest |
| `argmax` | ("ranked", variables) | guard, body, rank | the least rank among those points |
| `softmax` | (op, (k,)) | guard, body, at, rate | the softmax of `rate` * `body`, at k = `at` |
| `context` | | condition | 1, in a sum that matters only where `condition` holds |
| `tuple`, `part` | monoid, (monoid, index) | | the states of `monoids.py` |

The rest are scalar operations, which `evaluate.py` lists. While a kernel is being lifted there are
also `lazy` terms, which stand for a value that has not been looked up yet.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from grammar.diagnostics import Span

if TYPE_CHECKING:
    from lowering.formula.core.arrays import Array

Kind = Literal["int", "float", "bool", "tuple"]
BINDERS = ("reduce", "argmax", "softmax")
_VARIABLES = ("var", "hole")
DATA_SOURCES = ("load", "lazy", "unknown", "tuple", "argmax", "context")  # none can be tabulated
_NO_VARIABLES: frozenset[Term] = frozenset()


class Term:
    """Build terms with the constructors of this package, which keep them in normal form."""

    __slots__ = (
        "op", "attr", "args", "kind", "serial", "free", "is_data", "is_lazy", "height",
        "span", "range", "skeleton", "opened", "negation", "__weakref__",
    )  # fmt: skip

    def __init__(self, op: str, attr: Any, args: tuple[Term, ...], kind: Kind) -> None:
        self.op, self.attr, self.args, self.kind = op, attr, args, kind
        self.serial: int = next(_serials)
        self.span: Span | None = None
        # Caches, which the modules that know how fill in.
        self.range: tuple[int, int] | None = None
        self.skeleton: int | None = None
        self.negation: Term | None = None
        self.opened: tuple[tuple[Term, ...], tuple[Term, ...]] | None = None
        free, is_data, is_lazy, height = _NO_VARIABLES, op in DATA_SOURCES, op == "lazy", 0
        for arg in args:
            if not arg.free <= free:
                free = free | arg.free if free else arg.free
            is_data |= arg.is_data
            is_lazy |= arg.is_lazy
            height = max(height, arg.height)
        if op in _VARIABLES:
            free = frozenset((self,))
        elif op in BINDERS:
            free = free.difference(attr[1])
            height = max(height, attr[1][0].attr.height)
        self.free: frozenset[Term] = free
        self.is_data: bool = is_data  # false: known at compile time for every index
        self.is_lazy: bool = is_lazy
        self.height: int = height  # above the name of every variable that is bound inside


@dataclass(frozen=True, slots=True)
class Axis:
    """A bound variable is named by its binder's `height`, so renamed reductions are one term."""

    extent: int
    number: int
    height: int = 0


@dataclass(frozen=True, slots=True)
class Cell:
    """`width` bits of `array`, read as a float or as an integer."""

    array: Array
    width: int
    kind: Kind
    signed: bool = True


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


class _Entry(weakref.ref[Term]):
    """A WeakValueDictionary does the same, but costs a tenth of a whole compile."""

    __slots__ = ("key",)
    key: tuple[Any, ...]


def _forget(entry: _Entry) -> None:
    if _interned and _interned.get(entry.key) is entry:  # at exit, the table may be gone
        del _interned[entry.key]


# Neither can be observed: the table holds only live terms, and serials only order them.
_interned: dict[tuple[Any, ...], _Entry] = {}
_serials = itertools.count()


def node(op: str, attr: Any, args: tuple[Term, ...], kind: Kind) -> Term:
    """The term with exactly these parts, not simplified."""
    key = (op, attr, args, kind)
    entry = _interned.get(key)
    found = None if entry is None else entry()
    if found is None:
        found = Term(op, attr, args, kind)
        entry = _interned[key] = _Entry(found, _forget)
        entry.key = key
    return found


def integer(value: int) -> Term:
    return node("const", int(value), (), "int")


def real(value: float) -> Term:
    return node("const", float(value), (), "float")


def boolean(value: bool) -> Term:
    return node("const", bool(value), (), "bool")


def constant(value: Any, kind: Kind) -> Term:
    return real(value) if kind == "float" else boolean(value) if kind == "bool" else integer(value)


TRUE, FALSE, ZERO, ONE = boolean(True), boolean(False), integer(0), integer(1)
REAL_ZERO, REAL_ONE = real(0.0), real(1.0)


def variable(size: int) -> Term:
    """A new variable over [0, size); over one value it is the constant 0."""
    return node("var", Axis(size, next(_serials)), (), "int") if size > 1 else ZERO


def unknown(kind: Kind) -> Term:
    """A new value of which nothing is known."""
    return node("unknown", next(_serials), (), kind)


def extent(var: Term) -> int:
    return var.attr.extent if var.op == "var" else 1


def by_age(terms: frozenset[Term] | set[Term]) -> list[Term]:
    """A repeatable order, which a set does not have."""
    return sorted(terms, key=lambda term: term.serial)


def walk(*roots: Term, into: Callable[[Term], bool] | None = None) -> Iterator[Term]:
    """Each term once, parents first, leaving out the operands of those that `into` rejects."""
    seen: set[Term] = set()
    stack = list(reversed(roots))
    while stack:
        term = stack.pop()
        if term not in seen:
            seen.add(term)
            yield term
            if into is None or into(term):
                stack.extend(reversed(term.args))


def located(term: Term, span: Span | None) -> Term:
    """Remember where `term` was first written. Constants and variables belong to no place."""
    if term.span is None and term.args:
        term.span = span
    return term
