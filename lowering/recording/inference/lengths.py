"""Finds the one length in which some runs differ, and the axis of each input that has it.

In: runs that are wired alike. Out: the length in each run, and the inputs that follow it. A mask of
24, 80 and 48 bytes and ids of 48, 160 and 96 have the lengths 6, 20 and 12, if a uniform says so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from grammar.diagnostics import Unsupported
from grammar.frozen import frozen, frozen_by_identity
from grammar.types import is_runtime_sized, round_up, runtime_array, scalar_types, size_of
from lowering.recording.inference.footprints import Footprint
from lowering.recording.inference.runs import Routine, data_uses
from lowering.recording.traces.events import ROUNDING
from lowering.recording.traces.memory import Origin, Written, bytes_of, from_host
from lowering.recording.traces.replay import Launch, Timeline, Use

Series = tuple[int, ...]
"""A number in each run."""
LANES = 4
MOST_READERS_ASKED = 8


@frozen
class Rows:
    """A tensor of `outer` blocks of `extent` rows of `inner` scalars, in the longest run.

    A `square` one has as many scalars in a row as it has rows. `size` counts bytes.
    """

    size: int
    outer: int
    extent: int
    inner: int
    square: bool = False


@frozen
class Length:
    """`rows` has each input that follows the length, by where the `longest` run had it from."""

    series: Series
    longest: int
    rows: Mapping[Origin, Rows]

    @property
    def limit(self) -> int:
        return self.series[self.longest]


@frozen_by_identity
class Port:
    """A binding that starts with something else in each run, and the bytes of that."""

    step: int
    uses: tuple[Use, ...]
    sizes: Series

    @property
    def width(self) -> int:
        return size_of(scalar_types(self.uses[0].variable.type)[0])


class Runs:
    """The runs of a routine side by side. `footprint` takes each uniform as the launch has it."""

    def __init__(
        self, timeline: Timeline, routine: Routine, footprint: Callable[[Launch], Footprint | None]
    ) -> None:
        self.timeline, self.routine, self.footprint = timeline, routine, footprint

    def launches(self, step: int) -> list[Launch]:
        return [self.timeline.launches[start + step] for start in self.routine.starts]

    def bindings(self, step: int) -> Iterator[tuple[Use, ...]]:
        return zip(*map(data_uses, self.launches(step)), strict=True)

    def varying_ports(self) -> list[Port]:
        """At their first readers."""
        ports, seen = [], set()
        for step in range(self.routine.length):
            for uses in self.bindings(step):
                origins = tuple(use.before[0].origin for use in uses)
                if self.is_given(uses) and origins not in seen:
                    seen.add(origins)
                    ports.append(
                        Port(step, uses, tuple(map(self.size_at, self.launches(step), uses)))
                    )
        return [port for port in ports if len(set(port.sizes)) > 1]

    def is_given(self, uses: Sequence[Use]) -> bool:
        """Whether each run is handed something else here. A cache of fixed size stays in place."""
        origins = [use.before[0].origin for use in uses]
        is_own = isinstance(origins[0], Written) and origins[0].launch >= self.routine.starts[0]
        is_in_place = isinstance(origins[-1], Written) and len({use.range for use in uses}) == 1
        return uses[0].is_loaded and len(set(origins)) > 1 and not (is_own or is_in_place)

    def size_at(self, launch: Launch, use: Use) -> int:
        """What was put there, less any padding at its end that the step does not read."""
        head = use.before[0]
        size, footprint = head.size, self.footprint(launch)
        if isinstance(head.origin, Written):
            writer = self.footprint(self.timeline.launches[head.origin.launch])
            ends = writer.writes.get(head.origin.variable) if writer else None
            size = min(size, ends[1] - head.offset) if ends else size
        if not footprint or use.variable.name not in footprint.reads:
            return size
        type_ = use.variable.type
        stride = runtime_array(type_)[1] if is_runtime_sized(type_) else 1
        reach = round_up(footprint.reads[use.variable.name][1], stride)
        return reach if 0 < size - reach < ROUNDING else size

    def uniform_series(self) -> set[Series]:
        """Each word of a uniform that changes, whatever it means."""
        found: set[Series] = set()
        for step in range(self.routine.length):
            uniforms = (
                [u.before for u in each.uses if u.is_uniform] for each in self.launches(step)
            )
            for versions in zip(*uniforms, strict=False):
                if all(map(from_host, versions)):
                    words = (np.frombuffer(bytes_of(each), "<u4").tolist() for each in versions)
                    found.update(zip(*words, strict=False))
        return {series for series in found if min(series) < max(series)}

    def pitches(self, step: int, uses: Sequence[Use], run: int) -> frozenset[int]:
        """The bytes from one element, row or plane that a step reads to the next."""
        footprint = self.footprint(self.launches(step)[run])
        return (
            footprint.pitches.get(uses[run].variable.name, frozenset())
            if footprint
            else frozenset()
        )

    def readers(self, port: Port, run: int) -> Iterator[tuple[int, tuple[Use, ...]]]:
        """The bindings that have the port, or what is made of it element by element."""
        alike = {port.uses[run].before[0].origin}
        for step in range(port.step, self.routine.length):
            for uses in self.bindings(step):
                if uses[run].is_loaded and uses[run].before[0].origin in alike:
                    yield step, uses
                    footprint = self.footprint(self.launches(step)[run])
                    alike |= {
                        Written(self.routine.starts[run] + step, result)
                        for result, names in (footprint.mirrors.items() if footprint else ())
                        if uses[run].variable.name in names
                    }


def length_of(runs: Runs, ports: Sequence[Port]) -> Length:
    series = _counting_series(runs, ports)
    longest = max(range(len(series)), key=lambda run: (series[run], run))
    rows = {}
    for port in ports:
        origin, size = port.uses[longest].before[0].origin, port.sizes[longest]
        if slope := _slope(port.sizes, series, port.width):
            extent = size // slope
            inner = _row_bytes(runs, port, series, longest, extent) or slope
            rows[origin] = Rows(size, slope // inner, extent, inner // port.width)
        elif slope is None:
            extent = series[longest]
            rows[origin] = Rows(size, size // port.width // extent**2, extent, extent, square=True)
    if all(each.square for each in rows.values()):
        raise _no_length()
    shift = min(each.extent for each in rows.values()) - series[longest]
    if shift > 0 and any(_is_multiple(port.sizes, series, port.width) for port in ports):
        shift = 0  # the spare rows only round an upload up
    return Length(tuple(number + shift for number in series), longest, rows)


def _no_length() -> Unsupported:
    return Unsupported(
        "the runs differ in their sizes, and no one length explains those of their inputs",
        help="let only one size vary, or choose runs that do with --runs",
    )


def _counting_series(runs: Runs, ports: Sequence[Port]) -> Series:
    """The series that counts the rows of an input, and that the sizes of all follow.

    Where an input's rows do not show, multiples of the length do as much. The smallest is then
    taken, unless that counts vec4s.
    """
    rows = {port: _row_counts(runs, port) for port in ports}
    found = {*(series for series, _ in rows.values()), *runs.uniform_series()}
    if not (candidates := {series for series in found if _explains(series, ports)}):
        raise _no_length()
    results = _result_sizes(runs)
    candidates = {s for s in candidates if _slope(results, s, 2) is not None} or candidates

    def span(series: Series) -> tuple[int, bool, Series]:
        counts = any(_is_multiple(port.sizes, series, port.width) for port in ports)
        return max(series) - min(series), not counts, series

    least = min(candidates, key=span)
    counted = [
        (span(series), series, is_sure) for series, is_sure in rows.values() if series in candidates
    ]
    (rise, *_), series, is_sure = min(counted, default=(span(least), least, True))
    return series if is_sure or rise == LANES * span(least)[0] else least


def _explains(series: Series, ports: Sequence[Port]) -> bool:
    """Whether every port's size follows it, and some port has that many rows, or a few more."""
    squares, counts = tuple(number**2 for number in series), False
    for port in ports:
        slope = _slope(port.sizes, series, port.width)
        if slope is None and not _is_multiple(port.sizes, squares, port.width):
            return False
        # Any two sizes lie on a line, so two say little.
        is_whole = len(set(series)) > 2 and slope and not any(size % slope for size in port.sizes)
        counts = counts or bool(is_whole) or _is_multiple(port.sizes, series, port.width)
    return counts


