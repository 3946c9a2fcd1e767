"""Chooses the runs that the model is made from."""

from __future__ import annotations

from collections.abc import Iterator

from grammar.diagnostics import BadInput, Unsupported
from grammar.frozen import frozen
from lowering.recording.inference.choices import LENGTH, Choices
from lowering.recording.inference.footprints import Footprints
from lowering.recording.inference.lengths import Length, Runs
from lowering.recording.inference.runs import (
    Routine,
    find_families,
    find_routines,
    first_difference,
)
from lowering.recording.inference.stretching import made_alike
from lowering.recording.traces.replay import Timeline


@frozen
class Selection:
    """In this `timeline` the runs of `routine` are alike, even if they had another `length`."""

    timeline: Timeline
    routine: Routine
    others: dict[int, Routine]
    length: Length | None = None


def select(timeline: Timeline, choices: Choices, footprints: Footprints) -> Selection:
    """Runs that differ in a length are one routine. Any that differ otherwise stay apart."""
    if not timeline.launches:
        raise Unsupported(f"the program ran no compute kernel{left_out_note(timeline)}")
    if not timeline.pauses:
        raise Unsupported(
            f"the program never read back what a kernel wrote{left_out_note(timeline)}",
            help="a model's outputs are the results that the program maps for reading",
        )
    exact = find_routines(timeline)
    families = [] if LENGTH in choices.constants else [*widening(find_families(timeline), exact)]
    covered = {number for family in families for number in family.launches}
    merged = [*families, *(routine for routine in exact if covered.isdisjoint(routine.launches))]
    merged.sort(key=lambda routine: -len(routine.launches))
    if families and 0 < choices.routine <= len(merged):
        routine, others = chosen(merged, choices)
        try:
            if alike := made_alike(Runs(timeline, routine, footprints.as_launched)):
                return Selection(alike[0], routine, others, alike[1])
        except Unsupported:
            if not exact:
                raise
    if not exact and (difference := first_difference(timeline)):
        raise Unsupported(
            f"no two runs are alike: {difference}",
            help="runs may differ in the length of their inputs, and in nothing else",
        )
    return Selection(timeline, *chosen(exact or [Routine(len(timeline.launches), (0,))], choices))


def widening(families: list[Routine], exact: list[Routine]) -> Iterator[Routine]:
    """A family may join whole routines, but not drop runs of one, or cut them elsewhere."""
    for family in families:
        own = family.launches
        touched = (each for each in exact if not own.isdisjoint(each.launches))
        if not any(each.length % family.length or own < each.launches for each in touched):
            yield family


def left_out_note(timeline: Timeline) -> str:
    named = "; ".join(foreign.what for foreign in timeline.foreign[:5])
    return f"; a model cannot have {named}" if named else ""


def chosen(found: list[Routine], choices: Choices) -> tuple[Routine, dict[int, Routine]]:
    routines = dict(enumerate(found, 1))
    if choices.routine not in routines:
        listed = "; ".join(f"{number}: {routine}" for number, routine in routines.items())
        raise BadInput(f"there is no routine {choices.routine}", help=f"the trace has {listed}")
    routine = routines.pop(choices.routine)
    count = len(routine.starts)
    if late := [span.start for span in choices.runs if span.start > count]:
        raise BadInput(f"there is no run {late[0]}: the trace has {routine}")
    starts = tuple(
        start
        for run, start in enumerate(routine.starts, 1)
        if not choices.runs or any(run in span for span in choices.runs)
    )
    return Routine(routine.length, starts), routines
