"""Joins the pieces in which a kernel computes one product with packed weights.

In: a sum that is linear in its input. Out: one sum of (input) * (constant), for FULLY_CONNECTED.

    sum{b} d[i, b] * sum{k<16} (low[i, b, k] * x[32b + k] + high[i, b, k] * x[32b + k + 16])
      + sum{b} m[i, b] * sum{k<32} x[32b + k]

is first multiplied out into three pieces, each a constant times `x` at some of its elements. The
elements that any piece reads become the columns `c` of the matrix, and the weight in a column is
the sum of those of the pieces that read it:

    sum{c} select(c % 32 < 16, d * low + m, d * high + m) * x[c]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer, data_size
from lowering.classify.packed.decoding import Matrix, can_decode
from lowering.classify.packed.matrices import block_form, with_matrix
from lowering.classify.summing.matmuls import matmul
from lowering.classify.tensors.labelled import Axes, Labelled
from lowering.formula.core.index import floor_divide, lookup, modulo
from lowering.formula.core.linear import linear, row_major, shifted, volume
from lowering.formula.core.logic import all_of, any_of, index_tests, is_zero, without
from lowering.formula.core.nodes import is_reduction, loads_of
from lowering.formula.core.rewrite import Substitution, opened
from lowering.formula.core.scalar import apply, branches, join_all, select
from lowering.formula.core.terms import REAL_ONE, REAL_ZERO, TRUE, ZERO, Term, real
from lowering.formula.floats.algebra import factors, product, with_factors
from lowering.formula.floats.float_ranges import is_finite
from lowering.formula.indices.tabulate import box_of, table_of
from lowering.formula.reductions.rerolling import Pattern, pattern_of, roll, skeleton
from lowering.graph.builder import Builder

_MOST_PIECES = 256
_MOST_INPUTS = 2  # the second may be the sums of the first one's blocks, made by another kernel
_FEWEST_COLUMNS = 16


@frozen
class Piece:
    """The sum of `weight * value` over `axes`, where `guard` holds. Only `value` is an input."""

    value: Term
    weight: Term = REAL_ONE
    axes: tuple[Term, ...] = ()
    guard: Term = TRUE

    @property
    def column_tests(self) -> Term:
        return index_tests(self.guard, self.axes)


@frozen
class _Joined:
    """The sum of `weight * value` over `axes`. The kernel has a term only where `is_read` holds."""

    axes: list[Term]
    value: Term
    weight: Term
    is_read: Term
    has_overlaps: bool  # some column always has the weights of several pieces


class _NotLinear(Exception):
    pass


def joined_product(lowerer: Lowerer, term: Term) -> Labelled | None:
    """None unless `term` holds a product with packed weights that is not one plain sum."""
    is_sum = term.op == "add" or is_reduction(term, "add")
    if not (is_sum and term.height and lowerer.reads_codes(term)) or lowerer.is_constant(term):
        return None
    rows = _rows(lowerer, term)
    pieces, others = _linear_part(lowerer, rows, term)
    if not pieces or len(pieces) == 1 and (term.op == "add" or _is_plain(lowerer, term)):
        return None
    products = _products(lowerer, rows, _with_inputs_alike(lowerer, rows, pieces))
    if products is None or term.op == "add" and len(products) == len(pieces):
        return None
    values = [matmul(lowerer, each.axes, each.value, each.weight) for each in products]
    values += [lowerer.value(addend) for addend in others]
    return functools.reduce(functools.partial(lowerer.layout.apply, "ADD"), values)


def _linear_part(
    lowerer: Lowerer, rows: frozenset[Term], term: Term
) -> tuple[list[Piece], list[Term]]:
    """The pieces of a sum, and its other terms, such as a bias."""
    pieces, others = list[Piece](), list[Term]()
    for addend in sorted(_addends(term), key=lambda addend: rows.isdisjoint(addend.free)):
        try:
            found = _Expansion(lowerer, rows).multiplied_out(addend)
        except _NotLinear:
            found = []
        # One that is the same for every row belongs only if it sums the input, for a zero point.
        if found and rows.isdisjoint(addend.free):
            alike = _with_inputs_alike(lowerer, rows, [*pieces, *found]) if pieces else []
            is_of_input = addend.height and len({skeleton(each.value) for each in alike}) == 1
            found = found if is_of_input else []
        pieces += found
        others += [] if found else [addend]
    return pieces, others


def _addends(term: Term) -> Iterator[Term]:
    """The terms of a sum. Those with no reduction in them stay as the kernel has grouped them."""
    waiting = [term]
    while waiting:
        part = waiting.pop()
        if part.op == "add" and part.height:
            waiting += reversed(part.args)
        else:
            yield part


def _rows(lowerer: Lowerer, term: Term) -> frozenset[Term]:
    """The axes of `term` along which the weights in its sums vary."""
    sums = [addend for addend in _addends(term) if addend.height]
    weights = [load for load in loads_of(*sums) if lowerer.is_constant(load)]
    return term.free & frozenset[Term]().union(*(load.free for load in weights))


def _is_plain(lowerer: Lowerer, term: Term) -> bool:
    """One sum of products, which `sums.py` lowers, and may find to be a convolution."""
    guard, body = opened(term)[1]
    varying = [factor for factor in factors(body)[1] if not lowerer.is_constant(factor)]
    rows = _rows(lowerer, term)
    return not guard.is_data and all(rows.isdisjoint(factor.free) for factor in varying)


class _Expansion:
    """Multiplies a term out, down to the parts that are the same for every row.

    With `wanted`, it goes on into those, down to the parts that have that skeleton.
    """

    def __init__(self, lowerer: Lowerer, rows: frozenset[Term], wanted: int | None = None) -> None:
        self._is_constant, self._rows, self._wanted = lowerer.is_constant, rows, wanted
        self._spare = 16 * _MOST_PIECES

    def multiplied_out(self, term: Term) -> list[Piece]:
        self._spare -= 1
        if term in (REAL_ZERO, ZERO):
            return []
        if self._is_constant(term) or self._spare < 0:
            raise _NotLinear
        value = term if term.kind == "float" else apply("to_float", term)
        if term.op in ("mul", "divide", "neg") and term.kind == "float":
            return self._product_pieces(term)
        if self._is_input(value):
            return [Piece(value)]
        if is_reduction(term, "add"):
            axes, (guard, body) = opened(term, fresh=True)
            return [replace(p, axes=(*axes, *p.axes)) for p in self._guarded(guard, body)]
        match term.op:
            case "add" | "to_float":
                return [piece for operand in term.args for piece in self.multiplied_out(operand)]
            case "select":
                return [p for test, x, _ in branches(term) for p in self._guarded(test, x)]
            case "lin" if not linear(term)[0]:
                parts = linear(term)[1].items()
                return [
                    p for atom, k in parts for p in _weighted(self.multiplied_out(atom), real(k))
                ]
            case "mul":
                return self._product_pieces(
                    apply("mul", *(apply("to_float", x) for x in term.args))
                )
        if self._rows.isdisjoint(term.free):
            return [Piece(value)]
        raise _NotLinear

    def _is_input(self, term: Term) -> bool:
        return self._rows.isdisjoint(term.free) and self._wanted in (None, skeleton(term))

    def _guarded(self, test: Term, term: Term) -> list[Piece]:
        if not self._is_constant(test):
            raise _NotLinear
        return [
            replace(piece, guard=all_of(test, piece.guard)) for piece in self.multiplied_out(term)
        ]

    def _product_pieces(self, term: Term) -> list[Piece]:
        coefficient, above, below = factors(term)

        def is_weight(factor: Term) -> bool:
            """A constant for each column, such as a norm's gain, stays with the input."""
            is_gain = factor.is_data and factor.free and self._rows.isdisjoint(factor.free)
            return self._is_constant(factor) and not is_gain

        def part(kept: Sequence[Term]) -> Term:
            return with_factors(term, lambda factor: factor if factor in kept else REAL_ONE)

        if above == [term] or any(factor.op == "context" for factor in above):
            raise _NotLinear
        weight = product(coefficient, [part([f for f in (*above, *below) if is_weight(f)])])
        rest = [factor for factor in (*above, *below) if not is_weight(factor)]
        if self._is_input(value := part(rest)):
            return [Piece(value, weight)]
        inner = [factor for factor in rest if not self._rows.isdisjoint(factor.free)]
        inner = inner or [max(rest, key=lambda factor: (factor.height, volume(factor.free)))]
        if len(inner) > 1 or inner[0] in below or above.count(inner[0]) > 1:
            raise _NotLinear
        beside = part([factor for factor in rest if factor is not inner[0]])
        pieces = _weighted(self.multiplied_out(inner[0]), weight)
        return [replace(piece, value=apply("mul", piece.value, beside)) for piece in pieces]


