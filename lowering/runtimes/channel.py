"""Messages between a session and its child process: a line of JSON, then raw arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

Arrays = Mapping[str, np.ndarray]


def send(stream: IO[bytes], message: Mapping[str, Any], arrays: Arrays) -> None:
    layouts = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    stream.write(json.dumps([message, layouts]).encode() + b"\n")
    for array in arrays.values():
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Raises EOFError if the other side has gone."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message, layouts = json.loads(line)
    arrays = {name: np.empty(shape, dtype) for name, dtype, shape in layouts}
    for array in arrays.values():
        if stream.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
            raise EOFError
    return message, arrays
