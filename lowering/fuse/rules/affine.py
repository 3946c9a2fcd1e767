"""Chains of arithmetic with constants, as one multiplication and one addition."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowering.fuse.queries import (
    float_source,
    is_rounded,
    multiplies_exactly,
    split_constant,
)
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule

KINDS = ("ADD", "SUB", "MUL", "DIV", "NEG")
# Scales in this range can be multiplied together, or into weights, far from overflow.
SMALLEST_SCALE, LARGEST_SCALE = 1e-12, 1e12
# Those in this range can change places with a run-time factor, which may itself be tiny or huge.
MILDEST_SCALE = 1e6
# Regrouping a sum costs the rounding of its largest term, which may be this many times its own.
LARGEST_GROWTH = 64.0
# Beside a value that is rounded anyway, a shift up to this may move. It costs 2e-5.
LARGEST_SHIFT = 256.0
# Ops above have been merged already, so a longer chain has nothing more to give.
LONGEST_CHAIN = 4

ONE, ZERO = np.ones(()), np.zeros(())


class Affine(NamedTuple):
    """x * scale + shift, with the constants in float64."""

    x: Tensor
    scale: np.ndarray = ONE
    shift: np.ndarray = ZERO

    @property
    def scales(self) -> bool:
        return bool(np.count_nonzero(self.scale != 1))

    @property
    def shifts(self) -> bool:
        return bool(np.count_nonzero(self.shift))

    @property
    def cost(self) -> int:
        """How many ops it takes. With a scale of -1 it is one SUB."""
        return self.scales + self.shifts if np.count_nonzero(self.scale != -1) else 1


def affine_of(op: Op) -> Affine | None:
    """What a float op with one run-time operand does to it."""
    if op.kind not in KINDS or op.output.dtype != "float32" or op.activation != "NONE":
        return None
    if op.kind == "NEG":
        return Affine(op.operands[0], -ONE)
    if not (split := split_constant(op)):
        return None
    x, constant, is_first = split[0], split[1].astype(np.float64), split[0] is op.operands[0]
    match op.kind:
        case "ADD":
            return Affine(x, shift=constant)
        case "SUB":
            return Affine(x, shift=-constant) if is_first else Affine(x, -ONE, constant)
        case "MUL":
            return Affine(x, constant)
        case _:
            return Affine(x, 1 / constant) if is_first and np.all(constant != 0) else None


def scaling_of(graph: Editor, tensor: Tensor, *, private: bool = True) -> tuple[Tensor, float]:
    """x and s, if `tensor` is x times the number s, in any shape. Else itself and 1."""
    op = float_source(graph, tensor, *KINDS, private=private)
    step = affine_of(op) if op else None
    if not step or step.shifts or step.scale.size != 1:
        return tensor, 1.0
    return step.x, step.scale.item()


def is_moderate(scale: np.ndarray | float) -> bool:
    size = np.abs(scale)
    return bool(((size == 0) | ((size >= SMALLEST_SCALE) & (size <= LARGEST_SCALE))).all())


def is_mild(scale: np.ndarray | float) -> bool:
    size = np.abs(scale)
    return bool(np.all((size == 0) | ((size >= 1 / MILDEST_SCALE) & (size <= MILDEST_SCALE))))


def can_regroup(graph: Editor, first: Affine, then: Affine) -> bool:
    """Whether (x + a) * s + b may be x * s + (a * s + b), at the loss of a few bits at most.

    It may if a * s is not far above b, as in a batch norm. This keeps `(x - origin) * s`,
    `(1 - mask) * -1e9`, and `x + 2**23 - 2**23`, which rounds.
    """
    if not first.shifts or (not then.shifts and multiplies_exactly(then.scale)):
        return True
    moved = first.shift * then.scale
    if not (np.isfinite(moved).all() and np.isfinite(then.shift).all()):
        return False
    if _typical(moved) > LARGEST_GROWTH * _typical(moved + then.shift):
        return False
    largest = np.abs(moved).max()
    if largest <= LARGEST_GROWTH * _typical(then.shift):
        return True
    if graph.promises.quantized:
        return bool(min(largest, np.abs(first.shift).max()) <= LARGEST_SHIFT)
    if largest > LARGEST_GROWTH:
        return False
    if not multiplies_exactly(first.scale) or is_rounded(graph, first.x):
        return True
    known = graph.bounds.of(first.x)
    return known.is_finite and known.low <= 0 < known.high  # a table or integers, with no offset


def _typical(values: np.ndarray) -> float:
    """A size that a few masked elements do not change."""
    sizes = np.abs(values).ravel()
    sizes.sort()
    return float(sizes[(sizes.size - 1) // 2])


def _composed(graph: Editor, first: Affine, then: Affine) -> Affine | None:
    constants = first.scale, first.shift, then.scale, then.shift
    # A constant for each row and one for each column would merge into one for each element.
    if np.broadcast(*constants).size > max(constant.size for constant in constants):
        return None
    if not (is_moderate(first.scale) and is_moderate(then.scale)):
        return None
    if not can_regroup(graph, first, then):
        return None
    return Affine(first.x, first.scale * then.scale, first.shift * then.scale + then.shift)


def _is_shortest(first: Affine, then: Affine) -> bool:
    """Whether one only scales and the other only shifts, so that together they cost two ops."""
    scaling, shifting = (first, then) if first.shift is ZERO else (then, first)
    if scaling.shift is not ZERO or shifting.scale is not ONE or not scaling.scale.size:
        return False
    return abs(scaling.scale.item(0)) not in (0, 1) and shifting.shifts


def apply(graph: Editor, affine: Affine) -> Tensor:
    scale, shift = (np.asarray(part, np.float32) for part in (affine.scale, affine.shift))
    if (scale == -1).all():
        return graph.op("SUB", shift, affine.x)
    x = graph.op("MUL", affine.x, scale) if affine.scales else affine.x
    return graph.op("ADD", x, shift) if affine.shifts else x


@rule("ADD", "SUB", "MUL", "DIV")
def drop_neutral_operand(graph: Editor, op: Op) -> Tensor | None:
    """x + 0 == x - 0 == x * 1 == x / 1 == x"""
    split = split_constant(op)
    if not split or op.activation != "NONE" or op.output.quantization:
        return None
    x, constant = split
    commutes = op.kind in ("ADD", "MUL")
    is_neutral = not np.count_nonzero(constant != (1 if op.kind in ("MUL", "DIV") else 0))
    return x if is_neutral and (commutes or x is op.operands[0]) else None


@rule("NEG", "MUL", "SUB")
def cancel_negations(graph: Editor, op: Op) -> Tensor | None:
    """-(-x) == x, to the last bit."""
    step = affine_of(op)
    if not step or np.count_nonzero(step.scale != -1) or step.shifts:
        return None
    x, scale = scaling_of(graph, step.x)
    return graph.reshape(x, op.output.shape) if scale == -1 else None


@rule("MUL", "SQUARE")
def square_without_abs(graph: Editor, op: Op) -> Tensor | None:
    """|x| * |x| == x * x"""
    size = graph.made_by(op.operands[0], "ABS")
    if not size or len(set(op.operands)) > 1 or op.output.quantization:
        return None
    return graph.remake(op, size.operands * len(op.operands))


@rule(*KINDS)
def merge_affine_chain(graph: Editor, op: Op) -> Tensor | None:
    """((x + a) * b + c) * d == x * (b * d) + (a * b + c) * d, for real numbers."""
    merged, chain = affine_of(op), [op]
    while merged and len(chain) < LONGEST_CHAIN and graph.is_private(merged.x):
        above = graph.producer(merged.x)
        if not above or not (first := affine_of(above)):
            return None
        is_last = not graph.is_private(first.x) or not graph.made_by(first.x, *KINDS)
        if is_last and len(chain) == 1 and _is_shortest(first, merged):
            return None
        merged = _composed(graph, first, merged)
        chain.append(above)
        if merged and merged.cost < len(chain) and not graph.feeds_a_jump(op.output):
            for link in chain:
                graph.credit(link)
            return apply(graph, merged)
    return None


RULES = (drop_neutral_operand, cancel_negations, square_without_abs)