def _weighted(pieces: list[Piece], factor: Term) -> list[Piece]:
    return [replace(piece, weight=apply("mul", piece.weight, factor)) for piece in pieces]


def _with_inputs_alike(lowerer: Lowerer, rows: frozenset[Term], pieces: list[Piece]) -> list[Piece]:
    """The sum of a block of the input, which a minimum multiplies, is opened up."""
    wanted = skeleton(min((piece.value for piece in pieces), key=data_size))
    result = []
    for piece in pieces:
        try:
            inner = _Expansion(lowerer, rows, wanted).multiplied_out(piece.value)
        except _NotLinear:
            inner = []
        # A difference of inputs may be exact, where that of their products is not.
        is_total = len({each.weight for each in inner}) == 1
        if not is_total or any(skeleton(each.value) != wanted for each in inner):
            inner = [Piece(piece.value)]
        result += [
            replace(each, axes=(*piece.axes, *each.axes), guard=all_of(piece.guard, each.guard))
            for each in _weighted(inner, piece.weight)
        ]
    return result


def _products(lowerer: Lowerer, rows: frozenset[Term], pieces: list[Piece]) -> list[_Joined] | None:
    """One for each input, if every piece fits."""
    groups: dict[Term, list[tuple[Piece, Pattern]]] = {}
    for piece in pieces[: _MOST_PIECES + 1]:
        pattern = pattern_of(piece.axes, piece.column_tests, (piece.value,))
        if pattern is None or not (piece.weight.free | piece.guard.free) <= rows.union(piece.axes):
            return None
        if pattern.size:
            groups.setdefault(pattern.template, []).append((piece, pattern))
    if len(pieces) > _MOST_PIECES or not 0 < len(groups) <= _MOST_INPUTS:
        return None
    products = [found for group in groups.values() if (found := _as_one_product(group))]
    if len(products) < len(groups) or max(volume(p.axes) for p in products) < _FEWEST_COLUMNS:
        return None
    order = lowerer.layout.in_order(rows)
    return products if all(_is_worthwhile(lowerer, order, each) for each in products) else None


