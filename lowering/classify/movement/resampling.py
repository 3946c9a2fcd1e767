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
from dataclasses import replace
from typing import Any

import numpy as np

from grammar.frozen import frozen
from lowering.classify.context import Lowerer
from lowering.classify.tensors.labelled import Labelled
from lowering.formula.core import bits
from lowering.formula.core.evaluate import Evaluator, grid
from lowering.formula.core.index import coordinates, lookup
from lowering.formula.core.linear import combine, linear, part_of, row_major, volume
from lowering.formula.core.nodes import Binder, Load, is_reduction
from lowering.formula.core.rewrite import reduction, substitute, transform
from lowering.formula.core.scalar import apply
from lowering.formula.core.terms import REAL_ZERO, TRUE, ZERO, Term, extent, real, variable, walk
from lowering.graph.builder import Builder

_MOST_TERMS = 400
_MOST_DECODING_TERMS = 32
_MOST_CUTS = 3
_MOST_PIXELS = 1 << 24
_LONGEST_DENSE_SIDE = 256  # past it, a matrix does far more work than a GATHER
_MOST_UNREAD = 256
_LEAST_GAIN = 1e-6
_MOST_ROUNDING = 2.0**-11
_ROUNDED = ("to_int", "div", "table")
_MODES: tuple[dict[str, Any], ...] = ({}, {"half_pixel_centers": True}, {"align_corners": True})

Margins = tuple[tuple[int, int], ...]
"""How many rows, and how many columns, come before and after those that are read."""


@frozen
class _Plane:
    """The pixels that are read: `corner` + row * `steps[0]` + column * `steps[1]`, in bits."""

    corner: int
    steps: tuple[int, int]
    shape: tuple[int, int]
    reach: tuple[int, int] = (1, 1)  # the most rows and columns that one output spans

    def pixel(self, address: Any) -> tuple[Any, Any]:
        row, rest = np.divmod(address - self.corner, self.steps[0])
        return row, rest // self.steps[1]

    def start(self, margins: Margins) -> int:
        """The corner of the larger image that has these `margins`."""
        return self.corner - margins[0][0] * self.steps[0] - margins[1][0] * self.steps[1]


@frozen
class _Image:
    """`first` is the part of an address that picks an image and a channel."""

    first: Term
    pixel_at: Callable[[Term], Term]


def resampled(lowerer: Lowerer, term: Term) -> Labelled | None:
    pixels = _weighted_pixels(term)
    is_nearest = term in pixels
    # Weights may be rounded functions even where a whole scale has left the addresses affine.
    weights = walk(*_odd_parts(term)) if len(pixels) > 1 else ()
    addresses = (part for load in pixels.values() for part in walk(load.args[0]))
    if not (any(x.op in _ROUNDED for x in addresses) or any(x.op == "floor" for x in weights)):
        return None
    pixel, load = next(iter(pixels.items()))

    def pixel_at(address: Term) -> Term:
        return transform(
            pixel, lambda part: bits.load(load.cell, address) if part is load else None
        )

    if any(pixel_at(its.args[0]) is not other for other, its in pixels.items()):
        return None
    # From here on each pixel is a plain load of a float, however it is decoded.
    cell = replace(load.cell, kind="float")
    loads = {other: bits.load(cell, its.args[0]) for other, its in pixels.items()}
    term = transform(term, loads.get)
    moving = term.free & frozenset().union(*(part.free for part in _odd_parts(term)))
    others = {part_of(load.args[0], (term.free - moving).__contains__) for load in loads.values()}
    if not moving or len(others) > 1 or volume(moving) > _MOST_PIXELS:
        return None
    # At a scale that is a simple fraction, each side of the output is split into several axes.
    axes, first = lowerer.layout.in_order(moving), others.pop()
    for cut in _likely_cuts(term, axes):
        sides = axes[:cut], axes[cut:]
        whole = [lowerer.stand_in(side[0], volume(side)) if side else ZERO for side in sides]
        parts = dict(zip(whole, sides, strict=True))
        point = {part: at for axis in whole for part, at in coordinates(axis, parts[axis]).items()}
        image = _Image(first, pixel_at)
        if found := _filtered(lowerer, substitute(term, point), whole, image, is_nearest):
            split = (part for axis in found.axes for part in parts.get(axis, (axis,)))
            return Labelled(found.tensor, tuple(split))
    return None


