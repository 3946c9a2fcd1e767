"""Inputs whose size shows a loss of accuracy: large means, tiny and huge values, exact multiples.

Each is a plain draw with some f32 inputs moved. For `y = (x - 47.3) * 1e5`, `x` becomes 47.3 plus a
few parts in a million, where `x * 1e5 - 4.73e6` is wrong in its second digit.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from grammar import ir
from grammar.types import F32, scalar_types
from lowering.verify.drawing.domain import Setting
from lowering.verify.drawing.input_uses import Landmarks
from lowering.verify.drawing.random_inputs import Change, changed
from lowering.verify.executor.flow import Role, Source
from lowering.verify.trial import Hard, Trial, Variation

TIGHT, MILD = 2.0**-18, 2.0**-10
"""Spreads, as a share of the mean. The first shows a lost difference, the second a lost square."""
SHARED_MEAN = 98765.0
FAR_CENTRE = 8.0
"""A shift by less loses few bits when it is multiplied out, unless a large factor follows."""
LARGE_FACTOR = 1e3
TINY, HUGE, TAILS = 1e-25, 1e25, 60.0
"""Factors. The squares of the first two are out of range, and the third saturates `exp`."""
DRAWN_DIVISOR = 41.0
"""The smallest whole number `w` for which `w * (1 / w)` is less than 1."""


def magnitudes(
    setting: Setting, plain: Trial, marks: Mapping[Source, Landmarks], is_coarse: bool
) -> Iterator[Variation]:
    """Only those that what the kernel does with each input gives a reason for.

    If the model `is_coarse`, as a quantized one is, its last digits are not looked at.
    """
    flow, is_ordinary = setting.kernel.flow, setting.kernel.step.assume_finite
    free = {
        source: marks.get(source, Landmarks())
        for source in ((name, F32) for name in setting.drawn)
        if F32 in scalar_types(flow.types[source[0]])
        and flow.roles.get(source, set()).isdisjoint({Role.INDEX, Role.LOOP_BOUND})
    }

    def varied(what: str, hard: Hard, changes: Mapping[Source, Change]) -> Iterator[Variation]:
        data = changed(plain.data, flow, changes)
        if any(not np.array_equal(data.buffers[n], plain.data.buffers[n]) for n, _ in changes):
            yield Variation(what, data, hard)

    def scaled(what: str, factor: float, sources: Iterable[Source]) -> Iterator[Variation]:
        return varied(what, Hard.EDGE, dict.fromkeys(sources, partial(np.multiply, factor)))

    fixed, fine = _FixedOperands(plain), {} if is_coarse else free
    near = {source: change for source in fine if (change := fixed.near_centres(source))}
    yield from varied("values near the kernel's own constants", Hard.OFFSET, near)
    multiples = {source: change for source in fine if (change := fixed.multiples(source))}
    yield from varied("exact multiples of a divisor", Hard.EDGE, multiples)
    differenced = [source for source, each in fine.items() if each.is_differenced]
    for what, spread in ("a large mean and little spread", TIGHT), ("a large mean", MILD):
        around = partial(_around, SHARED_MEAN, spread)
        yield from varied(what, Hard.OFFSET, dict.fromkeys(differenced, around))
    ranged = [source for source, each in free.items() if each.needs_range and not is_ordinary]
    yield from scaled("tiny values", TINY, ranged)
    yield from scaled("values far out in the tails", TAILS, (s for s in free if free[s].has_tails))
    yield from scaled("huge values", HUGE, ranged)
    for source in ranged if len(ranged) > 1 else ():
        yield from scaled(f"tiny values in `{source[0]}`", TINY, [source])
        yield from scaled(f"huge values in `{source[0]}`", HUGE, [source])


def _around(centres: np.ndarray | float, spread: float, values: np.ndarray) -> np.ndarray:
    return centres * (1 + spread * values.astype(np.float64))


class _FixedOperands:
    """What the plain run subtracted from each input, and divided it by.

    Plain values are all but distinct, so an operand's value tells which element it was.
    """

    def __init__(self, plain: Trial) -> None:
        self._flow = plain.kernel.flow
        pairs = plain.probe.pairs if plain.probe else {}
        self._pairs = {
            node: [np.concatenate(side) for side in zip(*noted, strict=True)]
            for node, noted in pairs.items()
        }
        literals = (n.value for n in self._flow.nodes if isinstance(n, ir.Literal))
        given = (value for each in plain.kernel.step.parameters for value in each.values or ())
        sizes = [abs(each) for each in (*literals, *given) if isinstance(each, float)]
        is_magnified = any(LARGE_FACTOR <= size < 1 / TINY for size in sizes)
        self._least = 1 / LARGE_FACTOR if is_magnified else FAR_CENTRE

    def _centres(self, source: Source, least: float) -> Change | None:
        """From an input's plain values to what is subtracted from each, or to zeros."""
        pairs = [
            (data[far], fixed[far] * (-1 if node.op == "+" else 1))
            for node, (data, fixed) in self._pairs.items()
            if node.op != "/" and source in self._flow.sources(node)
            if (far := (least <= abs(fixed)) & (abs(fixed) < HUGE)).any()
        ]
        if not pairs:
            return None
        data, centres = (np.concatenate(side) for side in zip(*pairs, strict=True))
        order = np.argsort(data)

        def of(values: np.ndarray) -> np.ndarray:
            at = order[np.minimum(np.searchsorted(data[order], values), len(data) - 1)]
            found = data[at] == values
            usual = np.sort(centres[at[found]])[found.sum() // 2] if found.any() else 0
            return np.where(found, centres[at], usual)

        return of

    def near_centres(self, source: Source) -> Change | None:
        centres = self._centres(source, self._least)

        def near(values: np.ndarray) -> np.ndarray:
            found = centres(values) if centres else values
            return np.where(found != 0, _around(found, TIGHT, values), values)

        return near if centres else None

    def multiples(self, source: Source) -> Change | None:
        """Whole and half multiples, counted from what is subtracted first."""
        sources, floored = self._flow.sources, self._flow.floored
        dividing = [node for node in floored if source in sources(node.left)]
        if not dividing:
            is_divisor = any(source in sources(node.right) for node in floored)
            return partial(np.full_like, fill_value=DRAWN_DIVISOR) if is_divisor else None
        noted = [self._pairs[node][1] for node in dividing if node in self._pairs]
        divisors = np.unique(np.concatenate(noted)) if noted else np.array([DRAWN_DIVISOR])
        centres = self._centres(source, TINY)

        def multiply(values: np.ndarray) -> np.ndarray:
            counts = np.rint(values * np.resize([4, 16, 64], len(values)))
            counts[::4] += 0.5
            return counts * np.resize(divisors, len(values)) + (centres(values) if centres else 0)

        return multiply
