"""Writes a norm as one STABLEHLO_COMPOSITE, for a device that has a kernel of that name.

    x * rsqrt(mean(x²) + ε) * gain           odml.rms_norm(x, gain)
    the same of x - mean(x), plus a bias     odml.group_norm(x, gain, bias)

A layer norm is a group norm of one group. Each composite carries its decomposition, which is what
every other runtime runs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.rewriting.norms import averaged, norm_of

COMPOSITE = "STABLEHLO_COMPOSITE"
RMS_NORM, GROUP_NORM = "odml.rms_norm", "odml.group_norm"


def join_norm(out: Builder, op: Op) -> Tensor | None:
    """The product of x and the inverse root of its mean square is a norm with a gain of 1."""
    found = norm_of(out, op) if op.kind == "MUL" and op.activation == "NONE" else None
    if not found or found.reduction.kind != "MEAN" or found.factor != 1 or not found.epsilon:
        return None
    x, axes, epsilon = out.reshape(found.x, found.shape), found.axes, found.epsilon
    centring = out.made_by(x, "SUB") if out.plain_source(x, "SUB") else None
    is_centred = centring and averaged(out, centring.operands[1], centring.operands[0]) == axes
    source = centring.operands[0] if centring and is_centred else x
    if axes == list(range(axes[0], x.rank)):
        groups, shape = 1, (1, 1, math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[0] :]))
    elif is_centred and axes[0] <= 1 and axes == [*range(axes[0], x.rank - 2), x.rank - 1]:
        batch, groups, depth = x.shape[0] if axes[0] else 1, x.shape[-2], math.prod(x.shape[-2:])
        shape = (batch, 1, x.size // batch // depth, depth)
        if groups == 1:  # would mean a layer norm
            return None
    else:
        return None
    ones = np.ones(shape[-1], np.float32)
    attributes = {"epsilon": epsilon} | ({"num_groups": groups} if is_centred else {})
    parameters = [ones, 0 * ones] if is_centred else [ones]
    return norm(out, out.reshape(source, shape), parameters, attributes)


def absorb_gain_or_bias(out: Builder, op: Op) -> Tensor | None:
    """A constant with a value for each channel moves into the norm before it."""
    is_affine = op.kind in ("MUL", "ADD") and op.activation == "NONE"
    for y, constant in (op.operands, op.operands[::-1]) if is_affine else ():
        inner = out.plain_source(y, COMPOSITE)
        if inner is None or constant.data is None or y.size != op.output.size:
            continue
        x, *parameters = inner.operands
        rows = np.broadcast_to(constant.data, op.output.shape).reshape(-1, x.shape[-1])
        position = 0 if op.kind == "MUL" else 1
        values = [np.asarray(each.data) for each in parameters]
        is_free = all(np.all(each == (n == 0)) for n, each in enumerate(values) if n >= position)
        if position < len(values) and is_free and np.all(rows == rows[0]):
            values[position] = rows[0].copy()
            return norm(out, x, values, flexbuffers.Loads(inner.options["composite_attributes"]))
    return None


def norm(
    out: Builder, x: Tensor, parameters: list[np.ndarray], attributes: Mapping[str, Any]
) -> Tensor:
    """`x` is an image. With `num_groups` the parameters are a gain and a bias, or else a gain."""
    return out.op(
        COMPOSITE,
        x,
        *parameters,
        name=GROUP_NORM if "num_groups" in attributes else RMS_NORM,
        decomposition=_decomposition(x, attributes),
        composite_attributes=bytes(flexbuffers.Dumps(dict(attributes))),
    )


def _decomposition(like: Tensor, attributes: Mapping[str, Any]) -> Graph:
    out, groups = Builder(), attributes.get("num_groups", 0)
    batch, height, width, depth = like.shape
    inputs = {"x": out.input(like.shape), "gain": out.input([depth])}
    x, axes = inputs["x"], [3]
    if groups > 1:
        x, axes = out.reshape(x, (batch, height * width, groups, depth // groups)), [1, 3]
    if groups:
        x = out.op("SUB", x, out.op("MEAN", x, axes, keep_dims=True))
    squares = out.op("MEAN", out.op("MUL", x, x), axes, keep_dims=True)
    y = out.op("MUL", x, out.op("RSQRT", out.op("ADD", squares, [attributes["epsilon"]])))
    y = out.op("MUL", out.reshape(y, like.shape), inputs["gain"])
    if groups:
        inputs["bias"] = out.input([depth])
        y = out.op("ADD", y, inputs["bias"])
    return out.finish(inputs, {"y": y})


def decompose(out: Builder, op: Op) -> list[Tensor]:
    """A composite is its decomposition."""
    inner = op.options["decomposition"]
    return list(out.inline(inner, dict(zip(inner.inputs, op.operands, strict=True))).values())
