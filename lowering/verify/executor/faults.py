"""The reasons why a value is undefined, and how each is explained to the user."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from grammar.diagnostics import Diagnostic, Span, UndefinedResult
from grammar.frozen import frozen

NOT_FINITE = np.int32(1)
"""The cause of an overflow or a NaN, which only a disturbed run tracks."""


@frozen
class Invocation:
    local: tuple[int, ...]
    workgroup: tuple[int, ...]

    def __str__(self) -> str:
        return f"invocation {_ids(self.local)} of workgroup {_ids(self.workgroup)}"


def _ids(ids: tuple[int, ...]) -> str:
    return str(ids) if ids[2] else str(ids[:2]) if ids[1] else str(ids[0])


@frozen
class OutOfBounds:
    """`count` is None for an array of unknown size. `steered`: the index came from a buffer."""

    span: Span
    name: str
    index: int
    count: int | None
    who: Invocation
    steered: bool

    def _example(self) -> str:
        size = "" if self.count is None else f", which has {self.count} elements"
        return f"{self.who} uses index {self.index} of {self.name}{size}"

    def error(self, output: str) -> UndefinedResult:
        where = "at a negative index" if self.index < 0 else "past the end"
        return UndefinedResult(
            f"a value read out of bounds, {where}, reaches `{output}`: {self._example()}",
            self.span,
            help="guard the access, or check the sizes and the dispatch that were given",
        )

    def warning(self) -> Diagnostic:
        where = "before the start" if self.index < 0 else "past the end"
        return Diagnostic(
            "warning",
            f"stores out of bounds, {where} of {self.name}, are dropped: {self._example()}",
            self.span,
            help="guard the store: on a GPU it may overwrite another element",
        )


@frozen
class Access:
    span: Span
    writes: bool
    who: Invocation

    def __str__(self) -> str:
        return f"{'written' if self.writes else 'read'} by {self.who} (line {self.span.line})"


@frozen
class Race:
    """`barrier` is the call that would order the two accesses, or None across workgroups."""

    name: str
    element: str
    first: Access
    second: Access
    barrier: str | None
    has_other_barrier: bool
    is_one_atomic: bool
    steered: bool

    def error(self, output: str) -> UndefinedResult:
        first, second = self.first, self.second
        if self.is_one_atomic:
            problem = "so what the atomic returns depends on their order"
            advice = "compute each invocation's position without it, for instance by a prefix sum"
        elif first.writes and second.writes:
            problem = "with different values"
            advice = "give each element one writer, or use an atomic"
            if self.barrier and first.span != second.span:
                advice += f", or add the missing `{self.barrier}()` between the two stores"
        elif self.barrier is None:
            problem = "and no barrier can order two workgroups"
            advice = "write to a second buffer, or split the work into two dispatches"
        else:
            problem = f"with no `{self.barrier}()` between them"
            advice = f"a `{self.barrier}()` is missing {self._gap()}"
            if self.has_other_barrier:
                advice += "; the barrier that is there orders another address space"
        label = f"it is {'written' if first.writes else 'read'} here"
        return UndefinedResult(
            f"data race on `{self.name}`: {self.element} is {first} and {second}, {problem}",
            second.span,
            labels=[(first.span, label)] if first.span != second.span else [],
            help=advice + ("" if output == self.name else f" (the result reaches `{output}`)"),
        )

    def _gap(self) -> str:
        after, before = self.first.span.line, self.second.span.line
        if after < before:
            return f"after line {after} and before line {before}"
        if after > before:
            return f"after line {after}, before line {before} runs again"
        steps = ("store", "load") if self.first.writes else ("load", "store")
        return f"between the {steps[0]} and the {steps[1]} of line {after}"


@frozen
class AbsentLane:
    """A subgroup operation asked for the value of an invocation that is not running."""

    span: Span
    who: Invocation
    steered: bool = False

    def error(self, output: str) -> UndefinedResult:
        return UndefinedResult(
            f"an indeterminate value reaches `{output}`: {self.who} reads from an invocation "
            "that is inactive, or outside its subgroup",
            self.span,
            help="if the kernel needs a certain subgroup size, give it with --subgroup-size",
        )


def divergent_barrier(span: Span, who: Invocation) -> UndefinedResult:
    return UndefinedResult(
        f"this barrier is not reached uniformly: {who} skips it while others of its workgroup wait",
        span,
        help="move the barrier out of the branch or loop that depends on the invocation",
    )


Fault = OutOfBounds | Race | AbsentLane


class Faults:
    """Numbers the faults of a run. Each kind at each place keeps its first example."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, np.int32] = {}
        self._faults: dict[int, Fault] = {}

    def number(self, key: Hashable, describe: Callable[[], Fault]) -> np.int32:
        if key not in self._numbers:
            self._numbers[key] = np.int32(NOT_FINITE + 1 + len(self._faults))
            self._faults[int(self._numbers[key])] = describe()
        return self._numbers[key]

    def strays(self) -> frozenset[Span]:
        """Where an index from a buffer was out of range, whatever became of the value."""
        faults = self._faults.values()
        return frozenset(f.span for f in faults if isinstance(f, OutOfBounds) and f.steered)

    def among(self, causes: np.ndarray) -> list[Fault]:
        present = np.bincount(causes).nonzero()[0].tolist()
        return [self._faults[number] for number in present if number in self._faults]
