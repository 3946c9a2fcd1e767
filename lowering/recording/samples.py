"""A recording's sample runs: the check of a model against them, and calibration data from them.

Both take a model in the kernels' own precision. Arrays here are in the program's layout, also
those that the model has `channels_last`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grammar.diagnostics import BadInput, CompileError
from lowering.launch.files.reading import read_bytes
from lowering.runtimes.interpreter import Model, Port, Session

FLOAT32_TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 3e-2
"""Of an element's size plus its output's mean size. A GPU rounds otherwise, in every layer."""

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)

Arrays = dict[str, np.ndarray]


class Disagreement(CompileError):
    """The model does not compute what the recorded program did."""


@dataclass(frozen=True, slots=True)
class Agreement:
    runs: int
    values: int
    worst: float

    def __str__(self) -> str:
        return (
            f"matches the program's recorded outputs in {self.runs} run{'s' * (self.runs != 1)} "
            f"({self.values:,} values, largest relative error {self.worst:.1e})"
        )


def files_in(folder: Path) -> dict[str, Path]:
    return {path.name.removesuffix(".bin"): path for path in sorted(folder.glob("*.bin"))}


def stale(folder: Path, reason: str) -> BadInput:
    return BadInput(
        f"the samples in {folder} do not fit the model: {reason}",
        help="record again, or remove `samples` from the manifest",
    )


def as_feed(data: bytes, port: Port, is_nhwc: bool) -> np.ndarray:
    """A tensor ends with the last row that is touched, so the buffer may be longer or shorter."""
    size = math.prod(port.shape) * np.dtype(port.dtype).itemsize
    shape = [port.shape[axis] for axis in TO_NCHW] if is_nhwc else port.shape
    return np.frombuffer(data[:size].ljust(size, b"\0"), port.dtype).reshape(shape)


def turned(arrays: Arrays, names: Collection[str], axes: tuple[int, ...]) -> Arrays:
    return {
        name: np.ascontiguousarray(array.transpose(axes)) if name in names else array
        for name, array in arrays.items()
    }


def replayed(
    model: Model, folder: Path, signature: str | None, channels_last: Collection[str]
) -> Iterator[tuple[Path, Arrays, Arrays]]:
    """Each run's folder, inputs and outputs. An input that a run lacks is state, and is carried."""
    runs = sorted({path.parent.parent for path in folder.glob("*/*/*.bin")})
    if not runs:
        raise stale(folder, "there is no run in it")
    results: Arrays = {}
    with Session(model) as session:
        for run in runs:
            given, feeds = files_in(run / "in"), {}
            for name, port in session.signature(signature).inputs.items():
                if name not in given and name not in results:
                    raise stale(folder, f"run {run.name} has no input `{name}`")
                data = read_bytes(given[name]) if name in given else results[name].tobytes()
                feeds[name] = as_feed(data, port, name in channels_last)
            results = session.run(turned(feeds, channels_last, TO_NHWC), signature)
            results = turned(results, channels_last, TO_NCHW)
            yield run, feeds, results


def calibration_samples(
    model: Model, folder: Path, signature: str | None = None, *, channels_last: Collection[str] = ()
) -> Arrays:
    """Every input of every run, the state included. The first axis counts runs."""
    runs = [feeds for _, feeds, _ in replayed(model, folder, signature, channels_last)]
    return {name: np.stack([feeds[name] for feeds in runs]) for name in runs[0]}


def relative_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Unequal integers are infinitely wrong. Where the program got no number, anything is right."""
    if actual.dtype.kind != "f":
        return np.where(actual == expected, 0.0, np.inf)
    finite = np.isfinite(expected)
    wanted = np.where(finite, expected, 0).astype(np.float64)
    # The mean leaves out masks such as -1e30, which would hide every error beside them.
    ordinary = np.abs(wanted[finite & (np.abs(wanted) < 1e18)])
    scale = np.abs(wanted) + (ordinary.mean() if ordinary.size else 0) + np.finfo(np.float32).tiny
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.nan_to_num(np.abs(actual - wanted) / scale, nan=np.inf, posinf=np.inf)
    return np.where(finite, errors, 0.0)


def check_recording(
    model: Model,
    folder: Path,
    signature: str | None = None,
    *,
    uses_f16: bool = False,
    channels_last: Collection[str] = (),
) -> Agreement:
    """Raises Disagreement at the first output that is not the recorded one."""
    tolerance = FLOAT16_TOLERANCE if uses_f16 else FLOAT32_TOLERANCE
    runs, values, worst = set(), 0, 0.0
    for run, _, results in replayed(model, folder, signature, channels_last):
        for name, path in files_in(run / "out").items():
            if name not in results:
                continue  # the manifest was edited to drop it
            data, actual = read_bytes(path), results[name].reshape(-1)
            count = min(actual.size, len(data) // actual.itemsize)
            expected = np.frombuffer(data, actual.dtype, count)
            errors = relative_errors(actual[:count], expected)
            if errors.max(initial=0) > tolerance:
                at = int(errors.argmax())
                raise Disagreement(
                    f"the model differs from the recorded program: in run {run.name}, element {at} "
                    f"of `{name}` is {actual[at]!s} where the program got {expected[at]!s} "
                    f"({int((errors > tolerance).sum())} of {count} elements differ)",
                    help="check the manifest's params and bindings; a buffer that keeps its "
                    "contents between runs needs `nxpu capture --state NAME`",
                )
            runs.add(run)
            values += int(np.isfinite(expected).sum())
            worst = max(worst, float(errors.max(initial=0)))
    if not values:
        raise stale(folder, "they have no finite value for any of its outputs")
    return Agreement(len(runs), values, worst)
