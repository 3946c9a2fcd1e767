"""The tables of profiles, plans and reports. A mistake names the file and the key."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from grammar.diagnostics import BadInput
from lowering.launch.files.reading import parse_json, parse_toml
from lowering.launch.names import suggest
from lowering.launch.tables import Table


def toml_table(text: str, file: str) -> Table:
    return Table(parse_toml(text, file), file, text.splitlines() or [""])


def json_table(text: str, file: str) -> Table:
    if not isinstance(items := parse_json(text, file), dict):
        raise BadInput(f"{file}: expected a JSON object")
    return Table(items, file, label=file)


def expect_version(table: Table, key: str, version: int) -> None:
    if (found := table.integer(key, 0, 2**31)) != version:
        raise table.error(key, f"this is version {found}, and nxpu reads version {version}")


def rows(table: Table, key: str) -> list[Table]:
    """The tables in the list at `key`, each with its own lines if it has a `[[key]]` heading."""
    if not isinstance(items := table.items.get(key), list):
        raise table.error(key, "expected a list of tables")
    heading = re.compile(rf"\s*\[\[\s*{key}\s*\]\]")
    starts = [number for number, line in enumerate(table.lines) if heading.match(line)]
    if len(starts) != len(items):
        starts = [0] * len(items)
    found = []
    for position, (item, start) in enumerate(zip(items, starts, strict=True)):
        if not isinstance(item, dict):
            raise table.error(key, f"entry {position + 1} is not a table")
        label = ": ".join(filter(None, (table.label, f"`{key}` entry {position + 1}")))
        found.append(
            replace(table, items=item, lines=table.lines[start:], first=start + 1, label=label)
        )
    return found


def text(table: Table, key: str, default: str = "") -> str:
    """A string that may be left out, or be null."""
    return default if table.items.get(key) in (None, "") else table.string(key)


def flag(table: Table, key: str, default: bool) -> bool:
    if not isinstance(value := table.items.get(key, default), bool):
        raise table.error(key, "expected true or false")
    return value


def choice(table: Table, key: str, known: Collection[str]) -> str:
    return _known(table, key, table.string(key), known)


def choices(table: Table, key: str, known: Collection[str]) -> tuple[str, ...]:
    return tuple(_known(table, key, name, known) for name in table.strings(key))


def _known(table: Table, key: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise table.error(key, f"`{name}` is not known", suggest(name, known, "choices"))
    return name


def positive(table: Table, key: str) -> float:
    value = table.items[key]
    if type(value) not in (int, float) or not 1e-9 <= value <= 1e18:
        raise table.error(key, "expected a number above zero")
    return float(value)
