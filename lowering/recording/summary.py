"""What was inferred, and what deserves a second look, as diagnostics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from grammar.diagnostics import Diagnostic
from lowering.recording.folder import Sample
from lowering.recording.inference.choices import Choices
from lowering.recording.inference.routine import Program
from lowering.recording.inference.sources import Role

MAX_LISTED = 12


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - MAX_LISTED} more" if len(every) > MAX_LISTED else ""
    return ", ".join(every[:MAX_LISTED]) + more


def findings(program: Program) -> Iterator[str]:
    yield f"recorded {program.routine}; the manifest has {len(program.steps)}"
    for number, routine in program.other_routines.items():
        yield f"left out {routine}, which `--routine {number}` chooses"
    weights = program.having(Role.WEIGHT)
    total = sum(source.size for source in weights)
    inputs = [source.name for source in program.having(Role.INPUT)]
    for title, names in {
        "inputs": inputs + [knob.name for knob in program.knobs if knob.maximum is None],
        "dynamic": [f"{k.name} (0 to {k.maximum})" for k in program.knobs if k.maximum is not None],
        "state": [source.name for source in program.having(Role.STATE)],
        "outputs": [output.name for output in program.outputs],
        f"weights ({total:,} bytes)": [source.name for source in weights],
        "not modelled, and not needed": [foreign.what for foreign in program.left_out],
    }.items():
        if names:
            yield f"{title}: {listed(names)}"


def doubts(program: Program, samples: list[Sample], choices: Choices) -> Iterator[tuple[str, str]]:
    for knob in program.knobs:
        is_guessed = knob.maximum is not None and knob.room is None
        if is_guessed and not knob.aliases & choices.dynamic.keys():
            yield (
                f"`{knob.name}` changes from run to run, and is taken to be at most "
                f"{knob.maximum}, the most that was seen",
                f"give its real limit with `--dynamic {knob.name}=MAX`, or in the manifest",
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
