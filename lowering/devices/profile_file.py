"""Profiles as TOML: the built-in ones by name, and users' own by path."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

from ai_edge_litert.schema_py_generated import BuiltinOperator

from grammar.diagnostics import BadInput
from grammar.text import decode
from lowering.devices.op_attributes import FACTS, OPTION_PREFIX, TYPES
from lowering.devices.profile import (
    HOST_MEMORY,
    KINDS,
    Condition,
    Costs,
    Decline,
    Limit,
    Profile,
    Scope,
    Support,
)
from lowering.emit.schema import names_of
from lowering.launch.files.reading import read_bytes
from lowering.launch.names import suggest
from lowering.launch.tables import Table
from lowering.runtimes.backends import BACKENDS, COMPILERS

FORMAT = 1
MAX_BYTES = 1 << 20
MAX_EXTENSIONS = 16

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_KEYS = (
    *("format", "name", "extends", "kind", "description", "memory", "levels", "default_level"),
    *("folds_shapes", "costs", "partitions", "check", "sources", "support", "limit"),
    *("half", "host"),
)
_SCOPE_KEYS = ("ops", "except", "since", "until", "source")
_OPS = tuple(names_of(BuiltinOperator).values())
_FOLDER = Path(__file__).with_name("profiles")


def builtin_names() -> list[str]:
    """A file whose name starts with `_` is only there to be extended."""
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.toml"))


def load_profile(reference: str) -> Profile:
    """`reference` is a built-in name or a path, and may end in `@LEVEL`."""
    base, at, level = reference.rpartition("@")
    if not at or reference.endswith(".toml"):
        return _load(reference, Path(), 0)
    profile = _load(base, Path(), 0)
    if level not in profile.levels:
        advice = suggest(level, profile.levels, "levels")
        raise BadInput(f"the device `{profile.name}` has no level `{level}`", help=advice)
    return replace(profile, name=f"{profile.name}@{level}", level=profile.levels.index(level))


@cache
def load_portable() -> Profile:
    """The limits that hold when no device is named."""
    return _load("_portable.toml", _FOLDER, 0)


def _load(reference: str, folder: Path, depth: int) -> Profile:
    path = _FOLDER / f"{reference}.toml" if reference in builtin_names() else folder / reference
    if _NAME.fullmatch(reference) and path.suffix != ".toml" and not path.exists():
        advice = suggest(reference, builtin_names(), "built-in devices")
        raise BadInput(f"there is no device or file `{reference}`", help=advice)
    table = Table.of_toml(decode(read_bytes(path, MAX_BYTES), str(path)), str(path))
    table.expect_version("format", FORMAT)
    table.allow(_KEYS)
    profile = _extended(_base(table, path.parent, depth), table)
    return profile if path.parent == _FOLDER else replace(profile, files=(*profile.files, path))


def _base(table: Table, folder: Path, depth: int) -> Profile:
    if "extends" not in table.items:
        return _blank(table)
    if depth == MAX_EXTENSIONS:
        raise table.error("extends", f"goes in a circle, or over {MAX_EXTENSIONS} profiles deep")
    if "levels" in table.items:
        raise table.error("levels", "must be left to the profile that this one extends")
    return _load(table.string("extends"), folder, depth + 1)


def _name(table: Table) -> str:
    if not _NAME.fullmatch(name := table.string("name")):
        raise table.error("name", "expected up to 64 letters, digits, `.`, `-` or `_`")
    if name == "failed":
        raise table.error("name", "`failed` is reserved, as a key of the report's `stats`")
    return name


def _blank(table: Table) -> Profile:
    name, kind = _name(table), table.choice("kind", KINDS)
    levels = table.strings("levels")
    if not all(map(_NAME.fullmatch, levels)):
        raise table.error("levels", "expected names of letters, digits, `.`, `-` or `_`")
    memory = HOST_MEMORY if kind == "cpu" else name
    return Profile(name, kind, memory=memory, levels=levels, level=max(len(levels) - 1, 0))


def _extended(base: Profile, table: Table) -> Profile:
    sources, costs = table.table("sources"), table.table("costs")
    costs.allow([entry.name for entry in fields(Costs)])
    profile = replace(
        base,
        name=_name(table),
        kind=table.choice("kind", KINDS) if "kind" in table.items else base.kind,
        description=table.text("description", base.description),
        memory=table.text("memory", base.memory),
        folds_shapes=table.flag("folds_shapes", base.folds_shapes),
        half_levels=_half_levels(table, base),
        host=table.choice("host", builtin_names()) if "host" in table.items else base.host,
        level=_level(table, "default_level", base.levels, base.level),
        costs=replace(base.costs, **{key: _positive(costs, key) for key in costs.items}),
        sources={**base.sources, **{key: sources.string(key) for key in sources.items}},
    )
    return _with_check(_with_partitions(_with_rules(profile, table), table), table)


def _positive(table: Table, key: str) -> float:
    value = table.items[key]
    if type(value) not in (int, float) or not 1e-9 <= value <= 1e18:
        raise table.error(key, "expected a number above zero")
    return float(value)


def _half_levels(table: Table, base: Profile) -> range:
    """`half` is true, false, or the last level at which it holds."""
    if "half" not in table.items:
        return base.half_levels
    if isinstance(table.items["half"], str):
        return range(_level(table, "half", base.levels, 0) + 1)
    return range(len(base.levels) + 1 if table.flag("half") else 0)


def _with_rules(profile: Profile, table: Table) -> Profile:
    support, limits = (
        table.rows(key) if key in table.items else [] for key in ("support", "limit")
    )
    if not support and not profile.support:
        raise table.error(None, "there is no [[support]], so the device takes nothing")
    return replace(
        profile,
        support=(*profile.support, *(_support(row, profile) for row in support)),
        limits=(*profile.limits, *(_limit(row, profile) for row in limits)),
        checked_with="" if support or limits else profile.checked_with,
    )


def _with_partitions(profile: Profile, table: Table) -> Profile:
    if "partitions" not in table.items:
        return profile
    partitions = table.table("partitions")
    partitions.allow(("max", "fix", "source"))
    _source(partitions, profile)
    most, fix = partitions.integer("max", 1, 2**31), partitions.text("fix")
    return replace(profile, max_partitions=most, max_partitions_fix=fix)


def _with_check(profile: Profile, table: Table) -> Profile:
    if "check" not in table.items:
        return profile
    check = table.table("check")
    check.allow(("tool", "config", "checked_with"))
    tool = check.choice("tool", BACKENDS)
    config = check.string("config") if tool in COMPILERS else ""
    checked_with = check.text("checked_with")
    return replace(profile, tool=tool, tool_config=config, checked_with=checked_with)


def _level(table: Table, key: str, levels: tuple[str, ...], default: int) -> int:
    return levels.index(table.choice(key, levels)) if key in table.items else default


def _scope(table: Table, levels: tuple[str, ...]) -> Scope:
    ops = frozenset(table.choices("ops", _OPS)) if "ops" in table.items else None
    excluded = frozenset(table.choices("except", _OPS))
    first = _level(table, "since", levels, 0)
    return Scope(ops, excluded, range(first, _level(table, "until", levels, len(levels)) + 1))


def _source(table: Table, profile: Profile) -> str:
    if (key := table.string("source")) not in profile.sources:
        advice = suggest(key, profile.sources, "sources")
        raise table.error("source", f"`{key}` is not a key of [sources]", advice)
    return profile.sources[key]


def _support(table: Table, profile: Profile) -> Support:
    table.allow((*_SCOPE_KEYS, "types"))
    types = table.choices("types", TYPES) if "types" in table.items else None
    return Support(_scope(table, profile.levels), types, _source(table, profile))


def _limit(table: Table, profile: Profile) -> Limit:
    table.allow((*_SCOPE_KEYS, "name", "when", "require", "reason", "fix", "fatal"))
    name, reason = table.string("name"), table.string("reason")
    fatal = table.flag("fatal")
    decline = Decline(name, reason, _source(table, profile), table.text("fix"), fatal)
    when, require = (
        tuple(_condition(side, key) for key in side.items)
        for side in (table.table("when"), table.table("require"))
    )
    return Limit(_scope(table, profile.levels), when, require, decline)


def _condition(table: Table, name: str) -> Condition:
    if name not in FACTS and not name.startswith(OPTION_PREFIX):
        raise table.error(name, "unknown fact", suggest(name, FACTS, "facts"))
    given, values = table.items[name], FACTS[name].values if name in FACTS else None
    if isinstance(values, tuple):
        return Condition(name, table.choices(name, values))
    if isinstance(given, dict) and values is not bool:
        return _range(table.table(name), name)
    allowed = tuple(given) if isinstance(given, list) else (given,)
    types = (values,) if values else (bool, int, float, str)
    if not all(type(value) in types for value in allowed):
        nouns = {bool: "true or false", int: "whole numbers, or `min` and `max`"}
        raise table.error(name, f"expected {nouns.get(types[-1], 'strings, numbers or booleans')}")
    return Condition(name, allowed)


def _range(bounds: Table, name: str) -> Condition:
    bounds.allow(("min", "max"))
    low = bounds.integer("min", -(2**63), 2**63) if "min" in bounds.items else -(2**63)
    high = bounds.integer("max", low, 2**63) if "max" in bounds.items else float("inf")
    return Condition(name, None, low, high)
