"""From a trace to the one run that it repeats: its steps, what goes in, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from grammar.diagnostics import BadInput, Unsupported
from grammar.limits import recursion_room
from grammar.types import U32, scalar_types
from lowering.launch.names import quoted, suggest
from lowering.recording.inference.checks import (
    RunsDiffer,
    check_ports,
    check_program,
    check_sources,
)
from lowering.recording.inference.choices import LENGTH, Choices, Names
from lowering.recording.inference.extents import Access, Extents
from lowering.recording.inference.footprints import Footprints
from lowering.recording.inference.host_work import HostWork, host_work
from lowering.recording.inference.lengths import Length
from lowering.recording.inference.outputs import Output, named_outputs, read_back
from lowering.recording.inference.ports import (
    handed_back,
    rows_of,
    varying_shapes,
    with_shapes,
)
from lowering.recording.inference.program import Bound, Program, Step
from lowering.recording.inference.readings import readings_of
from lowering.recording.inference.selection import select
from lowering.recording.inference.sources import Role, Site, Source, Sources
from lowering.recording.inference.uniforms import Knob, Setting, Uniforms, fixed
from lowering.recording.traces.effects import covers
from lowering.recording.traces.events import Buffer, Event
from lowering.recording.traces.kernels import Kernels
from lowering.recording.traces.memory import Piece, Upload, Written, Zeros, from_host, same_bytes
from lowering.recording.traces.replay import Launch, Timeline, replay

Progress = Callable[[str, int, int], None]
"""Is told an activity, and how many of how many steps of it are done."""


@recursion_room()
def infer(trace: Sequence[Event], choices: Choices, progress: Progress) -> Program:
    kernels, footprints = Kernels(), Footprints()

    def program(moving: Sequence[Buffer]) -> Program:
        progress("following the trace", 0, 1)
        timeline = replay(trace, kernels, moving)
        return Inference(timeline, choices, footprints, progress).program()

    try:
        return program(())
    except RunsDiffer as error:
        # A cache that is appended to by copies, or through a dynamic offset, looks like this.
        try:
            return program(error.buffers)
        except RunsDiffer:
            raise error from None


class Inference:
    def __init__(
        self, timeline: Timeline, choices: Choices, footprints: Footprints, progress: Progress
    ) -> None:
        self.selection = selection = select(timeline, choices, footprints)
        self.recorded, self.timeline, self.routine = timeline, selection.timeline, selection.routine
        self.choices = choices
        self.names = names = Names(renamed=choices.names)
        self.length = length_knob(selection.length, names, choices) if selection.length else None
        first = self.routine.starts[0]
        numbers = range(first, first + self.routine.length)
        self.uniforms = Uniforms({n: self.launches(n) for n in numbers}, choices, names)
        self.sources = Sources(self.timeline, self.routine, choices, names)
        self.footprints = footprints
        seen = (*self.sources.first_loads, *self.sources.read_back)
        self.read_buffers = {
            self.timeline.writer_of(origin).range.buffer
            for origin in seen
            if isinstance(origin, Written)
        }
        self.accesses = cache(self.accesses_of)
        self.extents = Extents(self.sources, self.accesses)
        for done, number in enumerate(numbers):
            progress("finding tensors", done, len(numbers))
            self.extents.settle(number)
        self.read_back = read_back(self.sources, self.extents)
        self.steps = {number: self.step(number) for number in numbers}

    def numbers(self, number: int) -> tuple[int, ...]:
        """A step's launch in each run. One of the set-up is the same for all."""
        first = self.routine.starts[0]
        return tuple(number if number < first else number + s - first for s in self.routine.starts)

    def launches(self, number: int) -> list[Launch]:
        return [self.timeline.launches[each] for each in self.numbers(number)]

    def settings(self, number: int) -> list[Setting]:
        if number in self.uniforms.settings:
            return self.uniforms.settings[number]
        return [*map(fixed, readings_of([self.timeline.launches[number]]))]  # of the set-up

    def accesses_of(self, number: int) -> list[Access]:
        launches, settings = self.launches(number), self.settings(number)
        launch = launches[0]
        given = {setting.field.variable for setting in settings}
        ordinal = abs(number - self.routine.starts[0]) + 1
        sites = [
            Site(self.numbers(number), uses, ordinal)
            for uses in zip(*(each.uses for each in launches), strict=True)
            if uses[0].variable not in given
        ]
        footprint = self.footprints.of(launch, settings)
        # The limit of a dynamic value may yet be raised, and the step then reaches further.
        is_static = not any(knob.shapes for setting in settings for knob in setting.knobs)
        accesses = []
        for site in sites:
            use = site.uses[0]
            kept = site.name in self.choices.state or (
                self.matters(site) and self.moves(site, sites, settings, launch)
            )
            loaded = use.is_loaded
            if use.is_stored and footprint and not kept:
                loaded = use.variable.name in footprint.reads
            is_sized = use.range.buffer.texture or use.variable in launch.kernel.effects.measured
            is_exact = is_static and not (kept or is_sized)
            accesses.append(Access(site, loaded, kept, footprint if is_exact else None))
        return accesses

    def step(self, number: int) -> Step:
        self.extents.settle(number)
        bindings = tuple(
            Bound(
                access.variable,
                access.site.name,
                self.extents.contents(access)
                if self.matters(access.site)
                else (Piece(Zeros(), 0, access.size),),
                access.is_loaded,
                access.is_stored,
                access.is_kept,
            )
            for access in self.accesses(number)
        )
        return Step(number, self.timeline.launches[number], tuple(self.settings(number)), bindings)

    def matters(self, site: Site) -> bool:
        """What nothing ever reads, such as a flag for errors, may start each step as zeros."""
        first = site.uses[0]
        if first.is_loaded or not first.is_stored or site.name in self.choices.outputs:
            return True
        is_read = any(use.range.buffer in self.read_buffers for use in site.uses)
        return is_read or site.name in self.choices.state

    def moves(
        self,
        site: Site,
        sites: Sequence[Site],
        settings: Sequence[Setting],
        launch: Launch,
    ) -> bool:
        """Whether a binding's stores can go to other places in another run, as a cache's do."""
        steering = launch.kernel.effects.steering.get(site.uses[0].variable, frozenset())
        if any(
            setting.knobs and covers(steering, setting.field.variable, setting.field.offsets[0])
            for setting in settings
            if not setting.field.scalar.is_float
        ):
            return True
        steerers = {part.variable for part in steering}
        return site.is_one_buffer and any(
            other.uses[0].variable in steerers and has_changing_integers(other) for other in sites
        )

    def program(self) -> Program:
        outputs = self.chosen(named_outputs(self.read_back, self.sources))
        steps, sources = self.needed(piece for output in outputs for piece in output.values)
        knobs = [knob for step in steps for setting in step.settings for knob in setting.knobs]
        growing = dict(handed_back(sources, outputs, self.selection.length))
        for source in sources:
            if source.role is Role.STATE and rows_of(source, self.selection.length):
                growing[source.name] = self.grown(source, outputs).name
        for step in steps:
            self.check_counts(step)
        self.check_choices()
        check_sources(sources)
        program = Program(
            self.routine,
            self.selection.others,
            tuple(steps),
            tuple(sources),
            tuple(dict.fromkeys(knobs)),
            tuple(self.uniforms.frozen),
            tuple(outputs),
            self.recorded,
            self.length,
            dict(varying_shapes(sources, steps, self.selection.length, self.length)),
            growing,
            self.host_work(sources, outputs, knobs),
        )
        check_program(program)
        check_ports(program, self.choices, self.names)
        return with_shapes(program, self.choices.shapes)

    def grown(self, source: Source, outputs: list[Output]) -> Output:
        """All of what a run leaves in a cache, which is added to `outputs` if it is not there."""
        origin = source.following[0].origin
        writer = self.extents.writer(Piece(origin, 0, 0))
        if len(source.following) > 1 or source.following[0].offset or not writer:
            raise Unsupported(f"`{source.name}` grows, and is put together from several results")
        values = (Piece(origin, 0, self.extents.meant_by(writer)),)
        if not any(output.values == values for output in outputs):
            outputs.append(Output(self.names.claim(f"{source.name}_next"), values))
        return next(output for output in outputs if output.values == values)

    def host_work(
        self, sources: Sequence[Source], outputs: Sequence[Output], knobs: Sequence[Knob]
    ) -> tuple[HostWork, ...]:
        start = self.routine.starts[0]
        given = [(s.name, s.versions[0]) for s in sources if s.role is Role.INPUT]
        given += [(knob.name, knob.origins[0]) for knob in knobs]
        found = host_work(
            self.timeline,
            range(start, start + self.routine.length),
            [
                (o.name, p.origin)
                for o in outputs
                for p in o.values
                if isinstance(p.origin, Written)
            ],
            [(n, p.origin) for n, pieces in given for p in pieces if isinstance(p.origin, Upload)],
        )
        return tuple(found)[::-1]

    def chosen(self, outputs: list[Output]) -> list[Output]:
        """`--result` names a readback, or any buffer that a step writes, as it is last written."""
        known = {
            bound.name: Output(bound.name, (Piece(Written(number, bound.variable), 0, size),))
            for number, step in self.steps.items()
            for bound in step.bindings
            if bound.is_stored and (size := sum(piece.size for piece in bound.before))
        }
        known |= {output.name: output for output in outputs}
        for name in self.choices.outputs:
            if name not in known:
                raise BadInput(f"no run writes `{name}`", help=suggest(name, known, "results"))
        if not outputs and not self.choices.outputs:
            raise Unsupported(
                "nothing that the chosen runs computed was read back",
                help="choose other --runs, or name a buffer with --result",
            )
        return [known[name] for name in dict.fromkeys(self.choices.outputs)] or outputs

    def needed(self, wanted: Iterable[Piece[object]]) -> tuple[list[Step], list[Source]]:
        numbers: set[int] = set()
        sources: set[Source] = set()
        pending = list(wanted)
        while pending:
            match pending.pop().origin:
                case Written(launch=number) if number not in numbers:
                    numbers.add(number)
                    if number not in self.steps:
                        self.steps[number] = self.step(number)
                    pending += [p for bound in self.steps[number].bindings for p in bound.before]
                case Source() as source if source not in sources:
                    sources.add(source)
                    pending += source.following if source.role is Role.STATE else ()
        ordered = [source for source in self.sources.found.values() if source in sources]
        return [self.steps[number] for number in sorted(numbers)], ordered

    def check_counts(self, step: Step) -> None:
        """A model has fixed workgroup counts, so they must not follow from its inputs."""
        entry = step.launch.kernel.entry.name
        if not step.launch.computed_counts or entry in self.choices.constants:
            return
        steps, sources = self.needed(step.launch.computed_counts)
        names = [source.name for source in sources if source.role is not Role.WEIGHT]
        names += [knob.name for each in steps for s in each.settings for knob in s.knobs]
        if names:
            raise Unsupported(
                f"a kernel computes the workgroup counts of '{entry}' from {quoted(names)}, "
                "and a model has fixed counts",
                help=f"if the recorded counts are right for every input, give `--constant {entry}`",
            )

    def check_choices(self) -> None:
        indirect = [
            s.launch.kernel.entry.name for s in self.steps.values() if s.launch.computed_counts
        ]
        buffers = [source.name for source in self.sources.found.values()]
        written = [b.name for step in self.steps.values() for b in step.bindings if b.is_stored]
        fields = [*sorted(self.uniforms.known), self.length.name if self.length else LENGTH]
        for flag, names, known in (
            ("--input", self.choices.inputs, buffers + fields),
            ("--constant", self.choices.constants, buffers + fields + indirect),
            ("--state", self.choices.state, written),
            ("--dynamic", self.choices.dynamic, fields),
        ):
            for name in names:
                if name not in known:
                    advice = suggest(name, dict.fromkeys(known), "names")
                    raise BadInput(f"{flag}: the runs have no `{name}`", help=advice)


def length_knob(length: Length, names: Names, choices: Choices) -> Knob:
    series = tuple(number.to_bytes(4, "little") for number in length.series)
    knob = Knob(names.claim(LENGTH), U32, series, shapes=True, maximum=length.limit)
    if choices.dynamic.get(knob.name, length.limit) != length.limit:
        raise BadInput(
            f"--dynamic: the limit of `{knob.name}` is that of the longest run, {length.limit}",
            help="record a run as long as the model must take, or leave some out with --runs",
        )
    return knob


def has_changing_integers(site: Site) -> bool:
    versions = [use.before for use in site.uses]
    if all(scalar.is_float for scalar in scalar_types(site.uses[0].variable.type)):
        return False
    return not (all(map(from_host, versions)) and same_bytes(versions))
