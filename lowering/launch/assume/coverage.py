"""Finds a manifest's step whose workgroups stop short of what its dynamic values may ask for.

A program that ran up to position 40 dispatched one workgroup of 64 for its scores. Given a limit
of 127, that step needs two, as the program itself would have launched.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from grammar.diagnostics import BadInput, Diagnostic
from lowering.launch.assume.faults import Trial
from lowering.launch.assume.room import Counts, along, largest
from lowering.launch.assume.terms import behind
from lowering.launch.assume.trace import trace_kernels
from lowering.launch.names import quoted
from lowering.launch.step import Draft

MOST_WORKGROUPS = 1 << 24


def covering(draft: Draft, is_recorded: bool) -> tuple[Draft, list[Diagnostic]]:
    """A recording's counts are extended. Those that a user wrote are theirs to change."""
    counts = _covering_counts(draft)
    if not (counts and draft.workgroups) or counts == draft.workgroups:
        return draft, []
    names = quoted(field.name for field in draft.parameters if field.maximum)
    message = (
        f"{list(draft.workgroups)} workgroups do not cover the limit of {names}, "
        f"which needs {list(counts)}"
    )
    if not is_recorded:
        raise BadInput(message, help="raise the step's `dispatch`, or lower the limit")
    note = Diagnostic("info", f"{message}; the model uses those")
    return replace(draft, workgroups=counts), [note]


def _covering_counts(draft: Draft) -> Counts | None:
    """Its counts, raised as far as a guard on a dynamic value lets more workgroups reach further.

    A loop over the whole grid reaches every cell with any number of them, and keeps its counts.
    """
    counts = draft.workgroups
    if counts and any(field.maximum for field in draft.parameters):
        for axis in _guarded_axes(draft):
            for corner in _corners(draft):
                counts = _raised(corner, counts, axis)
    return counts


def _corners(draft: Draft) -> Iterator[Draft]:
    """With all dynamic values at their limits, and with each alone, as for `i < end - start`."""
    names = {field.name for field in draft.parameters if field.maximum}
    for raised in (names, *({name} for name in sorted(names) if len(names) > 1)):
        fields = (
            replace(field, values=(field.maximum * (field.name in raised),) * len(field.offsets))
            if field.maximum
            else field
            for field in draft.parameters
        )
        yield replace(draft, parameters=tuple(fields))


def _guarded_axes(draft: Draft) -> list[int]:
    """Those along which an id is compared with a dynamic value."""
    axes = set()
    for test in trace_kernels([draft]).terms:
        if test.op in ("<", "==", "min") and not test.operands[0].scalar.is_float:
            ids = [term.value for term in behind([test]) if term.op == "id"]
            if any(each.is_dynamic for each in ids):
                axes |= {each.axis for each in ids if each.axis is not None}
    return sorted(axes)


def _raised(draft: Draft, counts: Counts, axis: int) -> Counts:
    def reached(count: int) -> list[float]:
        trace = trace_kernels([replace(draft, workgroups=along(counts, axis, count))])
        trial = Trial(trace, {}, 1)
        return [end for _, address, region in trial.live() for end in region.range(address)]

    furthest = reached(MOST_WORKGROUPS)
    if furthest == reached(counts[axis]) or furthest != reached(MOST_WORKGROUPS // 2):
        return counts
    return along(counts, axis, largest(lambda count: reached(count) != furthest, counts[axis]) + 1)
