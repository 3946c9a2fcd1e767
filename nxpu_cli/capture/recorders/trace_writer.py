"""Writes a trace file (docs/trace-format.md)."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
from typing import Any, BinaryIO

BLOB_BYTES = 4 << 20

Event = dict[str, Any]


class TraceWriter:
    """Streams events and contents to a file that is created with the first of them."""

    def __init__(self, folder: str, name: str = "") -> None:
        self.folder = folder
        self.name = name
        self.file: BinaryIO | None = None
        self.blobs: dict[bytes, int] = {}
        self.owner = 0

    def emit(self, event: Event, payload: memoryview | None = None) -> None:
        if self.file is None:
            self.owner = os.getpid()
            path = os.path.join(self.folder, f"{self.name or self.owner}.nxtrace")
            self.file = open(path, "wb", buffering=0)  # noqa: SIM115 - `close` runs at exit
            atexit.register(self.close)
            self.emit({"format": "nxpu-trace", "version": 2})
        if self.file.closed:
            return
        self.file.write(json.dumps(event).encode() + b"\n")
        if payload is not None:
            self.file.write(payload)
            self.file.write(b"\n")

    def store(self, data: memoryview) -> list[int]:
        """The blobs that make up `data`. Equal contents are written once."""
        ids = []
        for start in range(0, len(data), BLOB_BYTES):
            part = data[start : start + BLOB_BYTES]
            digest = hashlib.sha256(part).digest()
            if digest not in self.blobs:
                self.blobs[digest] = len(self.blobs)
                self.emit({"op": "blob", "id": self.blobs[digest], "size": len(part)}, part)
            ids.append(self.blobs[digest])
        return ids

    def close(self) -> None:
        if self.file is not None and self.owner == os.getpid():
            self.emit({"op": "end"})
            self.file.close()
