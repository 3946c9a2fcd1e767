"""Loads of memory, and of what a loop carries, stay `Lazy` while the kernel runs on symbols.

A `Resolver` replaces each with the value that was stored. It works last and from the top down, so
that the guards around a load are known, and rule out the stores that it cannot see.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from grammar.ir import Loop
from lowering.formula.budget import Budget
from lowering.formula.core.ranges import Facts
from lowering.formula.core.terms import Kind, Term, node, term_class
from lowering.formula.simplify import Simplifier

Result = TypeVar("Result")


class Source(Protocol):
    def resolve(self, args: Sequence[Term], resolver: Resolver, facts: Facts) -> Term | None:
        """The value, or None if it is to stay lazy for now."""


@term_class
class Lazy(Term):
    """A read of memory, or of a loop-carried value, that has not been resolved yet."""

    op = "lazy"
    args: tuple[Term, ...]
    kind: Kind
    source: Source


def lazy(source: Source, args: Sequence[Term], kind: Kind) -> Term:
    return node(Lazy, tuple(args), kind, source)


@dataclass(eq=False)
class Turn:
    """One run of a loop whose body ran once, for every value of `counter` where `guard` holds."""

    loop: Loop
    counter: Term
    guard: Term
    path: Term
    enclosing: tuple[Turn, ...]
    new_resolver: Callable[[Sequence[Turn]], Resolver]
    is_open: bool = True

    def frozen(self) -> Resolver:
        """A resolver that leaves what this loop carries, and the loops around it, lazy."""
        return self.new_resolver((*self.enclosing, self))


class NoClosedForm(Exception):
    """The lift must start again, and treat `loop` more plainly. `key` names the structure."""

    def __init__(self, loop: Loop, key: str, reason: str) -> None:
        super().__init__(reason)
        self.loop, self.key, self.reason = loop, key, reason


def no_known_reduction(loop: Loop, kind: Kind) -> NoClosedForm:
    reason = "it carries a value from turn to turn that is no known reduction"
    return NoClosedForm(loop, f"loop/{kind}-recurrence", reason)


class Resolver(Simplifier):
    """What `frozen` loops carry stays lazy: their recurrences are being looked at."""

    def __init__(
        self, budget: Budget, frozen: Sequence[Turn] = (), most_points: int = 1 << 12
    ) -> None:
        super().__init__(budget, most_points)
        self.frozen = frozenset(turn.counter for turn in frozen)
        self.is_last_pass = False
        self._kept: dict[Hashable, Any] = {}
        self._active: list[Hashable] = []

    def resolve(self, term: Term, facts: Facts) -> Term:
        assert isinstance(term, Lazy)
        return term.source.resolve(term.args, self, facts) or term

    def shortcut(self, store: Any, reader: Any) -> Term | None:
        """What a read of a store gives, if there is a better way to find it than forwarding."""
        return None

    def is_frozen(self, turn: Turn) -> bool:
        return turn.is_open or turn.counter in self.frozen

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    @contextmanager
    def inside(self, key: Hashable) -> Iterator[bool]:
        """Gives True if `key` is being resolved already, so that it depends on itself."""
        is_cycle = key in self._active
        self._active.append(key)
        try:
            yield is_cycle
        finally:
            self._active.pop()