def _is_worthwhile(lowerer: Lowerer, rows: Axes, joined: _Joined) -> bool:
    def ask(term: Term, question: Callable[[Builder, Matrix], bool]) -> bool:
        return can_decode(term) and with_matrix(lowerer, term, rows, tuple(joined.axes), question)

    if joined.has_overlaps and not ask(joined.weight, _has_one_scale):
        return False
    read = select(joined.is_read, REAL_ONE, REAL_ZERO)
    return read is REAL_ONE or is_finite(joined.value) or ask(read, _reads_every_column)


def _has_one_scale(_: Builder, weights: Matrix) -> bool:
    """Two matrices of codes, each with scales of its own, are smaller than their sum."""
    form = block_form(weights, weights.columns)[0]
    has_floats = any(load.kind == "float" for load in loads_of(form.level))
    return form.has_weights_outside_level or not has_floats


def _reads_every_column(_: Builder, read: Matrix) -> bool:
    """An input that every row skips may hold anything, so it must not meet a weight of zero."""
    count = 16
    while len(read.columns) and len(read.rows):
        found = replace(read, rows=read.rows[:count]).values().max(axis=0) > 0
        read, count = replace(read, rows=read.rows[count:], columns=read.columns[~found]), 2 * count
    return not len(read.columns)


def _as_one_product(group: list[tuple[Piece, Pattern]]) -> _Joined | None:
    template = group[0][1].template
    points = np.concatenate([np.stack(pattern.columns, axis=1) for _, pattern in group])
    distinct, places = np.unique(points, axis=0, return_inverse=True)
    whole = Pattern(template, list(distinct.T), {}, np.ones(len(distinct), np.float32))
    rolled = roll([whole], shape=box_of(distinct))
    if not rolled.is_affine or len(distinct) < 2:
        return None
    column, covers = row_major(rolled.axes), np.zeros((len(distinct), len(group)), bool)
    ends, weights, guards = np.cumsum([pattern.size for _, pattern in group]), [], []
    for n, own in enumerate(np.split(places.ravel(), ends[:-1])):
        covers[own, n] = True
        if covers[:, n].sum() < len(own):  # it reads an element twice, as a convolution does
            return None
        piece = group[n][0]
        rename = Substitution(_axes_by_column(piece, own, rolled.axes))
        guards.append(rename(without(piece.guard, piece.column_tests)))
        weights.append(select(guards[-1], rename(piece.weight), REAL_ZERO))
    kinds, kind_of = np.unique(covers, axis=0, return_inverse=True)
    weight, is_read = None, TRUE
    for n, members in enumerate(map(np.flatnonzero, kinds)):
        total = join_all("add", (weights[m] for m in members))
        test = is_zero(lookup((kind_of.ravel() != n).astype(np.int64), column))
        weight = total if weight is None else select(test, total, weight)
        is_read = select(test, any_of(*(guards[m] for m in members)), is_read)
    assert weight is not None
    has_overlaps = bool((covers[:, [guard is TRUE for guard in guards]].sum(axis=1) > 1).any())
    return _Joined(rolled.axes, rolled.terms[0], weight, is_read, has_overlaps)


def _axes_by_column(piece: Piece, own: np.ndarray, axes: Sequence[Term]) -> dict[Term, Term]:
    """The point of `piece` that reads each column. `own` are the columns of its points, in order.

    Digits of the column are tried first: with those, pieces that share a scale still do.
    """
    column = row_major(axes)
    points = np.nonzero(np.atleast_1d(table_of(piece.column_tests, piece.axes)))
    indices = dict(zip(piece.axes, points, strict=False))
    strides = {
        axis: int(own[index > index[0]][0] - own[0])
        for axis, index in indices.items()
        if (index > index[0]).any()
    }
    digits, rest, first = {}, column, int(own[0])
    for axis in sorted(strides, key=strides.__getitem__, reverse=True):
        if (stride := strides[axis]) > 0:
            digits[axis] = shifted(floor_divide(rest, stride), -(first // stride))
            rest, first = modulo(rest, stride), first % stride
    for axis, index in indices.items():
        if axis not in digits or (table_of(digits[axis], axes).ravel()[own] != index).any():
            order = np.argsort(own)
            latest = np.searchsorted(own[order], np.arange(volume(axes)), "right") - 1
            digits[axis] = lookup(index[order][latest.clip(0)], column)
    return digits
