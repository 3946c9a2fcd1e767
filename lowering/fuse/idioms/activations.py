"""Activations that are spelled out in arithmetic, in one dispatch or over several.

In goes an element-wise op. Its factors that depend on one tensor alone are read as a formula, a few
values suggest which activation that is, and `enclosure` proves it:

    up * 0.5 * x * (1 + tanh(0.798 * (x + 0.044715 * x³)))   becomes   GELU(x) * up
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from lowering.fuse.idioms.enclosure import JETS, Formula, Step, stays_close
from lowering.fuse.queries import (
    ROUNDING,
    count_readers,
    float_source,
    is_plain_float,
    multiplies_exactly,
    scalar,
    split_constant,
    threshold_of,
)
from lowering.fuse.rules.affine import KINDS, Affine, affine_of, apply, is_mild
from lowering.fuse.rules.clamps import clamp_of
from lowering.graph.ir import Op, Tensor
from lowering.graph.rewriting.editor import Editor, rule
from lowering.graph.table import OPERATIONS, takes

TOLERANCE = 1e-6
# In f16, even the constants of a GELU are right only to this.
HALF_TOLERANCE = 2.0**-11
# How far above an op its formula may start: in ops, and in tensors that all of it depends on.
DEEPEST, MOST_ARGUMENTS = 24, 8
CURVES = frozenset({"EXP", "TANH", "LOGISTIC"})
ARITHMETIC = frozenset({*KINDS, "SQUARE", "POW", "CONSTANT"})
SAMPLES = np.array([8, -7.3, -2.6, -0.7, 0.4, 1.3, 4.6, -np.inf, np.inf], np.float32)
# Below this, each activation that is a product with x is zero.
FLAT_BELOW = -1e4

ACTIVATIONS: tuple[Formula, ...] = (
    *((Step(kind, (0,)),) for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "ABS", "HARD_SWISH")),
    *((Step(kind, (0,)),) for kind in ("LOGISTIC", "TANH", "ELU")),
    *((Step("GELU", (0,), (("approximate", is_tanh),)),) for is_tanh in (True, False)),
    (Step("LOGISTIC", (0,)), Step("MUL", (0, 1))),
)


@rule("DIV")
def recognise_logistic(graph: Editor, op: Op) -> Tensor | None:
    """a / (1 + exp(y)) == a * logistic(-y), and exp(y) / (1 + exp(y)) == logistic(y)"""
    a, total = op.operands[0], float_source(graph, op.operands[1], "ADD", private=True)
    split = split_constant(total) if total and is_plain_float(op) else None
    power = float_source(graph, split[0], "EXP") if split and np.all(split[1] == 1) else None
    if not power or power.output.size != op.output.size:
        return None
    y, is_own = power.operands[0], graph.before_reshapes(a) is power.output
    if count_readers(graph, power.output) > 1 + is_own:
        return None
    graph.credit(power)
    if not is_own:
        source = float_source(graph, y, *KINDS)
        step = affine_of(source) if source else None
        step = None if step and step.shifts and count_readers(graph, y) > 1 else step
        y = apply(graph, Affine(step.x, -step.scale, -step.shift)) if step else graph.op("NEG", y)
    share = graph.reshape(graph.op("LOGISTIC", y), op.output.shape)
    return share if is_own or scalar(a) == 1 else graph.op("MUL", a, share)


@rule("ADD", "SELECT_V2", "MUL")
def recognise_prelu(graph: Editor, op: Op) -> Tensor | None:
    """select(x < 0, a * x, x) == x * select(x < 0, a, 1) == max(x, 0) + a * min(x, 0) == prelu"""
    for side, other in (op.operands[-2:], op.operands[:-3:-1]) if is_plain_float(op) else ():
        inner = float_source(graph, side, "SELECT_V2" if op.kind == "MUL" else "MUL", private=True)
        if not inner or not side.size == other.size == op.output.size:
            continue
        # The slopes are the larger constant, and `rest` is x, its negative part, or 1.
        rest, slopes = sorted(inner.operands[-2:], key=lambda t: (t.data is not None, t.size))
        if slopes.data is None or slopes.size == 1 or not np.isfinite(slopes.data).all():
            continue
        x, source = graph.before_reshapes(other), graph.before_reshapes(rest)
        if op.kind == "MUL":
            fits = scalar(rest) == 1 and _picks_below_zero(graph, inner, slopes, x)
        elif op.kind == "SELECT_V2":
            fits = source is x and _picks_below_zero(graph, op, side, x)
        else:
            x = _clamped(graph, x, 0, math.inf) or op.output
            fits = x is _clamped(graph, source, -math.inf, 0)
        if fits and x.size == side.size and takes("PRELU", inner.output):
            result = graph.op("PRELU", graph.reshape(x, inner.output.shape), slopes)
            return graph.reshape(result, op.output.shape)
    return None


def _picks_below_zero(graph: Editor, select: Op, side: Tensor, x: Tensor) -> bool:
    test, is_first = threshold_of(graph, select.operands[0]), side is select.operands[1]
    if not test or test.limit or graph.before_reshapes(test.x) is not x:
        return False
    return test.at(-1) == is_first != test.at(1)


def _clamped(graph: Editor, tensor: Tensor, low: float, high: float) -> Tensor | None:
    """What `tensor` is a clamp of, to just this interval."""
    clamp = clamp_of(op) if (op := graph.producer(tensor)) else None
    return graph.before_reshapes(clamp[0]) if clamp and clamp[1] == (low, high) else None


@rule(*JETS.keys() & OPERATIONS.keys())
def recognise_activation(graph: Editor, op: Op) -> Tensor | None:
    """A function of one tensor that is proved to be a multiple of an activation."""
    if not is_plain_float(op):
        return None
    coefficient, factors, product = _factors(graph, op)
    arguments: dict[Tensor, list[Tensor]] = {}
    found = (x for factor in factors for x in _arguments(graph, factor, DEEPEST, arguments)[1:])
    for x in dict.fromkeys(found):
        own = [factor for factor in factors if x in arguments[factor]]
        others = [factor for factor in factors if factor not in own]
        formula, ops = _formula(graph, x, own, coefficient)
        if len(ops) + len(product) < 2:
            continue  # nothing is shorter than one op
        match = x.dtype == "float32" and activation_of(formula, _is_half(graph, x, formula))
        if not match or x.shape != op.output.shape:
            continue
        target, scale, needs_floor = match
        needs_floor = needs_floor and graph.promised.of(x).low == -math.inf
        freed = _freed(graph, op, [*product, *ops[::-1]])
        is_shorter = len(target) + len(others) + (scale != 1) + needs_floor < len(freed)
        if not is_shorter or any(part.kind in CURVES and part not in freed for part in ops):
            continue
        if graph.feeds_a_jump(op.output) and not _rounds_alike(target, scale, others):
            continue
        for part in freed:
            graph.credit(part)
        results = [graph.op("MAXIMUM", x, FLAT_BELOW) if needs_floor else x]
        for kind, operands, options in target:
            results.append(graph.op(kind, *(results[n] for n in operands), **dict(options)))
        for other in others:
            results.append(graph.op("MUL", results[-1], other))
        return apply(graph, Affine(results[-1], np.array(scale)))
    return None


def _rounds_alike(target: Formula, scale: float, others: Sequence[Tensor]) -> bool:
    """Whether the last bit is the kernel's. That of a curve is unspecified in any case."""
    return multiplies_exactly(scale) and not others and target[0].kind != "HARD_SWISH"


