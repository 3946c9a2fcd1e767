"""Writing users' files. They appear whole, and all together or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput

Contents = bytes | Iterable[Any]
"""A file's bytes, whole or as bytes-like pieces."""

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
"""Ctrl-C, a polite kill, and a terminal that closes. Windows has no SIGHUP."""


def write_all(files: Mapping[Path, Contents]) -> None:
    """Write every file beside its place first, and only then move them all into place."""
    created: list[Path] = []
    staged: dict[Path, Path] = {}
    path = Path()
    try:
        for path, contents in files.items():
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, "a folder has that name")
            _make_folders(path.parent, created)
            if path.exists() and not path.is_file():
                _write(path, contents)  # A device or a pipe must not be replaced.
                continue
            staged[path] = path.with_name(f".nxpu-{os.getpid()}-{len(staged)}.partial")
            _write(staged[path], contents)
        with _uninterrupted():
            for path, partial in staged.items():
                partial.replace(path)
            created.clear()
    except OSError as error:
        reason = error.strerror or str(error)
        raise BadInput(f"cannot write {path}: {reason[:1].lower()}{reason[1:]}") from None
    finally:
        for partial in staged.values():
            with contextlib.suppress(OSError):
                partial.unlink()
        for folder in reversed(created):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _make_folders(folder: Path, created: list[Path]) -> None:
    for missing in reversed([f for f in (folder, *folder.parents) if not f.exists()]):
        missing.mkdir(exist_ok=True)
        created.append(missing)


def _write(path: Path, contents: Contents) -> None:
    with path.open("wb") as file:
        pieces: Iterable[Any] = [contents] if isinstance(contents, bytes) else contents
        file.writelines(pieces)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back the signals that stop a command until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
