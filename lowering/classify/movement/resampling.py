"""Resizing: fixed weights on loads whose rows and columns are rounded functions of the output's.

A random image suggests which of TFLite's resizes the term is. Both are linear and local, so a few
images of evenly spaced dots then show each weight, and prove it. Any other filter that treats rows
and columns apart, such as a bicubic one, is a product with two constant matrices.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core import bits
from lowering.formula.core.evaluate import Evaluator, grid
from lowering.formula.core.index import coordinates, lookup
from lowering.formula.core.linear import affine, combine, linear, row_major, volume
from lowering.formula.core.nodes import Load, is_reduction
from lowering.formula.core.rewrite import reduction, substitute
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import REAL_ZERO, TRUE, ZERO, Term, extent, variable, walk
from lowering.graph.builder import Builder

_MOST_TERMS = 400
_MOST_PIXELS = 1 << 22
_LONGEST_DENSE_SIDE = 256  # past it, a matrix does far more work than a GATHER
_MOST_UNREAD = 4
_MOST_ROUNDING = 2e-5
_ROUNDED = ("to_int", "div", "table")
_MODES: tuple[dict[str, Any], ...] = ({}, {"half_pixel_centers": True}, {"align_corners": True})


@dataclass(frozen=True)
class _Plane:
    """The pixels that are read: `corner` + row * `steps[0]` + column * `steps[1]`, in bits."""

    corner: int
    steps: tuple[int, int]
    shape: tuple[int, int]
    reach: tuple[int, int] = (1, 1)  # the most rows and columns that one output spans

    def pixel(self, address: Any) -> tuple[Any, Any]:
        row, rest = np.divmod(address - self.corner, self.steps[0])
        return row, rest // self.steps[1]


def resampled(lowerer: Lowerer, term: Term) -> Labelled | None:
    loads = _weighted_loads(term)
    if not any(part.op in _ROUNDED for load in loads for part in walk(load.args[0])):
        return None
    moving = term.free & frozenset().union(*(part.free for part in _odd_parts(term)))
    others = {_part_in(load.args[0], term.free - moving) for load in loads}
    if not 0 < len(moving) <= 4 or len(others) > 1 or volume(moving) > _MOST_PIXELS:
        return None
    # Where the scale is a whole number, each side of the output may have been split in two.
    axes, first_pixel = lowerer.layout.in_order(moving), bits.load(loads[0].cell, others.pop())
    for cut in (1, 2) if len(axes) == 3 else (len(axes) // 2,):
        sides = axes[:cut], axes[cut:]
        whole = [lowerer.stand_in(side[0], volume(side)) if side else ZERO for side in sides]
        parts = dict(zip(whole, sides, strict=True))
        point = {part: at for axis in whole for part, at in coordinates(axis, parts[axis]).items()}
        if found := _filtered(
            lowerer, substitute(term, point), whole, first_pixel, term.op == "load"
        ):
            split = (part for axis in found.axes for part in parts.get(axis, (axis,)))
            return Labelled(found.tensor, tuple(split))
    return None


def _filtered(
    lowerer: Lowerer, term: Term, axes: Sequence[Term], first_pixel: Load, is_nearest: bool
) -> Labelled | None:
    if (found := _plane(term, axes)) is None:
        return None
    outputs, plane = found

    def source(shape: tuple[int, ...]) -> tuple[Term, list[Term]]:
        positions = [lowerer.stand_in(axis, n) for axis, n in zip(outputs, shape, strict=True)]
        parts = [(first_pixel.args[0], 1), *zip(positions, plane.steps, strict=True)]
        return bits.load(first_pixel.cell, combine(plane.corner, parts)), positions

    pixels = np.random.default_rng(0).random(plane.shape, np.float32)
    result = _run(term, outputs, lambda at: pixels[plane.pixel(at)])
    # A float coordinate rounds its weights, and more coarsely the further it is from the corner.
    is_rounded = any(part.op == "to_int" for part in walk(term))
    slack = 2e-6 + is_rounded * min(max(plane.shape) * 2.0**-22, _MOST_ROUNDING)
    kind = "RESIZE_NEAREST_NEIGHBOR" if is_nearest else "RESIZE_BILINEAR"
    # A smaller image does not read the last rows and columns of a larger one.
    unread = (
        range(min(-(-n // m), _MOST_UNREAD)) for n, m in zip(plane.shape, result.shape, strict=True)
    )

    def own_filter(image: np.ndarray) -> np.ndarray:
        return _run(term, outputs, lambda at: image[plane.pixel(at)])

    def is_same_filter(other: Callable[[np.ndarray], np.ndarray]) -> bool:
        return np.allclose(other(pixels), result, 0, slack) and all(
            np.allclose(other(image), own_filter(image), 0, allowed)
            for image, allowed in _telling_images(plane, slack, is_nearest)
        )

    for spare, mode in itertools.product(itertools.product(*unread), _MODES):
        if is_same_filter(functools.partial(_resized, kind, mode, spare, result.shape)):
            value, positions = source(tuple(np.add(plane.shape, spare).tolist()))
            return _resize(lowerer, kind, mode, lowerer.masked.value(value), positions, outputs)
    is_filter = not is_nearest and any(part.op == "to_float" for part in walk(term))
    if not is_filter or max(plane.shape) > _LONGEST_DENSE_SIDE:
        return None
    down, across = (_matrix(term, outputs, plane, side) for side in (0, 1))
    across = across / (across[:, 0].sum() or 1)
    if not is_same_filter(lambda image: down.T @ image @ across):
        return None
    value, positions = source(plane.shape)
    for matrix, position, output in zip((down, across), positions, outputs, strict=True):
        weight = lookup(matrix.ravel(), row_major((position, output)))
        value = reduction("add", (position,), TRUE, apply("mul", value, weight))
    return lowerer.value(value)


def _resized(
    kind: str, mode: dict[str, Any], spare: Sequence[int], size: Sequence[int], pixels: np.ndarray
) -> np.ndarray:
    """The `spare` rows and columns are not read, so they must not matter."""
    image = np.pad(pixels, [(0, n) for n in spare], constant_values=np.nan)
    resized = Builder().op(kind, image[None, :, :, None], list(size), **mode).data
    return np.full(size, np.nan) if resized is None else resized[0, :, :, 0]


def _telling_images(
    plane: _Plane, slack: float, is_nearest: bool
) -> Iterator[tuple[np.ndarray, float]]:
    """Images on which two local filters agree, to within the number given, only if they are one."""
    rows, columns = np.indices(plane.shape, np.float32)
    # Ramps show that both read near the same place. Dots then show one weight each.
    yield from ((ramp, 0.25) for ramp in (rows, columns))
    down, across = (max(reach, 2) for reach in plane.reach)
    for row, column in itertools.product(range(down), range(across)) if not is_nearest else ():
        yield ((rows % down == row) & (columns % across == column)).astype(np.float32), 2 * slack


def _weighted_loads(term: Term) -> list[Load]:
    """The loads of `term`, if it is linear in them and they are all of one array."""
    loads = []
    for count, part in enumerate(walk(term, into=lambda p: p.is_data and p.op != "load")):
        if not part.is_data:
            continue
        if count > _MOST_TERMS or not _is_linear(part):
            return []
        if isinstance(part, Load):
            loads.append(part)
    return loads if len({load.cell for load in loads}) == 1 else []


def _is_linear(term: Term) -> bool:
    is_data = [arg.is_data for arg in term.args]
    match term.op:
        case "load":
            return term.kind == "float" and not any(is_data)
        case "add" | "neg":
            return all(is_data)
        case "mul":
            return not all(is_data)
        case "divide":
            return not is_data[1]
        case "select":
            return not is_data[0] and all(x.is_data or x is REAL_ZERO for x in term.args[1:])
    return is_reduction(term, "add") and not is_data[0]


def _odd_parts(term: Term) -> list[Term]:
    """The weights and tests of `term`, and what is not affine in its addresses."""
    odd = []
    for part in walk(term, into=lambda part: part.is_data and part.op != "load"):
        if part.op == "load":
            odd += [atom for atom in linear(part.args[0])[1] if atom.op != "var"]
        elif not part.is_data:
            odd.append(part)
    return odd


def _part_in(address: Term, axes: frozenset[Term]) -> Term:
    return affine(0, {atom: k for atom, k in linear(address)[1].items() if atom in axes})


def _run(term: Term, axes: Sequence[Term], read: Callable[[Any], Any]) -> np.ndarray:
    """`term` over `axes`, with its other axes at 0. `read` gives the value at an address."""
    points = dict.fromkeys(term.free, np.int64(0)) | grid(axes)
    values = Evaluator(points, lambda _, args: read(args[0]))(term)
    return np.broadcast_to(values, [extent(axis) for axis in axes])


def _plane(term: Term, axes: Sequence[Term]) -> tuple[Sequence[Term], _Plane] | None:
    """The output's axes, the one that moves down first, and the pixels that they read."""
    seen: list[np.ndarray] = []

    def note(address: Any) -> Any:
        seen.append(np.broadcast_to(address, (*np.shape(address)[:-2], *map(extent, axes))))
        return np.float32(0)

    _run(term, axes, note)
    steps = [math.gcd(*(np.gcd.reduce(np.diff(a, axis=n), None) for a in seen)) for n in (-2, -1)]
    corner = min(int(addresses.min()) for addresses in seen)
    span = max(int(addresses.max()) for addresses in seen) - corner
    if 0 < steps[0] < steps[1]:
        axes, steps = axes[::-1], steps[::-1]
    if not steps[1] or steps[0] % steps[1] or any(((a - corner) % steps[1]).any() for a in seen):
        return None
    pitch = steps[0] or span + steps[1]
    shape = (span // pitch + 1, span % pitch // steps[1] + 1)
    is_whole = all(((a - corner) % pitch <= span % pitch).all() for a in seen)
    is_small = math.prod(shape) <= _MOST_PIXELS
    if not is_whole or not is_small:
        return None
    plane = _Plane(corner, (pitch, steps[1]), shape)
    places = plane.pixel(np.concatenate([a.reshape(-1, *a.shape[-2:]) for a in seen]))
    down, across = (int(np.ptp(side, axis=0).max()) + 1 for side in places)
    return (axes, replace(plane, reach=(down, across))) if down * across <= _MOST_TERMS else None


def _matrix(term: Term, outputs: Sequence[Term], plane: _Plane, side: int) -> np.ndarray:
    """[input, output] along one side, summed over the other side's first output."""
    which = np.arange(plane.shape[side])[:, None]
    axes = (variable(len(which)), outputs[side])
    return _run(term, axes, lambda at: (plane.pixel(at)[side] == which).astype(np.float32))


def _resize(
    lowerer: Lowerer,
    kind: str,
    mode: dict[str, Any],
    source: Labelled,
    positions: Sequence[Term],
    outputs: Sequence[Term],
) -> Labelled:
    after = itertools.takewhile(lambda axis: axis not in positions, reversed(source.axes))
    channels = tuple(after)[::-1]
    batch = tuple(axis for axis in source.axes if axis not in (*positions, *channels))
    rows, columns = ([axis] if axis.op == "var" else [] for axis in positions)
    image = lowerer.layout.grouped(source, (batch, rows, columns, channels))
    tensor = lowerer.builder.op(kind, image, [extent(axis) for axis in outputs], **mode)
    return Labelled(tensor, (*batch, *(axis for axis in outputs if axis.op == "var"), *channels))
