"""The fields of one record of a trace, each checked for its type and range."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from lowering.recording.traces.events import Counts

MAX_BUFFER_BYTES = 16 << 30

Record = dict[str, Any]
Item = TypeVar("Item")


class Malformed(Exception):
    """What is wrong with one record. The reader adds which record it is."""


def typed(record: Record, key: str, kind: type[Item], default: Item | None = None) -> Item:
    value = record.get(key)
    value = default if value is None else value
    if type(value) is not kind:
        names: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
        raise Malformed(f"`{key}` must be {names.get(kind, 'true or false')}")
    return value


def text(record: Record, key: str, default: str | None = None) -> str:
    # JavaScript strings may hold half a surrogate pair, which no file can.
    return typed(record, key, str, default).encode(errors="replace").decode()


def natural(value: object, what: str, limit: int = MAX_BUFFER_BYTES) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise Malformed(f"`{what}` must be a whole number from 0 to {limit}")
    return value


def declared(table: Mapping[int, Item], id_: object, what: str) -> Item:
    if type(id_) is not int or id_ not in table:
        raise Malformed(f"it names a {what} that no earlier record declares")
    return table[id_]


def triple(record: Record, key: str, limit: int) -> Counts:
    listed = typed(record, key, list)
    if len(listed) != 3:
        raise Malformed(f"`{key}` must have three numbers")
    x, y, z = (natural(count, key, limit) for count in listed)
    return x, y, z
