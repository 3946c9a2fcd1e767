"""The record of what a kernel reads and writes, in program order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field

from grammar.diagnostics import Span
from grammar.frozen import frozen
from lowering.formula.core.terms import Term
from lowering.lift.memory.versions import Memory


@frozen
class Access:
    """A read, or a write of `value`, by each invocation for which `path` holds."""

    memory: Memory
    path: Term
    address: Term
    span: Span
    value: Term | None = None
    is_atomic: bool = False
    op: str | None = None


@frozen
class Barrier:
    """Any barrier is taken to order storage, as real devices do and real kernels rely on."""

    orders_workgroup_memory: bool


@frozen
class Repeat:
    """A loop's events, once for each value of `counter`."""

    counter: Term
    events: list[Event] = field(default_factory=list)


Event = Access | Barrier | Repeat


def flattened(events: Sequence[Event]) -> Iterator[Access | Barrier]:
    for event in events:
        if isinstance(event, Repeat):
            yield from flattened(event.events)
        else:
            yield event


def accesses_to(memory: Memory, events: Sequence[Event]) -> list[Access]:
    return [e for e in flattened(events) if isinstance(e, Access) and e.memory is memory]
