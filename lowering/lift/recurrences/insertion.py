"""Top-k by insertion: a loop that keeps its k best values in order, with where they came from.

    if (v > a) { b = a; bi = ai; a = v; ai = i; } else if (v > b) { b = v; bi = i; }

The list may be in variables or in a local array, and the turn may be spelled in any way. A turn
that only compares and moves is run for every order that a sorted list and a new value can be in.
If each gives what a stable insertion gives, the loop ends with the k greatest values.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.formula.core.evaluate import Evaluator
from lowering.formula.core.index import lookup
from lowering.formula.core.linear import volume
from lowering.formula.core.logic import all_of, less, negate
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import Facts, bounds
from lowering.formula.core.rewrite import spelled_out, substitute, transform
from lowering.formula.core.scalar import apply, select
from lowering.formula.core.terms import FALSE, TRUE, ZERO, Term, extent, integer, walk
from lowering.formula.reductions import monoids
from lowering.formula.reductions.sorting import Top, only_compares
from lowering.lift.lazy_loads import Lazy, Turn
from lowering.lift.recurrences.slots import Slot, needed_by, reads_in, slots_in

MOST_KEPT = 10  # the number of orders doubles with each
_ORDERINGS = ("max", "min", "and", "or")
_MOST_CELLS = 128
Lists = dict[Slot, np.ndarray]  # [cell, case]


def solve_insertion(slot: Slot, slots: list[Slot], facts: Facts) -> bool:
    if slot.following.op not in ("select", "min", "max"):
        return False
    groups = sorted((g for g in map(needed_by, slots) if slot in g), key=len, reverse=True)
    for group in groups:
        turn = _Turn.of(group)
        for sign in (1, -1) if turn else ():
            if turn and (places := turn.places(sign)) and turn.inserts(sign, places):
                turn.settle(sign, places)
                return True
    return False


class _Turn:
    """`steps` has the next value of each cell. They take in one `sample`, and one `payload`.

    That is in the turns that have `entered`. The others change nothing.
    """

    def __init__(
        self, steps: dict[Slot, list[Term]], entered: Term, sample: Term, payload: Term | None
    ) -> None:
        self._entered = entered
        self._steps, self._sample, self._payload = steps, sample, payload
        self._count = sum(len(cells) for s, cells in steps.items() if s.initial.kind == "float")

    @staticmethod
    def of(group: list[Slot]) -> _Turn | None:
        turn = group[0].turn
        if any(slot.cells is None or slot.cells > _MOST_CELLS for slot in group):
            return None
        steps = {slot: _steps_of(slot) for slot in group}
        kept = sum(len(cells) for slot, cells in steps.items() if slot.initial.kind == "float")
        seeds = {_of_cell(s, s.initial, n) for s, cells in steps.items() for n in range(len(cells))}
        if not 1 < kept <= min(MOST_KEPT, extent(turn.counter)) or not all(steps.values()):
            return None
        if any(seed.op != "const" for seed in seeds) or len({s.kind for s in seeds}) < len(seeds):
            return None
        entered = _entry_tests(steps)
        passed = dict.fromkeys(entered, TRUE) | {negate(test): FALSE for test in entered}
        steps = {s: [transform(step, passed.get) for step in cells] for s, cells in steps.items()}
        fresh: dict[str, Term] = {}

        def is_operand(term: Term) -> bool:
            if slots_in(term, turn):
                return term.op == "lazy"
            return fresh.setdefault(term.kind, term) is term

        terms = [term for cells in steps.values() for term in cells]
        if not all(only_compares(term, is_operand) for term in terms) or "float" not in fresh:
            return None
        # Nothing else may tell one turn from the next, and no test may look at a payload.
        reached = list(walk(*terms, into=lambda t: t.op != "lazy" and t not in fresh.values()))
        cells = {
            read: slot for read, slot in reads_in(monoids.state(*terms), turn).items() if slot.cells
        }
        addresses = [read.args[0] for read in cells]
        if any(
            len(steps[s]) != s.cells and bounds(read.args[0])[1] >= len(steps[s])
            for read, s in cells.items()
        ):
            return None
        tests = [term.args[0] for term in reached if term.op in ("ge0", "eq0")]
        parts = list(walk(*addresses, *tests, into=lambda term: term.kind == "int"))
        if any(part.op == "var" or part.op == "lazy" for part in parts):
            return None
        if any(t.op in ("min", "max") and t.kind == "int" for t in reached if t not in parts):
            return None
        return _Turn(steps, all_of(*entered), fresh["float"], fresh.get("int"))

    def _run(self, lists: Lists, sample: np.ndarray, token: int) -> Lists:
        def read(term: Term, args: Sequence[Any]) -> np.ndarray:
            assert isinstance(term, Lazy) and isinstance(term.source, Slot)
            cells = lists[term.source]
            at = np.clip(args[0], 0, len(cells) - 1) if term.source.cells else 0
            return cells[at, np.arange(len(sample))]

        given: dict[Term, Any] = {var: 0 for slot in self._steps for var in slot.scope}
        given |= {self._sample: sample} | ({self._payload: token} if self._payload else {})
        evaluate = Evaluator(given, read, np.float64)
        return {
            slot: np.stack([np.broadcast_to(evaluate(term), sample.shape) for term in cells])
            for slot, cells in self._steps.items()
        }

    def places(self, sign: int) -> Lists | None:
        """A guess at each cell's place in the list, from k values that each beat the last."""
        lists = {slot: np.zeros((len(cells), 1)) for slot, cells in self._steps.items()}
        for number in range(1, self._count + 1):
            lists = self._run(lists, np.array([float(sign * number)]), number)
        places = {s: self._count - np.abs(cells[:, 0]) for s, cells in lists.items()}
        values = sorted(
            p for s, found in places.items() if s.initial.kind == "float" for p in found
        )
        is_known = all(((found >= 0) & (found < self._count)).all() for found in places.values())
        if not is_known or values != list(range(self._count)):
            return None
        return {slot: found.astype(int) for slot, found in places.items()}

    def inserts(self, sign: int, places: Lists) -> bool:
        count = self._count
        gaps = itertools.product((0, 2), repeat=count - 1)
        rows = [(0, *np.cumsum(each), new) for each in gaps for new in range(-1, 2 * count)]
        values = -np.array(rows, float).T  # the list in falling order, then the new value
        tokens = np.broadcast_to(np.arange(count + 1.0)[:, None], values.shape)
        order = np.argsort(-values, axis=0, kind="stable")

        def laid_out(values: np.ndarray, tokens: np.ndarray) -> Lists:
            return {
                slot: (sign * values if slot.initial.kind == "float" else tokens)[at]
                for slot, at in places.items()
            }

        got = self._run(laid_out(values, tokens), sign * values[-1], count)
        wanted = laid_out(np.take_along_axis(values, order, 0), order)
        return all((got[slot] == wanted[slot]).all() for slot in places)

    def settle(self, sign: int, places: Lists) -> None:
        def signed(value: Term) -> Term:
            return value if sign > 0 else apply("neg", value)

        turn = next(iter(places)).turn
        seeds = {slot.initial.kind: _of_cell(slot, slot.initial, 0) for slot in places}
        top, seed = (
            Top(turn.counter, all_of(turn.guard, self._entered), signed(self._sample), self._count),
            seeds["float"],
        )
        for slot, found in places.items():
            cell = slot.scope[0] if slot.cells else ZERO
            place = lookup(found, cell)
            if slot.initial.kind == "float":
                last = apply("max" if sign > 0 else "min", seed, signed(top.value(place)))
            else:
                assert self._payload
                payload = substitute(self._payload, {turn.counter: top.point(place)})
                last = select(apply("lt", signed(seed), top.value(place)), payload, seeds["int"])
            slot.after = select(less(cell, integer(len(found))), last, slot.initial)


