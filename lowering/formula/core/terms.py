"""Terms: the expressions of which formulas are made. They are interned, so equal means identical.

This module has the base class, the leaves and the plain operations. `nodes.py` has the kinds that
hold more than their operands. Test `op` to ask what a term does, and its class to read its fields.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar, dataclass_transform

from grammar.diagnostics import Span

Kind = Literal["int", "float", "bool", "tuple"]
BINDERS = ("reduce", "argmax", "sorted")
DATA_SOURCES = frozenset(("load", "lazy", "unknown", "tuple", "argmax", "context"))
_NO_VARIABLES: frozenset[Term] = frozenset()
_Fields = ParamSpec("_Fields")
_Node = TypeVar("_Node", bound="Term")


class Term:
    """Build terms with the constructors of this package, which keep them in normal form."""

    __slots__ = (
        "fields", "serial", "free", "is_data", "is_lazy", "height",
        "span", "range", "skeleton", "opened", "negation", "__weakref__",
    )  # fmt: skip
    op: str
    kind: Kind
    args: tuple[Term, ...]
    fields: tuple[Hashable, ...]  # as given to `node`. Operands, if there are any, come first

    def __post_init__(self) -> None:
        self.serial: int = next(_serials)
        self.span: Span | None = None
        # Caches, which the modules that know how fill in.
        self.range: tuple[int, int] | None = None
        self.skeleton: int | None = None
        self.negation: Term | None = None
        self.opened: tuple[tuple[Term, ...], tuple[Term, ...]] | None = None
        op = self.op
        free, is_data, is_lazy, height = _NO_VARIABLES, op in DATA_SOURCES, op == "lazy", 0
        for arg in self.args:
            if not arg.free <= free:
                free = free | arg.free if free else arg.free
            is_data |= arg.is_data
            is_lazy |= arg.is_lazy
            if arg.height > height:
                height = arg.height
        self.free: frozenset[Term] = frozenset((self,)) if op in ("var", "hole") else free
        self.is_data: bool = is_data  # false: known at compile time for every index
        self.is_lazy: bool = is_lazy
        self.height: int = height  # how deeply binders are nested inside


@dataclass_transform(eq_default=False)
def term_class(cls: type[_Node]) -> type[_Node]:
    return dataclass(eq=False, repr=False, slots=True)(cls)


@term_class
class Const(Term):
    op, args = "const", ()
    kind: Kind
    value: float


@term_class
class Integer(Const):
    value: int


@term_class
class Var(Term):
    """Every integer in [0, extent). A bound one is named by its binder's height, its `level`."""

    op, kind, args = "var", "int", ()
    extent: int
    number: int
    level: int


@term_class
class Symbol(Term):
    """An `unknown` value, or a `hole` in a template."""

    args = ()
    op: str
    kind: Kind
    number: int


@term_class
class Operation(Term):
    """One of `evaluate.OPERATIONS`, `to_float`, or a `tuple` of `monoids.py`.

    Integers are compared by `ge0` (x >= 0), and by `eq0` only where x depends on data.
    `context(c)` is 1, as a factor of a sum that matters only where c holds.
    """

    args: tuple[Term, ...]
    op: str
    kind: Kind


class _Entry(weakref.ref[Term]):
    """A WeakValueDictionary does the same, but costs a tenth of a whole compile."""

    __slots__ = ("key",)
    key: Hashable


def _forget(entry: _Entry) -> None:
    if _interned and _interned.get(entry.key) is entry:  # at exit, the table may be gone
        del _interned[entry.key]


# Neither can be observed: the table holds only live terms, and serials only order them.
_interned: dict[Hashable, Any] = {}
_serials = itertools.count()


def node(cls: Callable[_Fields, _Node], /, *fields: _Fields.args, **_: _Fields.kwargs) -> _Node:
    """The one term `cls(*fields)`, not simplified. Terms are made in no other way."""
    key = (cls, fields)
    entry = _interned.get(key)
    found = None if entry is None else entry()
    if found is None:
        found = cls(*fields, **_)
        found.fields = fields
        entry = _interned[key] = _Entry(found, _forget)
        entry.key = key
    return found


def with_operands(term: Term, args: tuple[Term, ...]) -> Term:
    """`term`'s operation on `args`, not simplified."""
    cls: Callable[..., Term] = type(term)
    return node(cls, args, *term.fields[1:]) if args else term


def integer(value: int) -> Term:
    return node(Integer, "int", int(value))


def real(value: float) -> Term:
    return node(Const, "float", float(value))


def boolean(value: bool) -> Term:
    return node(Const, "bool", bool(value))


def constant(value: Any, kind: Kind) -> Term:
    return real(value) if kind == "float" else boolean(value) if kind == "bool" else integer(value)


TRUE, FALSE, ZERO, ONE = boolean(True), boolean(False), integer(0), integer(1)
REAL_ZERO, REAL_ONE = real(0.0), real(1.0)


def variable(size: int) -> Term:
    """A new variable over [0, size); over one value it is the constant 0."""
    return node(Var, size, next(_serials), 0) if size > 1 else ZERO


def unknown(kind: Kind) -> Term:
    """A new value of which nothing is known."""
    return node(Symbol, "unknown", kind, next(_serials))


def extent(var: Term) -> int:
    return var.extent if isinstance(var, Var) else 1


def is_bound(var: Term) -> bool:
    return isinstance(var, Var) and var.level > 0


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
