"""The user's samples, checked against a graph's inputs and fed to it one at a time."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from grammar.frozen import frozen
from lowering.graph.ir import Shape, Tensor
from lowering.graph.lazy import FEWEST_DEFERRED, release
from lowering.graph.shapes import without_units
from lowering.quantize.grid import is_real
from lowering.quantize.settings import SampleArray

Feeds = dict[str, np.ndarray]

# A buffer may end with rows that the kernel never touches, but not with this share of them.
MOST_UNREAD = 0.25


class Samples:
    """Iterates, as often as asked, over feeds in the types and shapes of `inputs`.

    `numbers` are the positions, in the user's data, of the samples that it gives.
    """

    def __init__(
        self,
        arrays: Mapping[str, SampleArray],
        inputs: Mapping[str, Tensor],
        channels_last: Collection[str] = (),
    ) -> None:
        if missing := [name for name in inputs if name not in arrays]:
            raise BadInput(
                f"the calibration data has no samples of the input {_listed(missing)}",
                help=f"it has {_listed(arrays) or 'no arrays'}; "
                f"give one array for each of {_listed(inputs)}",
            )
        self._inputs = inputs
        self._arrays = {name: arrays[name] for name in inputs}
        self._transposed = {
            name
            for name in channels_last
            if name in inputs and _is_channels_first(arrays[name].shape[1:], inputs[name].shape)
        }
        self.warnings = tuple(
            Diagnostic("warning", message)
            for name, tensor in inputs.items()
            if name not in self._transposed and (message := _check(name, arrays[name], tensor))
        )
        counts = {name: array.shape[0] for name, array in self._arrays.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{count} of `{name}`" for name, count in counts.items())
            raise BadInput(f"the inputs have different numbers of calibration samples: {found}")
        self.numbers: Sequence[int] = range(max(counts.values(), default=1))

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Feeds]:
        if not self._inputs:
            yield {}
        wanted = set(self.numbers)
        rows = zip(*self._arrays.values(), strict=True)
        for number, row in zip(range(max(wanted, default=-1) + 1), rows, strict=False):
            if number in wanted:
                yield {
                    name: self._fit(name, np.asarray(sample), number)
                    for name, sample in zip(self._inputs, row, strict=True)
                }
                release(*row)

    def only(self, numbers: Sequence[int]) -> Samples:
        chosen = copy.copy(self)
        chosen.numbers = sorted(numbers)
        return chosen

    def without(self, others: Samples) -> Samples:
        return self.only(list({*self.numbers} - {*others.numbers}))

    def at_most(self, count: int) -> Samples:
        """Evenly spaced, since data is often sorted by class or by time."""
        count = min(count, len(self))
        return self.only(
            [self.numbers[(2 * n + 1) * len(self) // (2 * count)] for n in range(count)]
        )

    def _fit(self, name: str, sample: np.ndarray, number: int) -> np.ndarray:
        tensor = self._inputs[name]
        if name in self._transposed:
            sample = np.moveaxis(sample, -3, -1)
        flat = np.ascontiguousarray(sample).reshape(-1)
        if is_real(tensor):
            with np.errstate(over="ignore"):
                flat = flat[: tensor.size].astype(tensor.dtype)
            # -inf is how masks are written.
            if (bad := np.isnan(flat) | np.isposinf(flat)).any():
                at = int(bad.argmax())
                raise BadInput(
                    f"calibration sample {number} of `{name}` has "
                    f"{'NaN' if np.isnan(flat[at]) else 'infinity'} at element {at}",
                    help="no scale can cover it: remove that sample",
                )
        elif _is_packed(flat.size, flat.dtype, tensor):
            flat = flat.view(tensor.dtype)
        return flat[: tensor.size].astype(tensor.dtype).reshape(tensor.shape)


def random_samples(inputs: Mapping[str, Tensor], count: int, *, positive: bool) -> Samples:
    """Stand-ins for measuring accuracy, never for ranges. 32-bit integers may be indices: zero."""
    random = np.random.default_rng(0)

    def draw(tensor: Tensor, random: np.random.Generator) -> np.ndarray:
        if is_real(tensor):
            values = random.standard_normal(tensor.shape)
            return np.asarray(np.abs(values) if positive else values).astype(tensor.dtype)
        limit = 256 if tensor.dtype in ("int8", "uint8") else 1
        return np.asarray(random.integers(0, limit, tensor.shape)).astype(tensor.dtype)

    arrays: dict[str, SampleArray] = {}
    for seed, (key, tensor) in enumerate(inputs.items()):
        if tensor.size >= FEWEST_DEFERRED:
            shape, dtype = (count, *tensor.shape), np.dtype(tensor.dtype)
            arrays[key] = _Redrawn(partial(draw, tensor), seed, shape, dtype)
        else:
            arrays[key] = np.stack([draw(tensor, random) for _ in range(count)])
    return Samples(arrays, inputs)


@frozen
class _Redrawn:
    """Large samples are drawn again for each pass: a decoder's caches rival its weights."""

    draw: Callable[[np.random.Generator], np.ndarray]
    seed: int
    shape: Shape
    dtype: np.dtype

    def __iter__(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(self.seed)
        return (self.draw(random) for _ in range(self.shape[0]))


def _check(name: str, array: SampleArray, tensor: Tensor) -> str | None:
    """Raises if the array cannot hold samples of the tensor, and returns any doubt about it."""
    if array.dtype.kind not in ("fiub" if is_real(tensor) else "iub"):
        raise BadInput(
            f"the calibration samples of `{name}` are {array.dtype}, "
            f"but that input is {tensor.dtype}"
        )
    if not array.shape or array.shape[0] == 0:
        raise BadInput(
            f"the calibration array `{name}` has no samples",
            help=f"its first axis counts them: give it the shape {_with_count(tensor.shape)}",
        )
    given = array.shape[1:]
    size, extents = math.prod(given), without_units(tensor.shape)
    described = f"the calibration samples of `{name}` have the shape {list(given)}"
    if size == tensor.size:
        if without_units(given) != extents and sorted(without_units(given)) == sorted(extents):
            return (
                f"{described}, and the input {list(tensor.shape)}: "
                "their elements are taken in order, not transposed"
            )
        return None
    if _is_packed(size, array.dtype, tensor):
        return None
    unread = size - tensor.size
    if (
        len(extents) > 1
        and 0 < unread <= MOST_UNREAD * size
        and unread % math.prod(extents[1:]) == 0
    ):
        return f"{described}, but the model reads only the first {tensor.size} elements of each"
    raise BadInput(
        f"{described} ({size} elements), but that input has the shape {list(tensor.shape)} "
        f"({tensor.size} elements)",
        help=f"the first axis counts samples: give an array of shape {_with_count(tensor.shape)}",
    )


def _is_packed(size: int, dtype: np.dtype, tensor: Tensor) -> bool:
    """Whether these are the buffer's words, where the model's input is their bytes."""
    return (
        not is_real(tensor)
        and size != tensor.size
        and size * dtype.itemsize == tensor.size * np.dtype(tensor.dtype).itemsize
    )


def _is_channels_first(given: Shape, channels_last: Shape) -> bool:
    batch, height, width, channels = channels_last
    first = (batch, channels, height, width)
    return first != channels_last and first in (given, (1, *given))


def _with_count(shape: Shape) -> str:
    return "[" + ", ".join(["samples", *map(str, shape)]) + "]"


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
