"""Finds the inputs for which a kernel has a result, by running it and watching what goes wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from grammar.diagnostics import Span
from grammar.frozen import frozen
from grammar.types import I32
from lowering.verify.drawing.random_inputs import PACKED, Domain, Drawing, Style, changed
from lowering.verify.executor.faults import OutOfBounds
from lowering.verify.executor.flow import STEERING, Role, Source
from lowering.verify.executor.run import STEP_BUDGET, Data, Kernel, Outcome
from lowering.verify.tolerance import meaningful
from lowering.verify.trial import Trial

LONGEST_LOOP = 300
"""The largest value drawn for a buffer that bounds a loop."""
SEARCH_STEPS = 1.5e6
_FEW_BYTES = 256
POSITIVE, UNIT, ABOVE_ONE = (0.1, 3.0), (0.05, 0.95), (1.05, 4.0)


@frozen
class Setting:
    """A kernel, its `fixed` data, and the bytes to draw for each other buffer."""

    kernel: Kernel
    fixed: Data
    drawn: Mapping[str, int]

    def draw(self, domain: Domain, style: Style, reach: float, seed: int) -> Data:
        drawing = Drawing(self.kernel.flow, domain, style, np.random.default_rng(seed))
        buffers = {
            variable.name: drawing.buffer(variable, self.drawn[variable.name])
            for variable in self.kernel.flow.buffers
            if variable.name in self.drawn
        }
        parameters = drawing.parameters(self.kernel.step.parameters, reach)
        fixed = self.fixed
        return Data({**buffers, **fixed.buffers}, {**parameters, **fixed.parameters}, fixed.sizes)

    @property
    def draws_indices(self) -> bool:
        return any(self.sources({Role.INDEX}, floats) for floats in (False, True))

    def sources(self, roles: set[Role], floats: bool) -> list[Source]:
        found = (source for source, used in self.kernel.flow.roles.items() if used & roles)
        chosen = (each for each in found if each[0] in self.drawn and each[1].is_float == floats)
        return sorted(chosen, key=lambda source: (source[0], source[1].name))


def find_domain(
    setting: Setting, workgroups: np.ndarray, reach: float, seed: int, budget: float = STEP_BUDGET
) -> tuple[Domain, Trial]:
    """A domain, and a trial on a plain draw from it."""
    roles = setting.kernel.flow.roles
    # A few words that bound a loop are likely lengths, even if `n & ~3u` makes them look packed.
    bounding = setting.sources({Role.LOOP_BOUND}, floats=False)
    lengths = [s for s in bounding if roles[s] & PACKED and setting.drawn[s[0]] <= _FEW_BYTES]

    def attempt(domain: Domain) -> tuple[Domain, Trial]:
        data = setting.draw(domain, Style.PLAIN, reach, seed)
        # A loop that drawn data bounds may be long only because the domain is not found yet.
        is_open = not domain.ranges and setting.sources({Role.LOOP_BOUND}, floats=False)
        allowed = min(budget, STEP_BUDGET) if is_open else budget
        if any(source not in domain.ranges for source in lengths):
            allowed = min(allowed, SEARCH_STEPS)
        return domain, Trial.run(setting.kernel, data, workgroups, allowed, setting.drawn)

    steering = setting.sources(STEERING, floats=False)
    indices = setting.sources({Role.INDEX, Role.LOOP_BOUND}, floats=False)
    indices = [source for source in indices if not roles[source] & PACKED]
    best = attempt(_RangeSearch(setting, indices, workgroups).domain() if indices else Domain())
    if _troubles(best[1].outcome) and steering != indices:
        best = attempt(_RangeSearch(setting, steering, workgroups).domain())
    for domain in _narrower(setting, best[0]):
        if best[1].outcome.stalled or _soundness(best[1].outcome) > 0.99:
            break
        best = max(best, attempt(domain), key=lambda found: _soundness(found[1].outcome))
    return best


def _troubles(outcome: Outcome) -> set[Span]:
    faults = [*(fault for _, fault in outcome.faults), *outcome.dropped]
    stalled = {outcome.stalled} if outcome.stalled else set()
    return {fault.span for fault in faults if isinstance(fault, OutOfBounds)} | stalled


def _soundness(outcome: Outcome) -> float:
    """The share of results that are finite, halved if a drawn index is out of bounds."""
    total = sum(len(written.cells) for written in outcome.written)
    finite = sum(int(meaningful(written.values).sum()) for written in outcome.written)
    faults = [*(fault for _, fault in outcome.faults), *outcome.dropped]
    strays = any(isinstance(fault, OutOfBounds) and fault.steered for fault in faults)
    return 0.0 if outcome.stalled else (finite + 1) / (total + 1) / (1 + strays)


def _narrower(setting: Setting, domain: Domain) -> Iterator[Domain]:
    """Domains to try in turn, those that give up least first."""

    def restricted(sources: list[Source], limits: tuple[float, float]) -> Domain:
        return Domain({**domain.ranges, **dict.fromkeys(sources, limits)})

    # A word of several fields, such as a start and a length, may need a 1 in just one of them.
    words = [
        s for s in domain.ranges if not s[1].is_float and setting.kernel.flow.roles[s] & PACKED
    ]
    for byte in range(4) if words else ():
        yield restricted(words, (1 << 8 * byte, 1 << 8 * byte))
    floats = setting.sources({Role.RESTRICTED, Role.INDEX}, floats=True)
    if 1 < len(floats) <= 4:
        yield from (restricted([source], POSITIVE) for source in floats)
    if floats:
        yield from (restricted(floats, limits) for limits in (POSITIVE, UNIT, ABOVE_ONE))
    for share in (2, 16) if domain.ranges else ():
        yield Domain({s: (max(a, 0), max(a, b // share)) for s, (a, b) in domain.ranges.items()})
    for scale in 0.1, 0.01:
        yield replace(domain, scale=scale)
    if floats:
        yield replace(restricted(floats, UNIT), scale=0.1)


class _RangeSearch:
    """Finds the largest value that each integer source can hold in all its elements at once."""

    def __init__(self, setting: Setting, sources: list[Source], workgroups: np.ndarray) -> None:
        self.kernel, self.sources, self.workgroups = setting.kernel, sources, workgroups
        self.data = setting.draw(Domain(), Style.PLAIN, 1.0, 0)
        sizes = [*map(len, self.data.buffers.values()), *self.kernel.step.sizes.values()]
        self.largest = max(LONGEST_LOOP, *(size // 2 for size in sizes))
        self.budget, self.spent, self.low = STEP_BUDGET, 0.0, 0
        self.unavoidable: set[Span] = set()

    def domain(self) -> Domain:
        ones = self._troubles(dict.fromkeys(self.sources, 1))
        self.budget = min(STEP_BUDGET / 8, LONGEST_LOOP * self.spent + 1e5)
        zeros = self._troubles(dict.fromkeys(self.sources, 0))
        self.low, self.unavoidable = (0, zeros) if zeros <= ones else (1, ones)

        def together(value: int) -> dict[Source, int]:
            return {source: min(value, self._ceiling(source)) for source in self.sources}

        highs = together(self._highest(self.low, max(map(self._ceiling, self.sources)), together))
        for source in self.sources if len(self.sources) > 1 else ():
            raised = partial(_changed, highs, source)
            highs = raised(self._highest(highs[source], self._ceiling(source), raised))
        return Domain({source: (self._lowest(source, highs), highs[source]) for source in highs})

    def _bounds_loop(self, source: Source) -> bool:
        return Role.LOOP_BOUND in self.kernel.flow.roles[source]

    def _ceiling(self, source: Source) -> int:
        return LONGEST_LOOP if self._bounds_loop(source) else self.largest

    def _lowest(self, source: Source, highs: dict[Source, int]) -> int:
        """Kernels often take -1 for "none"."""
        signed = source[1] == I32 and self.low == 0 and not self._bounds_loop(source)
        return -1 if signed and self._fits(_changed(highs, source, -1)) else self.low

    def _highest(self, good: int, ceiling: int, values: Callable[[int], dict[Source, int]]) -> int:
        if good == ceiling or self._fits(values(ceiling)):
            return ceiling
        bad, start = ceiling, self.spent
        while bad - good > 1 and (self.spent - start < SEARCH_STEPS or bad > 4 * good + 4):
            middle = math.isqrt((good + 1) * bad) if bad > 2 * good else (good + bad) // 2
            good, bad = (middle, bad) if self._fits(values(middle)) else (good, middle)
        return good

    def _fits(self, values: Mapping[Source, int]) -> bool:
        return self._troubles(values) <= self.unavoidable

    def _troubles(self, values: Mapping[Source, int]) -> set[Span]:
        def filled(source: Source, cells: np.ndarray) -> np.ndarray:
            cells = np.full(len(cells), values[source]).astype(cells.dtype)
            if self._bounds_loop(source) and len(cells) > 1:
                cells[0] = min(self.low, values[source])  # else every row between offsets is empty
            return cells

        data = changed(
            self.data, self.kernel.flow, {each: partial(filled, each) for each in values}
        )
        outcome = self.kernel.run(data, self.workgroups, races=False, budget=self.budget)
        self.spent += outcome.steps
        return _troubles(outcome)


def _changed(values: Mapping[Source, int], source: Source, value: int) -> dict[Source, int]:
    return {**values, source: value}
