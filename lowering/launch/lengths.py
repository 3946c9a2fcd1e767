"""A manifest's `shapes` and `dynamic`, in which a size such as "length + 1" follows another."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from grammar.diagnostics import BadInput
from lowering.launch.drafts import Drafts
from lowering.launch.given import Launch
from lowering.launch.names import suggest
from lowering.launch.pipeline import Length, Pipeline
from lowering.launch.tables import Table
from lowering.launch.values import spelled_number

MAX_EXTENT = (1 << 31) - 1
SUM = re.compile(r"(?P<name>.*?)(?:(?P<sign>\+|\s-)\s*(?P<more>[0-9]{1,9}))?", re.DOTALL)


def read_sizes(
    shapes: Table, dynamic: Table, growing: Table
) -> tuple[dict[str, tuple[int, ...]], dict[str, int], Length | None]:
    """The shapes at the limit of the length, the other values' limits, and that length if any."""
    following = [name for name, item in dynamic.items.items() if _is_sum(item)]
    limits = {n: dynamic.integer(n, 0, MAX_EXTENT) for n in dynamic.items if n not in following}
    followed: dict[str, int] = {}

    def at_limit(table: Table, key: str, text: str) -> int:
        found = SUM.fullmatch(text.strip())
        assert found
        if (name := found["name"].strip()) not in limits:
            message = f"expected a whole number or a value of `dynamic`, found '{text:.40}'"
            raise table.error(key, message, suggest(name, limits, "values") if limits else "")
        followed[name] = limits[name]
        if len(followed) > 1:
            raise table.error(key, "only one dynamic value can be followed")
        return limits[name] + int(found["more"] or 0) * (1 if found["sign"] == "+" else -1)

    extents, axes = {}, {}
    for buffer, given in shapes.items.items():
        items = list(given) if isinstance(given, list | tuple) else [given]
        if varying := tuple(axis for axis, item in enumerate(items) if _is_sum(item)):
            axes[buffer] = varying
        items = [at_limit(shapes, buffer, item) if _is_sum(item) else item for item in items]
        extents[buffer] = replace(shapes, items={buffer: items}).integers(buffer, 1, MAX_EXTENT)
    others = {name: max(at_limit(dynamic, name, dynamic.items[name]), 0) for name in following}
    for cache in growing.items:
        if cache not in axes:
            raise growing.error(cache, "its shape has no axis that follows a dynamic value")
    if not followed:
        return extents, limits, None
    name, limit = followed.popitem()
    caches = {cache: growing.string(cache) for cache in growing.items}
    offsets = {other: most - limit for other, most in others.items()}
    del limits[name]
    return extents, limits | others, Length(name, limit, axes, caches, offsets)


def _is_sum(item: object) -> bool:
    return isinstance(item, str) and spelled_number(item) is None


def check_length(pipeline: Pipeline, top: Table, launch: Launch) -> None:
    """The steps are for one limit, and only recorded runs can show that they suit less."""
    if not (length := pipeline.length):
        return
    if not pipeline.samples:
        raise top.error(
            "shapes", f"axes that follow `{length.name}` need `samples` to be checked by"
        )
    for grown in length.growing.values():
        if grown not in (pipeline.outputs or ()):
            raise top.error("growing", f"`{grown}` is not in `outputs`")
    drafts, advice = Drafts(pipeline), "record a run as long as the model must take"
    if launch.dynamic.get(length.name, length.limit) != length.limit:
        raise BadInput(
            f"--dynamic: the steps are for a `{length.name}` of {length.limit}", help=advice
        )
    bindings = [binding for command in pipeline.commands for binding in command.bindings()]
    for buffer, axes in length.axes.items():
        shape, size = pipeline.shapes[buffer], drafts.declared_bytes(buffer) or 0
        if launch.shapes.get(buffer, shape) != shape:
            raise BadInput(f"--shape: `{buffer}` follows `{length.name}`", help="edit the manifest")
        end = max(b.offset + (b.size or size) for b in bindings if b.buffer == buffer)
        if end <= size - size // math.prod(shape[: axes[-1] + 1]):
            message = f"no step reads the last row that `{buffer}` has at a limit of {length.limit}"
            raise top.error("dynamic", message, advice)
