"""What was inferred, and what deserves a second look, as diagnostics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from grammar.diagnostics import Diagnostic
from lowering.launch.names import quoted
from lowering.recording.folder import Sample
from lowering.recording.held import contents
from lowering.recording.inference.choices import Choices, plain
from lowering.recording.inference.program import Program
from lowering.recording.inference.sources import Role
from lowering.recording.traces.replay import Launch

MAX_LISTED = 12


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - MAX_LISTED} more" if len(every) > MAX_LISTED else ""
    return ", ".join(every[:MAX_LISTED]) + more


def title(launch: Launch) -> str:
    return repr(plain(launch.kernel.shader.label) or launch.kernel.entry.name)


def findings(program: Program) -> Iterator[str]:
    yield f"recorded {program.routine}; the manifest has {len(program.steps)}"
    for number, routine in program.other_routines.items():
        yield f"left out {routine}, which `--routine {number}` chooses"
    weights = program.having(Role.WEIGHT)
    total = sum(source.size for source in weights)
    inputs = [s.name for s in program.having(Role.INPUT) if s.name not in program.growing]
    for heading, names in {
        "inputs": inputs + [knob.name for knob in program.knobs if knob.maximum is None],
        "dynamic": [
            f"{k.name} (0 to {k.maximum})" for k in program.fields if k.maximum is not None
        ],
        "state": [*(source.name for source in program.kept), *program.growing],
        "outputs": [o.name for o in program.outputs if o.name not in program.growing.values()],
        f"weights ({total:,} bytes)": [source.name for source in weights],
        "not modelled, and not needed": [foreign.what for foreign in program.recorded.foreign],
    }.items():
        if names:
            yield f"{heading}: {listed(names)}"
    yield from islice(contents(program), MAX_LISTED)


def doubts(program: Program, samples: list[Sample], choices: Choices) -> Iterator[tuple[str, str]]:
    for knob in program.fields:
        is_guessed = knob.maximum is not None and knob.room is None and knob is not program.length
        if is_guessed and not knob.aliases & choices.dynamic.keys():
            yield (
                f"`{knob.name}` changes from run to run, and is taken to be at most "
                f"{knob.maximum}, the most that was seen",
                f"give its real limit with `--dynamic {knob.name}=MAX`, or in the manifest",
            )
    for work in program.host_work:
        yield (
            f"the host computes between dispatches {work.after} ({title(work.last)}) and "
            f"{work.after + 1} ({title(work.following)}): it reads "
            f"{quoted(work.reads) or 'a result'} and then uploads {quoted(work.gives)}, "
            "so the model lacks that part of the network",
            "make the program do that part on WebGPU, for example by replacing an operator that "
            "its framework leaves to the CPU",
        )
    if not samples:
        yield (
            "no run has both its inputs and an output in the trace, so there are no samples",
            "the model will be checked against its kernels, but not against the program",
        )


def summarize(program: Program, samples: list[Sample], choices: Choices) -> list[Diagnostic]:
    return [
        *(Diagnostic("info", message) for message in findings(program)),
        *(Diagnostic("warning", text, help=how) for text, how in doubts(program, samples, choices)),
    ]
