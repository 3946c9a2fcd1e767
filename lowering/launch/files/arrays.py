"""Named arrays from users' files. They are memory-mapped, read on demand, and never unpickled."""

from __future__ import annotations

import io
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.launch.files import gguf
from lowering.launch.files.reading import parse_json, read_text, unreadable

SAFETENSORS_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "?",
    "BF16": "<u2",
}
SHARD_INDEX = ".safetensors.index.json"


@frozen
class Stored:
    """An array that `values()` reads. `is_raw` marks the bytes of a buffer, of no known type.

    NumPy has no bfloat16, so such an array is read as float32, and marked `is_bfloat16`.
    """

    origin: str
    values: Callable[[], np.ndarray]
    is_raw: bool = False
    is_bfloat16: bool = False


def in_memory(name: str, array: Any) -> Stored:
    """A Python caller's array, or a buffer's bytes."""
    if isinstance(array, bytes | bytearray | memoryview):
        return Stored(f"`{name}`", partial(np.frombuffer, array, np.uint8), is_raw=True)
    return Stored(f"`{name}`", partial(_numeric, np.asarray(array), f"`{name}`"))


def open_arrays(path: Path) -> dict[str, Stored]:
    """The arrays of a folder of `.bin` and `.npy` files, of a checkpoint, or of one file."""
    with reading(path):
        if path.is_dir():
            return _open_folder(path)
        path.stat()
        if path.name.endswith(SHARD_INDEX):
            return _open_shards(path)
        match path.suffix.lower():
            case ".bin" | ".npy":
                return {path.stem: _open_single(path)}
            case ".npz":
                return _open_npz(path)
            case ".safetensors":
                return _open_safetensors(path)
            case ".gguf":
                return _open_gguf(path)
    raise BadInput(
        f"{path} is not a kind of file that nxpu reads arrays from",
        help="give a folder of .bin or .npy files, or an .npz, .safetensors or .gguf file, "
        "or a sharded checkpoint's folder",
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is a BadInput that names `path`."""
    from zipfile import BadZipFile  # slow to import, and a compile without weights needs none

    damage = (ValueError, TypeError, KeyError, EOFError, OverflowError, SyntaxError, TokenError)
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from None
    except (*damage, RuntimeError, struct.error, zlib.error, BadZipFile) as error:
        raise BadInput(f"{path} is damaged or is not a {path.suffix} file: {error}") from None


def _open_folder(folder: Path) -> dict[str, Stored]:
    """A folder with a checkpoint's index has just what that lists."""
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith("._")]
    indexes = [path for path in paths if path.name.endswith(SHARD_INDEX)]
    if len(indexes) > 1:
        names = " and ".join(path.name for path in indexes)
        raise BadInput(f"{folder} has several checkpoints: {names}", help="give one of those files")
    if indexes:
        return _open_shards(indexes[0])
    found = [
        (path.stem, _open_single(path)) for path in paths if path.suffix.lower() in (".bin", ".npy")
    ]
    for path in paths:
        if path.suffix.lower() == ".safetensors":
            with reading(path):
                found += _open_safetensors(path).items()
    arrays: dict[str, Stored] = {}
    for name, stored in found:
        if name in arrays:
            raise BadInput(
                f"both {arrays[name].origin} and {stored.origin} give `{name}`",
                help="remove one of them",
            )
        arrays[name] = stored
    return arrays


def _open_shards(index: Path) -> dict[str, Stored]:
    """The arrays that an index lists, each from the file beside it that the index names."""
    contents = parse_json(read_text(index), str(index))
    homes = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise BadInput(f'{index} has no "weight_map" from names of arrays to names of files')
    shards = {}
    for file in dict.fromkeys(homes.values()):
        if Path(file).name != file:
            raise BadInput(f"{index} names the shard {file!r}, which is not a file beside it")
        with reading(index.parent / file):
            shards[file] = _open_safetensors(index.parent / file)
    for name, file in homes.items():
        if name not in shards[file]:
            raise BadInput(f"{index} says that {file} has `{name}`, but it does not")
    return {name: shards[file][name] for name, file in homes.items()}


def _open_single(path: Path) -> Stored:
    is_raw = path.suffix.lower() == ".bin"

    def values() -> np.ndarray:
        with reading(path), path.open("rb") as file:
            return _mapped(path) if is_raw else _npy(file, _mapped(path), str(path))

    return Stored(str(path), values, is_raw)


