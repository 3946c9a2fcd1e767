"""The fields of uniforms: constants where they have a value, and model inputs where not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from grammar import types
from grammar.types import Scalar, size_of
from lowering.formula.core import bits
from lowering.formula.core.arrays import Cell, Input
from lowering.formula.core.index import in_ring, lookup
from lowering.formula.core.linear import exact_quotient, linear, shifted
from lowering.formula.core.ranges import bounds, within
from lowering.formula.core.terms import ZERO, Term, constant, integer
from lowering.launch.step import Parameter
from lowering.lift.machine.values import as_term, element, kind_of


def open_input(parameter: Parameter, is_finite: bool) -> Input | None:
    if parameter.values is not None:
        return None
    size = size_of(parameter.scalar) * len(parameter.offsets)
    limits = None if parameter.maximum is None else (0, parameter.maximum)
    span = parameter.variable.span
    return Input(parameter.name, span, parameter.scalar, size, size, is_finite, limits=limits)


def uniform_value(
    fields: Sequence[tuple[Parameter, Input | None]], offset: Term, scalar: Scalar
) -> Term:
    """A scalar of a uniform, at a byte offset that may depend on indices."""
    low, high = bounds(offset)
    start, coefficients = linear(offset)
    stride = max(size_of(scalar), math.gcd(*coefficients.values()))
    found = {
        at: _parameter_value(parameter, array, number)
        for parameter, array in fields
        for number, at in enumerate(parameter.offsets)
        if low <= at <= high and (at - start) % stride == 0 and parameter.scalar == scalar
    }
    if not found:
        return constant(0, kind_of(scalar))
    first = min(found)
    cases = tuple(found.get(at, found[first]) for at in range(first, max(found) + 1, stride))
    return as_term(element(cases, exact_quotient(shifted(offset, -first), stride) or ZERO))


def _parameter_value(parameter: Parameter, array: Input | None, number: int) -> Term:
    scalar, width = parameter.scalar, 8 * size_of(parameter.scalar)
    if array is not None:
        return bits.load(
            Cell(array, width, kind_of(scalar), scalar != types.U32), integer(number * width)
        )
    assert parameter.values is not None
    value = parameter.values[number]
    if scalar.is_float:
        return constant((np.float16 if width == 16 else np.float32)(value), "float")
    return in_ring(integer(int(value)))


def table_value(table: bytes, offset: Term, scalar: Scalar) -> Term | None:
    """An integer of a constant buffer, if `offset` needs no data and stays inside it."""
    words = np.frombuffer(table, "<u4" if scalar == types.U32 else "<i4", len(table) // 4)
    index = None if scalar.is_float or offset.is_data else exact_quotient(offset, 4)
    if index is None or not within(bounds(index), (0, len(words) - 1)):
        return None
    return in_ring(lookup(words, index))
