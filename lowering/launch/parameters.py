"""The fields of uniforms and small storage structs, and the values that users give them."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from grammar.diagnostics import BadInput
from grammar.ir import Override, Variable
from grammar.types import (
    Array,
    Struct,
    Type,
    has_array,
    is_runtime_sized,
    scalars_of,
    size_of,
    stride_of,
)
from lowering.launch.names import suggest
from lowering.launch.step import Parameter
from lowering.launch.values import FORMATS, Number, Value, fit

MAX_STORAGE_STRUCT_BYTES = 1024
MAX_UNIFORM_BYTES = 1 << 16


def fields_of(variable: Variable) -> list[Parameter]:
    """The fields that `--param` can set, each open and named by its path. None for a buffer."""
    small = MAX_UNIFORM_BYTES if variable.space == "uniform" else MAX_STORAGE_STRUCT_BYTES
    is_read_only = variable.space == "uniform" or (
        variable.space == "storage" and not variable.writable
    )
    if not is_read_only or is_runtime_sized(variable.type) or size_of(variable.type) > small:
        return []
    return list(_fields(variable, variable.type, variable.name, 0))


def _fields(variable: Variable, type_: Type, path: str, offset: int) -> Iterator[Parameter]:
    if isinstance(type_, Struct):
        for member in type_.members:
            yield from _fields(
                variable, member.type, f"{path}.{member.name}", offset + member.offset
            )
    elif isinstance(type_, Array) and isinstance(_innermost(type_), Struct):
        for index in range(type_.count or 1):
            start = offset + index * stride_of(type_)
            yield from _fields(variable, type_.element, f"{path}.{index}", start)
    else:
        offsets, scalars = zip(*scalars_of(type_, offset), strict=True)
        yield Parameter(path, path, variable, scalars[0], offsets)


def _innermost(type_: Type) -> Type:
    return _innermost(type_.element) if isinstance(type_, Array) else type_


def holds_parameters(variable: Variable) -> bool:
    """Is `variable` read through fields even when none is given? A storage table is a buffer."""
    type_ = variable.type
    is_record = isinstance(type_, Struct) and not has_array(type_)
    return (variable.space == "uniform" or is_record) and bool(fields_of(variable))


@lru_cache(maxsize=4096)
def tails(path: str) -> tuple[str, ...]:
    """Every name that means the field at `path`, shortest first."""
    parts = path.split(".")
    starts = reversed(range(len(parts)))
    return tuple(".".join(parts[start:]) for start in starts if not parts[start].isdigit())


def named_fields(variables: Sequence[Variable]) -> list[Parameter]:
    """The fields of `variables`, each named by the shortest tail that means nothing else."""
    fields = [field for variable in variables for field in fields_of(variable)]
    uses = Counter(tail for field in fields for tail in tails(field.path))
    uses.update(variable.name for variable in variables if variable.space == "storage")
    return [
        replace(field, name=next((t for t in tails(field.path) if uses[t] == 1), field.path))
        for field in fields
    ]


def matching(field: Parameter, names: Mapping[str, object]) -> str | None:
    """The most specific of `names` that means `field`."""
    return next((tail for tail in reversed(tails(field.path)) if tail in names), None)


def check_names(
    names: Iterable[str], fields: Sequence[Parameter], overrides: Sequence[Override]
) -> None:
    """Refuse a name that means none of `fields`."""
    known = {tail for field in fields for tail in tails(field.path)}
    for name in names:
        if name in known:
            continue
        advice = suggest(name, [field.name for field in fields], "uniform fields")
        if any(override.name == name for override in overrides):
            advice = f"`{name}` is an override: give it with `--override`, or in `overrides`"
        raise BadInput(f"there is no uniform field `{name}`", help=advice)


def with_value(field: Parameter, value: Value, dynamic: Mapping[str, int]) -> list[Parameter]:
    """`field` set to `value`. A scalar that names a model input is split off, and stays open."""
    count = len(field.offsets)
    if len(value) == 1 and isinstance(value[0], str):
        return [_opened(field, value[0], dynamic)]
    if len(value) not in (1, count):
        raise BadInput(
            f"`{field.path}` takes {count} value{'s' * (count > 1)}, but {len(value)} were given",
            field.variable.span,
            help="write a fraction with a point, as in 0.5" if count == 1 else "",
        )
    parts, numbers = [], {}
    for offset, item in zip(field.offsets, value * (count // len(value)), strict=True):
        if isinstance(item, str):
            parts.append(_opened(replace(field, offsets=(offset,)), item, dynamic))
            continue
        try:
            numbers[offset] = fit(item, field.scalar)
        except BadInput as error:
            raise BadInput(f"`{field.path}`: {error}", field.variable.span) from None
    if numbers:
        parts.append(replace(field, offsets=tuple(numbers), values=tuple(numbers.values())))
    return parts


def _opened(field: Parameter, name: str, dynamic: Mapping[str, int]) -> Parameter:
    return replace(field, name=name, maximum=None if field.scalar.is_float else dynamic.get(name))


def decoded(field: Parameter, data: bytes) -> Parameter:
    """`field` with the values that the bytes of its variable hold."""
    if field.offsets[-1] + size_of(field.scalar) > len(data):
        raise BadInput(
            f"the {len(data)} bytes given for `{field.variable.name}` end before `{field.path}`",
            field.variable.span,
        )
    layout = FORMATS[field.scalar.name]
    return replace(
        field, values=tuple(struct.unpack_from(layout, data, at)[0] for at in field.offsets)
    )


def find_override(name: str, overrides: Sequence[Override]) -> Override | None:
    """By name or by `@id`."""
    name = name.removeprefix("@")
    by_name = (o for o in overrides if name == o.name or (o.id is not None and name == str(o.id)))
    return next(by_name, None)


def override_values(
    given: Mapping[str, Number], overrides: Sequence[Override], fields: Sequence[Parameter] = ()
) -> dict[Override, Number]:
    """`fields` serve only to say that a name is one of theirs."""
    values = {}
    for name, number in given.items():
        override = find_override(name, overrides)
        if override is None:
            advice = suggest(name, [override.name for override in overrides], "overrides")
            if any(name in tails(field.path) for field in fields):
                advice = f"`{name}` is a uniform field: give it with `--param`, or in `params`"
            raise BadInput(f"there is no override `{name}`", help=advice)
        try:
            values[override] = fit(number, override.type)
        except BadInput as error:
            raise BadInput(f"`{override.name}`: {error}", override.span) from None
    return values
