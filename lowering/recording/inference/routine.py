"""From a trace to the one run that it repeats: its steps, what goes in, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from grammar.diagnostics import BadInput, Unsupported
from grammar.limits import recursion_room
from grammar.types import scalar_types
from lowering.launch.names import quoted, suggest
from lowering.recording.inference.choices import Choices, Names
from lowering.recording.inference.extents import Access, Extents
from lowering.recording.inference.footprints import Footprints
from lowering.recording.inference.outputs import Output, named_outputs, read_back
from lowering.recording.inference.readings import readings_of
from lowering.recording.inference.runs import Routine, find_routines, first_difference
from lowering.recording.inference.sources import Kind, Role, Site, Source, Sources, Values
from lowering.recording.inference.uniforms import Knob, Setting, Uniforms, fixed
from lowering.recording.traces.effects import covers
from lowering.recording.traces.events import Buffer, Event
from lowering.recording.traces.kernels import Kernels
from lowering.recording.traces.memory import Foreign, Piece, Written, from_host, same_bytes
from lowering.recording.traces.replay import Launch, Timeline, replay


@dataclass(frozen=True, slots=True)
class Bound:
    """A buffer binding. `name` suits what a step stores there."""

    variable: str
    name: str
    before: Values
    is_loaded: bool
    is_stored: bool
    is_kept: bool


@dataclass(frozen=True, slots=True)
class Step:
    number: int
    launch: Launch
    settings: tuple[Setting, ...]
    bindings: tuple[Bound, ...]


@dataclass(frozen=True, slots=True)
class Program:
    """Only what the outputs need. `frozen` knobs changed, and the user made them constant."""

    routine: Routine
    other_routines: dict[int, Routine]
    steps: tuple[Step, ...]
    sources: tuple[Source, ...]
    knobs: tuple[Knob, ...]
    frozen: tuple[Knob, ...]
    outputs: tuple[Output, ...]
    left_out: tuple[Foreign, ...]

    def having(self, role: Role) -> list[Source]:
        return [source for source in self.sources if source.role is role]


class RunsDiffer(Unsupported):
    """`buffers` are filled differently from run to run."""

    def __init__(self, message: str, buffers: list[Buffer], help: str) -> None:
        super().__init__(message, help=help)
        self.buffers = buffers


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


def left_out_note(timeline: Timeline) -> str:
    named = "; ".join(foreign.what for foreign in timeline.foreign[:5])
    return f"; a model cannot have {named}" if named else ""


def choose_routine(timeline: Timeline, choices: Choices) -> tuple[Routine, dict[int, Routine]]:
    if not timeline.launches:
        raise Unsupported(f"the program ran no compute kernel{left_out_note(timeline)}")
    if not timeline.pauses:
        raise Unsupported(
            f"the program never read back what a kernel wrote{left_out_note(timeline)}",
            help="a model's outputs are the results that the program maps for reading",
        )
    found = find_routines(timeline)
    if not found and (difference := first_difference(timeline)):
        raise Unsupported(
            f"no two runs are alike: {difference}",
            help="a model has static shapes: run the program twice at the same sizes",
        )
    routines = dict(enumerate(found or [Routine(len(timeline.launches), (0,))], 1))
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


class Inference:
    def __init__(
        self, timeline: Timeline, choices: Choices, footprints: Footprints, progress: Progress
    ) -> None:
        self.timeline = timeline
        self.choices = choices
        self.routine, self.other_routines = choose_routine(timeline, choices)
        names = Names()
        first = self.routine.starts[0]
        numbers = range(first, first + self.routine.length)
        self.uniforms = Uniforms({n: self.launches(n) for n in numbers}, choices, names)
        self.sources = Sources(timeline, self.routine, choices, names)
        self.footprints = footprints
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
            kept = site.name in self.choices.state or self.moves(site, sites, settings, launch)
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
                self.extents.contents(access),
                access.is_loaded,
                access.is_stored,
                access.is_kept,
            )
            for access in self.accesses(number)
        )
        return Step(number, self.timeline.launches[number], tuple(self.settings(number)), bindings)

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
        for step in steps:
            self.check_counts(step)
        self.check_choices()
        check_sources(sources)
        program = Program(
            self.routine,
            self.other_routines,
            tuple(steps),
            tuple(sources),
            tuple(dict.fromkeys(knobs)),
            tuple(self.uniforms.frozen),
            tuple(outputs),
            tuple(self.timeline.foreign),
        )
        check_program(program)
        return program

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
        fields = sorted(self.uniforms.known)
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


def has_changing_integers(site: Site) -> bool:
    versions = [use.before for use in site.uses]
    if all(scalar.is_float for scalar in scalar_types(site.uses[0].variable.type)):
        return False
    return not (all(map(from_host, versions)) and same_bytes(versions))


def check_sources(sources: Sequence[Source]) -> None:
    for source in sources:
        if source.role is Role.WEIGHT and not from_host(source.versions[0]):
            raise BadInput(f"--constant: the trace does not have the bytes of `{source.name}`")
    unknown = [source for source in sources if source.role is Role.UNKNOWN]
    if not unknown:
        return
    source = next((each for each in unknown if each.kind is Kind.DIFFERS), unknown[0])
    origins = [piece.origin for pieces in source.versions for piece in pieces]
    foreign = [origin.what for origin in origins if isinstance(origin, Foreign)]
    advice = f"`--input {source.name}` makes it an input of the model; --runs chooses other runs"
    cause = f"comes from {foreign[0]}" if source.kind is Kind.FOREIGN else source.kind.value
    if source.kind is Kind.DIFFERS:
        buffers = [each.buffer for each in unknown if each.kind is Kind.DIFFERS]
        raise RunsDiffer(f"`{source.name}` {cause}", buffers, advice)
    raise Unsupported(f"`{source.name}` {cause}", help=advice)


def check_program(program: Program) -> None:
    for step in program.steps:
        if step.launch.workgroups is None:
            raise Unsupported(
                f"the workgroup counts of an indirect dispatch of '{step.launch.kernel.entry.name}'"
                " are not in the trace",
                help="end the compute pass before the buffer of counts is written again",
            )
    if program.knobs or any(source.role is not Role.WEIGHT for source in program.sources):
        return
    uploads = quoted(source.name for source in program.sources[:12]) or "none"
    raise Unsupported(
        "the trace has one run, so inputs cannot be told from weights"
        if len(program.routine.starts) == 1
        else f"nothing changes in the {program.routine}, so the model would have no input",
        help=f"run it twice with different inputs, or name them with --input (uploads: {uploads})",
    )
