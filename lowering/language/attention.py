"""Finds causal attention over caches, and proves that no row after the position matters.

    product(query, keys) ─ scales, masks ─▶ SOFTMAX ─ masks ─▶ product(shares, values)

That proof is what lets a prompt write all its rows before any is read. What is kept of the match
has no layout in it, so `signatures` is free to build it again in another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grammar.diagnostics import Unsupported
from grammar.frozen import frozen_by_identity
from lowering.fuse.queries import scalar
from lowering.graph.ir import Op, Tensor
from lowering.language import paths
from lowering.language.caches import Cache, Caches, Reading
from lowering.language.paths import Link
from lowering.language.positions import NEGLIGIBLE, Interval, Positions
from lowering.language.roles import Step

# As the softmax gets it, a masked score must be this low. Kernels in f16 cannot go much lower.
HIGHEST_FILL = -1e4


class Product(NamedTuple):
    """result[head, row, :] = other[head, row, :] @ cache[head]. Each may be stored transposed."""

    op: Op
    other: Tensor
    reading: Reading
    heads: int
    rows: int
    is_other_turned: bool
    is_cache_turned: bool
    is_result_turned: bool

    def upright(self, array: np.ndarray, is_turned: bool) -> np.ndarray:
        return (array.swapaxes(-1, -2) if is_turned else array).reshape(self.heads, self.rows, -1)


@frozen_by_identity
class Attention:
    """Each position sees the last `window` rows up to its own.

    `scaling` acts on each score, and `rounding` on each share.
    """

    scores: Product
    scaling: tuple[Link, ...]
    softmax: Op
    rounding: tuple[Link, ...]
    mix: Product
    keys: Cache
    values: Cache
    window: int


def find_attention(step: Step, positions: Positions) -> list[Attention]:
    finder = _Finder(step, positions)
    products = filter(None, map(finder.product, step.graph.ops))
    return [found for product in products if (found := finder.attention(product))]


class _Finder:
    def __init__(self, step: Step, positions: Positions) -> None:
        self._positions, self._producers = positions, step.graph.producers()
        self._caches = Caches(step, positions)

    def product(self, op: Op) -> Product | None:
        """`op`, if it multiplies by a cache."""
        if op.kind not in ("BATCH_MATMUL", "FULLY_CONNECTED") or op.activation != "NONE":
            return None
        is_plain = all(t.data is not None and not t.data.any() for t in op.operands[2:])
        if not is_plain or op.output.dtype != "float32":
            return None
        turned = op.options.get("adj_x", False), op.options.get("adj_y", op.kind != "BATCH_MATMUL")
        for side in 1, 0:
            cache, other = op.operands[side], op.operands[1 - side]
            if min(cache.rank, other.rank) < 2 or not (reading := self._caches.reading(cache)):
                continue
            batch = op.output.shape[:-2]
            own = (1,) * (len(batch) + 2 - cache.rank) + cache.shape[:-2]
            heads = math.prod(own)
            leading = max((n + 1 for n, extent in enumerate(own) if extent > 1), default=0)
            depth = cache.shape[-2 if bool(turned[side]) != bool(side) else -1]
            rows = op.output.shape[-1 - side] * math.prod(batch) // heads
            if own[:leading] == batch[:leading] and other.size == heads * rows * depth:
                flips = [bool(turned[n]) == bool(side) for n in (1 - side, side)]
                return Product(op, other, reading, heads, rows, flips[0], flips[1], not side)
        return None

    def attention(self, mix: Product) -> Attention | None:
        """What ends in `mix`, if its other operand comes from a softmax."""
        after, softmax = self._path_to(mix.other)
        if not softmax or softmax.kind != "SOFTMAX":
            return None
        before, first = self._path_to(softmax.operands[0])
        if not first or not (scores := self.product(first)):
            raise Unsupported("these scores are not a product with a cache", softmax.span)
        order = scores.upright(paths.numbers(first.output), scores.is_result_turned)
        at_softmax = paths.follow(before, paths.numbers(first.output))
        at_mix = paths.follow(after, at_softmax)
        length = order.shape[-1]
        is_in_order = (
            order.size == at_mix.size
            and np.array_equal(mix.upright(at_mix, mix.is_other_turned), order)
            and at_softmax.shape[-1] == length
            and np.array_equal(_sorted(at_softmax), _sorted(order))
        )
        if not is_in_order:
            raise Unsupported("this softmax is not over all the rows of a cache", softmax.span)

        def arrived(path: Sequence[Link], at: int, operand: Tensor) -> np.ndarray:
            elements = paths.follow(path[at + 1 :], paths.spread(operand, path[at]))
            return mix.upright(elements, mix.is_other_turned)

        def kept(path: Sequence[Link], at: int, mask: Tensor) -> Interval:
            return paths.kept_rows(path[at], mask, arrived(path, at, mask), self._positions)

        keys = self._caches.history(scores.reading, not scores.is_cache_turned)
        values = self._caches.history(mix.reading, mix.is_cache_turned)
        spared, masks = keys.spared + values.spared, list[Interval]()
        hidden, scaling, rounding = -math.inf, list[Link](), list[Link]()
        for at, step in enumerate(path := [*before, *after]):
            mask, is_score = paths.mask_of(step, self._positions), at < len(before)
            fill = paths.fill_of(step)
            if step.op.kind in paths.REARRANGING:
                continue
            if step.op.kind == "CAST" and step.result.dtype.startswith("float"):
                (scaling if is_score else rounding).append(step)
                continue
            if is_score and _shift(step.op) and (shift := step.op.operands[1]).data is None:
                # A softmax is the same without a shift of whole rows, such as by a seeded maximum.
                by_row = arrived(path, at, shift)
                if (by_row == by_row[..., :1]).all() and _is_linear(before[at + 1 :]):
                    continue
            low = NEGLIGIBLE if _is_addend(step) else fill
            if mask and is_score and low is not None and low <= HIGHEST_FILL:
                masks.append(kept(path, at, mask))
                hidden = max(hidden, low)
            elif mask and fill == 0 and (not is_score or not masks):
                spared.append(kept(path, at, mask))
            elif is_score and _is_scaling(step, is_masked=bool(masks)):
                scaling.append(step)
                hidden *= (scalar(step.others[0]) or 0) if masks else 1
            else:
                message = (
                    f"attention over a cache may be scaled and masked, but has a {step.op.kind}"
                )
                raise Unsupported(message, step.op.span)
        window = _window(masks, spared, [keys.rows, values.rows], length, self._positions.count)
        if not window or not hidden * softmax.options["beta"] <= HIGHEST_FILL:
            message = "this attention does not see just the last rows up to the position"
            raise Unsupported(message, softmax.span)
        caches = keys.cache, values.cache
        return Attention(scores, tuple(scaling), softmax, tuple(rounding), mix, *caches, window)

    def _path_to(self, tensor: Tensor) -> tuple[list[Link], Op | None]:
        """The links that make `tensor`, and the op before them."""
        path: list[Link] = []
        while (op := self._producers.get(tensor)) and (
            step := paths.link(op, tensor, self._positions) or _shift(op)
        ):
            path.insert(0, step)
            tensor = step.source
        return path, op


def _window(
    masks: Sequence[Interval],
    spared: Sequence[Interval],
    picks: Sequence[np.ndarray | None],
    length: int,
    count: int,
) -> int:
    """How many rows each position sees, if those always end with its own. Otherwise 0."""
    position = np.arange(count)
    first = np.max([0 * position, *(low for low, _ in masks)], axis=0)
    last = np.min([0 * position + length - 1, *(high for _, high in masks)], axis=0)
    window = int(last[-1] - first[-1]) + 1
    # A row alone is what a first row to see leaves, when it is mistaken for the position.
    if window < min(count, 2) or (last - first != np.minimum(position, window - 1)).any():
        return 0
    if any(((first < low) | (high < last)).any() for low, high in spared):
        return 0
    for rows in picks:
        if rows is None and (last != position).any():
            return 0
        if rows is not None:
            back = last[:, None] - np.arange(length)
            is_seen = (back >= 0) & (back <= (last - first)[:, None])
            if (rows != position[:, None] - back)[is_seen].any():
                return 0
    return window


def _sorted(array: np.ndarray) -> np.ndarray:
    """The rows along its last axis, in the order of their first elements."""
    rows = array.reshape(-1, array.shape[-1])
    return rows[np.argsort(rows[:, 0])]


def _shift(op: Op) -> Link | None:
    is_shift = op.kind == "SUB" and op.activation == "NONE" and op.operands[1].size < op.output.size
    return Link(op, op.operands[0], op.output) if is_shift else None


def _is_linear(path: Sequence[Link]) -> bool:
    kinds = (*paths.REARRANGING, "SELECT_V2", "ADD", "MUL")
    return all(step.op.kind in kinds and step.op.activation == "NONE" for step in path)


def _is_addend(step: Link) -> bool:
    return step.op.kind == "ADD" and step.op.activation == "NONE"


def _is_scaling(step: Link, is_masked: bool) -> bool:
    """Whether it does the same to every score, and at most scales a masked one."""
    numbers = [scalar(each) for each in step.others]
    if None in numbers or step.result.dtype != "float32" or step.source.dtype != "float32":
        return False
    is_product = step.op.kind == "MUL" and step.op.activation == "NONE"
    return not is_masked or (is_product and (numbers[0] or 0) > 0)
