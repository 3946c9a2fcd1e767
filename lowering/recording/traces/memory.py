"""Where each byte of each buffer came from. Copies move origins about; they make no new value."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

from grammar.frozen import frozen, frozen_by_identity
from lowering.byte_map import ByteMap, Stretch
from lowering.recording.traces.events import CHUNK_BYTES, Buffer, Content, Range

Value = TypeVar("Value", covariant=True)


@frozen
class Piece(Generic[Value]):
    """`size` bytes of `origin`, from its byte `offset`."""

    origin: Value
    offset: int
    size: int


@frozen
class Zeros:
    """A new or cleared buffer."""


@frozen_by_identity
class Upload:
    """One write by the host, which is event number `time` of the trace."""

    content: Content
    label: str
    time: int = 0


@frozen
class Written:
    """All of a binding, as dispatch number `launch` left it."""

    launch: int
    variable: str


@frozen
class Foreign:
    """Bytes from something that a model cannot do."""

    what: str


Origin = Zeros | Upload | Written | Foreign
Pieces = tuple[Piece[Origin], ...]


def size_of(pieces: Iterable[Piece[object]]) -> int:
    return sum(piece.size for piece in pieces)


def cut(pieces: Iterable[Piece[Value]], offset: int, size: int) -> tuple[Piece[Value], ...]:
    """`size` bytes of the pieces, from byte `offset`."""
    kept = []
    for piece in pieces:
        start, end = max(offset, 0), min(offset + size, piece.size)
        if start < end:
            kept.append(Piece(piece.origin, piece.offset + start, end - start))
        offset -= piece.size
    return joined(kept)


def joined(pieces: Iterable[Piece[Value]]) -> tuple[Piece[Value], ...]:
    """The same bytes in the fewest pieces."""
    result: list[Piece[Value]] = []
    for piece in pieces:
        is_zero = isinstance(piece.origin, Zeros)
        last = result[-1] if result and result[-1].origin == piece.origin else None
        if last and (is_zero or last.offset + last.size == piece.offset):
            result[-1] = Piece(last.origin, last.offset, last.size + piece.size)
        else:
            result.append(Piece(piece.origin, 0, piece.size) if is_zero else piece)
    return tuple(result)


def from_host(pieces: Iterable[Piece[Origin]]) -> bool:
    """Whether the trace has these bytes."""
    return all(isinstance(piece.origin, Zeros | Upload) for piece in pieces)


def chunks_of(pieces: Pieces) -> Iterator[bytes]:
    """The bytes of pieces that are `from_host`, a few megabytes at a time."""
    for piece in pieces:
        if isinstance(piece.origin, Upload):
            yield from piece.origin.content.chunks(piece.offset, piece.size)
            continue
        for start in range(0, piece.size, CHUNK_BYTES):
            yield bytes(min(CHUNK_BYTES, piece.size - start))


def bytes_of(pieces: Pieces) -> bytes:
    return b"".join(chunks_of(pieces))


def same_bytes(versions: Iterable[Pieces]) -> bool:
    """Whether pieces that are `from_host` all hold the same bytes. Reads only where it must."""
    distinct = {
        tuple(
            (piece.origin.content, piece.offset, piece.size)
            if isinstance(piece.origin, Upload)
            else piece.size
            for piece in pieces
        ): pieces
        for pieces in versions
    }
    if len(distinct) == 1:
        return True
    digests = map(digest_of, distinct.values())
    first = next(digests)
    return all(digest == first for digest in digests)


def is_blank(pieces: Pieces) -> bool:
    """Whether the trace has these bytes, and they are all zero."""
    uploads = tuple(piece for piece in pieces if not isinstance(piece.origin, Zeros))
    return from_host(uploads) and all(chunk.count(0) == len(chunk) for chunk in chunks_of(uploads))


def digest_of(pieces: Pieces) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks_of(pieces):
        digest.update(chunk)
    return digest.digest()


class Memory:
    """The pieces that make up each buffer."""

    def __init__(self) -> None:
        self._maps: dict[Buffer, ByteMap[Stretch[Origin]]] = {}

    def _map(self, buffer: Buffer) -> ByteMap[Stretch[Origin]]:
        if buffer not in self._maps:
            self._maps[buffer] = ByteMap(pieces=[Stretch(0, buffer.size, Zeros())])
        return self._maps[buffer]

    def read(self, span: Range) -> Pieces:
        known = self._map(span.buffer).known(span.offset, span.offset + span.size)
        return joined(Piece(each.source, each.offset, each.size) for each in known if each.size)

    def write(self, span: Range, new: Pieces) -> None:
        edges = pairwise(accumulate((piece.size for piece in new), initial=span.offset))
        placed = [Stretch(*ends, p.origin, p.offset) for ends, p in zip(edges, new, strict=True)]
        if span.size:
            self._map(span.buffer).write(placed)

    def fill(self, span: Range, origin: Origin) -> None:
        self.write(span, (Piece(origin, 0, span.size),))
