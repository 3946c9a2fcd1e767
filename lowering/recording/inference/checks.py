"""Refuses a program that would not make a model, and choices that do not fit it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from grammar.diagnostics import BadInput, Unsupported
from lowering.launch.names import quoted, suggest
from lowering.recording.inference.choices import Choices, Names, plain
from lowering.recording.inference.program import Program
from lowering.recording.inference.sources import Kind, Role, Source
from lowering.recording.traces.events import Buffer
from lowering.recording.traces.memory import Foreign, from_host


class RunsDiffer(Unsupported):
    """`buffers` are filled differently from run to run."""

    def __init__(self, message: str, buffers: list[Buffer], help: str) -> None:
        super().__init__(message, help=help)
        self.buffers = buffers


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


def check_ports(program: Program, choices: Choices, names: Names) -> None:
    for name in choices.names:
        if name not in names.claimed:
            advice = suggest(name, names.claimed, "names")
            raise BadInput(f"--name: the runs have no `{name}`", help=advice)
    given = Counter(choices.names.get(name, name).casefold() for name in names.claimed)
    for name in choices.names.values():
        if name != plain(name) or given[name.casefold()] > 1:
            raise BadInput(f"--name: `{name}` is taken, or is not fit to be a file's name")
    ports = [s.name for s in program.sources if s.role is not Role.WEIGHT]
    ports += [output.name for output in program.outputs]
    for name in choices.shapes:
        if name not in ports:
            advice = suggest(name, ports, "inputs and outputs")
            raise BadInput(f"--shape: the model has no `{name}`", help=advice)