def _likely_cuts(term: Term, axes: Sequence[Term]) -> list[int]:
    """How many of `axes` may make up the rows. No coordinate mixes those with the others."""
    mixed = {part.free for part in walk(*_odd_parts(term)) if part.op in ("to_float", "div")}

    def doubt(cut: int) -> tuple[bool, bool, int]:
        rows = frozenset(axes[:cut])
        is_torn = any(free & rows and free - rows for free in mixed)
        return is_torn, cut == 0, abs(2 * cut - len(axes))

    return sorted(range(len(axes)), key=doubt)[:_MOST_CUTS]


def _filtered(
    lowerer: Lowerer, term: Term, axes: Sequence[Term], image: _Image, is_nearest: bool
) -> Labelled | None:
    if (found := _plane(term, axes)) is None:
        return None
    outputs, plane = found

    def source(margins: Margins = ((0, 0), (0, 0))) -> tuple[Term, list[Term]]:
        sizes = [n + sum(margin) for n, margin in zip(plane.shape, margins, strict=True)]
        positions = [lowerer.stand_in(axis, n) for axis, n in zip(outputs, sizes, strict=True)]
        parts = [(image.first, 1), *zip(positions, plane.steps, strict=True)]
        return image.pixel_at(combine(plane.start(margins), parts)), positions

    # The sum of the weights, which is no part of a resize.
    gain = float(np.median(_run(term, outputs, lambda at: np.ones(np.shape(at), np.float32))))
    gain = gain if abs(gain) > _LEAST_GAIN and abs(gain - 1) > _LEAST_GAIN else 1.0

    def own_filter(pixels: np.ndarray) -> np.ndarray:
        return _run(term, outputs, lambda at: pixels[plane.pixel(at)]) / np.float32(gain)

    noise = np.random.default_rng(0).random(plane.shape, np.float32)
    result = own_filter(noise)
    # A float coordinate rounds its weights, and more coarsely the further it is from the corner.
    is_rounded = any(part.op in ("to_int", "floor") for part in walk(term))
    slack = 2e-6 + is_rounded * min(max(plane.shape) * 2.0**-22, _MOST_ROUNDING)

    def is_same_filter(other: Callable[[np.ndarray], np.ndarray]) -> bool:
        return np.allclose(other(noise), result, 0, slack) and all(
            np.allclose(other(pixels), own_filter(pixels), 0, allowed)
            for pixels, allowed in _telling_images(plane, slack, is_nearest)
        )

    kind = "RESIZE_NEAREST_NEIGHBOR" if is_nearest else "RESIZE_BILINEAR"
    rows, columns = (own_filter(ramp) for ramp in np.indices(plane.shape, np.float32))
    sides = (rows[:, 0], plane.shape[0]), (columns[0], plane.shape[1])
    fits = [(mode, tuple(_margin(mode, is_nearest, *side) for side in sides)) for mode in _MODES]
    fits.sort(key=lambda fit: (sum(map(sum, fit[1])), abs(plane.start(fit[1]))))
    for mode, margins in fits:
        if is_same_filter(functools.partial(_resized, kind, mode, margins, result.shape)):
            value, positions = source(margins)
            resized = _resize(lowerer, kind, mode, lowerer.masked.value(value), positions, outputs)
            scale = lowerer.value(real(gain))
            return resized if gain == 1 else lowerer.layout.apply("MUL", resized, scale)
    is_filter = not is_nearest and any(part.op == "to_float" for part in walk(term))
    if not is_filter or max(plane.shape) > _LONGEST_DENSE_SIDE:
        return None
    down, across = (_matrix(term, outputs, plane, side) for side in (0, 1))
    across = across / (across[:, 0].sum() or 1)
    if not is_same_filter(lambda pixels: down.T @ pixels @ across / gain):
        return None
    value, positions = source()
    for matrix, position, output in zip((down, across), positions, outputs, strict=True):
        weight = lookup(matrix.ravel(), row_major((position, output)))
        value = reduction("add", (position,), TRUE, apply("mul", value, weight))
    return lowerer.value(value)


