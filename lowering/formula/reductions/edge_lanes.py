"""Unrolled lanes that each keep only the bounds checks that they need, as one formula again.

A generated kernel computes four neighbouring pixels at once. Only the first can reach past the left
edge, and only the last past the right, so the lanes differ, and the output chooses between them:

    y[p, q<4] = select(q >= 1, relu(sum{k} ... + b), relu(sum{k | 4p + k >= 1} ... + b))

The choice sinks through all that the lanes do alike, down to their reductions. `sliding.py` makes
one window of those.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from lowering.formula.core.linear import linear, row_major, volume
from lowering.formula.core.logic import all_of, any_of, equal, without
from lowering.formula.core.nodes import Binder, is_reduction
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import opened, rebuild, reduction
from lowering.formula.core.scalar import branches, identity, is_index_choice, join_all, select
from lowering.formula.core.terms import FALSE, TRUE, Term, by_age, integer, located, variable, walk
from lowering.formula.indices.bounds_checks import as_ranges
from lowering.formula.indices.domain import index_forms, split_guard
from lowering.formula.indices.tabulate import MOST_POINTS, components, decided, table_of
from lowering.formula.reductions.pieces import Piece
from lowering.formula.reductions.rerolling import skeleton
from lowering.formula.reductions.sliding import as_window, is_transposed
from lowering.formula.reductions.summed_lanes import lanes_in_order

_MOST_TERMS, _MOST_CASES, _MOST_PIECES = 4000, 64, 256
_WINDOWS = ("add", "max", "min")
_Cases = Sequence[tuple[Term, Term]]  # guards of which just one holds, each with its term


def with_lanes_rejoined(axes: Sequence[Term], value: Term) -> Term:
    """`value`, over `axes`, with its windows whole. It is `value` itself if none was in pieces."""
    if not value.height or sum(1 for _ in walk(value)) > _MOST_TERMS:
        return value
    rejoiner = _Rejoiner(axes)
    result = rejoiner.single(value, TRUE)
    return result if rejoiner.has_joined else value


class _Rejoiner:
    """Each method takes what is `known` to hold where its result is used."""

    def __init__(self, axes: Sequence[Term]) -> None:
        self._axes, self.has_joined = list(axes), False
        self.single = functools.cache(self._single)
        self._merged = functools.cache(self._merge)

    def _single(self, term: Term, known: Term) -> Term:
        if not term.height or not term.is_data:
            return term
        if is_index_choice(term):
            cases = tuple(_branches(TRUE, term))
            if all(branch.is_data for _, branch in cases) and (found := self._merged(cases, known)):
                return found
            parts = (self.single(branch, all_of(known, guard)) for guard, branch in cases)
            return located(select(self._as_ranges(term.args[0]), *parts), term.span)
        if (op := _window_op(term)) and (found := self._pooled(op, [(TRUE, term)], known)):
            return located(found, term.span)
        if isinstance(term, Binder):
            return term
        return rebuild(term, [self.single(arg, known) for arg in term.args])

    def _as_ranges(self, condition: Term) -> Term:
        """A generator writes `q + r >= 1` for `2q + r >= 1`, which keeps the two axes apart."""
        for variables, tests in components(conjuncts(condition)):
            if len(variables) > 1 and volume(variables) <= MOST_POINTS:
                holds, axes = all_of(*tests), by_age(variables)
                found = as_ranges(table_of(holds, axes), axes, row_major(self._axes))
                condition = all_of(without(condition, holds), found or holds)
                is_odd = any(test.op == "or" or self._is_skewed(test) for test in tests)
                self.has_joined |= is_odd and found not in (None, holds)
        return condition

    def _merge(self, cases: _Cases, known: Term) -> Term | None:
        terms = [term for _, term in cases]
        first = terms[0]
        if len(set(terms)) == 1:
            return self.single(first, known)
        if not any(term.height and term.is_data for term in terms):
            whole = first.is_data and first.kind == "float" and self._pooled("add", cases, known)
            return whole or functools.reduce(
                lambda rest, c: select(c[0], c[1], rest), cases[1:], first
            )
        fills = {term for term in terms if term.op == "const"}
        if len(fills) == 1:  # each lane has its own part of one border
            inner = tuple(case for case in cases if case[1] not in fills)
            inside = self._as_ranges(any_of(*(guard for guard, _ in inner)))
            found = self._merged(inner, all_of(known, inside))
            return found and select(inside, found, fills.pop())
        if op := next(filter(None, map(_window_op, terms)), None):
            return self._pooled(op, cases, known)
        if any(map(is_index_choice, terms)):
            finer = tuple(part for case in cases for part in _branches(*case))
            return self._merged(finer, known) if len(finer) <= _MOST_CASES else None
        if len({(t.op, len(t.args), t.fields[1:]) for t in terms}) > 1 or isinstance(first, Binder):
            return None
        guards, args = [guard for guard, _ in cases], []
        for column in zip(*(term.args for term in terms), strict=True):
            if (arg := self._merged(tuple(zip(guards, column, strict=True)), known)) is None:
                return None
            args.append(arg)
        return rebuild(first, args)

    def _pooled(self, op: str, cases: _Cases, known: Term) -> Term | None:
        """The cases as one tree of `op`. Of several cases, every piece must join its like."""
        groups: dict[int, list[Piece]] = {}
        sums = (part for part in walk(*(term for _, term in cases)) if is_reduction(part, op))
        taps = {skeleton(part.args[1]) for part in sums}
        for guard, term in cases:
            for count, piece in enumerate(_pieces(op, guard, term, taps)):
                if count > _MOST_PIECES or term.kind != "float":
                    return None
                is_nested = piece.axes and piece.body.height
                groups.setdefault(1 if is_nested else skeleton(piece.body), []).append(piece)
        parts, is_changed = [], False
        for group in groups.values():
            if (found := self._window(op, group, known, len(cases) > 1)) is not None:
                parts.append(found)
                is_changed = True
            elif len(cases) > 1:
                return None
            else:
                parts += [self._alone(op, piece, known) for piece in group]
        return join_all(op, parts) if is_changed else None

    def _alone(self, op: str, piece: Piece, known: Term) -> Term:
        if piece.axes:
            inner, outer = split_guard(piece.guard, piece.axes)
            return select(
                outer, reduction(op, piece.axes, inner, piece.body), identity(op, "float")
            )
        value = self.single(piece.body, all_of(known, piece.guard))
        return select(piece.guard, value, identity(op, "float"))

    def _window(self, op: str, group: list[Piece], known: Term, is_total: bool) -> Term | None:
        """If it `is_total`, every lane must have some of it."""
        outputs = frozenset(self._axes)
        tests = [{t for t in conjuncts(piece.guard) if t.free <= outputs} for piece in group]
        shared = all_of(*set.intersection(*tests))
        has_taps = any(piece.axes for piece in group)
        if is_total and decided(shared, Facts().given(known)) is TRUE:
            shared = TRUE
        if shared is not TRUE and is_total or not (has_taps or is_total):
            return None
        if any(piece.body.height for piece in group):
            return None if is_total else self._of_windows(op, group, known)
        if _is_plainly_transposed(group):
            return None
        pieces = [Piece(piece.axes, without(piece.guard, shared), piece.body) for piece in group]
        for lanes in self._lanes(pieces):
            if found := as_window(op, pieces, lanes, all_of(known, shared)):
                self.has_joined |= has_taps
                return select(shared, located(found, group[0].body.span), identity(op, "float"))
        return None

    def _of_windows(self, op: str, group: list[Piece], known: Term) -> Term | None:
        """A reduction over the results of a window, whose lanes are then axes of that reduction."""
        if len(group) == 1:
            axes, guard, body = group[0].axes, group[0].guard, group[0].body
            inner = _Rejoiner([*self._axes, *axes])
            whole: Term | None = inner.single(body, all_of(known, guard))
        elif found := lanes_in_order(op, group):
            axes, guard = (found[0], variable(len(found[1]))), TRUE
            inner = _Rejoiner([*self._axes, *axes])
            cases = ((equal(axes[1], integer(n)), lane) for n, lane in enumerate(found[1]))
            whole = inner._merged(tuple(cases), known)
        else:
            return None
        if whole is None or not inner.has_joined:
            return None
        self.has_joined = True
        return reduction(op, axes, guard, whole)

    def _lanes(self, pieces: list[Piece]) -> Iterator[list[Term]]:
        """The axes along which the pieces are irregular, and then all that their guards test."""
        outputs, odd = frozenset(self._axes), set[Term]()
        tests = [test for piece in pieces for test in conjuncts(piece.guard) if not test.is_data]
        for test in tests:
            is_tabulated = any(part.op in ("table", "div", "or") for part in walk(test))
            if test.free <= outputs or is_tabulated or self._is_skewed(test):
                odd |= test.free
        if len(pieces) > 1:
            for form in index_forms((piece.body for piece in pieces), outputs):
                odd.update(*(atom.free for atom in linear(form)[1] if atom.op != "var"))
        tested = outputs.intersection(frozenset().union(*(test.free for test in tests)))
        odd &= tested
        outer = {a for a, b in zip(self._axes, self._axes[1:], strict=False) if b in odd}
        for chosen in dict.fromkeys((tested & (odd | outer), tested)) if odd else ():
            yield [axis for axis in self._axes if axis in chosen]

    def _is_skewed(self, test: Term) -> bool:
        """Whether it weighs neighbouring axes other than as the digits of one number."""
        own = linear(test.args[0])[1] if test.op == "ge0" else {}
        pairs = zip(self._axes, self._axes[1:], strict=False)
        return any(own[a] != own[b] * volume((b,)) for a, b in pairs if a in own and b in own)


def _is_plainly_transposed(group: Sequence[Piece]) -> bool:
    has_table = any(term.op == "table" for term in walk(group[0].guard, group[0].body))
    return len(group) == 1 and is_transposed(group[0]) and not has_table


def _branches(guard: Term, term: Term) -> _Cases:
    cases = branches(term) if is_index_choice(term) else [(TRUE, term, term)]
    return [(all_of(guard, test), value) for test, value, _ in cases]


def _window_op(term: Term) -> str | None:
    """The operation of a reduction, or of a tree that has such a reduction among its leaves."""
    op = term.name if isinstance(term, Binder) else term.op
    leaves = walk(term, into=lambda part: part.op == op or is_index_choice(part))
    is_window = op in _WINDOWS and term.kind == "float"
    return op if is_window and any(is_reduction(leaf, op) for leaf in leaves) else None


def _pieces(op: str, guard: Term, term: Term, taps: set[int]) -> Iterator[Piece]:
    """An addition stays whole, as `x - base` must, unless it holds a sum or one of the `taps`."""
    if guard is FALSE or term is identity(op, "float"):
        return
    if is_index_choice(term):
        for case in _branches(guard, term):
            yield from _pieces(op, *case, taps)
    elif term.op == op and (op != "add" or term.height or _has_tap(term, taps)):
        for arg in term.args:
            yield from _pieces(op, guard, arg, taps)
    elif is_reduction(term, op):
        axes, (own, body) = opened(term)
        yield Piece(tuple(axes), all_of(guard, own), body)
    else:
        yield Piece((), guard, term)


def _has_tap(addition: Term, taps: set[int]) -> bool:
    leaves = walk(addition, into=lambda part: part.op == "add" or is_index_choice(part))
    return any(leaf.is_data and skeleton(leaf) in taps for leaf in leaves)
