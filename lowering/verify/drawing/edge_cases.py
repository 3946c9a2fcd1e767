"""Inputs that random draws never give: masked rows, flags that all agree, a kernel's constants.

Each is a plain draw with one thing changed, so that the other inputs still show the difference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, product, zip_longest
from typing import TypeVar

import numpy as np

from grammar import ir
from grammar.types import scalar_types
from lowering.verify.drawing.domain import LONGEST_LOOP, Setting
from lowering.verify.drawing.input_uses import MASK_SIZE, Landmarks
from lowering.verify.drawing.random_inputs import PACKED, Domain, changed
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.flow import Role, Source
from lowering.verify.executor.run import Data
from lowering.verify.ports import cells_of
from lowering.verify.trial import Variation

USUAL_MASKS = (-1e9, -1e30)
ORDINARY = 1e8
"""No larger value is drawn once the user has promised inputs of ordinary size."""
MOST_CONSTANTS = 4
FEW_CELLS = 4
"""An integer buffer no longer than this holds sizes and modes rather than data."""

Item = TypeVar("Item")
Pattern = Callable[[np.ndarray], np.ndarray]
"""New contents for some rows of a buffer, from their plain ones."""


def _filled(value: float, rows: np.ndarray) -> np.ndarray:
    return np.full(rows.shape, value).astype(rows.dtype)  # an integer wraps


def _padded(value: float, rows: np.ndarray) -> np.ndarray:
    """The first half of each row."""
    width = rows.shape[1]
    return np.where(np.arange(width) * 2 < width, _filled(value, rows), rows)


def _sprinkled(values: Sequence[float], rows: np.ndarray) -> np.ndarray:
    """Every third element."""
    flat = rows.flatten()
    flat[::3] = np.resize(values, len(flat[::3])).astype(rows.dtype)
    return flat.reshape(rows.shape)


def _negative(rows: np.ndarray) -> np.ndarray:
    return -4 - abs(rows)


def _nearly_tied(rows: np.ndarray) -> np.ndarray:
    """Apart by some tens of roundings, and by less than the usual epsilons."""
    return 1 + rows * 4e-6


def _switched(rows: np.ndarray) -> np.ndarray:
    """Ones, with a zero in every third place and in the last quarter of each row."""
    places = np.arange(rows.size).reshape(rows.shape)
    is_padding = places % rows.shape[1] >= max(1, rows.shape[1] * 3 // 4)
    return ((places % 3 != 1) & ~is_padding).astype(rows.dtype)


def _repeated(rows: np.ndarray) -> np.ndarray:
    """The last third is the first again."""
    flat, third = rows.flatten(), -(-rows.size // 3)
    flat[-third:] = flat[:third]
    return flat.reshape(rows.shape)


def _by_rows(width: int, patterns: Sequence[Pattern], values: np.ndarray) -> np.ndarray:
    rows = values.reshape(-1, width).copy()
    for number, pattern in enumerate(patterns):
        rows[number :: len(patterns)] = pattern(rows[number :: len(patterns)])
    return rows.ravel()


def _nearest_zero(constants: set[float]) -> list[float]:
    return sorted(constants - {0}, key=lambda value: (abs(value), value))[:MOST_CONSTANTS]


def interleaved(*series: Iterable[Item]) -> Iterator[Item]:
    """The first of each, then the second of each, and so on."""
    return filter(None, chain.from_iterable(zip_longest(*series)))


def _float_patterns(marks: Landmarks, largest: float, is_ordinary: bool) -> list[Pattern]:
    """With `is_ordinary`, none goes beyond the masks that the kernel itself names."""
    patterns: list[Pattern] = [_switched] if marks.is_gate else []
    if marks.may_be_nan and not is_ordinary:
        patterns.append(partial(_sprinkled, [np.nan, np.inf, np.nan, -np.inf]))
    if not marks.is_tested:
        return [*patterns, np.zeros_like] if patterns else []
    limit = min(largest, ORDINARY) if is_ordinary else largest
    constants = {value for value in marks.constants if abs(value) <= limit}
    huge = {value for value in constants if abs(value) >= MASK_SIZE}
    masks = sorted(huge, key=abs)[:2]
    if not is_ordinary and any(mask > 0 for mask in masks):
        masks.insert(0, max(largest / 2, *masks))
    if marks.is_score and largest > -USUAL_MASKS[0]:
        masks += [mask for mask in USUAL_MASKS if mask not in masks and -mask <= limit]
    if not is_ordinary and (marks.is_score or any(mask < 0 for mask in masks)):
        # Half the largest float can still be scaled by log2(e), and is above a seed of -3.4e38.
        masks = [-np.inf, -largest / 2, *masks]
    patterns += [partial(_filled, mask) for mask in masks[:1]]
    patterns += [partial(_padded, mask) for mask in masks[:1]]
    patterns += [np.zeros_like, _negative, *(partial(_filled, mask) for mask in masks[1:])]
    if marks.is_ranked:
        patterns.append(_nearly_tied)
    if thresholds := _nearest_zero(constants - huge):
        patterns.append(partial(_sprinkled, [*thresholds, *(4 * each for each in thresholds)]))
    return patterns + [partial(_padded, mask) for mask in masks[1:][-1:]]


def _integer_patterns(marks: Landmarks) -> list[Pattern]:
    if not marks.is_tested:
        return [_switched, np.zeros_like] if marks.is_gate else []
    values = [int(value) for value in _nearest_zero(marks.constants) if abs(value) < 1 << 32]
    neighbours = [value + step for step in (0, -1, 1) for value in values]
    patterns: list[Pattern] = [partial(_filled, value) for value in (0, *values)]
    if values:
        patterns += [partial(_filled, values[-1] - 1), partial(_sprinkled, neighbours)]
    return [*patterns, partial(_padded, 0), partial(_filled, 1)]


class Edges:
    """Variations on the `plain` draw. `shapes` are the model's, and tell what a row is.

    Whoever runs them must drop those for which the kernel has no result.
    """

    def __init__(
        self,
        setting: Setting,
        domain: Domain,
        plain: Data,
        shapes: Mapping[str, tuple[int, ...]],
        marks: Mapping[Source, Landmarks],
    ) -> None:
        self._flow, self._domain = setting.kernel.flow, domain
        self._setting, self._plain, self._shapes = setting, plain, shapes
        self._marks = marks
        self._is_elementwise = not (
            self._flow.entangled
            or self._flow.uses_subgroups
            or any(isinstance(node, ir.Loop) for node in self._flow.nodes)
        )
        # Scattered indices get only repeats, and packed floats must stay finite.
        self._sources = [
            (name, scalar)
            for name in setting.drawn
            for scalar in scalar_types(self._flow.types[name])
            if len(self._cells((name, scalar)))
            and not self._has(
                (name, scalar), Role.STORE_INDEX, *(() if scalar.is_float else PACKED)
            )
        ]

    def of_values(self) -> Iterator[Variation]:
        """The likeliest to show a fault come first: one for each source, and then their others."""
        sources = [
            each for each in self._sources if each in self._marks and not self._ascends(each)
        ]
        series = {each: self._patterns(each) for each in sources}
        yield from interleaved(*(self._in_turn(*each) for each in series.items()), self._repeats())
        # Zeros are for the guards of divisions: no variance, no norm, nothing counted.
        for source in sources:
            if self._marks[source].may_be_zero and not series[source]:
                yield from self._in_turn(source, [np.zeros_like])

    def of_places(self) -> Iterator[Variation]:
        """These may send an index out of range."""
        lengths = (Variation("lengths at their limits", data) for data in self._lengths())
        offsets = (Variation("an index of -1", data) for data in self._offsets())
        return interleaved(lengths, offsets)

    def of_guards(self) -> Iterator[Variation]:
        """All that is tested at one value, for a kernel whose guards let no random draw through."""
        tested = [each for each in self._sources if self._has(each, Role.CONDITION)]
        marks = (self._marks[each] for each in tested if each in self._marks)
        constants = _nearest_zero(set().union(*(each.constants for each in marks)))
        for value in [0, *constants, 1, 7] if tested else ():
            if abs(value) < 1 << 31:
                data = self._edited(self._plain, tested, [partial(_filled, value)])
                yield Variation(f"{value:g} in all that the kernel tests", data)

    def _repeats(self) -> Iterator[Variation]:
        scattered = self._setting.sources({Role.STORE_INDEX}, floats=False)
        for source in scattered:
            if len(self._cells(source)) > 1 and not self._has(source, Role.LOOP_BOUND, *PACKED):
                yield Variation(
                    "repeated indices", self._edited(self._plain, [source], [_repeated])
                )

    def _lengths(self) -> Iterator[Data]:
        """Run-time lengths at the extents of the model's inputs, which are their likely limits."""
        bounds = [source for source in self._integers() if self._has(source, Role.LOOP_BOUND)]
        if not bounds:
            return
        extents = sorted({extent for shape in self._shapes.values() for extent in shape} - {1})
        guards = [
            source
            for source in self._integers()
            if self._flow.roles.get(source) == {Role.CONDITION}
            and math.prod(self._shapes.get(source[0], ())) <= FEW_CELLS
        ]
        at_length = partial(self._filled_with, self._plain, bounds)
        if all(self._domain.ranges.get(each, (0, 0))[1] == LONGEST_LOOP for each in bounds):
            yield from (at_length(extent) for extent in extents[::-1] if extent > LONGEST_LOOP)
        # A length and the size that guards it are seldom both valid when they are drawn apart.
        for length, size in product([2, *extents], [3, *extents]) if guards else ():
            yield self._filled_with(at_length(length), guards, size)

    def _filled_with(self, data: Data, sources: Sequence[Source], value: int) -> Data:
        return self._edited(data, sources, [partial(_filled, value)])

    def _has(self, source: Source, *roles: Role) -> bool:
        return not self._flow.roles.get(source, set()).isdisjoint(roles)

    def _ascends(self, source: Source) -> bool:
        """Several loop bounds may be the offsets of rows."""
        is_bound = self._has(source, Role.LOOP_BOUND) and not source[1].is_float
        return is_bound and len(self._cells(source)) > 1

    def _integers(self) -> list[Source]:
        return [source for source in self._sources if not source[1].is_float]

    def _patterns(self, source: Source) -> list[Pattern]:
        if not source[1].is_float:
            return _integer_patterns(self._marks[source])
        largest = float(np.finfo(STORED[source[1]]).max)
        is_ordinary = self._setting.kernel.step.assume_finite
        return _float_patterns(self._marks[source], largest, is_ordinary)

    def _in_turn(self, source: Source, patterns: list[Pattern]) -> Iterator[Variation]:
        """In as few variations as the rows of `source` allow. A spare row stays plain."""
        rows = len(self._cells(source)) // self._width(source)
        for start in range(0, len(patterns), rows):
            data = self._edited(self._plain, [source], [*patterns[start : start + rows], np.copy])
            yield Variation(f"masks, zeros or the kernel's own constants in `{source[0]}`", data)

    def _offsets(self) -> Iterator[Data]:
        """An index of -1, which may be an offset, or padding that a zero elsewhere turns off."""
        free = [source for source in self._sources if not self._has(source, Role.LOOP_BOUND)]
        indices = [source for source in free if self._has(source, Role.INDEX)]
        flags = [each for each in free if self._has(each, Role.CONDITION) and each not in indices]
        for source in indices:
            yield (data := self._filled_with(self._plain, [source], -1))
            if flags:
                yield self._filled_with(data, flags, 0)

    def _cells(self, source: Source) -> np.ndarray | range:
        name, scalar = source
        cells = cells_of(self._flow.types[name], scalar, len(self._plain.buffers[name]))
        return range(cells.stop) if isinstance(cells, slice) else cells

    def _width(self, source: Source) -> int:
        """The length of a row. Where no value meets another, each is a row of its own."""
        count, shape = len(self._cells(source)), self._shapes.get(source[0], ())
        width = next((extent for extent in reversed(shape) if extent > 1), count)
        if self._is_elementwise:
            return 1
        return width if count % width == 0 else count

    def _edited(self, data: Data, sources: Sequence[Source], patterns: Sequence[Pattern]) -> Data:
        """With the rows of each source taking `patterns` in turn."""
        changes = {source: partial(_by_rows, self._width(source), patterns) for source in sources}
        return changed(data, self._flow, changes)
