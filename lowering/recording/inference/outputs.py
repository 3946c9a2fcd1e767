"""Readbacks as the outputs of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from grammar.frozen import frozen
from lowering.recording.inference.choices import plain
from lowering.recording.inference.extents import Extents
from lowering.recording.inference.sources import Role, Source, Sources, Value, Values
from lowering.recording.traces.events import Buffer
from lowering.recording.traces.memory import (
    Origin,
    Piece,
    Pieces,
    Upload,
    Written,
    Zeros,
    cut,
    is_blank,
    joined,
    size_of,
)
from lowering.recording.traces.replay import Readback


@frozen
class Output:
    """`recorded` has the bytes that the host read, by run."""

    name: str
    values: Values
    recorded: dict[int, Pieces] = field(default_factory=dict)


@dataclass(slots=True)
class Stretch:
    """Neighbouring bytes of a readback, from one run and one buffer, and what they were."""

    run: int
    holder: Buffer
    values: list[Piece[Value]]
    found: list[Piece[Origin]]


def stretches_of(readback: Readback, sources: Sources) -> Iterator[Stretch]:
    """A staging buffer may hold several results, and the leftovers of earlier ones."""
    current: Stretch | None = None
    upload, position, end = Upload(readback.content, ""), 0, 0
    for piece in readback.pieces:
        start, position = position, position + piece.size
        if is_blank((piece,)):
            continue
        run = sources.routine.run_of(piece.origin) or 0
        value, holder = sources.in_run(piece, run), readback.holder(start)
        if not (current and value and (current.run, current.holder) == (run, holder)):
            if current:
                yield current
            current = Stretch(run, holder, [], []) if value else None
        elif end < start and not holder.texture:  # WebGPU itself pads the rows of a texture
            current.values.append(Piece(Zeros(), 0, start - end))
            current.found.append(Piece(upload, end, start - end))
        if current and value:
            current.values.append(value)
            current.found.append(Piece(upload, start, piece.size))
        end = position
    if current:
        yield current


def is_inside(part: Values, other: Values) -> bool:
    return size_of(part) < size_of(other) and all(
        isinstance(piece.origin, Zeros)
        or any(
            piece.origin == around.origin
            and around.offset <= piece.offset <= around.offset + around.size - piece.size
            for around in other
        )
        for piece in part
    )


def read_back(sources: Sources, extents: Extents) -> dict[Values, tuple[Buffer, dict[int, Pieces]]]:
    """Each result that the host read: the buffer that held it, and its bytes by run."""
    found: dict[Values, tuple[Buffer, dict[int, Pieces]]] = {}
    result = cache(extents.result)
    for readback in sources.timeline.readbacks:
        for stretch in stretches_of(readback, sources):
            values = result(joined(stretch.values))
            _, by_run = found.setdefault(values, (stretch.holder, {}))
            by_run[stretch.run] = cut(stretch.found, 0, size_of(values))
    return found


def named_outputs(
    recorded: Mapping[Values, tuple[Buffer, dict[int, Pieces]]], sources: Sources
) -> list[Output]:
    outputs: list[Output] = []
    for values, (holder, by_run) in recorded.items():
        if not any(is_inside(values, other) for other in recorded):
            name = name_for(values, holder, sources, outputs)
            outputs.append(Output(name, values, by_run))
    return outputs


def name_for(values: Values, holder: Buffer, sources: Sources, others: Sequence[Output]) -> str:
    """State that is read back, and an input that is updated in place, keep their names."""
    last = values[-1].origin
    assert isinstance(last, Written)
    writer = sources.timeline.writer_of(last)

    def is_same(source: Source) -> bool:
        if source.role is Role.STATE:
            return source.following == values
        in_place = writer.is_loaded and source.buffer == holder
        is_whole = len(values) == 1 and not values[0].offset and source.size == values[0].size
        is_first = writer.before[0].origin == source.versions[0][0].origin
        return (
            source.role is Role.INPUT
            and in_place
            and is_whole
            and (is_first or source.size == writer.range.size)
        )

    taken = {output.name for output in others}
    for source in sources.found.values():
        if source.name not in taken and is_same(source):
            return source.name
    label = plain(holder.label) or plain(writer.range.buffer.label)
    return sources.names.claim(label or writer.variable.name)
