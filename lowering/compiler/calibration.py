"""Calibration files, read one sample at a time: a mapped or inflated file would fill memory."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.launch.files.arrays import npy_header, reading

SUFFIX = ".npy"
PICTURE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".webp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)


@frozen
class SampleFile:
    """The array in a `.npy` file, or in the `member` of an `.npz` file."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool

    def __iter__(self) -> Iterator[np.ndarray]:
        with _opened(self.path, self.member) as file:
            npy_header(file, str(self.path))
            if self.is_fortran:  # its samples are interleaved
                yield from self._read(file, self.shape[::-1]).T
                return
            for _ in range(self.shape[0]):
                yield self._read(file, self.shape[1:])

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        data = file.read(size)
        if len(data) < size:
            raise EOFError("it ends before its data does")
        values = np.frombuffer(data, self.dtype).reshape(shape)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def open_samples(path: Path) -> dict[str, SampleFile]:
    """The arrays of an `.npz` file, a folder of `.npy` files or one of those, by name."""
    with reading(path):
        path.stat()
        if path.is_dir():
            files = (file for file in sorted(path.iterdir()) if not file.name.startswith("._"))
            return {file.stem: _describe(file, None) for file in files if file.suffix == SUFFIX}
        if path.suffix == SUFFIX:
            return {path.stem: _describe(path, None)}
        if not zipfile.is_zipfile(path):
            raise BadInput(
                f"{path} is not an .npz file",
                help="--calibration takes what numpy.savez writes, "
                "or a folder of .npy files or pictures",
            )
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.namelist() if member.endswith(SUFFIX)]
        return {member.removesuffix(SUFFIX): _describe(path, member) for member in members}


def picture_files(folder: Path) -> tuple[Path, ...]:
    """Also those in folders below it, as for a class each. Hidden ones are left out."""
    with reading(folder):
        found = (path for path in folder.rglob("*") if path.suffix.lower() in PICTURE_SUFFIXES)
        shown = (
            p for p in found if not any(x.startswith(".") for x in p.relative_to(folder).parts)
        )
        return tuple(sorted(filter(Path.is_file, shown)))


def _describe(path: Path, member: str | None) -> SampleFile:
    with _opened(path, member) as file:
        shape, is_fortran, dtype = npy_header(file, f"{member} in {path}" if member else str(path))
    return SampleFile(path, member, shape, dtype, is_fortran)


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with reading(path), path.open("rb") as file:
        if member is None:
            yield file
            return
        with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
            yield inner
