"""Finds the runs in a timeline: the same dispatches, repeated, with a readback in between."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence

from grammar.frozen import frozen
from lowering.recording.traces.memory import Written, Zeros
from lowering.recording.traces.replay import Launch, Timeline, Use

MAX_PAUSES_IN_A_RUN = 32
MAX_ROUTINES = 8
TAKEN = "\0"
"""Stands, in the text of a timeline, for a launch that belongs to a routine already."""


@frozen
class Routine:
    """`length` launches, which the program ran from each of `starts`."""

    length: int
    starts: tuple[int, ...]

    @property
    def launches(self) -> set[int]:
        return {start + step for start in self.starts for step in range(self.length)}

    def run_of(self, origin: object) -> int | None:
        """The run that wrote `origin`, if one of these did."""
        if not isinstance(origin, Written):
            return None
        run = bisect_right(self.starts, origin.launch) - 1
        return run if run >= 0 and origin.launch < self.starts[run] + self.length else None

    def __str__(self) -> str:
        runs = f"{len(self.starts)} run{'s' * (len(self.starts) != 1)}"
        return f"{runs} of {self.length} dispatch{'es' * (self.length != 1)}"


def signature(launch: Launch) -> Hashable:
    """What must be equal for two launches to be the same step of a static model."""
    sizes = tuple(use.range.size for use in launch.uses)
    return launch.kernel, launch.constants, launch.workgroups, sizes


def data_uses(launch: Launch) -> list[Use]:
    """The bindings other than uniforms, in the order of their slots."""
    uses = (use for use in launch.uses if not use.is_uniform)
    return sorted(uses, key=lambda use: use.variable.slot or (0, 0))


def outline(launch: Launch) -> Hashable:
    """What stays when a framework picks another kernel for the same job at another size."""
    return tuple(use.is_stored for use in data_uses(launch))


def wiring(timeline: Timeline, start: int, length: int) -> Hashable:
    """For each binding that a run only loads from, the step of that run which filled it, if any."""
    heads = (
        use.before[0].origin
        for launch in timeline.launches[start : start + length]
        for use in data_uses(launch)
        if not use.is_stored
    )
    return tuple(max(h.launch - start, -1) if isinstance(h, Written) else -1 for h in heads)


def find_families(timeline: Timeline) -> list[Routine]:
    """Runs that are wired alike, and that share weights or kernels, whatever their sizes."""
    families = []
    for routine in find_routines(timeline, outline):
        groups: dict[Hashable, list[int]] = {}
        for start in routine.starts:
            groups.setdefault(wiring(timeline, start, routine.length), []).append(start)
        families += [Routine(routine.length, tuple(s)) for s in groups.values() if len(s) > 1]
    return [family for family in families if is_one_network(timeline, family)]


def is_one_network(timeline: Timeline, routine: Routine) -> bool:
    runs = [timeline.launches[start : start + routine.length] for start in routine.starts]
    loaded = (
        {use.before[0] for launch in run for use in data_uses(launch) if use.is_loaded}
        for run in runs
    )
    weights = (piece for piece in set.intersection(*loaded) if not isinstance(piece.origin, Zeros))
    return any(weights) or len({tuple(launch.kernel for launch in run) for run in runs}) == 1


def find_routines(
    timeline: Timeline, key: Callable[[Launch], Hashable] = signature
) -> list[Routine]:
    """What the program did twice or more, the routine with the most launches in all first."""
    letters: dict[Hashable, str] = {}
    text = "".join(
        letters.setdefault(key(launch), chr(len(letters) + 1)) for launch in timeline.launches
    )
    pauses = sorted(timeline.pauses | {0})
    routines: list[Routine] = []
    while len(routines) < MAX_ROUTINES and (pattern := best_pattern(text, pauses)):
        routines.append(Routine(len(pattern), occurrences(text, pattern)))
        for start in routines[-1].starts:
            text = text[:start] + TAKEN * len(pattern) + text[start + len(pattern) :]
    return routines


def best_pattern(text: str, pauses: Sequence[int]) -> str:
    """The stretch between two pauses whose repeats cover most of `text`; the shortest such."""
    best, best_score, seen = "", (0, 0), set()
    for index, end in enumerate(pauses):
        for start in pauses[max(index - MAX_PAUSES_IN_A_RUN, 0) : index]:
            pattern = text[start:end]
            if pattern in seen or TAKEN in pattern:
                continue
            seen.add(pattern)
            count = text.count(pattern)
            score = count * len(pattern), -len(pattern)
            if count > 1 and score > best_score:
                best, best_score = pattern, score
    return best


def occurrences(text: str, pattern: str) -> tuple[int, ...]:
    """Searches from the end, so that set-up which looks like a run's start stays set-up."""
    starts, end = [], len(text)
    while (start := text.rfind(pattern, 0, end)) >= 0:
        starts.append(end := start)
    return tuple(reversed(starts))


def first_difference(timeline: Timeline) -> str | None:
    """Why runs that use the same kernels in the same order are still not one routine."""
    for routine in find_routines(timeline, lambda launch: launch.kernel)[:1]:
        for step in range(routine.length):
            first, second = (timeline.launches[start + step] for start in routine.starts[:2])
            aspects: dict[str, Callable[[Launch], object]] = {
                "workgroups": lambda launch: launch.workgroups,
                "overrides": lambda launch: dict(launch.constants),
                "binding sizes": lambda launch: [use.range.size for use in launch.uses],
            }
            for name, aspect in aspects.items():
                if aspect(first) != aspect(second):
                    return (
                        f"dispatch {step + 1} ('{first.kernel.entry.name}') has {name} "
                        f"{aspect(first)} in the first run and {aspect(second)} in the second"
                    )
    return None