def _margin(
    mode: dict[str, Any], is_nearest: bool, places: np.ndarray, length: int
) -> tuple[int, int]:
    """The unread pixels before and after `length` others, if a resize reads nearest to `places`.

    A smaller image leaves out both ends of a larger one.
    """
    count = len(places)
    most = min(length // max(count - 1, 1) + 1, _MOST_UNREAD)
    shift, ends = 0.5 * ("half_pixel_centers" in mode), int("align_corners" in mode)
    fits = []
    for spare in range(most + 1):
        at = (np.arange(count) + shift) * (length + spare - ends) / max(count - ends, 1)
        at = np.floor(at + ends / 2) if is_nearest else at - shift
        gaps = np.clip(at, 0, length + spare - 1) - places
        before = int(np.clip(np.rint(gaps.mean()), 0, spare))
        fits.append((np.abs(gaps - before).mean().round(3), spare, before))
    _, spare, before = min(fits)
    return before, spare - before


def _resized(
    kind: str, mode: dict[str, Any], margins: Margins, size: Sequence[int], pixels: np.ndarray
) -> np.ndarray:
    """The rows and columns of the `margins` are not read, so they must not matter."""
    image = np.pad(pixels, margins, constant_values=np.nan)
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


def _weighted_pixels(term: Term) -> dict[Term, Load]:
    """The pixels in which `term` is linear, each with its load, if those are all of one array.

    A pixel is a load, or a function of one alone, such as a byte's value as a float.
    """
    pixels = {}
    for count, part in enumerate(walk(term, into=lambda p: p.is_data and _is_linear(p))):
        if count > _MOST_TERMS:
            return {}
        if part.is_data and not _is_linear(part):
            if (load := _only_load(part)) is None:
                return {}
            pixels[part] = load
    is_scaled = len(pixels) == 1 and term not in pixels
    is_scaled = is_scaled and not any(part.op == "reduce" for part in walk(term))
    return pixels if len({load.cell for load in pixels.values()}) == 1 and not is_scaled else {}


def _only_load(term: Term) -> Load | None:
    """The load that `term` is a function of, if it depends on nothing else."""
    found = None
    for count, part in enumerate(walk(term, into=lambda part: not isinstance(part, Load))):
        if isinstance(part, Load) and not found and not part.args[0].is_data:
            found = part
        elif (
            isinstance(part, Load | Binder)
            or (part.free and not part.is_data)
            or count > _MOST_DECODING_TERMS
        ):
            return None
    return found


def _is_linear(term: Term) -> bool:
    is_data = [arg.is_data for arg in term.args]
    match term.op:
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
        axes, steps, seen = axes[::-1], steps[::-1], [a.swapaxes(-2, -1) for a in seen]
    # At a whole scale the outputs skip pixels, and only their taps show how close those lie.
    taps = np.concatenate([a[..., 0, 0].ravel() for a in seen]) - corner
    far = taps > max(int(np.ptp(a[..., 0, :], axis=-1).max()) for a in seen)
    if steps[0]:
        steps[0] = math.gcd(steps[0], min(taps[far].tolist(), default=0))
    steps[1] = math.gcd(steps[1], *taps[~far].tolist()) if steps[1] else 0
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
    tensor = lowerer.layout.grouped(source, (batch, rows, columns, channels))
    size = [extent(axis) for axis in outputs]
    if list(tensor.shape[1:3]) != size:
        tensor = lowerer.builder.op(kind, tensor, size, **mode)
    return Labelled(tensor, (*batch, *(axis for axis in outputs if axis.op == "var"), *channels))
