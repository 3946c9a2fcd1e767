"""What a trace holds: a WebGPU program's commands, in the order in which the queue ran them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from grammar.frozen import frozen
from grammar.ir import Sampler, Texture

CHUNK_BYTES = 4 << 20
ROUNDING = 16
"""Frameworks round a transfer up to this many bytes, as a kernel does that works on vec4."""


@frozen
class Blob:
    """Bytes that stay in the trace file until they are asked for."""

    file: BinaryIO
    position: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        self.file.seek(self.position + part.start)
        return self.file.read(part.stop - part.start)


@frozen
class Content:
    """Its parts, end to end. Equal contents have equal bytes; unequal ones may too."""

    parts: tuple[Blob | bytes, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        for part in self.cut(offset, size).parts:
            for start in range(0, len(part), CHUNK_BYTES):
                yield part[start : min(start + CHUNK_BYTES, len(part))]

    def cut(self, offset: int, size: int) -> Content:
        kept: list[Blob | bytes] = []
        for part in self.parts:
            start, end = max(offset, 0), min(offset + size, len(part))
            if start < end and isinstance(part, Blob):
                kept.append(Blob(part.file, part.position + start, end - start))
            elif start < end:
                kept.append(part[start:end])
            offset -= len(part)
        return Content(tuple(kept))


@frozen
class Buffer:
    """A `texture` is a buffer of its texels."""

    id: int
    size: int
    label: str
    texture: Texture | None = None


@frozen
class Range:
    buffer: Buffer
    offset: int
    size: int


@frozen
class Shader:
    label: str
    code: str


Slot = tuple[int, int]
"""A (group, binding)."""

Resource = Range | Sampler | str
"""What is bound to a slot. Something that a model cannot have is there by its description."""

Counts = tuple[int, int, int]


@frozen
class Write:
    """The host puts `content` into `target`."""

    target: Range
    content: Content


@frozen
class Read:
    """The host finds `content` in `source`. A probe is the recorder's own reading."""

    source: Range
    content: Content
    probe: bool


@frozen
class Copy:
    source: Range
    target: Range


@frozen
class Clear:
    target: Range


@frozen
class Opaque:
    """`target` is overwritten by something that a model cannot do, which `what` names."""

    target: Range
    what: str


@frozen
class Dispatch:
    """Indirect counts lie in a `Range`."""

    shader: Shader
    entry: str | None
    constants: tuple[tuple[str, float], ...]
    bindings: tuple[tuple[Slot, Resource], ...]
    workgroups: Counts | Range
    immediates: Content = Content(())


@frozen
class Render:
    """A render pass, with every shader and resource that it used, and the textures it drew on."""

    shaders: tuple[Shader, ...]
    bindings: tuple[tuple[Slot, Resource], ...]
    targets: tuple[Range, ...]


@frozen
class Submit:
    """The end of one submission to the queue."""


Event = Write | Read | Copy | Clear | Opaque | Dispatch | Render | Submit
