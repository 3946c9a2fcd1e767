"""Readbacks as the outputs of a run."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nxpu_cli.capture.choices import plain
from nxpu_cli.capture.memory import Piece, Pieces, Upload, Written, Zeros, joined, size_of
from nxpu_cli.capture.replay import Readback, Timeline, Use
from nxpu_cli.capture.sources import Role, Source, Sources, Values


@dataclass(frozen=True, slots=True)
class Output:
    """`recorded` has the bytes that the host read, by run."""

    name: str
    values: Values
    recorded: dict[int, Pieces] = field(default_factory=dict)


@dataclass(slots=True)
class Stretch:
    """Neighbouring bytes of a readback that one run wrote into one buffer."""

    run: int
    writer: Use
    start: int
    values: list[Piece[Written | Zeros]]


def writer_of(timeline: Timeline, value: Written) -> Use:
    return next(
        u for u in timeline.launches[value.launch].uses if u.variable.name == value.variable
    )


def stretches_of(readback: Readback, sources: Sources) -> Iterator[Stretch]:
    """A staging buffer may hold several results, and the leftovers of earlier ones."""
    current: Stretch | None = None
    gap: list[Piece[Written | Zeros]] = []
    position = 0
    for piece in readback.pieces:
        origin, start, position = piece.origin, position, position + piece.size
        if isinstance(origin, Zeros):
            gap.append(Piece(origin, 0, piece.size))
            continue
        run = -1
        if isinstance(origin, Written):
            run = bisect_right(sources.routine.starts, origin.launch) - 1
        value = sources.in_run(piece, run)
        writer = writer_of(sources.timeline, origin) if isinstance(origin, Written) else None
        continues = current and writer and current.writer.range.buffer == writer.range.buffer
        if current and value and continues and current.run == run:
            current.values += [*gap, value]
        else:
            if current:
                yield current
            current = Stretch(run, writer, start, [value]) if value and writer else None
        gap = []
    if current:
        yield current


def is_inside(part: Values, other: Values) -> bool:
    return part != other and all(
        isinstance(piece.origin, Zeros)
        or any(
            piece.origin == around.origin
            and around.offset <= piece.offset <= around.offset + around.size - piece.size
            for around in other
        )
        for piece in part
    )


def find_outputs(sources: Sources) -> list[Output]:
    recorded: dict[Values, dict[int, Pieces]] = {}
    for readback in sources.timeline.readbacks:
        upload = Upload(readback.content, "")
        for stretch in stretches_of(readback, sources):
            values: Values = joined(stretch.values)
            found = (Piece(upload, stretch.start, size_of(values)),)
            recorded.setdefault(values, {})[stretch.run] = found
    outputs: list[Output] = []
    for values, by_run in recorded.items():
        larger = (other for other in recorded if size_of(other) > size_of(values))
        if not any(is_inside(values, other) for other in larger):
            outputs.append(Output(name_for(values, sources, outputs), values, by_run))
    return outputs


def name_for(values: Values, sources: Sources, others: Sequence[Output]) -> str:
    """State that is read back, and an input that is updated in place, keep their names."""
    last = values[-1].origin
    assert isinstance(last, Written)
    writer = writer_of(sources.timeline, last)
    loads = sources.timeline.launches[last.launch].kernel.effects.loads(writer.variable)

    def is_same(source: Source) -> bool:
        if source.role is Role.STATE:
            return source.following == values
        in_place = loads and source.buffer == writer.range.buffer
        return source.role is Role.INPUT and in_place and source.size == size_of(values)

    taken = {output.name for output in others}
    for source in sources.found.values():
        if source.name not in taken and is_same(source):
            return source.name
    return sources.names.claim(plain(writer.range.buffer.label) or writer.variable.name)
