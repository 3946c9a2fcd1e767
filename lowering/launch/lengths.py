"""A manifest's `shapes`, in which an axis such as "length + 1" follows a dynamic value."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from grammar.diagnostics import BadInput
from lowering.launch.drafts import Drafts
from lowering.launch.given import Launch
from lowering.launch.names import suggest
from lowering.launch.pipeline import Length, Pipeline
from lowering.launch.tables import Table
from lowering.launch.values import spelled_number

MAX_EXTENT = (1 << 31) - 1
AXIS = re.compile(r"\s*(?P<name>.*?)\s*(\+\s*(?P<more>[0-9]{1,9})\s*)?", re.DOTALL)


def read_shapes(
    shapes: Table, limits: Mapping[str, int], growing: Table
) -> tuple[dict[str, tuple[int, ...]], Length | None]:
    """The shapes at the limit of the length, and that length if there is one."""
    extents, axes, names = {}, dict[str, tuple[int, ...]](), set[str]()
    for buffer, given in shapes.items.items():
        items = list(given) if isinstance(given, list | tuple) else [given]
        for axis, item in enumerate(items):
            found = AXIS.fullmatch(item) if isinstance(item, str) and limits else None
            if not found or isinstance(spelled_number(item), int | float):
                continue
            if (name := found["name"]) not in limits:
                advice = suggest(name, limits, "dynamic values")
                raise shapes.error(buffer, f"`{name}` is not in `dynamic`", advice)
            if (names := names | {name}) != {name}:
                raise shapes.error(buffer, "all axes that vary must follow one dynamic value")
            items[axis] = limits[name] + int(found["more"] or 0)
            axes[buffer] = (*axes.get(buffer, ()), axis)
        extents[buffer] = replace(shapes, items={buffer: items}).integers(buffer, 1, MAX_EXTENT)
    for cache in growing.items:
        if cache not in axes:
            raise growing.error(cache, "its shape has no axis that follows a dynamic value")
    caches = {cache: growing.string(cache) for cache in growing.items}
    return extents, next((Length(name, limits[name], axes, caches) for name in names), None)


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
