"""Typed access to manifests, profiles, plans and reports. A mistake names the key and its line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput, CompileError, Span
from grammar.frozen import frozen
from lowering.launch.files.reading import parse_json, parse_toml, read_text
from lowering.launch.names import suggest
from lowering.launch.values import spelled_number


@frozen
class Table:
    """`lines` are those of the top level or row that it is in, from line number `first`."""

    items: Mapping[str, Any]
    file: str
    lines: Sequence[str] = ()
    first: int = 1
    label: str = ""
    path: tuple[str, ...] = ()

    @staticmethod
    def of_toml(text: str, file: str) -> Table:
        return Table(parse_toml(text, file), file, [line.rstrip("\r") for line in text.split("\n")])

    @staticmethod
    def of_json(path: Path) -> Table:
        if not isinstance(items := parse_json(read_text(path), str(path)), dict):
            raise BadInput(f"{path}: expected a JSON object")
        return Table(items, str(path), label=str(path))

    def __post_init__(self) -> None:
        for key, item in self.items.items():
            if any(isinstance(text, str) and "\0" in text for text in (key, *_listed(item))):
                raise self.error(key, "a name cannot hold a null character, where LiteRT ends it")

    def span(self, key: str | None = None) -> Span | None:
        """Where `key` is written, as nearly as a search of the text can tell."""
        if not self.lines:
            return None
        row, column, length = 0, 0, len(self.lines[0])
        for name in self.path if key is None else (*self.path, key):
            pattern = re.compile(rf"(?<![\w-]){re.escape(name)}[\"']?\s*[=.\]]")
            for index in range(row, len(self.lines)):
                line = self.lines[index]
                found = pattern.search(line, column if index == row else 0)
                if found and not line.lstrip().startswith("#"):
                    row, column, length = index, found.start(), len(name)
                    break
        return Span(self.file, self.first + row, column + 1, length, self.lines[row])

    def error(self, key: str | None, message: str, help: str = "") -> BadInput:
        return BadInput(f"{self._subject(key)}{message}", self.span(key), help=help)

    def _subject(self, key: str | None) -> str:
        path = ".".join(self.path if key is None else (*self.path, key))
        return "".join(f"{part}: " for part in (self.label, path and f"`{path}`") if part)

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """An error raised inside is about `key`."""
        try:
            yield
        except CompileError as error:
            told = error.diagnostic
            message = self._subject(key) + told.message
            error.diagnostic = replace(told, message=message, span=told.span or self.span(key))
            raise

    def allow(self, keys: Collection[str]) -> None:
        for key in self.items:
            if key not in keys:
                raise self.error(key, "unknown key", suggest(key, keys, "keys"))

    def _get(self, key: str, kind: type | tuple[type, ...], noun: str) -> Any:
        if key not in self.items:
            raise self.error(None, f"the key `{key}` is missing")
        if not isinstance(self.items[key], kind):
            raise self.error(key, f"expected {noun}, found {_shown(self.items[key])}")
        return self.items[key]

    def string(self, key: str) -> str:
        if not self._get(key, str, "a string"):
            raise self.error(key, "expected a name, found an empty string")
        return self.items[key]

    def strings(self, key: str) -> tuple[str, ...]:
        if key not in self.items:
            return ()
        items = _listed(self.items[key])
        if not all(isinstance(item, str) and item for item in items):
            raise self.error(key, f"expected a list of names, found {_shown(self.items[key])}")
        return tuple(dict.fromkeys(items))

    def text(self, key: str, default: str = "") -> str:
        """A string that may be left out, or be null."""
        return default if self.items.get(key) in (None, "") else self.string(key)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, bool, "true or false") if key in self.items else default

    def choice(self, key: str, known: Collection[str]) -> str:
        return self._known(key, self.string(key), known)

    def choices(self, key: str, known: Collection[str]) -> tuple[str, ...]:
        return tuple(self._known(key, name, known) for name in self.strings(key))

    def _known(self, key: str, name: str, known: Collection[str]) -> str:
        if name not in known:
            raise self.error(key, f"`{name}` is not known", suggest(name, known, "choices"))
        return name

    def expect_version(self, key: str, version: int) -> None:
        if (found := self.integer(key, 0, 2**31)) != version:
            raise self.error(key, f"this is version {found}, and nxpu reads version {version}")

    def integer(self, key: str, low: int, high: int) -> int:
        return self._whole(key, self._get(key, object, ""), low, high)

    def integers(self, key: str, low: int, high: int) -> tuple[int, ...]:
        return tuple(self._whole(key, item, low, high) for item in _listed(self.items[key]))

    def _whole(self, key: str, item: Any, low: int, high: int) -> int:
        number = spelled_number(item) if isinstance(item, str) else item
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if isinstance(number, bool) or not isinstance(number, int) or not low <= number <= high:
            raise self.error(
                key, f"expected a whole number from {low} to {high}, found {_shown(item)}"
            )
        return number

    def table(self, key: str) -> Table:
        """The table at `key`, or an empty one."""
        items = self._get(key, Mapping, "a table") if key in self.items else {}
        return replace(self, items=items, path=(*self.path, key))

    def rows(self, key: str, advice: str = "") -> list[Table]:
        """The tables in the list at `key`. One with a `[[key]]` heading gets its own lines."""
        if not isinstance(items := self.items.get(key), list):
            raise self.error(key, "expected a list of tables", advice)
        for number, item in enumerate(items, 1):
            if not isinstance(item, Mapping):
                raise self.error(key, f"entry {number} is not a table", advice)
        heading = re.compile(rf"\s*\[\[\s*[\"']?{key}[\"']?\s*\]\]")
        starts = [row for row, line in enumerate(self.lines) if heading.match(line)]
        parts = list(pairwise([*starts, len(self.lines)]))
        if len(parts) != len(items):
            parts = [(0, len(self.lines))] * len(items)
        label = f"{self._subject(None)}`{key}` entry"
        return [
            Table(item, self.file, self.lines[start:end], self.first + start, f"{label} {number}")
            for number, (item, (start, end)) in enumerate(zip(items, parts, strict=True), 1)
        ]

    def flattened(self, keep: Collection[str] = ()) -> Table:
        """With `a.b = 1` under the key "a.b". A table that has one of `keep` is left whole."""
        items: dict[str, Any] = {}
        for key, item in self.items.items():
            if isinstance(item, Mapping) and item and not any(name in item for name in keep):
                inner = self.table(key).flattened(keep).items
                items |= {f"{key}.{name}": value for name, value in inner.items()}
            else:
                items[key] = item
        return replace(self, items=items)


def _listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def _shown(item: Any) -> str:
    if isinstance(item, Mapping):
        return "a table"
    text = str(item).lower() if isinstance(item, bool) else repr(item)
    return text if len(text) <= 40 else f"{text[:37]}..."
