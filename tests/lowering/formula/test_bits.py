"""Bit operations agree with Python's integers modulo 2^32."""

import operator

import numpy as np

from grammar.types import U32
from lowering.formula.core import bits
from lowering.formula.core.arrays import Cell, Input
from lowering.formula.core.index import wrap
from lowering.formula.core.linear import plus, scaled
from lowering.formula.core.terms import integer, variable
from tests.support.terms import Known, for_seeds, low_bits

BITWISE = {"bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor}
MASKS = [1, 3, 6, 0xF, 0xF0, 0xFF, 0xFF00, 0x0F0F0F0F, 2**31, 2**32 - 8, 2**32 - 1]


def word(draw, depth):
    """Its term equals its values modulo 2^32."""
    if depth == 0:
        term, values = draw.integer(draw.random.randint(0, 1))
        factor = draw.random.choice([1, 1, 16, 0x01030507])
        return Known(scaled(term, factor), values * factor % 2**32)
    a, signed = word(draw, depth - 1), draw.random.random() < 0.5
    count = draw.random.choice([draw.constant(draw.random.randrange(24)), draw.variables[0]])
    match draw.random.choice(["<<", ">>", "field", "mask", "bitwise"]):
        case "<<":
            term, values = bits.shift_left(a.term, count.term), a.values << count.values
        case ">>":
            term = bits.shift_right(a.term, count.term, signed)
            values = low_bits(a.values, 32, signed) >> count.values
        case "field":
            width = draw.random.choice([1, 4, 5, 8])
            term = bits.field(a.term, count.term, width, signed)
            values = low_bits(a.values >> count.values, width, signed)
        case kind:
            b = (
                draw.constant(draw.random.choice(MASKS))
                if kind == "mask"
                else word(draw, depth - 1)
            )
            name = draw.random.choice(list(BITWISE))
            term, values = bits.bitwise(name, a.term, b.term), BITWISE[name](a.values, b.values)
    return Known(term, values % 2**32)


@for_seeds(600)
def test_shifts_fields_and_masks(draw):
    term, values = word(draw, draw.random.randint(1, 3))
    draw.check(wrap(term, False), values)


@for_seeds(300)
def test_division_is_towards_zero_and_by_zero_changes_nothing(draw):
    a = draw.integer(1)
    b = draw.random.choice([draw.constant(draw.random.randint(-8, 8)), draw.affine()])
    divisors = np.where(b.values == 0, 1, b.values)
    quotients = np.trunc(a.values.astype(float) / divisors.astype(float)).astype(int)
    draw.check(bits.divide("quotient", a.term, b.term, True), quotients)
    draw.check(bits.divide("remainder", a.term, b.term, True), a.values - quotients * divisors)


def test_every_spelling_of_a_signed_byte_is_one_narrow_load():
    weights, address = Input("w", None, U32, None, 4), scaled(variable(6), 32)
    packed = bits.load(Cell(weights, 32, "int", False), address)
    expected = bits.load(Cell(weights, 8, "int", True), plus(address, integer(8)))
    assert bits.field(packed, integer(8), 8, signed=True) is expected
    assert bits.shift_right(bits.shift_left(packed, integer(16)), integer(24), True) is expected
    masked = bits.bitwise("bit_and", bits.shift_right(packed, integer(8), False), integer(255))
    assert masked is not expected
    assert bits.field(masked, integer(0), 8, signed=True) is expected
