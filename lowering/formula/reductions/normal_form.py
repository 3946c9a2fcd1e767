"""The normal form of reductions: flat, over plain boxes, with like pieces merged."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lowering.formula.core.evaluate import fold
from lowering.formula.core.index import multiply
from lowering.formula.core.linear import (
    coefficient_of,
    combine,
    linear,
    minus,
    stride_along,
    volume,
    without_atom,
)
from lowering.formula.core.logic import all_of, in_range
from lowering.formula.core.nodes import is_reduction, loads_of
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import Substitution, substitute
from lowering.formula.core.scalar import apply, identity, join, select
from lowering.formula.core.terms import (
    FALSE,
    REAL_ONE,
    TRUE,
    ZERO,
    Const,
    Integer,
    Kind,
    Term,
    constant,
    extent,
    located,
    variable,
    walk,
)
from lowering.formula.floats.algebra import factors, product, with_factors
from lowering.formula.floats.float_ranges import is_finite
from lowering.formula.indices.bounds_checks import as_bounds_checks
from lowering.formula.indices.counting import interval
from lowering.formula.indices.domain import index_forms, normalize, split_guard
from lowering.formula.indices.tabulate import MOST_POINTS
from lowering.formula.reductions.pieces import Piece, Simplify, Splitter
from lowering.formula.reductions.rerolling import Pattern, pattern_of, roll, skeleton
from lowering.formula.reductions.runs import with_runs_joined
from lowering.formula.reductions.stencils import completed
from lowering.formula.reductions.summands import repeated_differences

_IDEMPOTENT = ("min", "max", "and", "or", "bit_and", "bit_or", "best")
_FEWEST_TERMS_TO_ROLL = 3
_MOST_ROUNDS = 6  # a split and a fusion can undo each other for ever
_MOST_USES_OF_A_PARTIAL = 4
_LONGEST_BAND = 2048  # past it, the whole square of scores costs too much
_MOST_BANDS = 8  # a longer array is read whole only if a window is this part of it


class Normalizer:
    """Brings reductions by `op` to normal form under `facts`. Their operands already have it."""

    def __init__(self, op: str, kind: Kind, simplify: Simplify, facts: Facts) -> None:
        self._op, self._kind, self._simplify, self._facts = op, kind, simplify, facts
        self._splitter = Splitter(op, simplify, facts)

    def reduce(self, axes: Sequence[Term], guard: Term, body: Term) -> Term:
        pieces = self._tidied(self._splitter.split(Piece(tuple(axes), guard, body)))
        return self._whole(self._merged(pieces))

    def regroup(self, tree: Term) -> Term:
        """A tree of `op`, with operands that are one reduction spelled out merged into it."""
        if not self._may_merge(tree):
            return tree
        if self._op == "add" and self._kind == "float":
            self._splitter.whole = repeated_differences(tree)
        pieces = list(self._splitter.split(Piece((), TRUE, tree)))
        merged = self._merged(pieces)
        return self._whole(merged) if len(merged) < len(pieces) else tree

    def _may_merge(self, tree: Term) -> bool:
        votes: Counter[int] = Counter()
        visits: Counter[Term] = Counter()
        stack = [(tree, 1)]
        while stack and len(votes) + len(stack) < 1 << 14:
            term, weight = stack.pop()
            if term.op == self._op or term.op == "lin" and self._op == "add":
                visits[term] += term.is_data
                if visits[term] > _MOST_USES_OF_A_PARTIAL:  # a recurrence: flat, it is exponential
                    return False
                stack += [(arg, weight) for arg in term.args]
            elif is_reduction(term, self._op):
                stack.append((term.args[1], _FEWEST_TERMS_TO_ROLL - 1))
            elif term.op == "select" and any(arg.op == "const" for arg in term.args[1:]):
                stack += [(arg, weight) for arg in term.args[1:]]
            elif term.is_data and self._op == "add" and term.kind == "float":
                _, above, below = factors(term)
                if len(above) == 1 and not below and above[0] is not term:
                    stack.append((above[0], weight))
                else:
                    bare = (f.args[1] if f.op == "select" else f for f in (*above, *below))
                    votes[sum(map(skeleton, bare))] += weight
            elif term.is_data:
                votes[skeleton(term)] += weight
        return max(votes.values(), default=0) >= _FEWEST_TERMS_TO_ROLL

    def _tidied(self, pieces: Iterable[Piece], rounds: int = _MOST_ROUNDS) -> list[Piece]:
        """Better variables let a piece simplify, and that may allow better variables again."""
        tidy: list[Piece] = []
        for piece in pieces:
            before = _anchored(_ascending(piece), self._facts)
            domain = normalize(before.axes, before.guard, (before.body,), self._facts)
            body = substitute(before.body, domain.mapping)
            piece = self._simplified(Piece(domain.axes, domain.guard, body, piece.weight))
            if piece.guard is FALSE:
                continue
            checked = replace(piece, guard=as_bounds_checks(piece.guard, piece.body))
            parts = list(self._splitter.split(checked))
            is_settled = [(part.axes, part.guard) for part in parts] == [(piece.axes, piece.guard)]
            if is_settled and piece.axes != before.axes:
                again = normalize(piece.axes, piece.guard, (parts[0].body,), self._facts)
                is_settled = again.axes == piece.axes
            tidy += (
                map(self._counted, parts)
                if is_settled or not rounds
                else self._tidied(parts, rounds - 1)
            )
        return [piece for piece in tidy if piece.guard is not FALSE]

    def _simplified(self, piece: Piece) -> Piece:
        guard = self._simplify(piece.guard, self._facts)
        if guard is FALSE:
            return replace(piece, guard=FALSE)
        return replace(
            piece, guard=guard, body=self._simplify(piece.body, self._facts.given(guard))
        )

    def _counted(self, piece: Piece) -> Piece:
        """Without the variables that the body ignores, or whose last or first value it takes."""
        op = self._op
        for axis in piece.axes:
            body = piece.body
            slope = coefficient_of(body, axis) if body.kind == "int" and op in ("min", "max") else 0
            rest = without_atom(body, axis) if slope else body
            if axis in rest.free or op not in ("add", *_IDEMPOTENT):
                continue
            if (span := interval(axis, piece.guard)) is None:
                continue
            piece = replace(piece, axes=tuple(other for other in piece.axes if other is not axis))
            if op != "add":
                end = span.last if (slope > 0) == (op == "max") else span.first
                guard = all_of(span.rest, span.is_occupied)
                piece = replace(piece, guard=guard, body=substitute(body, {axis: end}))
            elif isinstance(span.size, Integer):
                piece = replace(piece, guard=span.rest, weight=piece.weight * span.size.value)
            elif body.kind == "int":
                piece = replace(piece, guard=span.rest, body=multiply(body, span.size))
            else:
                times = apply("to_float", span.size)
                guard = span.rest if is_finite(body) else all_of(span.rest, span.is_occupied)
                piece = replace(piece, guard=guard, body=apply("mul", body, times))
        return piece

    def _merged(self, pieces: list[Piece]) -> list[Piece]:
        pieces = _with_ordered_factors(pieces) if self._op == "add" else pieces
        groups: dict[tuple[int, float | None], list[Piece]] = {}
        for piece in with_runs_joined(pieces, self._simplify, self._facts):
            taps, body = _taps_and_body(self._op, piece)
            has_one_weight = taps is REAL_ONE and (piece.axes or self._kind == "int")
            groups.setdefault(
                (skeleton(body), piece.weight if has_one_weight else None), []
            ).append(piece)
        # A peeled term joins the reduction that it came from.
        for (shape, weight), group in list(groups.items()):
            if weight is not None and (loose := groups.get((shape, None))):
                group += [piece for piece in loose if piece.weight == weight and not piece.axes]
                loose[:] = [piece for piece in loose if piece.weight != weight or piece.axes]
        return [piece for group in groups.values() for piece in self._rolled(group)]

    def _rolled(self, group: list[Piece]) -> list[Piece]:
        fewest = 2 if any(piece.axes for piece in group) else _FEWEST_TERMS_TO_ROLL
        if len(group) < fewest and not any(map(_is_irregular, group)):
            return group
        if not group[0].body.is_data and len(group) > 1:
            return [rolled for piece in group for rolled in self._rolled([piece])]
        result: list[Piece] = []
        alike: dict[Term, list[tuple[Piece, Pattern]]] = {}
        for piece in group:
            taps, body = _taps_and_body(self._op, piece)
            pattern = pattern_of(
                piece.axes, piece.guard, (body,), weight=product(piece.weight, (taps,))
            )
            if pattern is None:
                result.append(piece)
            elif pattern.size:
                alike.setdefault(pattern.template, []).append((piece, pattern))
        for members in alike.values():
            members.sort(key=lambda member: -member[1].size)
            pieces, patterns = [m[0] for m in members], [m[1] for m in members]
            if (rolled := self._as_one(pieces, patterns)) is not None:
                result.append(rolled)
            elif len(pieces) == 1:
                result += pieces
            else:
                result += [rolled for piece in pieces for rolled in self._rolled([piece])]
        return result

    def _as_one(self, pieces: list[Piece], patterns: list[Pattern]) -> Piece | None:
        spelled_out = not any(piece.axes for piece in pieces)
        if len(pieces) < (_FEWEST_TERMS_TO_ROLL if spelled_out else 2) and not _is_irregular(
            pieces[0]
        ):
            return None
        rolled = roll(patterns, distinct=self._op in _IDEMPOTENT)
        is_stencil = spelled_out and self._op == "add" and self._kind == "float"
        if is_stencil and not rolled.is_affine and (whole := completed(patterns)):
            rolled = roll([whole])
        if not (rolled.is_affine if spelled_out else rolled.is_regular):
            return None
        body, weight = rolled.terms[0], pieces[0].weight
        if spelled_out and self._op == "add" and body.free.isdisjoint(rolled.axes):
            return None
        if self._kind != "int" and rolled.weight is not product(weight, ()):
            body, weight = located(apply("mul", body, rolled.weight), body.span), 1
        return self._counted(
            self._simplified(Piece(tuple(rolled.axes), rolled.guard, body, weight))
        )

    def _whole(self, pieces: list[Piece]) -> Term:
        op, nothing = self._op, identity(self._op, self._kind)
        terms = []
        for piece in _rejoined(op, pieces):
            inner, outer = split_guard(piece.guard, piece.axes)
            term = replace(piece, axes=_by_stride(piece), guard=inner).term(op)
            if (
                not term.free
                and not term.is_data
                and term.args
                and volume(piece.axes) <= MOST_POINTS
            ):
                term = term if term.kind == "tuple" else constant(fold(term), term.kind)
            terms.append(select(outer, term, nothing))
        terms = [*_strongest(op, self._splitter.seeds), *terms]
        return functools.reduce(
            lambda left, right: located(join(op, left, right), right.span or left.span),
            terms,
            nothing,
        )


def _strongest(op: str, seeds: list[Term]) -> list[Term]:
    """`seeds`, less those that one which always takes part makes idle."""
    sign = 1 if op == "max" else -1

    def strength(seed: Term) -> float:
        return max(sign * x.value for x in walk(seed) if isinstance(x, Const) and x.kind == "float")

    sure = sorted((seed for seed in seeds if seed.op == "const"), key=strength)[-1:]
    others = (seed for seed in dict.fromkeys(seeds) if seed.op != "const")
    return [*sure, *(seed for seed in others if not sure or strength(seed) > strength(sure[0]))]


def _is_irregular(piece: Piece) -> bool:
    """Does a test or an index depend on the reduced variables alone, other than affinely?"""
    axes = frozenset(piece.axes)
    if not axes:
        return False
    if any(not test.is_data and test.free <= axes for test in conjuncts(piece.guard)):
        return True
    return any(
        atom.op not in ("var", "table") and not atom.is_data and atom.free <= axes
        for form in index_forms((piece.guard, piece.body), axes)
        for atom in linear(form)[1]
    )


def _with_ordered_factors(pieces: list[Piece]) -> list[Piece]:
    """Like factors take like places, so that `a * b` and `b * a` share a template."""
    if len(pieces) < 2 or pieces[0].body.kind != "float":
        return pieces
    ranks: dict[int, int] = {}

    @functools.cache
    def ordered(term: Term) -> Term:
        if term.op not in ("mul", "divide"):
            return term
        operands = [ordered(arg) for arg in term.args]
        if term.op == "mul":
            places = {x: ranks.setdefault(skeleton(x), len(ranks)) for x in operands}
            operands.sort(key=places.__getitem__)
        return located(apply(term.op, *operands), term.span)

    return [replace(piece, body=ordered(piece.body)) for piece in pieces]


def _by_stride(piece: Piece) -> tuple[Term, ...]:
    """The axes in an order that does not depend on how the loops were nested."""
    if len(piece.axes) < 2:
        return piece.axes
    forms = index_forms((piece.body,), piece.axes)
    return tuple(
        sorted(piece.axes, key=lambda axis: [-abs(coefficient_of(f, axis)) for f in forms])
    )


def _rejoined(op: str, pieces: list[Piece]) -> list[Piece]:
    """Element-wise bodies over one box are reduced together: sum(x) + sum(y) == sum(x + y)."""
    result: list[Piece] = []
    for piece in pieces:
        last = result[-1] if result else None
        if (
            last
            and piece.body.kind == "float"
            and piece.axes
            and [*map(extent, last.axes)] == [*map(extent, piece.axes)]
        ):
            rename = Substitution(dict(zip(piece.axes, last.axes, strict=True)))
            bodies = [last.body, rename(piece.body)]
            parts = [factor for body in bodies for factor in factors(body)[1]]
            if (
                rename(piece.guard) is last.guard
                and len({part.free for part in parts}) == 1
                and abs(last.weight) == abs(piece.weight)
            ):
                second = bodies[1] if last.weight == piece.weight else apply("neg", bodies[1])
                result[-1] = replace(
                    last, body=located(apply(op, last.body, second), last.body.span)
                )
                continue
        result.append(piece)
    return result


def _ascending(piece: Piece) -> Piece:
    """A loop that walks down through every array is turned round."""
    addresses = [t.args[0] for t in loads_of(piece.body)] if piece.axes else []
    mirror = {}
    for axis in piece.axes:
        slopes = [k for address in addresses if (k := coefficient_of(address, axis))]
        if slopes and max(slopes) < 0:
            mirror[axis] = combine(extent(axis) - 1, ((axis, -1),))
    return replace(
        piece, guard=substitute(piece.guard, mirror), body=substitute(piece.body, mirror)
    )


def _taps_and_body(op: str, piece: Piece) -> tuple[Term, Term]:
    """A sum's factors that are a constant at each point, like a stencil's taps, and the rest."""
    if op != "add" or piece.body.kind != "float":
        return REAL_ONE, piece.body
    coefficient, above, _ = factors(piece.body)
    taps = [f for f in above if f.op == "table" and not f.is_data and f.free.issubset(piece.axes)]
    if not taps:
        return REAL_ONE, piece.body
    rest = with_factors(piece.body, lambda factor: REAL_ONE if factor in taps else factor)
    return product(1, taps), located(product(coefficient, (rest,)), piece.body.span)


def _anchored(piece: Piece, facts: Facts) -> Piece:
    """A run from i to a fixed end, or a band of attention, is counted from the array's start."""
    if len(piece.axes) != 1:
        return piece
    (axis,) = piece.axes
    addresses = [t.args[0] for t in walk(piece.body) if t.op == "load" and axis in t.free]
    for test in (test for test in conjuncts(piece.guard) if test.op == "ge0"):
        coefficients = linear(test.args[0])[1]
        k = coefficients.pop(axis, 0)
        if list(coefficients.values()) != [k] or (start := next(iter(coefficients))).op != "var":
            continue
        if not addresses or any(
            coefficient_of(a, axis) != coefficient_of(a, start) for a in addresses
        ):
            continue
        position = variable(extent(axis) + extent(start) - 1)
        move = Substitution({axis: minus(position, start)})
        low, high = facts.given(move(test)).bounds(move(axis))
        has_fixed_end = low >= 0 or high < extent(axis)
        is_band = any(part.op == "reduce" and axis in part.free for part in walk(piece.body))
        if has_fixed_end or is_band and extent(position) <= _LONGEST_BAND:
            guard = all_of(move(piece.guard), in_range(move(axis), extent(axis)))
            return replace(piece, axes=(position,), guard=guard, body=move(piece.body))
    return _unclipped(piece, addresses, facts) or piece


