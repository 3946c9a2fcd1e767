"""Finds the runs in a timeline: the same dispatches, repeated, with a readback in between."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from lowering.recording.traces.replay import Launch, Timeline

MAX_PAUSES_IN_A_RUN = 32
MAX_ROUTINES = 8
TAKEN = "\0"
"""Stands, in the text of a timeline, for a launch that belongs to a routine already."""


@dataclass(frozen=True, slots=True)
class Routine:
    """`length` launches, which the program ran from each of `starts`."""

    length: int
    starts: tuple[int, ...]

    def __str__(self) -> str:
        runs = f"{len(self.starts)} run{'s' * (len(self.starts) != 1)}"
        return f"{runs} of {self.length} dispatch{'es' * (self.length != 1)}"


def signature(launch: Launch) -> Hashable:
    """What must be equal for two launches to be the same step of a static model."""
    sizes = tuple(use.range.size for use in launch.uses)
    return launch.kernel, launch.constants, launch.workgroups, sizes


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