def _row_counts(runs: Runs, port: Port) -> tuple[Series, bool]:
    """And whether those are surely rows, not the scalars of a flat reading."""
    ends = (port.sizes.index(extreme(port.sizes)) for extreme in (min, max))
    short, long = (runs.pitches(port.step, port.uses, run) for run in ends)
    blocks = max(port.sizes) // min(long - short, default=max(port.sizes)) or 1
    fitting = (p for p in short & long if not any(size % (p * blocks) for size in port.sizes))
    pitch = max(fitting, default=port.width)
    is_index = not scalar_types(port.uses[0].variable.type)[0].is_float
    return tuple(size // (pitch * blocks) for size in port.sizes), pitch > port.width or is_index


def _result_sizes(runs: Runs) -> Series:
    """The bytes that the host reads after each run. They show what a rounded upload hides."""
    ends = {start + runs.routine.length: 0 for start in runs.routine.starts}
    for readback in runs.timeline.readbacks:
        if readback.launches in ends:
            ends[readback.launches] = max(ends[readback.launches], readback.source.size)
    return tuple(ends.values())


def _is_multiple(sizes: Series, series: Series, width: int) -> bool:
    factor = max(sizes) // max(series) // width * width
    return factor > 0 and all(
        0 <= s - factor * n < ROUNDING for s, n in zip(sizes, series, strict=True)
    )


def _slope(sizes: Series, series: Series, width: int) -> int | None:
    """The bytes that one more in `series` adds to `sizes`, if that is the same throughout."""
    rise = sizes[series.index(max(series))] - sizes[series.index(min(series))]
    guess = round(rise / (max(series) - min(series)) / width) * width
    slope = (
        max(sizes) // max(series) // width * width if _is_multiple(sizes, series, width) else guess
    )
    rests = [size - slope * number for size, number in zip(sizes, series, strict=True)]
    return slope if slope >= 0 and max(rests) - min(rests) < ROUNDING else None


def _row_bytes(runs: Runs, port: Port, series: Series, longest: int, extent: int) -> int | None:
    """A pitch that grows with the length spans its axis. If none does, that axis is the first."""
    shortest = series.index(min(series))
    fewer, row = extent - series[longest] + series[shortest], port.sizes[longest] // extent
    for _, (step, uses) in zip(
        range(MOST_READERS_ASKED), runs.readers(port, longest), strict=False
    ):
        short, long = (runs.pitches(step, uses, run) for run in (shortest, longest))
        for pitch in sorted(long):
            inner, rest = divmod(pitch, extent)
            if not (rest or inner % port.width or row % inner) and inner * fewer in short:
                return inner
    return None
