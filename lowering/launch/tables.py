"""Typed access to the tables of a manifest. A mistake names the step, the key and its line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from grammar.diagnostics import BadInput, CompileError, Span
from grammar.frozen import frozen
from lowering.launch.names import suggest
from lowering.launch.values import spelled_number


@frozen
class Table:
    """`lines` are those of the top level or step that it is in, from line number `first`."""

    items: Mapping[str, Any]
    file: str
    lines: Sequence[str] = ()
    first: int = 1
    label: str = ""
    path: tuple[str, ...] = ()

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
