"""Reads the records of textures. Each is a buffer with no padding between its rows.

So a copy of texels becomes copies of bytes, and a view a range. A texture that a model cannot have,
such as one with mip levels, is only a description, and spoils whatever is made from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from grammar.frozen import frozen
from grammar.ir import Sampler, Texture
from grammar.texel_formats import TEXEL_FORMATS
from lowering.launch.textures import ADDRESS_MODES, FILTERS, MAX_SIDE
from lowering.recording.traces.events import (
    Buffer,
    Content,
    Copy,
    Counts,
    Event,
    Opaque,
    Range,
    Resource,
    Write,
)
from lowering.recording.traces.records import (
    Malformed,
    Record,
    declared,
    natural,
    text,
    triple,
    typed,
)

MAX_ROWS = 1 << 20


@frozen
class Box:
    """Where the rows of a copy lie, in bytes."""

    start: int
    row_pitch: int
    layer_pitch: int

    def rows(self, size: Counts) -> Iterator[int]:
        _, height, layers = size
        for layer in range(layers):
            start = self.start + layer * self.layer_pitch
            yield from (start + row * self.row_pitch for row in range(height))

    def end(self, size: Counts, row: int) -> int:
        return self.start + (size[2] - 1) * self.layer_pitch + (size[1] - 1) * self.row_pitch + row


def box_in(texture: Texture, origin: Counts) -> Box:
    x, y, z = origin
    row = texture.width * texture.format.size
    layer = row * texture.height
    return Box(z * layer + y * row + x * texture.format.size, row, layer)


def stretches(source: Box, target: Box, size: Counts, row: int) -> list[tuple[int, int, int]]:
    """The source offset, target offset and size of each run of rows that neither side pads."""
    found: list[tuple[int, int, int]] = []
    for start, offset in zip(source.rows(size), target.rows(size), strict=True):
        if found and (start, offset) == (found[-1][0] + found[-1][2], found[-1][1] + found[-1][2]):
            found[-1] = (*found[-1][:2], found[-1][2] + row)
        else:
            found.append((start, offset, row))
    return found


def transfers(
    source: Buffer | Content, target: Buffer, parts: list[tuple[int, int, int]]
) -> list[Copy] | list[Write]:
    """Rows that the host padded, and that are neighbours in the texture, are one write."""
    if isinstance(source, Buffer):
        return [Copy(Range(source, a, size), Range(target, b, size)) for a, b, size in parts]
    first, total = parts[0][1], sum(size for *_, size in parts)
    rows = [source.cut(start, size) for start, _, size in parts]
    if parts[-1][1] + parts[-1][2] - first == total:
        whole = Content(tuple(part for row in rows for part in row.parts))
        return [Write(Range(target, first, total), whole)]
    return [Write(Range(target, b, n), row) for (_, b, n), row in zip(parts, rows, strict=True)]


def sampler_of(record: Record) -> Sampler | str:
    filters = {text(record, key, "nearest") for key in ("magFilter", "minFilter")}
    modes = tuple(text(record, f"addressMode{axis}", "clamp-to-edge") for axis in "UVW")
    if not filters <= {*FILTERS} or not {*modes} <= {*ADDRESS_MODES}:
        raise Malformed("a sampler has an unknown filter or address mode")
    if len(filters) > 1 or record.get("compare") or record.get("maxAnisotropy", 1) != 1:
        return "sampler that compares, is anisotropic or has two filters"
    return Sampler(filters.pop(), modes)


def whole(buffer: Buffer) -> Range:
    return Range(buffer, 0, buffer.size)


class Textures:
    def __init__(self, buffers: Mapping[int, Buffer], content: Callable[[Record], Content]) -> None:
        self.buffers = buffers
        self.content = content
        self.textures: dict[int, Buffer | str] = {}
        self.volumes: set[int] = set()  # a 3-D texture is one layer to a view, whatever its depth

    def declare(self, record: Record) -> None:
        id_, format_ = natural(record.get("id"), "id"), text(record, "format")
        size = triple(record, "size", MAX_SIDE)
        if id_ in self.textures or 0 in size:
            raise Malformed(f"texture {id_} is empty, or is declared twice")
        if record.get("dimension") == "3d":
            self.volumes.add(id_)
        if format_ not in TEXEL_FORMATS:
            self.textures[id_] = f"texture of the format {format_:.40}"
        elif record.get("mipLevelCount", 1) != 1 or record.get("sampleCount", 1) != 1:
            self.textures[id_] = "texture with several mip levels or samples"
        else:
            texture = Texture(TEXEL_FORMATS[format_], *size)
            self.textures[id_] = Buffer(id_, texture.size, text(record, "label", ""), texture)

    def view(self, entry: Record) -> list[Resource]:
        """What is bound. If the view cannot be modelled, its description follows what it shows."""
        buffer = declared(self.textures, entry.get("texture"), "texture")
        if isinstance(buffer, str):
            return [buffer]
        view, texture = typed(entry, "view", dict, {}), buffer.texture
        assert texture is not None
        if text(view, "format", texture.format.name) != texture.format.name:
            return [whole(buffer), "view of a texture in another format"]
        if text(view, "swizzle", "rgba") != "rgba":
            return [whole(buffer), "view of a texture with its channels swizzled"]
        first = natural(view.get("baseArrayLayer", 0), "baseArrayLayer", texture.layers - 1)
        rest, layer = texture.layers - first, texture.size // texture.layers
        usual = 1 if view.get("dimension") == "2d" else rest
        count = natural(view.get("arrayLayerCount", usual), "arrayLayerCount", rest) or usual
        count = rest if buffer.id in self.volumes else count
        return [Range(buffer, first * layer, count * layer)]

    def targets(self, record: Record) -> tuple[Range, ...]:
        found = (declared(self.textures, i, "texture") for i in typed(record, "targets", list, []))
        return tuple(whole(each) for each in found if isinstance(each, Buffer))

    def end(self, record: Record) -> Buffer | Content | str:
        if "texture" in record:
            found = declared(self.textures, record["texture"], "texture")
            return f"a copy from a {found}" if isinstance(found, str) else found
        if "buffer" in record:
            return declared(self.buffers, record["buffer"], "buffer")
        return self.content(record) if "data" in record else text(record, "what")

    def copied(self, record: Record) -> Sequence[Event]:
        ends, size = (
            [typed(record, key, dict) for key in ("from", "to")],
            triple(record, "size", MAX_SIDE),
        )
        source, target = map(self.end, ends)
        if isinstance(target, str) or 0 in size:
            return []
        if isinstance(target, Content):
            raise Malformed("texels cannot be copied to the host")
        if isinstance(source, str):
            start = natural(ends[1].get("offset", 0), "offset", target.size)
            return [Opaque(Range(target, start, target.size - start), source)]
        texture = target.texture or (source.texture if isinstance(source, Buffer) else None)
        if texture is None or size[1] * size[2] > MAX_ROWS:
            raise Malformed(f"a copy of texels needs a texture, and has at most {MAX_ROWS} rows")
        row = size[0] * texture.format.size
        boxes = box_of(ends[0], source, size, row), box_of(ends[1], target, size, row)
        return transfers(source, target, stretches(*boxes, size, row))


def box_of(record: Record, holder: Buffer | Content, size: Counts, row: int) -> Box:
    if isinstance(holder, Buffer) and holder.texture:
        box = box_in(holder.texture, triple(record, "origin", MAX_SIDE))
    else:
        pitch = natural(record.get("bytesPerRow", row), "bytesPerRow")
        rows = natural(record.get("rowsPerImage", size[1]), "rowsPerImage")
        box = Box(natural(record.get("offset", 0), "offset"), pitch, pitch * rows)
    if box.end(size, row) > holder.size:
        raise Malformed(f"the texels do not fit the {holder.size} bytes that hold them")
    return box
