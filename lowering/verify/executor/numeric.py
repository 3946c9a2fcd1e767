"""WGSL's numeric built-in functions (specification section 17.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import and_, or_

import numpy as np

from grammar.types import Scalar
from lowering.verify.executor.arithmetic import Precision, Real
from lowering.verify.executor.values import Leaf, Operation, choose, strict

Leaves = list[Leaf]

_EXACT: dict[str, Operation] = {
    "abs": np.abs,
    "ceil": np.ceil,
    "floor": np.floor,
    "round": np.rint,
    "trunc": np.trunc,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "saturate": lambda x: np.minimum(np.maximum(x, 0), 1),
    "step": lambda edge, x: (edge <= x).astype(x.dtype),
    "ldexp": np.ldexp,
    "quantizeToF16": lambda x: x.astype(np.float16).astype(x.dtype),
}

LARGEST_ANGLE = 2.0**20
ACTIVATION_ERROR = 1e-6
"""A model may use an activation that differs from the kernel's by this much."""


def _absolute(*_: Leaf) -> float:
    return ACTIVATION_ERROR


def _periodic(_: Leaf, angle: Leaf) -> Leaf:
    """Where neighbouring floats are an eighth of a radian apart, the result means nothing."""
    return choose(abs(angle) > LARGEST_ANGLE, np.float64(np.nan), np.float64(ACTIVATION_ERROR))


def _tangent(value: Leaf, angle: Leaf) -> Leaf:
    """A model divides a sine by a cosine, whose error does not shrink as it nears zero."""
    return _periodic(value, angle) * (1 + value * value)


def _exponential(value: Leaf, _: Leaf) -> Leaf:
    """Enough to move a sigmoid's tail, 1 / (1 + value), as far as an activation may be off."""
    return value * np.minimum(2 * ACTIVATION_ERROR * value, 0.9)


# Each with how far it may be off, beyond rounding.
APPROXIMATE: dict[str, tuple[Operation, Operation | None]] = {
    "acos": (np.arccos, _absolute),
    "acosh": (np.arccosh, _absolute),
    "asin": (np.arcsin, _absolute),
    "asinh": (np.arcsinh, _absolute),
    "atan": (np.arctan, None),
    "atan2": (np.arctan2, None),
    "atanh": (np.arctanh, _absolute),
    "cos": (np.cos, _periodic),
    "cosh": (np.cosh, None),
    "degrees": (lambda x: x * (180 / math.pi), None),
    "exp": (np.exp, _exponential),
    "exp2": (np.exp2, _exponential),
    "inverseSqrt": (lambda x: 1 / np.sqrt(x), None),
    "log": (np.log, _absolute),
    "log2": (np.log2, _absolute),
    "pow": (np.power, None),
    "radians": (lambda x: x * (math.pi / 180), None),
    "sin": (np.sin, _periodic),
    "sinh": (np.sinh, _absolute),
    "sqrt": (np.sqrt, None),
    "tan": (np.tan, _tangent),
    "tanh": (np.tanh, _absolute),
}


def componentwise(name: str, precision: Precision, scalar: Scalar) -> Operation | None:
    """The function `name` of leaves, if it treats each component on its own."""
    if name in _EXACT:
        return strict(_EXACT[name])
    if name in APPROXIMATE:
        function, doubt = APPROXIMATE[name]
        return precision.rounded(strict(function), scalar, exact=False, doubt=doubt)
    if name == "select":
        return lambda if_false, if_true, condition: choose(condition, if_true, if_false)
    if name not in _COMPOUND:
        return None
    real, compound = Real(precision, scalar), _COMPOUND[name]
    return lambda *leaves: compound(real, *leaves)


def _smoothstep(real: Real, low: Leaf, high: Leaf, x: Leaf) -> Leaf:
    t = strict(_EXACT["saturate"])(real.div(real.sub(x, low), real.sub(high, low)))
    return real.mul(real.mul(t, t), real.sub(real.number(3), real.mul(real.number(2), t)))


