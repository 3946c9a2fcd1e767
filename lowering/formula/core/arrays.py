"""The arrays that formulas read and write."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from grammar.diagnostics import Span
from grammar.frozen import frozen
from grammar.types import Scalar
from lowering.formula.core.terms import TRUE, Kind, Term, extent


@dataclass(eq=False)
class Array:
    """Anything that a `load` can read. `limits` is the range promised for its integers."""

    name: str
    span: Span | None
    limits: tuple[int, int] | None = field(default=None, kw_only=True)


@frozen
class Cell:
    """`width` bits of `array`, read as a float or as an integer."""

    array: Array
    width: int
    kind: Kind
    signed: bool = True


@dataclass(eq=False)
class Input(Array):
    """A buffer before the dispatch, or an open parameter. `size` is in bytes, where it is known.

    `row` is the bytes of one element of the WGSL array. `is_finite` is the user's promise that
    all of its floats are finite and of ordinary size.
    """

    scalar: Scalar
    size: int | None
    row: int
    is_finite: bool = False


@dataclass(eq=False)
class Unwritten(Array):
    """The cells of an output that no invocation writes: zero, or kept from `buffer`."""

    buffer: Input


@dataclass(eq=False)
class Computed(Array):
    """An array of `length` 32-bit cells that the model computes.

    It holds an instance for each value of the ids and loop counters in `scope`.
    """

    kind: Kind
    length: int
    scope: tuple[Term, ...] = field(default=(), kw_only=True)


@dataclass(eq=False)
class Mapped(Computed):
    """`value` at every point of `axes`, row by row."""

    axes: tuple[Term, ...]
    value: Term


@dataclass(eq=False)
class Scattered(Computed):
    """`base`, with `value` stored at `address` for each point of `axes` where `guard` holds."""

    base: Mapped
    axes: tuple[Term, ...]
    guard: Term
    address: Term
    value: Term


@dataclass(eq=False)
class State(Computed):
    """A value that `loop` carries: `initial`, then `following` after each turn.

    Inside the loop a load gives the current turn's value; `Final` gives the last.
    """

    loop: Recurrence
    initial: Mapped | None = None
    following: Mapped | None = None


@dataclass(eq=False)
class Final(Computed):
    state: State


@dataclass(eq=False)
class Recurrence:
    """A loop with no closed form. It turns for as long as the scalar `condition` holds.

    The first of `states` counts the turns. `turns` is their number, if no data can change it.
    """

    span: Span
    reason: str
    key: str
    states: list[State] = field(default_factory=list)
    condition: Term | None = None
    turns: int | None = None


@frozen
class Output:
    """The cells of `buffer` from cell `start` on are `value` over `axes`, row by row.

    A cell is `width` bits. It is narrower than the buffer's scalar where the kernel packs values.
    """

    buffer: Input
    start: int
    axes: tuple[Term, ...]
    value: Term
    width: int
    kind: Literal["int", "float"]
    span: Span
    promised: Term = TRUE  # of positions from buffers, which keep its stores inside it

    @property
    def byte_range(self) -> tuple[int, int]:
        end = self.start + math.prod(map(extent, self.axes))
        return self.start * self.width // 8, end * self.width // 8