def _unclipped(piece: Piece, addresses: Sequence[Term], facts: Facts) -> Piece | None:
    """So is a window that is cut off at the array's start, which loops count in different ways.

    One runs from `max(0, position - 11)`, and another from `position - 11`, under a guard.
    """
    (axis,) = piece.axes
    tests = (test.args[0] for test in conjuncts(piece.guard) if test.op == "ge0")
    starts = [minus(form, axis) for form in tests if coefficient_of(form, axis) == 1]
    starts += [x for a in addresses[:1] for x in linear(a)[1] if x.op == "max" and ZERO in x.args]
    for start in (start for start in starts if start.is_data and not start.free):
        back = -sum(linear(x)[0] for x in (start.args if start.op == "max" else [start]))
        if extent(axis) - back not in (0, 1):  # it is one tile of the window
            continue
        rows = facts.bounds(start)[1] + extent(axis)
        if not extent(axis) < rows <= max(_LONGEST_BAND, _MOST_BANDS * extent(axis)):
            continue
        position = variable(rows)
        move = Substitution({axis: minus(position, start)})
        if addresses and all(
            stride_along(a, position) and not a.is_data for a in map(move, addresses)
        ):
            guard = all_of(move(piece.guard), in_range(move(axis), extent(axis)))
            return replace(piece, axes=(position,), guard=guard, body=move(piece.body))
    return None