def _mix(real: Real, a: Leaf, b: Leaf, t: Leaf) -> Leaf:
    return real.add(real.mul(a, real.sub(real.number(1), t)), real.mul(b, t))


_COMPOUND: dict[str, Operation] = {
    "fma": lambda real, a, b, c: real.add(real.mul(a, b), c),
    "fract": lambda real, x: real.sub(x, strict(np.floor)(x)),
    "mix": _mix,
    "smoothstep": _smoothstep,
}


def _length(real: Real, x: Leaves) -> Leaves:
    return [real.sqrt(real.dot(x, x)) if len(x) > 1 else strict(np.abs)(x[0])]


def _normalize(real: Real, x: Leaves) -> Leaves:
    (length,) = _length(real, x)
    return [real.div(leaf, length) for leaf in x]


def _cross(real: Real, a: Leaves, b: Leaves) -> Leaves:
    pairs = (1, 2), (2, 0), (0, 1)
    return [real.sub(real.mul(a[i], b[j]), real.mul(a[j], b[i])) for i, j in pairs]


def _determinant(real: Real, matrix: Leaves) -> Leaves:
    """By minors along the first column."""
    size = math.isqrt(len(matrix))
    if size == 1:
        return matrix
    total = real.number(0)
    for row in range(size):
        minor = [leaf for at, leaf in enumerate(matrix[size:]) if at % size != row]
        term = real.mul(matrix[row], _determinant(real, minor)[0])
        total = (real.sub if row % 2 else real.add)(total, term)
    return [total]


def _face_forward(real: Real, normal: Leaves, incident: Leaves, reference: Leaves) -> Leaves:
    facing = real.dot(incident, reference) < 0
    return [choose(facing, leaf, -leaf) for leaf in normal]


def _reflect(real: Real, incident: Leaves, normal: Leaves) -> Leaves:
    twice = real.mul(real.number(2), real.dot(normal, incident))
    return [real.sub(i, real.mul(twice, n)) for i, n in zip(incident, normal, strict=True)]


def _refract(real: Real, incident: Leaves, normal: Leaves, ratio: Leaves) -> Leaves:
    eta, one, cosine = ratio[0], real.number(1), real.dot(normal, incident)
    k = real.sub(one, real.mul(real.mul(eta, eta), real.sub(one, real.mul(cosine, cosine))))
    bend = real.add(real.mul(eta, cosine), real.sqrt(k))
    return [
        choose(k < 0, real.number(0), real.sub(real.mul(eta, i), real.mul(bend, n)))
        for i, n in zip(incident, normal, strict=True)
    ]


def _frexp(_: Real, x: Leaves) -> Leaves:
    def part(which: int) -> Leaves:
        return [strict(lambda value: np.frexp(value)[which])(leaf) for leaf in x]

    return part(0) + part(1)


def _modf(_: Real, x: Leaves) -> Leaves:
    whole = [strict(np.trunc)(leaf) for leaf in x]
    return [a - b for a, b in zip(x, whole, strict=True)] + whole


_WHOLE_VALUE: dict[str, Callable[..., Leaves]] = {
    "cross": _cross,
    "determinant": _determinant,
    "distance": lambda real, a, b: _length(real, list(map(real.sub, a, b))),
    "dot": lambda real, a, b: [real.dot(a, b)],
    "faceForward": _face_forward,
    "frexp": _frexp,
    "length": _length,
    "modf": _modf,
    "normalize": _normalize,
    "reflect": _reflect,
    "refract": _refract,
}


def of_whole_values(name: str, precision: Precision, scalar: Scalar) -> Operation | None:
    """The function `name` from each argument's leaves to the result's, if it mixes components."""
    if name in ("all", "any"):
        return lambda votes: [reduce(and_ if name == "all" else or_, votes)]
    return partial(_WHOLE_VALUE[name], Real(precision, scalar)) if name in _WHOLE_VALUE else None
