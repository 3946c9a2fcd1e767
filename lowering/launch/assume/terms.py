"""What the tracer learns of a kernel: scalar terms, and the places where they matter."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from grammar.frozen import frozen
from grammar.ir import Override, Variable
from grammar.types import Scalar
from grammar.walk import closure

# Bits of `Term.sources`. Each unknown and each buffer has a bit of its own above these.
MOVING = 1
LOADED = 2
VARYING = MOVING | LOADED
FIRST_OWN_BIT = 4


@frozen
class Unknown:
    """An override, the scalar at `offset` of a uniform, or with no offset a buffer's length."""

    owner: Variable | Override
    scalar: Scalar
    offset: int | None = None

    @property
    def is_length(self) -> bool:
        return isinstance(self.owner, Variable) and self.offset is None


@dataclass(slots=True, eq=False)
class Term:
    """A scalar. `sources` has a bit for everything that it depends on.

    - `const`, `unknown`, `load`: `value` is the number, the Unknown, or the buffer's name.
    - `id`: differs between invocations or runs; `value` is an Id.
    - `carried`: a variable that a loop assigns. The first operand is its value before the loop.
      If every turn adds the same amount, the second is that step, and `value` is the loop's
      turn and the step's sign.
    - `same`: its one operand. `pick`: one of its operands after the first, which chooses.
    - `other`: any function of its operands. The rest are WGSL's operators, `min`, `max`, `select`.
    """

    op: str
    scalar: Scalar
    operands: tuple[Term, ...] = ()
    value: Any = None
    sources: int = 0

    @property
    def varies(self) -> bool:
        return bool(self.sources & VARYING)


@frozen
class Id:
    """From 0 to `count` - 1, or without end. Where nothing bounds it, it has `usual` values.

    The smaller its `pace`, the more often it changes as the kernel runs. `axis` is the
    dispatch's axis that it runs along. One that `is_dynamic` is an input of the model.
    """

    count: Term | None
    usual: Term | None
    pace: float
    axis: int | None = None
    is_dynamic: bool = False


Path = tuple[Term, ...]
"""Conditions that all hold where something happens."""


@frozen
class Access:
    """`width` bytes of a storage buffer, from byte `address`."""

    buffer: Variable
    address: Term
    width: int
    is_store: bool
    is_atomic: bool
    path: Path


@dataclass(slots=True)
class Trace:
    """`terms` are in order of creation.

    `tests` are the conditions of branches, and `exits` those that leave a loop or a function.
    `loops` has the path into each loop's body. `counts` must be positive, such as a workgroup size.
    `indices` choose among local values. `results` are the values that are stored in buffers.
    `arithmetic` has each difference, quotient and remainder: they may wrap, or divide by zero.
    """

    terms: list[Term] = field(default_factory=list)
    bits: dict[Unknown | str, int] = field(default_factory=dict)
    accesses: list[Access] = field(default_factory=list)
    tests: list[Term] = field(default_factory=list)
    exits: list[Term] = field(default_factory=list)
    loops: list[Path] = field(default_factory=list)
    counts: list[Term] = field(default_factory=list)
    indices: list[Term] = field(default_factory=list)
    results: list[Term] = field(default_factory=list)
    arithmetic: list[tuple[Term, Path]] = field(default_factory=list)

    def term(self, op: str, scalar: Scalar, *operands: Term, value: Any = None) -> Term:
        term = Term(op, scalar, operands, value)
        if op in ("unknown", "load"):
            term.sources = self.bits.setdefault(value, FIRST_OWN_BIT << len(self.bits))
        term.sources |= {"load": LOADED, "id": MOVING}.get(op, 0)
        self.terms.append(term)
        return term

    def settle(self) -> None:
        """Carry `sources` to every term, around loops too. A load does not pass on its address."""
        changed = True
        while changed:
            changed = False
            for term in self.terms:
                sources = term.sources | (MOVING if term.op == "carried" else 0)
                for operand in () if term.op == "load" else term.operands:
                    sources |= operand.sources
                changed |= sources != term.sources
                term.sources = sources

    def unknowns(self, sources: int = -1) -> list[Unknown]:
        return [key for key, bit in self.bits.items() if bit & sources and isinstance(key, Unknown)]


def plain(term: Term) -> Term:
    while term.op == "same":
        term = term.operands[0]
    return term


def behind(terms: Iterable[Term]) -> set[Term]:
    """`terms` and all that they are made of. A load is not made of its address."""
    return set(closure(terms, lambda term: () if term.op == "load" else term.operands))
