"""Finds where the host takes part in a run: it reads a result, and then uploads something."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from grammar.frozen import frozen
from lowering.recording.traces.memory import Upload, Written
from lowering.recording.traces.replay import Launch, Timeline


@frozen
class HostWork:
    """Between two dispatches of a run, counted from 1, the host `reads` and then `gives` ports."""

    after: int
    last: Launch
    following: Launch
    reads: tuple[str, ...]
    gives: tuple[str, ...]


def host_work(
    timeline: Timeline,
    launches: range,
    outputs: Sequence[tuple[str, Written]],
    inputs: Sequence[tuple[str, Upload]],
) -> Iterator[HostWork]:
    """`launches` are those of one run, which has these origins for its ports."""
    inside = [each for each in timeline.readbacks if each.launches in launches[1:]]
    for pause in sorted({each.launches for each in inside}, reverse=True):
        readbacks = [each for each in inside if each.launches == pause]
        origins = {piece.origin for each in readbacks for piece in each.pieces}
        later = dict.fromkeys(name for name, upload in inputs if upload.time > readbacks[0].time)
        inputs = [each for each in inputs if each[0] not in later]
        if later and any(isinstance(o, Written) and o.launch in launches for o in origins):
            reads = dict.fromkeys(name for name, origin in outputs if origin in origins)
            around = timeline.launches[pause - 1 : pause + 1]
            yield HostWork(pause - launches.start, around[0], around[1], tuple(reads), tuple(later))
