"""Bit operations and WGSL's integer division. A field of a loaded word is a narrower load."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lowering.formula.core.arrays import Cell, Computed
from lowering.formula.core.float_formats import is_half
from lowering.formula.core.index import WORD, floor_divide, in_ring, modulo, wrap
from lowering.formula.core.linear import (
    combine,
    common_divisor,
    data_part,
    linear,
    minus,
    plus,
    scaled,
    shifted,
)
from lowering.formula.core.logic import all_of, at_least_zero, is_zero, negate
from lowering.formula.core.nodes import Field, Lin, Load, Signed
from lowering.formula.core.ranges import Facts, bounds, range_of_bits, within
from lowering.formula.core.scalar import apply, folded, select
from lowering.formula.core.terms import ONE, ZERO, Integer, Operation, Term, integer, located, node

_LOAD_WIDTHS = (1, 2, 4, 8, 16, 32)
_MOST_MASK_RUNS = 8


def load(cell: Cell, address: Term) -> Load:
    return node(Load, (address,), cell.kind, cell)


def read(array: Computed, index: Term) -> Term:
    return load(Cell(array, 32, array.kind), scaled(index, 32))


def _reloaded(word: Load, offset: Term, **changes: Any) -> Term:
    cell = replace(word.cell, **changes)
    return located(load(cell, plus(word.args[0], offset)), word.span)


def field(
    word: Term, offset: Term, width: int, signed: bool = False, facts: Facts | None = None
) -> Term:
    """`width` bits of `word` from bit `offset` on, which all lie in its low 32."""
    word = in_ring(word)
    if width == 32:
        return wrap(word, signed, facts)
    if offset is ZERO and within(bounds(word, facts), range_of_bits(width, signed)):
        return word
    if isinstance(offset, Integer) and isinstance(word, Lin):
        rows = data_part(word)  # as in (108 * token + i) & 3, where they cannot matter
        word = word if common_divisor(rows) % (1 << offset.value + width) else minus(word, rows)
    if isinstance(offset, Integer) and not word.is_data:
        if offset.value + width == 32:
            return floor_divide(wrap(word, signed, facts), 1 << offset.value, facts)
        bias = 1 << width - 1 if signed else 0
        moved = floor_divide(word, 1 << offset.value, facts)
        return shifted(modulo(shifted(moved, bias), 1 << width, facts), -bias)
    found = _field_of_operand(word, offset, width, signed, facts)
    return found or node(Field, (word, offset), width, signed)


def _field_of_operand(
    word: Term, offset: Term, width: int, signed: bool, facts: Facts | None
) -> Term | None:
    end = bounds(offset, facts)[1] + width
    match word.op:
        case "shift_left" if bounds(minus(offset, word.args[1]), facts)[0] >= 0:
            return field(word.args[0], minus(offset, word.args[1]), width, signed, facts)
        case "shift_right" if bounds(word.args[1], facts)[1] + end <= 32:
            return field(word.args[0], plus(offset, word.args[1]), width, signed, facts)
        case "lin" if isinstance(offset, Integer):
            return _field_of_packing(word, offset.value, width, signed, facts)
    if not isinstance(word, Field | Load):
        return None
    cell = word if isinstance(word, Field) else word.cell
    if end > cell.width:
        if not isinstance(offset, Integer) or cell.signed:
            return None
        return field(word, offset, cell.width - offset.value) if offset.value < cell.width else ZERO
    if isinstance(word, Field):
        return field(word.args[0], plus(offset, word.args[1]), width, signed, facts)
    return _field_of_load(word, offset, width, signed)


def _field_of_load(word: Load, offset: Term, width: int, signed: bool) -> Term | None:
    if word.cell.array.limits:
        return None
    if width in _LOAD_WIDTHS and common_divisor(offset) % width == 0:
        return _reloaded(word, offset, width=width, signed=signed)
    inside = modulo(offset, 8)
    if word.cell.width > 8 and isinstance(inside, Integer) and inside.value + width <= 8:
        byte = _reloaded(word, minus(offset, inside), width=8, signed=False)
        return field(byte, inside, width, signed)
    return None


def packed_parts(word: Term) -> list[tuple[int, Term]] | None:
    """(first bit, value) for each part of a sum whose parts share no bit, lowest first."""
    offset, coefficients = linear(word)
    factors = {atom: k % WORD for atom, k in coefficients.items()}
    if offset or any(k & k - 1 or not k for k in factors.values()):
        return None
    parts = sorted(((k.bit_length() - 1, atom) for atom, k in factors.items()), key=lambda p: p[0])
    for (first, atom), (following, _) in zip(parts, parts[1:], strict=False):
        if not within(bounds(atom), range_of_bits(following - first, False)):
            return None
    return parts


def _field_of_packing(
    word: Term, offset: int, width: int, signed: bool, facts: Facts | None
) -> Term | None:
    parts = packed_parts(word)
    if not parts:
        return None
    ends = [first for first, _ in parts[1:]] + [32]
    for (first, atom), end in zip(parts, ends, strict=True):
        if first <= offset and offset + width <= end:
            return field(atom, integer(offset - first), width, signed, facts)
    return ZERO if offset + width <= parts[0][0] else None


def shift_left(word: Term, count: Term) -> Term:
    """`count` is in [0, 32)."""
    if isinstance(count, Integer):
        return in_ring(scaled(word, 1 << count.value % 32))
    return node(Operation, (word, count), "shift_left", "int")


def shift_right(word: Term, count: Term, signed: bool, facts: Facts | None = None) -> Term:
    if isinstance(count, Integer):
        return field(word, integer(count.value % 32), 32 - count.value % 32, signed, facts)
    return node(Signed, (wrap(word, signed, facts), count), "shift_right", signed)


def _runs(mask: int) -> list[tuple[int, int]]:
    """(first bit, length) of each run of ones."""
    starts = [bit for bit in range(32) if (mask & ~(mask << 1)) >> bit & 1]
    ends = [bit + 1 for bit in range(32) if (mask & ~(mask >> 1)) >> bit & 1]
    return [(start, end - start) for start, end in zip(starts, ends, strict=True)]


def _masked(word: Term, mask: int, facts: Facts | None) -> Term | None:
    if mask >> 31 and not word.is_data and mask != WORD - 1:
        cleared = _masked(word, ~mask % WORD, facts)
        return cleared and minus(word, cleared)
    runs = _runs(mask)
    if len(runs) > _MOST_MASK_RUNS:
        return None
    fields = ((field(word, integer(at), size, False, facts), 1 << at) for at, size in runs)
    return combine(0, fields)


def _possible_bits(word: Term, facts: Facts | None) -> int:
    if isinstance(word, Integer):
        return word.value % WORD
    if isinstance(word, Lin) and (parts := packed_parts(word)):
        return sum(_possible_bits(atom, facts) << first for first, atom in parts) % WORD
    low, high = bounds(word, facts)
    reach = min((1 << high.bit_length()) - 1, WORD - 1) if low >= 0 else WORD - 1
    divisor = common_divisor(word)
    return reach & -(divisor & -divisor)


def bitwise(op: str, left: Term, right: Term, facts: Facts | None = None) -> Term:
    """`bit_and`, `bit_or` or `bit_xor`, modulo 2^32."""
    if left.op == "const":
        left, right = right, left
    if not _possible_bits(left, facts) & _possible_bits(right, facts):
        return ZERO if op == "bit_and" else plus(left, right)
    if isinstance(right, Integer) and (op == "bit_and" or not left.is_data):
        common = _masked(left, right.value % WORD, facts)
        if common is not None:
            repeats = {"bit_and": None, "bit_or": -1, "bit_xor": -2}[op]
            return combine(0, ((left, 1), (right, 1), (common, repeats))) if repeats else common
    plain = folded(node(Operation, (in_ring(left), in_ring(right)), op, "int"))
    if op == "bit_or":
        return _unaligned_load(left, right) or _unaligned_load(right, left) or plain
    return plain


def _unaligned_load(low: Term, high: Term) -> Term | None:
    """(w[i] >> s) | (w[i + 1] << (32 - s)) is the word that starts at bit s, for s > 0."""
    if (low.op, high.op) != ("shift_right", "shift_left") or isinstance(low, Signed) and low.signed:
        return None
    (first, count), (second, other_count) = low.args, high.args
    if not (isinstance(first, Load) and isinstance(second, Load) and first.cell == second.cell):
        return None
    if first.cell.width != 32 or minus(second.args[0], first.args[0]) is not integer(32):
        return None
    if common_divisor(plus(count, other_count)) % 32:
        return None
    return select(
        is_zero(count), node(Operation, (first, second), "bit_or", "int"), _reloaded(first, count)
    )


def divide(
    op: str, dividend: Term, divisor: Term, signed: bool, facts: Facts | None = None
) -> Term:
    """The `quotient` or `remainder` of wrapped integers: towards zero, and x / 0 == x."""
    if not isinstance(divisor, Integer):
        return node(Signed, (dividend, divisor), op, signed)
    size = abs(divisor.value)
    if size == 0:
        return dividend if op == "quotient" else ZERO
    quotient = floor_divide(dividend, size, facts)
    if bounds(dividend, facts)[0] < 0:
        inexact = negate(is_zero(modulo(dividend, size, facts), facts))
        negative = negate(at_least_zero(dividend, facts))
        quotient = plus(quotient, select(all_of(negative, inexact), ONE, ZERO))
    if op == "remainder":
        return combine(0, ((dividend, 1), (quotient, -size)))
    return quotient if divisor.value > 0 else scaled(quotient, -1)


def reinterpret(op: str, value: Term) -> Term:
    """`float_bits` or `half_bits` of a float; `from_bits` or `from_half` of an integer."""
    if op == "from_half":
        value = field(value, ZERO, 16)
        if value.op == "half_bits" and is_half(value.args[0]):
            return value.args[0]
    elif op == "half_bits" and value.op == "from_half":
        return value.args[0]
    elif op == "from_bits":
        value = in_ring(value)
        if flip := _sign_flip(value):
            number = reinterpret(op, flip[0])
            return select(is_zero(flip[1]), number, apply("neg", number))
    if (op, value.op) in (("float_bits", "from_bits"), ("from_bits", "float_bits")):
        return value.args[0]
    kind = "float" if op.startswith("from") else "int"
    width = 16 if "half" in op else 32
    if isinstance(value, Load) and value.cell.width == width and not value.cell.array.limits:
        return _reloaded(value, ZERO, kind=kind, signed=kind == "float")
    return folded(node(Operation, (value,), op, "float" if kind == "float" else "int"))


def _sign_flip(word: Term) -> tuple[Term, Term] | None:
    """(x, bit) if `word` is x ^ (bit << 31)."""
    for number, sign in (word.args, word.args[::-1]) if word.op == "bit_xor" else ():
        if sign.is_data and _possible_bits(sign, None) == 1 << 31:
            ((atom, _), *others) = linear(sign)[1].items()
            if not others and not linear(sign)[0]:
                return number, field(atom, ZERO, 1)
    return None


def rounded_to_half(value: Term) -> Term:
    return reinterpret("from_half", reinterpret("half_bits", value))


def as_kind(value: Term, kind: str) -> Term:
    """The same 32 bits."""
    if value.kind == kind:
        return value
    return reinterpret("from_bits" if kind == "float" else "float_bits", value)
