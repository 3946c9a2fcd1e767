"""What each input and output held while recording, by which a user can tell them apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from grammar.types import Scalar, scalar_types
from lowering.launch.values import FORMATS
from lowering.recording.inference.program import Program
from lowering.recording.inference.sources import Role
from lowering.recording.traces.memory import Pieces, Written, bytes_of, cut, from_host

SHOWN_RUNS = 2
SHOWN_VALUES = 4
READ_BYTES = 64


def contents(program: Program) -> Iterator[str]:
    """A line for each port, as in "input `x` held f32 0.5, 1, ... in run 1; 2, 3, ... in run 2"."""
    for source in program.having(Role.INPUT):
        if runs := heads(dict(enumerate(source.versions))):
            yield f"input `{source.name}` held {described(runs, source.scalar)}"
    for knob in program.fields:
        runs = dict(enumerate(knob.series[:SHOWN_RUNS]))
        yield f"input `{knob.name}` held {described(runs, knob.scalar)}"
    for output in program.outputs:
        origin = output.values[0].origin
        if (runs := heads(output.recorded)) and isinstance(origin, Written):
            launch = next(step.launch for step in program.steps if step.number == origin.launch)
            variable = next(u.variable for u in launch.uses if u.variable.name == origin.variable)
            yield f"output `{output.name}` held {described(runs, scalar_types(variable.type)[0])}"


def heads(versions: Mapping[int, Pieces]) -> dict[int, bytes]:
    known = [(run, pieces) for run, pieces in versions.items() if from_host(pieces)]
    return {run: bytes_of(cut(pieces, 0, READ_BYTES)) for run, pieces in known[:SHOWN_RUNS]}


def described(runs: Mapping[int, bytes], scalar: Scalar) -> str:
    kind = np.dtype(FORMATS[scalar.name])
    arrays = [np.frombuffer(data, kind, len(data) // kind.itemsize) for data in runs.values()]
    name = scalar.name
    if not scalar.is_float and are_wide(arrays):
        name, arrays = "i64", [array[::2] for array in arrays]
    shown = (
        f"{first_values(array)} in run {run + 1}" for run, array in zip(runs, arrays, strict=True)
    )
    return f"{name} {'; '.join(shown)}"


def are_wide(arrays: Sequence[np.ndarray]) -> bool:
    """WGSL has no 64-bit integers, so frameworks pass them as a low and a high word."""
    are_pairs = all(array.size % 2 == 0 and not array[1::2].any() for array in arrays)
    return are_pairs and any(array.any() for array in arrays)


def first_values(array: np.ndarray) -> str:
    spelled = [
        f"{n:.4g}" if isinstance(n, float) else str(n) for n in array[:SHOWN_VALUES].tolist()
    ]
    return ", ".join(spelled + ["..."] * (array.size > SHOWN_VALUES))
