"""What the inference finds: the steps of one run, and what goes in and comes out."""

from __future__ import annotations

from collections.abc import Mapping

from grammar.frozen import frozen
from lowering.recording.inference.host_work import HostWork
from lowering.recording.inference.outputs import Output
from lowering.recording.inference.runs import Routine
from lowering.recording.inference.sources import Role, Source, Values
from lowering.recording.inference.uniforms import Knob, Setting
from lowering.recording.traces.replay import Launch, Timeline

Shape = tuple[int | str, ...]
"""An axis that follows the length is a string, such as "length + 1"."""


def plus(name: str, offset: int) -> str:
    return f"{name} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else name


@frozen
class Bound:
    """A buffer binding. `name` suits what a step stores there."""

    variable: str
    name: str
    before: Values
    is_loaded: bool
    is_stored: bool
    is_kept: bool


@frozen
class Step:
    number: int
    launch: Launch
    settings: tuple[Setting, ...]
    bindings: tuple[Bound, ...]


@frozen
class Program:
    """Only what the outputs need. `frozen` knobs changed, and the user made them constant.

    If the runs differ in a `length`, the steps are those of the longest. A cache that is `growing`
    comes in as a source and goes out as an output. `recorded` is the timeline as the program ran.
    """

    routine: Routine
    other_routines: dict[int, Routine]
    steps: tuple[Step, ...]
    sources: tuple[Source, ...]
    knobs: tuple[Knob, ...]
    frozen: tuple[Knob, ...]
    outputs: tuple[Output, ...]
    recorded: Timeline
    length: Knob | None
    shapes: Mapping[str, Shape]
    growing: Mapping[str, str]
    host_work: tuple[HostWork, ...]

    @property
    def following(self) -> dict[str, str]:
        """The dynamic values that were the length plus a constant in every run, as such sums."""
        sums: dict[str, str] = {}
        for knob in self.knobs:
            if self.length and knob.maximum is not None and len(knob.seen) == len(self.length.seen):
                offsets = {int(a - b) for a, b in zip(knob.seen, self.length.seen, strict=True)}
                sums |= {knob.name: plus(self.length.name, *offsets)} if len(offsets) == 1 else {}
        return sums

    @property
    def fields(self) -> tuple[Knob, ...]:
        """The inputs that are not buffers."""
        following = self.following
        free = (knob for knob in self.knobs if knob.name not in following)
        return (*free, *filter(None, [self.length]))

    @property
    def kept(self) -> list[Source]:
        """The state that stays in one buffer."""
        return [source for source in self.having(Role.STATE) if source.name not in self.growing]

    def having(self, role: Role) -> list[Source]:
        return [source for source in self.sources if source.role is role]