def _factors(graph: Editor, last: Op) -> tuple[float, list[Tensor], list[Op]]:
    """The result of `last` as a number times tensors, and the ops that multiply them."""
    coefficient, factors, pending = 1.0, [], [last.output]
    ops: list[Op] = []
    for tensor in pending:  # grows as products are taken apart
        op = graph.made_by(tensor, "MUL", "DIV", "NEG")
        is_inner = op is last or (graph.is_private(tensor) and len(ops) < MOST_ARGUMENTS)
        step = affine_of(op) if op and is_inner else None
        if op and step and step.scale.size == 1 and is_mild(step.scale):
            coefficient *= step.scale.item()
            pending.append(step.x)
            ops.append(op)
        elif op and is_inner and op.kind == "MUL" and is_plain_float(op):
            pending.extend(op.operands)
            ops.append(op)
        else:
            factors.append(tensor)
    return coefficient, factors, ops


def _arguments(
    graph: Editor, tensor: Tensor, depth: int, known: dict[Tensor, list[Tensor]]
) -> list[Tensor]:
    """The tensors of which alone `tensor` is a formula (its dominators), from itself upward."""
    if tensor not in known:
        op = graph.producer(tensor)
        operands = [t for t in op.operands if scalar(t) is None] if op and _is_step(op) else []
        chains = []
        for operand in operands if depth else ():
            chains.append(_arguments(graph, operand, depth - 1, known))
            if len(set(operands)) > 1 and all(map(graph.is_private, chains[-1])):
                chains = []  # two ways can only part at a tensor with several readers
                break
        shared = (x for x in chains[0] if all(x in chain for chain in chains)) if chains else ()
        known[tensor] = [tensor, *shared][:MOST_ARGUMENTS]
    return known[tensor]


def _is_step(op: Op) -> bool:
    is_real = all(tensor.dtype in ("float32", "bool") for tensor in (*op.operands, op.output))
    is_test = op.kind == "CAST" and op.output.dtype == "bool"
    return op.kind in JETS and is_real and not is_test and op.activation == "NONE"


