"""Users' arrays as the inputs of a model, and its outputs as files."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from grammar.diagnostics import BadInput
from lowering.launch.files.arrays import Stored, open_arrays
from lowering.launch.names import quoted, suggest
from lowering.launch.values import parse_numbers
from lowering.runtimes.interpreter import Port


def open_feeds(words: Sequence[str], names: Sequence[str]) -> dict[str, Stored]:
    """Each word is a file or folder of arrays, `NAME=FILE`, or `NAME=NUMBERS`."""
    feeds: dict[str, Stored] = {}
    for word in words:
        name, _, text = word.partition("=")
        if Path(word).exists() or not text:
            arrays = open_arrays(Path(word))
            is_the_one = len(arrays) == len(names) == 1
            feeds |= dict(zip(names, arrays.values(), strict=True)) if is_the_one else arrays
        else:
            feeds[name] = _named(name, text)
    return feeds


def _named(name: str, text: str) -> Stored:
    try:
        numbers = np.array(parse_numbers(text))
    except BadInput:
        arrays = open_arrays(Path(text))
        if len(arrays) != 1 and name not in arrays:
            raise BadInput(
                f"{text} has no `{name}`", help=suggest(name, arrays, "arrays")
            ) from None
        return arrays.get(name) or next(iter(arrays.values()))
    return Stored("the command line", lambda: numbers)


def typed(name: str, stored: Stored, dtype: str) -> np.ndarray:
    """Raw bytes are taken as values of `dtype`."""
    values = stored.values()
    if stored.is_raw and values.size % np.dtype(dtype).itemsize:
        raise BadInput(f"`{name}` has {values.size} bytes in {stored.origin}: no whole {dtype}s")
    return values.view(dtype) if stored.is_raw else values


def feeds_for(ports: Mapping[str, Port], given: Mapping[str, Stored]) -> dict[str, np.ndarray]:
    if missing := [name for name in ports if name not in given]:
        wanted = ", ".join(f"`{n}` {ports[n].dtype}{list(ports[n].shape)}" for n in missing)
        strays = [name for name in given if name not in ports]
        raise BadInput(
            f"no value for the input {wanted}",
            help=f"the model has no input {quoted(strays)}" if strays else "give --input NAME=FILE",
        )
    return {name: _fitted(name, given[name], port) for name, port in ports.items()}


def check_bounds(feeds: Mapping[str, np.ndarray], bounds: Mapping[str, int]) -> None:
    """Past its bound a model gives a wrong result and no sign of it."""
    for name, values in feeds.items():
        if name in bounds and (outside := values[(values < 0) | (values > bounds[name])]).size:
            raise BadInput(
                f"`{name}` is {outside[0]}, but the model is for values from 0 to {bounds[name]}",
                help=f"to raise the bound, compile with --dynamic {name}=MAX",
            )


def _fitted(name: str, stored: Stored, port: Port) -> np.ndarray:
    """In the port's type. Its shape is the port's too, unless it resizes the model."""
    values, dtype = typed(name, stored, port.dtype), np.dtype(port.dtype)
    described = f"`{name}` is {values.dtype}{list(values.shape)} in {stored.origin}"
    size, open_shape = math.prod(port.shape), port.signature or port.shape
    resizes = len(open_shape) == values.ndim and all(
        wanted in (-1, extent) for wanted, extent in zip(open_shape, values.shape, strict=True)
    )
    is_packed = {values.dtype.kind, dtype.kind} <= set("iu") and values.size != size
    if is_packed and not resizes and values.nbytes == size * dtype.itemsize:
        values = np.ascontiguousarray(values).reshape(-1).view(dtype)
    if not values.size or (values.size != size and not resizes):
        raise BadInput(f"{described}, but the model takes {dtype}{list(open_shape)}")
    if dtype.kind in "iu" and values.dtype.kind == "f" and port.scale:
        limits = np.iinfo(dtype)
        values = np.clip(np.round(values / port.scale) + port.zero_point, limits.min, limits.max)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
    if dtype.kind in "iu":
        # A u32 buffer is an int32 tensor with the same bits.
        unsigned = converted.view(f"u{dtype.itemsize}")
        if not ((converted == values) | (unsigned == values)).all():
            raise BadInput(f"{described}, with values that the model's {dtype} cannot hold")
    return converted if resizes else converted.reshape(port.shape)


def output_files(outputs: Mapping[str, np.ndarray], path: Path) -> dict[Path, bytes]:
    """One `.npz` or `.npy` file, or a folder of `.npy` files."""
    if path.suffix == ".npy":
        if len(outputs) != 1:
            raise BadInput(f"the model has the outputs {quoted(outputs)}, and {path} holds one")
        return {path: _npy(*outputs.values())}
    # A model's names are not to be trusted as paths.
    files = {f"{_file_stem(name)}.npy": _npy(values) for name, values in outputs.items()}
    if path.suffix != ".npz":
        return {path / name: data for name, data in files.items()}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name, data in files.items():
            file.writestr(zipfile.ZipInfo(name), data)
    return {path: archive.getvalue()}


def _file_stem(name: str) -> str:
    return "".join(c if c.isalnum() else quote(c, safe="") for c in name)


def _npy(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return file.getvalue()
