"""A recording's sample runs: the check of a model against them, and calibration data from them.

Both take a model in the kernels' own precision. Arrays here are in the program's layout, also
those that the model has `channels_last`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import field
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from grammar.diagnostics import BadInput, CompileError
from grammar.frozen import frozen
from lowering.fuse.lengths import PortNeeds
from lowering.graph.ir import Shape
from lowering.launch.files.reading import read_bytes
from lowering.recording.traces.events import ROUNDING
from lowering.runtimes.interpreter import Model, Port, Session

FLOAT32_TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 3e-2
"""Of an element's size plus its output's mean size. A GPU rounds otherwise, in every layer."""

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)

Arrays = dict[str, np.ndarray]


class Disagreement(CompileError):
    """The model does not compute what the recorded program did."""


@frozen
class Agreement:
    runs: int
    values: int
    worst: float

    def __str__(self) -> str:
        return (
            f"matches the program's recorded outputs in {self.runs} run{'s' * (self.runs != 1)} "
            f"({self.values:,} values, largest relative error {self.worst:.1e})"
        )


@frozen
class Samples:
    """A folder of runs, and how they meet a model. `names` are those of its ports, by file."""

    folder: Path
    signature: str | None = None
    channels_last: Collection[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    needs: PortNeeds | None = None
    assumes_finite: bool = False

    def files(self, side: Path) -> dict[str, Path]:
        stems = {path.name.removesuffix(".bin"): path for path in sorted(side.glob("*.bin"))}
        return {self.names.get(stem, stem): path for stem, path in stems.items()}


@frozen
class Run:
    folder: Path
    length: int
    feeds: Arrays
    results: Arrays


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


def spread(data: bytes, port: Port, exists: np.ndarray, poison: bool) -> np.ndarray:
    """A shorter run's rows, each in its place. The rest must not matter, and may be `poison`."""
    filler = np.nan if np.dtype(port.dtype).kind == "f" else np.iinfo(port.dtype).max
    array, count = np.full(port.shape, filler if poison else 0, port.dtype), int(exists.sum())
    array[exists] = np.frombuffer(data.ljust(count * array.itemsize, b"\0"), port.dtype, count)
    return array


def existing(needs: Mapping[str, np.ndarray], name: str, shape: Shape, length: int) -> np.ndarray:
    return np.broadcast_to(needs.get(name, 0) <= length, shape)


def replayed(model: Model, samples: Samples, poison: bool = False) -> Iterator[Run]:
    """An input that a run lacks is state, and is carried."""
    folder, needs, channels_last = samples.folder, samples.needs, samples.channels_last
    runs = sorted({path.parent.parent for path in folder.glob("*/*/*.bin")})
    if not runs:
        raise stale(folder, "there is no run in it")
    results: Arrays = {}
    with Session(model) as session:
        ports = session.signature(samples.signature).inputs
        for run in runs:
            given, feeds = samples.files(run / "in"), {}
            if missing := [name for name in ports if name not in given and name not in results]:
                raise stale(folder, f"run {run.name} has no input `{missing[0]}`")
            length = int.from_bytes(read_bytes(given[needs.length]), "little") if needs else 0
            for name, port in ports.items():
                data = read_bytes(given[name]) if name in given else results[name].tobytes()
                if needs and name in needs.inputs and name in given:
                    exists = existing(needs.inputs, name, port.shape, length)
                    feeds[name] = spread(data, port, exists, poison)
                else:
                    feeds[name] = as_feed(data, port, name in channels_last)
            results = session.run(turned(feeds, channels_last, TO_NHWC), samples.signature)
            results = turned(results, channels_last, TO_NCHW)
            yield Run(run, length, feeds, results)


def calibration_samples(model: Model, samples: Samples) -> Arrays:
    """Every input of every run, the state included. The first axis counts runs.

    They are views of temporary files, since a cache may be large and the runs many.
    """
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = defaultdict(lambda: stack.enter_context(TemporaryFile()))
        count, last = 0, Arrays()
        for run in replayed(model, samples):
            count, last = count + 1, run.feeds
            for name, values in last.items():
                values.tofile(files[name])
        return {
            name: np.memmap(files[name], values.dtype, "r", shape=(count, *values.shape))
            for name, values in last.items()
        }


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


def check_recording(model: Model, samples: Samples, *, uses_f16: bool = False) -> Agreement:
    """Raises Disagreement at the first output that is not the recorded one."""
    tolerance = FLOAT16_TOLERANCE if uses_f16 else FLOAT32_TOLERANCE
    lengths, values, worst = {}, 0, 0.0
    for run in replayed(model, samples, poison=not samples.assumes_finite):
        for name, actual, expected in compared(samples, run):
            errors = relative_errors(actual, expected)
            if errors.max(initial=0) > tolerance:
                at, wrong = int(errors.argmax()), int((errors > tolerance).sum())
                raise differs(
                    samples,
                    run,
                    f"element {at} of `{name}` is {actual[at]!s} where the program got "
                    f"{expected[at]!s} ({wrong} of {actual.size} elements differ)",
                )
            lengths[run.folder] = run.length
            values += int(np.isfinite(expected).sum())
            worst = max(worst, float(errors.max(initial=0)))
    if not values:
        raise stale(samples.folder, "they have no finite value for any of its outputs")
    if samples.needs:
        require_telling(samples.needs, set(lengths.values()))
    return Agreement(len(lengths), values, worst)


def require_telling(needs: PortNeeds, lengths: set[int]) -> None:
    """A program may drop a last, partial block of rows, or keep it. Only a run can tell."""
    unseen = [size for size in needs.blocks if len({length % size for length in lengths}) < 2]
    if unseen or len(lengths) < 2:
        raise BadInput(
            f"the recorded runs do not show what the program does at every `{needs.length}`",
            help=f"record one more run, such as one of {max(lengths) - 1}",
        )


def compared(samples: Samples, run: Run) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each output's name, the model's values and the program's."""
    for name, path in samples.files(run.folder / "out").items():
        if name not in run.results:
            continue  # the manifest was edited to drop it
        data, whole = read_bytes(path), run.results[name]
        actual = whole.reshape(-1)
        if samples.needs:
            actual = whole[existing(samples.needs.outputs, name, whole.shape, run.length)]
            # A program may also read back all of its buffer, however little it computed.
            if len(data) < whole.nbytes and not 0 <= len(data) - actual.nbytes < ROUNDING:
                how = f"`{name}` has {actual.nbytes} bytes where the program got {len(data)}"
                raise differs(samples, run, how)
        count = min(actual.size, len(data) // actual.itemsize)
        yield name, actual[:count], np.frombuffer(data, actual.dtype, count)


def differs(samples: Samples, run: Run, how: str) -> Disagreement:
    advice = (
        "check the manifest's params and bindings; a buffer that keeps its contents between runs "
        "needs `nxpu capture --state NAME`"
    )
    if samples.needs:
        advice = (
            f"its `{samples.needs.length}` is {run.length}; check which axes follow that in "
            "`shapes`. If the network depends on it in another way, use `--constant length`"
        )
    message = f"the model differs from the recorded program: in run {run.folder.name}, {how}"
    return Disagreement(message, help=advice)