def _formula(
    graph: Editor, x: Tensor, factors: Sequence[Tensor], coefficient: float
) -> tuple[Formula, list[Op]]:
    """The product of `factors` as a formula of x, and the ops that compute them, in order."""
    steps, ops, positions = [_constant(coefficient)], [], {x: 0}

    def position(tensor: Tensor) -> int:
        if tensor not in positions:
            if op := graph.producer(tensor):
                operands = tuple(map(position, op.operands))
                steps.append(Step(op.kind, operands, tuple(op.options.items())))
                ops.append(op)
            else:
                steps.append(_constant(scalar(tensor) or 0))
            positions[tensor] = len(steps)
        return positions[tensor]

    product = 1
    for factor in factors:
        steps.append(Step("MUL", (product, position(factor))))
        product = len(steps)
    return tuple(steps), ops


def _constant(value: float) -> Step:
    return Step("CONSTANT", (), (("value", value),))


def _constants(formula: Formula) -> list[float]:
    return [step.options[0][1] for step in formula if step.kind == "CONSTANT"]


def _freed(graph: Editor, last: Op, ops: Sequence[Op]) -> dict[Op, None]:
    """Those of `ops`, which has readers first, that serve nothing but `last`."""
    freed = {last: None}
    for op in ops:
        if not graph.is_output(op.output) and freed.keys() >= set(graph.readers(op.output)):
            freed[op] = None
    return freed


def _is_half(graph: Editor, x: Tensor, formula: Formula) -> bool:
    cast = graph.made_by(graph.before_reshapes(x), "CAST")
    if not cast or cast.operands[0].dtype != "float16":
        return False
    with np.errstate(over="ignore"):
        return all(float(np.float16(value)) == value for value in _constants(formula))


def activation_of(formula: Formula, is_half: bool) -> tuple[Formula, float, bool] | None:
    """The activation, its factor, and whether only the formula gives a number at minus infinity."""
    if all(step.kind in ARITHMETIC for step in formula):
        return None
    got = _sampled(formula)
    for target in _candidates(got):
        tolerance = _tolerance(target[0].kind, is_half)
        wanted = _sampled(target)
        scale = float(got[0] / wanted[0])
        scale = 1.0 if abs(scale - 1) <= tolerance else scale
        is_near = np.isclose(got, scale * wanted, 1e-5, (tolerance + 1e-5) * abs(scale))
        is_near[-2:] |= np.isnan(got[-2:])
        needs_floor = bool(got[-2] == 0 and np.isnan(wanted[-2]))
        is_near[-2] |= needs_floor
        if is_near.all() and is_activation(formula, target, scale, tolerance):
            return target, scale, needs_floor
    return None


def _candidates(got: np.ndarray) -> Iterator[Formula]:
    if np.isfinite(got[:-2]).all() and got[0] and is_mild(got[0]):
        yield from ACTIVATIONS
        alpha = float(np.float32(got[1] / SAMPLES[1] * SAMPLES[0] / got[0]))
        if 0 < alpha < 1:
            yield (Step("LEAKY_RELU", (0,), (("alpha", alpha),)),)


def _tolerance(kind: str, is_half: bool) -> float:
    if kind == "GELU" and is_half:
        return HALF_TOLERANCE
    return ROUNDING if "RELU" in kind else TOLERANCE


@lru_cache(maxsize=1024)
def _sampled(formula: Formula) -> np.ndarray:
    """Its values as float32 computes them."""
    values = [SAMPLES]
    with np.errstate(all="ignore"):
        for kind, operands, options in formula:
            if kind == "CONSTANT":
                values.append(np.array(options[0][1], np.float32))
            elif kind == "CAST":
                values.append(values[operands[0]].astype(np.float32))
            else:
                op = Op(kind, (), (), dict(options))
                values.append(OPERATIONS[kind].reference(op, *(values[n] for n in operands)))
    return values[-1].astype(np.float64)


@lru_cache(maxsize=256)
def is_activation(formula: Formula, target: Formula, scale: float, tolerance: float) -> bool:
    """Whether formula / scale is `target` everywhere, to a tolerance relative to its own size.

    So a clamp or an epsilon that keeps a sigmoid from zero, for the sake of a logarithm, stays.
    """
    kind, count = target[0].kind, len(formula)
    # These pass through or near zero by cancellation, so their error is relative to x.
    reach = float(kind in ("GELU", "HARD_SWISH"))
    # float64 leaves this much of a difference such as exp(x) - 1, where it should leave nothing.
    is_smooth = all(step.kind in ARITHMETIC | CURVES for step in formula)
    has_epsilon = not all(map(is_mild, _constants(formula)))
    cancels = not has_epsilon and (kind in ("TANH", "ELU") or (kind == "LOGISTIC" and is_smooth))
    noise = 1e-14 if cancels else 1e-38 * (kind == "LOGISTIC")
    return stays_close(
        (*formula, _constant(1 / scale), Step("MUL", (count, count + 1))),
        target,
        lambda x, y: tolerance * np.maximum(y, np.minimum(x, reach)) + noise,
    )


RULES = (recognise_logistic, recognise_prelu, recognise_activation)
