"""Random contents for buffers and open parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, replace
from enum import Enum

import numpy as np

from grammar.frozen import frozen
from grammar.ir import Variable
from grammar.types import I32, Scalar, round_up, scalar_types
from lowering.launch.step import Parameter
from lowering.verify.executor.arithmetic import STORED
from lowering.verify.executor.flow import Flow, Role, Source
from lowering.verify.executor.run import Data
from lowering.verify.ports import cells_of, fitted

PERIOD = 131_071
"""A long buffer repeats after this many scalars. It is prime, so no wrong stride can hide in it."""
PACKED = {Role.BITS, Role.HALVES, Role.FLOAT_BITS}
Change = Callable[[np.ndarray], np.ndarray]


class Style(Enum):
    """Each shows faults that the others hide. The value is the spread of floats."""

    PLAIN = 1.0
    WIDE = 8.0  # reaches clamps and tails; integers use all their bits
    TIES = 1.5  # few distinct values, with zeros and exact halves
    SMALL = 0.02  # makes an epsilon matter


MIDDLE = 0.5
OTHER_STYLES = (Style.WIDE, 0.8), (Style.TIES, 0.2), (Style.SMALL, 0.01)
"""Each with how far it takes the dynamic parameters towards their maximum."""


@frozen
class Domain:
    """The closed range of each source that has one, and a factor for all other floats."""

    ranges: Mapping[Source, tuple[float, float]] = field(default_factory=dict)
    scale: float = 1.0

    def narrowed(self, sources: Iterable[Source], count: int) -> Domain:
        """With no more than `count` values for each of `sources`, none of them negative."""
        ranges = dict(self.ranges)
        for source in ranges.keys() & sources:
            low, high = (max(end, 0) for end in ranges[source])
            ranges[source] = low, min(high, low + count - 1)
        return Domain(ranges, self.scale)


def changed(data: Data, flow: Flow, changes: Mapping[Source, Change]) -> Data:
    """`data`, with each change applied to all the scalars of its source at once."""
    buffers = dict(data.buffers)
    for (name, scalar), change in changes.items():
        size = len(buffers[name])
        copy = fitted(buffers[name], round_up(size, 4)).copy()
        view, cells = copy.view(STORED[scalar]), cells_of(flow.types[name], scalar, size)
        view[cells] = change(view[cells])
        buffers[name] = copy[:size]
    return replace(data, buffers=buffers)


class Drawing:
    """Draws values of one style for the buffers of one step."""

    def __init__(self, flow: Flow, domain: Domain, style: Style, rng: np.random.Generator) -> None:
        self.flow, self.domain, self.style, self.rng = flow, domain, style, rng

    def buffer(self, variable: Variable, size: int) -> np.ndarray:
        contents = np.zeros(round_up(size, 4), np.uint8)
        for scalar in scalar_types(variable.type):
            view, cells = contents.view(STORED[scalar]), cells_of(variable.type, scalar, size)
            count = cells.stop if isinstance(cells, slice) else len(cells)
            values = self._values((variable.name, scalar), count).astype(view.dtype)
            view[cells] = values if len(values) == count else np.resize(values, count)
        return contents[:size]

    def _values(self, source: Source, count: int) -> np.ndarray:
        """`count` values, or fewer that are to be repeated."""
        roles, limits = self.flow.roles.get(source, set()), self.domain.ranges.get(source)
        scalar, period = source[1], min(count, PERIOD)
        if scalar.is_float:
            return self._floats(period) if limits is None else self._between(*limits, period)
        if limits is not None:
            return self._steering(roles, int(limits[0]), int(limits[1]), count)
        if roles & PACKED:
            return self._packed(roles, period)
        return self._integers(scalar, period, is_data=not roles)

    def _floats(self, count: int) -> np.ndarray:
        values = self.rng.standard_normal(count) * self.style.value
        return (np.rint(values * 2) / 2 if self.style is Style.TIES else values) * self.domain.scale

    def _between(self, low: float, high: float, count: int) -> np.ndarray:
        values = self.rng.uniform(low, high, count)
        return values * self.style.value**2 if self.style is Style.SMALL and low < 1 else values

    def _steering(self, roles: set[Role], low: int, high: int, count: int) -> np.ndarray:
        rng = self.rng
        if Role.STORE_INDEX in roles and Role.LOOP_BOUND not in roles:
            # Distinct, as far as there are enough. Most must pass any guard of the kernel's own.
            span = (
                high - low + 1 if self.style is Style.WIDE else min(high - low + 1, count * 5 // 4)
            )
            return low + rng.choice(max(span, 1), min(span, count), replace=False)
        values = rng.integers(low, high + 1, count)
        if count > 1 or self.style is not Style.PLAIN:
            small = low + np.expm1(rng.uniform(0, np.log(high - low + 2), count)).astype(np.int64)
            values = np.where(rng.random(count) < 0.5, values, np.minimum(small, high))
        if self.style is Style.PLAIN and count:
            values[rng.integers(count)] = high
        return np.sort(values) if Role.LOOP_BOUND in roles else values  # they may be row offsets

    def _packed(self, roles: set[Role], count: int) -> np.ndarray:
        """Random bits, but for those that keep any float among them finite and near 1."""
        words = self.rng.integers(0, 1 << 32, count)
        # The masks fix the top bits of the exponent in both halves of a word.
        if Role.FLOAT_BITS in roles:
            return words & 0x81FF81FF | 0x3E003E00
        return words & 0xBFFFBFFF | 0x20002000 if Role.HALVES in roles else words

    def _integers(self, scalar: Scalar, count: int, is_data: bool) -> np.ndarray:
        if self.style is Style.WIDE and is_data:
            return self.rng.integers(0, 1 << 32, count)
        largest = {Style.TIES: 2, Style.SMALL: 8}.get(self.style, 256)
        sizes = np.expm1(self.rng.uniform(0, np.log(largest + 2), count)).astype(np.int64)
        return sizes * self.rng.choice([1, 1, -1], count) if scalar == I32 else sizes

    def parameters(self, parameters: Iterable[Parameter], reach: float) -> dict[str, np.ndarray]:
        """A dynamic parameter is about `reach` of its maximum, and exactly that at 0 and 1."""
        values = {}
        for parameter in parameters:
            if parameter.values is None and parameter.name not in values:
                drawn = self._parameter(parameter, reach, len(parameter.offsets))
                values[parameter.name] = drawn.astype(STORED[parameter.scalar])
        return values

    def _parameter(self, parameter: Parameter, reach: float, count: int) -> np.ndarray:
        if parameter.maximum is not None:
            share = reach + min(reach, 1 - reach) * self.rng.uniform(-0.5, 0.5, count)
            return np.ceil(share * parameter.maximum)
        if not parameter.scalar.is_float:
            return self.rng.integers(1, 1000 if self.style is Style.WIDE else 10, count)
        if self.style is Style.WIDE:
            return self.rng.normal(0, 2, count)
        return self.rng.uniform(0.2, 1.5, count)
