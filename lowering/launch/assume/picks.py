"""Finds the unsaid values that pick a part of a buffer of known size, and how far each may go.

In `table[word * 48u + i]`, with 30 rows of 48, `word` picks a row and may be 0 to 29. Such a value
becomes a dynamic input: no one value is a fair guess. The bound is an estimate, like all in this
package, and the lifter checks every read up to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from lowering.launch.assume.faults import Trial, span
from lowering.launch.assume.roles import Role
from lowering.launch.assume.room import LARGEST, largest
from lowering.launch.assume.search import Choice
from lowering.launch.assume.terms import Trace, Unknown

FAR_ENOUGH = 3


def pickers(trace: Trace, choice: Choice, buffers: Collection[str]) -> list[Unknown]:
    """The uniforms that move an access along one of `buffers`, by the widest step first."""
    steps = {
        unknown: max(_steps(trace, choice, unknown, buffers), default=0)
        for unknown, role in choice.roles.items()
        if role in (Role.OFFSET, Role.EXTENT)
        and unknown.offset is not None
        and not unknown.scalar.is_float
    }
    return sorted(filter(steps.__getitem__, steps), key=steps.__getitem__, reverse=True)


def _steps(
    trace: Trace, choice: Choice, unknown: Unknown, buffers: Collection[str]
) -> Iterator[int]:
    """The bytes by which each access moves on with `unknown`, if it keeps its form.

    One that also bounds a loop is a position only if it steps over whole parts, from the start.
    """
    here, there = (Trial(trace, {**choice.values, unknown: n}, 1) for n in (0, FAR_ENOUGH))
    for access in trace.accesses:
        if access.buffer.name not in buffers or not access.address.sources & trace.bits[unknown]:
            continue
        windows = []
        for trial in here, there:
            address, region = trial.forms.of(access.address), trial.regions.at(access.path)
            settled = region.settled(address, 1)
            windows.append((settled.range(address)[0], span(address, settled) + access.width))
        (start, width), (later, later_width) = windows
        if not (0 <= start < later and here.regions.at(access.path).is_possible):
            continue
        step = -(-int(later - start) // FAR_ENOUGH)
        if choice.roles[unknown] is Role.OFFSET or later_width == width <= later - start:
            yield step


def maxima(
    trace: Trace, choice: Choice, unknowns: list[Unknown], sizes: Mapping[str, int]
) -> dict[Unknown, int]:
    """How far each of `unknowns` may go, with those before it at their most, if past 0."""
    values = {**choice.values, **dict.fromkeys(unknowns, 0)}
    names = {access.buffer.name for access in trace.accesses}

    def reaches(unknown: Unknown, value: int) -> dict[str, int]:
        trial = Trial(trace, {**values, unknown: value}, 1)
        return {name: trial.reach(name) for name in names}

    def maximum(unknown: Unknown) -> int:
        first = reaches(unknown, 0)

        def fits(value: int) -> bool:
            found = reaches(unknown, value)
            return all(found[n] <= max(sizes[n], first[n]) for n in names & sizes.keys())

        most = largest(fits, 0)
        if most < LARGEST:
            return most
        # The kernel wraps it, clamps it or turns it away itself.
        cells = max(sizes.values())
        is_endless = any(
            n > reaches(unknown, cells)[b]
            for b, n in reaches(unknown, most).items()
            if b not in sizes
        )
        return cells if is_endless else most

    found = {}
    for unknown in unknowns:
        found[unknown] = maximum(unknown)
        if found[unknown] < LARGEST:
            values[unknown] = found[unknown]
    return {unknown: most for unknown, most in found.items() if most}
