"""Reductions other than float sums."""

from __future__ import annotations

import functools

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.elementwise import integers
from lowering.classify.movement.scatters import scatter_sum
from lowering.classify.running import prefix_sum, running
from lowering.classify.summing.pools import max_pool
from lowering.classify.summing.sums import lower_sum
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core import bits
from lowering.formula.core.index import WORD, modulo
from lowering.formula.core.linear import volume
from lowering.formula.core.nodes import Binder
from lowering.formula.core.ranges import EXACT_IN_FLOAT, bounds, within
from lowering.formula.core.rewrite import opened, reduction
from lowering.formula.core.scalar import apply, identity, select
from lowering.formula.core.terms import TRUE, Term, extent, variable
from lowering.formula.indices.tabulate import table_of

_PER_BIT = {"bit_or": "max", "bit_and": "min", "bit_xor": "add"}


def lower_reduction(lowerer: Lowerer, term: Binder) -> Labelled:
    op = term.name
    if term.kind == "float" and op in ("add", "mean"):
        return lower_sum(lowerer, term)
    axes, (guard, body) = opened(term)
    if op in _PER_BIT:
        word = select(guard, body, identity(op, "int"))
        if op != "bit_and" and _are_apart(word, axes):
            return lowerer.value(reduction("add", axes, TRUE, word))
        return lowerer.value(_bit_by_bit(op, axes, word))
    if term.kind == "int" and op == "add":
        if found := prefix_sum(lowerer, axes, guard, body) or scatter_sum(
            lowerer, axes, guard, body
        ):
            return found
        if integers.is_dot_product(term) and within(bounds(term), EXACT_IN_FLOAT):
            return lowerer.layout.cast(integers.dot_product(lowerer, term), "int32")
        if integers.is_dot_product(term) and (
            found := integers.dot_product_by_bytes(lowerer, term)
        ):
            return found
    is_compared = term.kind == "int" and op != "mul"
    value_of = functools.partial(integers.wide, lowerer) if is_compared else lowerer.reframed
    if found := running(lowerer, term, value_of):
        return lowerer.layout.cast(found, "int32") if is_compared else found
    if term.kind == "float" and op in ("max", "min"):
        greatest = body if op == "max" else apply("neg", body)
        if found := max_pool(lowerer, axes, guard, greatest):
            return found if op == "max" else lowerer.layout.apply("NEG", found)
    masked = select(guard, body, identity(op, term.kind))
    if term.kind == "int" and op in ("min", "max"):
        (value,), shift = integers.ordered(lowerer, (masked,))
        return integers.restored(lowerer, lowerer.layout.reduce(op, value, axes), shift)
    return lowerer.layout.reduce(op, lowerer.reframed(masked), axes)


def _are_apart(word: Term, axes: list[Term]) -> bool:
    """Has each point of `axes` bits of its own, as where codes are packed into a word?"""
    if volume(axes) > 32:
        return False
    masks = np.broadcast_to(_possible_bits(word, axes), [*map(extent, axes)]).ravel()
    return bool(masks.sum() == np.bitwise_or.reduce(masks))


def _possible_bits(word: Term, axes: list[Term]) -> np.ndarray:
    def is_known(term: Term) -> bool:
        return not term.is_data and term.free.issubset(axes)

    if is_known(word):
        return table_of(word, axes) % WORD
    if word.op == "select":
        return _possible_bits(word.args[1], axes) | _possible_bits(word.args[2], axes)
    if word.op == "shift_left" and is_known(word.args[1]):
        return (_possible_bits(word.args[0], axes) << table_of(word.args[1], axes) % 32) % WORD
    low, high = bounds(word)
    return np.array((1 << min(high.bit_length() if low >= 0 else 32, 32)) - 1)


def _bit_by_bit(op: str, axes: list[Term], body: Term) -> Term:
    bit = variable(32)
    combined = reduction(_PER_BIT[op], axes, TRUE, bits.field(body, bit, 1))
    return reduction("add", (bit,), TRUE, bits.shift_left(modulo(combined, 2), bit))
