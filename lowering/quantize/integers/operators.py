"""How each operation behaves on integers: TFLite's quantization rules, as tables."""

from __future__ import annotations

from lowering.graph.arrays import is_per_channel
from lowering.graph.ir import Op, Tensor
from lowering.graph.kinds import (
    ARG_REDUCTIONS,
    COMPARISONS,
    MOVES,
    WEIGHTED,
    bias_position,
    having,
)
from lowering.graph.traits import Trait
from lowering.quantize.grid import Grid, is_real

# Each result is one of the operands' values, so they share a grid, and saturate alike.
SELECTING = frozenset((*MOVES, *having(Trait.PICKS))).difference(having(Trait.FLOAT_ONLY))
SHARING = SELECTING.union(having(Trait.SHARES_SCALE))
CONVERSIONS = frozenset(having(Trait.CONVERSION))
# The result may be on any grid.
RESCALING = frozenset(having(Trait.RESCALES))
FIXED_GRIDS = {
    "SOFTMAX": {"int8": Grid("int8", 1 / 256, -128), "int16": Grid("int16", 1 / 32768)},
    "LOGISTIC": {"int8": Grid("int8", 1 / 256, -128), "int16": Grid("int16", 1 / 32768)},
    "TANH": {"int8": Grid("int8", 1 / 128), "int16": Grid("int16", 1 / 32768)},
}

INTEGER_KINDS = frozenset(
    [*SHARING, *RESCALING, *COMPARISONS, *ARG_REDUCTIONS, *CONVERSIONS, *FIXED_GRIDS, *WEIGHTED]
)


def bias_of(op: Op) -> Tensor | None:
    position = bias_position(op)
    return op.inputs[position] if position < len(op.inputs) else None


def real_operands(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.operands if is_real(tensor)]


def touches_reals(op: Op) -> bool:
    return bool(real_operands(op)) or any(is_real(tensor) for tensor in op.outputs)


def why_float(op: Op) -> str | None:
    """Why an op on real values cannot run on integers, after every rewrite was tried."""
    if op.kind == "DIV":
        return "its divisor reaches zero or changes sign in the calibration samples"
    if op.kind not in INTEGER_KINDS:
        return "TFLite has no integer kernel for it"
    if op.kind == "CAST" and not is_real(op.output):
        return "its exact integer result needs the exact value"
    if op.kind in CONVERSIONS and any(map(is_per_channel, (op.operands[0], op.output))):
        return "it has a scale for each channel, which only weights may have"
    return None
