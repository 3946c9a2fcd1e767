"""Which loops have turned out to have no closed form."""

from __future__ import annotations

from dataclasses import dataclass, field

from grammar import ir
from lowering.lift.lazy_loads import NoClosedForm

MOST_UNROLLED_TURNS = 32


@dataclass
class Plan:
    """What the attempts so far have shown of loops with no closed form.

    One that writes memory is first `promoted`: the cells are solved together with its variables.
    Then a short one is `recurrent`, and unrolled. If that fails or grows large, it is `generic`.
    """

    promotable: set[ir.Loop] = field(default_factory=set)
    promoted: set[ir.Loop] = field(default_factory=set)
    recurrent: dict[ir.Loop, NoClosedForm] = field(default_factory=dict)
    generic: dict[ir.Loop, NoClosedForm] = field(default_factory=dict)
    turns: dict[ir.Loop, int] = field(default_factory=dict)
    most_unrolled: int = MOST_UNROLLED_TURNS

    def stop_unrolling(self) -> None:
        self.generic.update(self.recurrent)
        self.recurrent.clear()
        self.most_unrolled = 0

    def demote(self, failure: NoClosedForm) -> None:
        loop = failure.loop
        if loop in self.promotable and loop not in self.promoted:
            self.promoted.add(loop)
        elif (
            self.recurrent.pop(loop, None) is None
            and 1 < self.turns.get(loop, 0) <= self.most_unrolled
        ):
            self.recurrent[loop] = failure
        else:
            self.generic[loop] = failure