def _unrolled(term: Term, turn: Turn) -> Term:
    """Without the reductions that like tests on the list's cells have been rolled into."""

    def rule(part: Term) -> Term | None:
        if not slots_in(part, turn):
            return part
        if not isinstance(part, Binder) or part.op != "reduce" or part.name not in _ORDERINGS:
            return None
        return part if volume(part.variables) > MOST_KEPT else transform(spelled_out(part), rule)

    return transform(term, rule)


def _entry_tests(steps: dict[Slot, list[Term]]) -> list[Term]:
    """Tests that need no cell of the list, and without which no cell changes, such as a mask."""
    turn, cells = next(iter(steps)).turn, [(s, n) for s in steps for n in range(len(steps[s]))]
    reached = walk(*(steps[s][n] for s, n in cells), into=lambda term: bool(slots_in(term, turn)))

    def is_needed(test: Term) -> bool:
        failed = {test: FALSE, negate(test): TRUE}.get
        return all(transform(steps[s][n], failed) is _of_cell(s, s.term, n) for s, n in cells)

    tests = (term for term in reached if term.kind == "bool" and not slots_in(term, turn))
    return list(filter(is_needed, tests))


def _of_cell(slot: Slot, term: Term, cell: int) -> Term:
    resolver, turn = slot.turn.frozen(), slot.turn
    term = substitute(term, {slot.scope[0]: integer(cell)} if slot.cells else {})
    return resolver(term, resolver.no_facts.given(turn.path, turn.guard))


def _steps_of(slot: Slot) -> list[Term]:
    """The next value of each cell, less the cells at an array's end that the loop leaves alone."""
    steps = [_of_cell(slot, slot.following, cell) for cell in range(slot.cells or 1)]
    while steps and steps[-1] is _of_cell(slot, slot.term, len(steps) - 1):
        steps.pop()
    return [_unrolled(step, slot.turn) for step in steps]
