"""Numbers as people spell them, and as a WGSL scalar holds them."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput
from grammar.types import BOOL, Scalar
from lowering.launch.files.reading import parse_json, parse_toml, read_text

Number = bool | int | float
Value = tuple[Number | str, ...]
"""The scalars of one field. A string names a model input."""

FORMATS = {"f32": "<f", "f16": "<e", "i32": "<i", "u32": "<I"}

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"([+-]?)(?:0x([0-9a-f]+(?:_[0-9a-f]+)*)|({_DIGITS}))[iu]?")
_FLOAT = re.compile(rf"([+-]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)[fh]?")
_HEX_FLOAT = re.compile(r"([+-]?0x[0-9a-f]*\.?[0-9a-f]*p[+-]?[0-9]{1,3})[fh]?")
_NOT_FINITE = re.compile(r"[+-]?(?:inf|infinity|nan)")
_BOOLS = {"true": True, "false": False}
_LONGEST_SPELLING = 100


def spelled_number(text: str) -> Number | None:
    """`64`, `64u`, `0x40`, `1e-5`, `0.5f` or `true`. None if `text` is no number."""
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if len(text) > _LONGEST_SPELLING:
        return None
    if found := _INTEGER.fullmatch(text):
        sign, hexadecimal, decimal = found.groups()
        return int(sign + hexadecimal, 16) if hexadecimal else int(sign + decimal)
    if found := _FLOAT.fullmatch(text):
        return float(found[1])
    if found := _HEX_FLOAT.fullmatch(text):
        try:
            return float.fromhex(found[1])
        except ValueError:
            return None
    return float(text) if _NOT_FINITE.fullmatch(text) else _BOOLS.get(text)


def parse_numbers(text: str) -> tuple[Number, ...]:
    """A comma list of numbers, with or without brackets around it."""
    numbers = []
    for part in text.strip().removeprefix("[").removesuffix("]").split(","):
        number = spelled_number(part)
        if number is None:
            raise BadInput(f"`{part.strip()}` is not a number")
        numbers.append(number)
    return tuple(numbers)


def as_value(item: Any) -> Value:
    """A number, a string, or lists of them nested in any way, from a file or a Python caller."""
    return tuple(_scalars(item))


def _scalars(item: Any) -> Iterator[Number | str]:
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, list | tuple):
        for part in item:
            yield from _scalars(part)
    elif isinstance(item, bool | int | float):
        yield item
    elif isinstance(item, str):
        try:
            yield from parse_numbers(item)
        except BadInput:
            if not re.fullmatch(r"[^\W\d][\w.]*", item):
                raise
            yield item
    else:
        raise BadInput(f"expected a number or a list of numbers, found {item!r}")


def as_values(table: Mapping[str, Any], prefix: str = "") -> dict[str, Value]:
    """The values of a table by dotted path, so that `dims.M = 3` and `"dims.M" = 3` are one."""
    values: dict[str, Value] = {}
    for key, item in table.items():
        if isinstance(item, Mapping):
            values |= as_values(item, f"{prefix}{key}.")
            continue
        try:
            values[f"{prefix}{key}"] = as_value(item)
        except BadInput as error:
            raise BadInput(f"`{prefix}{key}`: {error}") from None
    return values


def read_values(path: Path) -> dict[str, Value]:
    """A `--params` file: a JSON object or a TOML table."""
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    table = (parse_json if is_json else parse_toml)(text, str(path))
    if not isinstance(table, dict):
        raise BadInput(f'{path} must hold names and their values, such as {{"M": 64}}')
    try:
        return as_values(table)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def fit(number: Number, scalar: Scalar) -> Number:
    """`number` as a `scalar` holds it. Only rounding to a float type may change it."""
    if scalar == BOOL:
        if number not in (0, 1):
            raise BadInput(f"{number} is not a bool")
        return bool(number)
    if not scalar.is_float:
        if isinstance(number, float) and not number.is_integer():
            raise BadInput(f"{number} is not a whole number, which {scalar} needs")
        number = int(number)
    layout = FORMATS[scalar.name]
    try:
        return struct.unpack(layout, struct.pack(layout, number))[0]
    except (struct.error, OverflowError):
        raise BadInput(f"{number} is out of range for {scalar}") from None


def spell(values: tuple[Number, ...]) -> str:
    """`values` as a flag takes them."""
    return ",".join(str(value).lower() for value in values)
