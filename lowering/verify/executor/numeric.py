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

# Each with the size of result below which WGSL promises an absolute error, not a relative one.
APPROXIMATE: dict[str, tuple[Operation, float]] = {
    "acos": (np.arccos, 1.0),
    "acosh": (np.arccosh, 1.0),
    "asin": (np.arcsin, 1.0),
    "asinh": (np.arcsinh, 1.0),
    "atan": (np.arctan, 0.0),
    "atan2": (np.arctan2, 0.0),
    "atanh": (np.arctanh, 1.0),
    "cos": (np.cos, 1.0),
    "cosh": (np.cosh, 0.0),
    "degrees": (lambda x: x * (180 / math.pi), 0.0),
    "exp": (np.exp, 0.0),
    "exp2": (np.exp2, 0.0),
    "inverseSqrt": (lambda x: 1 / np.sqrt(x), 0.0),
    "log": (np.log, 1.0),
    "log2": (np.log2, 1.0),
    "pow": (np.power, 0.0),
    "radians": (lambda x: x * (math.pi / 180), 0.0),
    "sin": (np.sin, 1.0),
    "sinh": (np.sinh, 1.0),
    "sqrt": (np.sqrt, 0.0),
    "tan": (np.tan, 1.0),
    "tanh": (np.tanh, 1.0),
}


def componentwise(name: str, precision: Precision, scalar: Scalar) -> Operation | None:
    """The function `name` of leaves, if it treats each component on its own."""
    if name in _EXACT:
        return strict(_EXACT[name])
    if name in APPROXIMATE:
        function, near = APPROXIMATE[name]
        return precision.rounded(strict(function), scalar, exact=False, near=near)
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
