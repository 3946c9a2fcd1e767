"""A program as the files of a recording: its manifest, kernels, weights and samples."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from grammar.frozen import frozen
from lowering.recording.computing import Computer
from lowering.recording.held import contents
from lowering.recording.inference.program import Program
from lowering.recording.inference.sources import Kind, Role, Source
from lowering.recording.layout import Layout, Table, lay_out
from lowering.recording.traces.memory import Pieces, Written, chunks_of, from_host, same_bytes

MANIFEST = "pipeline.toml"
HEADING = "# Recorded by `nxpu capture`"
MAX_COMPARED_RUNS = 32
LINE_WIDTH = 100

Files = dict[PurePosixPath, bytes | Iterable[bytes]]


@frozen
class Sample:
    """One run. A state that is not among its `inputs` is what the sample before left."""

    inputs: Mapping[str, Pieces | bytes]
    outputs: Mapping[str, Pieces]


def samples_of(program: Program) -> list[Sample]:
    """The runs whose inputs are known, as far as they lead to a recorded output."""
    computer = Computer(program.recorded)
    state, given = program.having(Role.STATE), program.having(Role.INPUT)
    samples: list[Sample] = []
    follows = False
    for run in range(len(program.routine.starts)):
        fresh = [s for s in state if not (follows and is_carried(s, run, program))]
        inputs = {s.name: s.versions[run] for s in (*given, *fresh)}
        computed = {
            s.name: computer.bytes_of(inputs[s.name])
            for s in fresh
            if not from_host(inputs[s.name])
        }
        known = {name: data for name, data in computed.items() if data is not None}
        outputs = {o.name: o.recorded[run] for o in program.outputs if run in o.recorded}
        follows = has_the_constants(program, run) and all(
            from_host(inputs[n]) for n in inputs.keys() - known
        )
        if follows and (outputs or state):
            knobs = {knob.name: knob.series[run] for knob in program.fields}
            samples.append(Sample({**inputs, **known, **knobs}, outputs))
    compared = [index for index, sample in enumerate(samples) if sample.outputs]
    if not program.length:
        return samples[: compared[:MAX_COMPARED_RUNS][-1] + 1] if compared else []
    # Lengths from all over the range say more than the first few.
    wanted = set(compared[:: -(-len(compared) // MAX_COMPARED_RUNS) or 1])
    kept = (each if i in wanted else Sample(each.inputs, {}) for i, each in enumerate(samples))
    return [each for each in kept if each.outputs or state]


def is_carried(source: Source, run: int, program: Program) -> bool:
    start = program.routine.starts[run - 1]
    launches = range(start, start + program.routine.length)
    origins = (piece.origin for piece in source.versions[run])
    return all(isinstance(origin, Written) and origin.launch in launches for origin in origins)


def has_the_constants(program: Program, run: int) -> bool:
    """False where a run had other values for what the user made constant."""
    uploads = [source for source in program.having(Role.WEIGHT) if source.kind is Kind.HOST]
    return all(knob.series[run] == knob.series[0] for knob in program.frozen) and all(
        same_bytes([source.versions[0], source.versions[run]]) for source in uploads
    )


def files_of(program: Program, samples: list[Sample]) -> Files:
    """By path within the folder. Contents are read from the trace as they are written."""
    layout = lay_out(program)
    files: Files = {PurePosixPath(path): code.encode() for path, code in layout.kernels.items()}
    for source in program.having(Role.WEIGHT):
        files[PurePosixPath("weights", f"{source.name}.bin")] = chunks_of(source.versions[0])
    for number, sample in enumerate(samples, 1):
        for side, ports in (("in", sample.inputs), ("out", sample.outputs)):
            for name, data in ports.items():
                path = PurePosixPath("samples", f"{number:04}", side, f"{name}.bin")
                files[path] = data if isinstance(data, bytes) else chunks_of(data)
    text = "\n".join(manifest_lines(program, layout, bool(samples)))
    return {**files, PurePosixPath(MANIFEST): f"{text}\n".encode()}


def manifest_lines(program: Program, layout: Layout, has_samples: bool) -> Iterator[str]:
    yield f"{HEADING} from {program.routine}. It may be edited."
    yield from (f"# {line}" for line in contents(program))
    top = {
        "version": 1,
        "outputs": [output.name for output in program.outputs],
        "inout": [source.name for source in program.kept],
        "growing": dict(program.growing),
        "dynamic": {knob.name: knob.maximum for knob in program.fields if knob.maximum is not None}
        | program.following,
        "shapes": {name: list(shape) for name, shape in program.shapes.items()},
        "textures": layout.textures,
        "samplers": layout.samplers,
        "weights": "weights" if program.having(Role.WEIGHT) else None,
        "samples": "samples" if has_samples else None,
    }
    yield from assignments({key: value for key, value in top.items() if value})
    for step in layout.steps:
        yield from ("", "[[step]]", *assignments(step))


def assignments(table: Table, prefix: str = "") -> Iterator[str]:
    """An inline table cannot be wrapped, so a long one is written as dotted keys."""
    for key, value in table.items():
        line = f"{prefix}{toml_key(key)} = {toml_value(value)}"
        if len(line) > LINE_WIDTH and isinstance(value, dict) and not prefix:
            yield from assignments(value, f"{key}.")
        else:
            yield line


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else toml_value(key)


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{toml_key(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