def _mapped(path: Path) -> np.ndarray:
    """A small file is read: each mapping holds a descriptor, and a folder may have thousands."""
    if path.stat().st_size < 1 << 20:
        return np.fromfile(path, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _view(data: np.ndarray, start: int, dtype: np.dtype, count: int) -> np.ndarray:
    end = start + count * dtype.itemsize
    if not 0 <= start <= end <= data.size:
        raise ValueError("it ends before its data does")
    return data[start:end].view(dtype)


def npy_header(file: IO[bytes], origin: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the type. Leaves `file` at the data."""
    formats = np.lib.format
    is_first_version = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    _numeric(np.empty(0, dtype), origin)
    return shape, is_fortran, dtype


def _npy(file: IO[bytes], data: np.ndarray, origin: str) -> np.ndarray:
    """The array whose header `file` is about to read. `data` holds all the bytes of `file`."""
    shape, is_fortran, dtype = npy_header(file, origin)
    flat = _view(data, file.tell(), dtype, math.prod(shape))
    return flat.reshape(shape, order="F" if is_fortran else "C")


def _numeric(array: np.ndarray, origin: str) -> np.ndarray:
    if array.dtype.kind not in "fiub":
        raise BadInput(f"{origin} holds {array.dtype.name} values, not numbers")
    return array


def _open_npz(path: Path) -> dict[str, Stored]:
    import zipfile

    whole = _mapped(path)
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]

    def values(member: zipfile.ZipInfo) -> np.ndarray:
        origin = f"`{member.filename[:-4]}` of {path}"
        with reading(path), path.open("rb") as file:
            if member.compress_type != zipfile.ZIP_STORED:
                data = zipfile.ZipFile(file).read(member)
                return _npy(io.BytesIO(data), np.frombuffer(data, np.uint8), origin)
            # A stored member follows its 30-byte local header, its name and its extra field.
            lengths = struct.unpack_from("<HH", whole.data, member.header_offset + 26)
            file.seek(member.header_offset + 30 + sum(lengths))
            return _npy(file, whole, origin)

    return {member.filename[:-4]: Stored(str(path), partial(values, member)) for member in members}


def _open_safetensors(path: Path) -> dict[str, Stored]:
    """Read here because the `safetensors` package copies each tensor, and has no NumPy bf16."""
    whole = _mapped(path)
    (length,) = struct.unpack_from("<Q", whole.data)
    text = _view(whole, 8, np.dtype(np.uint8), length).tobytes().decode()
    try:
        header = parse_json(text, str(path))
    except BadInput:
        header = None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")

    def values(name: str) -> np.ndarray:
        with reading(path):
            kind, shape, (start, end) = (
                header[name][key] for key in ("dtype", "shape", "data_offsets")
            )
            if kind not in SAFETENSORS_TYPES:
                raise BadInput(f"`{name}` of {path} has the type {kind}, which nxpu cannot read")
            data = _view(whole[8 + length :], start, np.dtype(np.uint8), end - start)
            array = data.view(SAFETENSORS_TYPES[kind]).reshape(shape)
        return _widened(array) if kind == "BF16" else array

    def stored(name: str) -> Stored:
        is_bfloat16 = isinstance(header[name], dict) and header[name].get("dtype") == "BF16"
        return Stored(str(path), partial(values, name), is_bfloat16=is_bfloat16)

    return {name: stored(name) for name in header if name != "__metadata__"}


def _open_gguf(path: Path) -> dict[str, Stored]:
    whole = _mapped(path)
    arrays = {}
    for name, shape, start, size, kind in gguf.tensors(whole.data):
        block = _view(whole, start, np.dtype(np.uint8), size)
        if kind == gguf.BFLOAT16:
            bits = block.view("<u2").reshape(shape)
            arrays[name] = Stored(str(path), partial(_widened, bits), is_bfloat16=True)
        elif kind in gguf.PLAIN_TYPES:
            arrays[name] = Stored(str(path), block.view(gguf.PLAIN_TYPES[kind]).reshape(shape).view)
        else:
            # A row is whole blocks, so it keeps its place among the bytes.
            rows = block.reshape(*shape[:-1], -1) if kind in gguf.BLOCKS and size else block
            arrays[name] = Stored(str(path), rows.view, is_raw=True)
    return arrays


def _widened(bits: np.ndarray) -> np.ndarray:
    """A bfloat16 is the top half of a float32."""
    return (bits.astype("<u4") << 16).view("<f4")
