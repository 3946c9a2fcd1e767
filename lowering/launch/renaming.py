"""A manifest's `names`, which give buffers and dynamic values other names in the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from lowering.launch.names import suggest
from lowering.launch.pipeline import Binding, Clear, Command, Copy, Dispatch, Pipeline
from lowering.launch.tables import Table

Item = TypeVar("Item")


def new_names(table: Table, pipeline: Pipeline) -> dict[str, str]:
    known = [binding.buffer for command in pipeline.commands for binding in command.bindings()]
    values = (value for dispatch in pipeline.dispatches for value in dispatch.params.values())
    known += [item for value in values for item in value if isinstance(item, str)]
    known += [pipeline.length.name] if pipeline.length else []
    names, distinct = {old: table.string(old) for old in table.items}, dict.fromkeys(known)
    for old, new in names.items():
        if old not in distinct:
            raise table.error(
                old, "no step has such a buffer or input", suggest(old, distinct, "names")
            )
        if sum(names.get(name, name) == new for name in distinct) > 1:
            raise table.error(old, f"something else is called `{new}` too")
    return names


def renamed(pipeline: Pipeline, names: Mapping[str, str]) -> Pipeline:
    if not names:
        return pipeline

    def new(name: str) -> str:
        return names.get(name, name)

    def keyed(table: Mapping[str, Item]) -> dict[str, Item]:
        return {new(name): item for name, item in table.items()}

    def moved(binding: Binding) -> Binding:
        return replace(binding, buffer=new(binding.buffer))

    def command(old: Command) -> Command:
        match old:
            case Dispatch():
                unsaid = (v.name for v in old.entry.resources if v.name in names)
                bind = {name: moved(old.binding(name)) for name in (*old.bind, *unsaid)}
                params = {
                    path: tuple(new(item) if isinstance(item, str) else item for item in value)
                    for path, value in old.params.items()
                }
                return replace(old, bind=bind, params=params)
            case Copy():
                return replace(old, source=moved(old.source), target=moved(old.target))
        assert isinstance(old, Clear)
        return replace(old, target=moved(old.target))

    if length := pipeline.length:
        growing = {new(cache): new(grown) for cache, grown in length.growing.items()}
        length = replace(
            length,
            name=new(length.name),
            axes=keyed(length.axes),
            growing=growing,
            offsets=keyed(length.offsets),
        )
    return replace(
        pipeline,
        commands=tuple(map(command, pipeline.commands)),
        outputs=pipeline.outputs and tuple(map(new, pipeline.outputs)),
        inout=tuple(map(new, pipeline.inout)),
        shapes=keyed(pipeline.shapes),
        dynamic=keyed(pipeline.dynamic),
        weights=keyed(pipeline.weights),
        length=length,
        sample_names=names,
    )
