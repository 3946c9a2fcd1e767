"""Element-wise float arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowering.classify.activations import Activation, activation_of, operands_of
from lowering.classify.labelled import Labelled
from lowering.classify.sums import scaled_sum
from lowering.formula.algebra import factors, product
from lowering.formula.linear import volume
from lowering.formula.scalar import apply
from lowering.formula.terms import REAL_ONE, Term, located, real

if TYPE_CHECKING:
    from lowering.classify.lowerer import Lowerer

_KINDS = {
    "min": "MINIMUM", "max": "MAXIMUM", "abs": "ABS", "sign": "SIGN", "floor": "FLOOR",
    "ceil": "CEIL", "round": "ROUND", "sqrt": "SQRT", "rsqrt": "RSQRT", "exp": "EXP", "log": "LOG",
    "pow": "POW", "sin": "SIN", "cos": "COS", "tanh": "TANH", "atan2": "ATAN2", "lt": "LESS",
    "le": "LESS_EQUAL", "eq": "EQUAL",
}  # fmt: skip


def arithmetic(lowerer: Lowerer, term: Term) -> Labelled:
    if term.op == "add":
        return _sum(lowerer, *term.args)
    if term.op in ("mul", "divide", "neg"):
        return _product(lowerer, term)
    if term.op in ("floor", "ceil", "round"):
        return lowerer.layout.apply(_KINDS[term.op], _before_rounding(lowerer, term.args[0]))
    return lowerer.layout.apply(_KINDS[term.op], *map(lowerer.value, term.args))


def _before_rounding(lowerer: Lowerer, term: Term) -> Labelled:
    """A division stays one: times the reciprocal, a whole quotient can fall just short."""
    if term.op == "abs":
        return lowerer.layout.apply("ABS", _before_rounding(lowerer, term.args[0]))
    if term.op == "divide":
        return lowerer.layout.apply("DIV", *map(lowerer.value, term.args))
    return lowerer.value(term)


def activate(lowerer: Lowerer, found: Activation) -> Labelled:
    """The activation, without its scale."""
    layout = lowerer.layout
    operand = lowerer.value(found.operand if found.sign > 0 else apply("neg", found.operand))
    if found.kind == "SILU":
        return layout.apply("MUL", operand, layout.apply("LOGISTIC", operand))
    return layout.apply(found.kind, operand, **found.options)


def _negated(term: Term) -> Term | None:
    """-term, if that is simpler than `term`."""
    if term.op == "neg":
        return term.args[0]
    coefficient, above, below = factors(term)
    return product(1, above, below) if coefficient == -1 and term.is_data else None


def _sum(lowerer: Lowerer, left: Term, right: Term) -> Labelled:
    for kept, other in ((left, right), (right, left)):
        if (subtrahend := _negated(other)) is not None and not lowerer.is_constant(other):
            return lowerer.layout.apply("SUB", lowerer.value(kept), lowerer.value(subtrahend))
    if lowerer.is_constant(left):
        left, right = right, left
    return lowerer.layout.apply("ADD", lowerer.value(left), lowerer.value(right))


def _product(lowerer: Lowerer, term: Term) -> Labelled:
    coefficient, above, below = factors(term, functools.partial(_is_scaled_sum, lowerer))
    if len(above) + len(below) > 32:
        kind = {"mul": "MUL", "divide": "DIV", "neg": "NEG"}[term.op]
        return lowerer.layout.apply(kind, *map(lowerer.value, term.args))
    layout = lowerer.layout
    ready: list[Labelled] = []
    for found in _activations_among(above, below):
        ready.append(activate(lowerer, found))
        coefficient *= found.scale
    for root in [divisor for divisor in below if divisor.op == "sqrt"]:
        below.remove(root)
        above.append(located(apply("rsqrt", root.args[0]), root.span))

    # What is known at compile time is one factor, which a sum may take in as a mean's divisor.
    known = product(
        coefficient, [t for t in above if not t.is_data], [t for t in below if not t.is_data]
    )
    above, below = [t for t in above if t.is_data], [t for t in below if t.is_data]
    sums = [t for t in above if t.op == "reduce" and t.attr[0] == "add" and known.free <= t.free]
    if sums and known is not REAL_ONE:
        above.remove(sums[0])
        ready.append(scaled_sum(lowerer, sums[0], known))
        known = REAL_ONE
    multipliers = [
        *ready,
        *map(lowerer.value, above),
        *([] if known is REAL_ONE else [lowerer.value(known)]),
    ]
    divisors = [lowerer.value(t) for t in below]
    if len(multipliers) == 2 and not divisors and known is real(-1):
        return layout.apply("NEG", multipliers[0])
    return _multiplied(lowerer, multipliers, divisors)


def _multiplied(
    lowerer: Lowerer, multipliers: list[Labelled], divisors: list[Labelled]
) -> Labelled:
    """Small factors are combined first, where that makes none of them larger."""
    layout, one = lowerer.layout, lowerer.layout.scalar(1, "float32")
    items = [(value, 1) for value in multipliers] + [(value, -1) for value in divisors]

    def combined(first: tuple[Labelled, int], second: tuple[Labelled, int]) -> tuple[Labelled, int]:
        if first[1] == second[1]:
            return layout.apply("MUL", first[0], second[0]), first[1]
        top, bottom = (first, second) if first[1] > 0 else (second, first)
        return layout.apply("DIV", top[0], bottom[0]), 1

    largest = max(volume(value.axes) for value, _ in items)
    groups: list[tuple[Labelled, int]] = []
    for item in sorted(
        items, key=lambda item: (item[0].is_constant, -volume(item[0].axes), -item[1])
    ):
        hosts = [
            n
            for n, (host, _) in enumerate(groups)
            if set(item[0].axes) <= set(host.axes)
            and (volume(host.axes) < largest or host.is_constant)
        ]
        if hosts:
            groups[hosts[-1]] = combined(groups[hosts[-1]], item)
        else:
            groups.append(item)
    groups.sort(key=lambda item: item[1] < 0)
    return functools.reduce(combined, groups if groups[0][1] > 0 else [(one, 1), *groups])[0]


def _activations_among(above: list[Term], below: list[Term]) -> list[Activation]:
    """Takes the factors of an activation out of a product such as `up * g / (1 + exp(-g))`."""
    found = []
    for factor in [*below, *above]:
        if factor not in above and factor not in below or factor.op in ("load", "reduce"):
            continue
        for tops, bottoms in _parts_with(factor, above, below):
            if (tops, bottoms) != ([factor], []) and (
                known := activation_of(product(1, tops, bottoms))
            ):
                found.append(known)
                for term in tops:
                    above.remove(term)
                for term in bottoms:
                    below.remove(term)
                break
    return found


def _parts_with(
    factor: Term, above: list[Term], below: list[Term]
) -> Iterator[tuple[list[Term], list[Term]]]:
    """The factors that are functions of one operand of `factor`, and then `factor` alone."""
    for operand in operands_of(factor)[:-1]:
        tops, bottoms = ([t for t in side if operand in operands_of(t)] for side in (above, below))
        yield tops, bottoms
        if factor in below:
            yield [], [factor]


def _is_scaled_sum(lowerer: Lowerer, term: Term) -> bool:
    """A matmul times its weights' scales stays together, so that the scales can fold into it."""
    if term.op != "mul":
        return False
    sums, scales = sorted(term.args, key=lowerer.is_constant)
    return sums.op == "reduce" and scales.is_data and lowerer.is_constant(scales)
