"""Element-wise float arithmetic, in the kernel's own order. The optimizer regroups what it may."""

from __future__ import annotations

from lowering.classify.context import Lowerer
from lowering.classify.summing.sums import scaled_pool
from lowering.classify.tensors.labelled import KINDS, Labelled
from lowering.formula.core.scalar import LOG2_OF_E, apply
from lowering.formula.core.terms import REAL_ONE, Term, real


def arithmetic(lowerer: Lowerer, term: Term) -> Labelled:
    if term.op == "add":
        return _sum(lowerer, *term.args)
    operands = term.args
    if term.op in ("mul", "divide"):
        if found := scaled_pool(lowerer, term):
            return found
        if LOG2_OF_E in operands and any(map(lowerer.is_stepped, operands)):
            return _exact_log2(lowerer, *operands)
    if term.op == "mul" and lowerer.is_constant(operands[0]):
        operands = operands[::-1]
    return lowerer.layout.apply(KINDS[term.op], *map(lowerer.value, operands))


def _exact_log2(lowerer: Lowerer, log: Term, scale: Term) -> Labelled:
    """A GPU's log2 is exact at the powers of two, where log(x) / log(2) may fall short."""
    op = lowerer.layout.apply
    near = op("MUL", lowerer.value(log), lowerer.value(scale))
    if log.op != "log":
        return near
    whole = op("ROUND", near)
    is_power = op("EQUAL", op("POW", lowerer.value(real(2)), whole), lowerer.value(log.args[0]))
    return op("SELECT_V2", is_power, whole, near)


def _negated(term: Term) -> Term | None:
    """-term, if that is simpler than `term`."""
    if term.op == "neg":
        return term.args[0]
    if term.op in ("mul", "divide"):
        left, right = term.args
        for operands in ((_negated(left), right), (left, _negated(right))):
            if operands[0] and operands[1]:
                return apply(term.op, operands[0], operands[1])
    return REAL_ONE if term is real(-1) else None


def _sum(lowerer: Lowerer, left: Term, right: Term) -> Labelled:
    for kept, other in ((left, right), (right, left)):
        if not lowerer.is_constant(other) and (subtrahend := _negated(other)) is not None:
            return lowerer.layout.apply("SUB", lowerer.value(kept), lowerer.value(subtrahend))
    if lowerer.is_constant(left):
        left, right = right, left
    return lowerer.layout.apply("ADD", lowerer.value(left), lowerer.value(right))
