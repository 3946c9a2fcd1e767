"""Reads and checks a trace file (docs/trace-format.md). Contents are located, not loaded."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator
from typing import BinaryIO

from grammar.diagnostics import BadInput
from lowering.launch.files.reading import parse_json
from lowering.recording.traces.events import (
    Blob,
    Buffer,
    Clear,
    Content,
    Copy,
    Counts,
    Dispatch,
    Event,
    Opaque,
    Range,
    Read,
    Render,
    Resource,
    Shader,
    Slot,
    Submit,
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
from lowering.recording.traces.textures import Textures, sampler_of

FORMAT = "nxpu-trace"
VERSION = 2
MAX_LINE_BYTES = 16 << 20
COUNTS_BYTES = 12


def read_trace(file: BinaryIO, name: str) -> list[Event]:
    """The events of a whole trace. Their contents can be read while `file` stays open."""
    reader = TraceReader(file, name)
    try:
        return list(reader.events())
    except Malformed as fault:
        raise BadInput(f"{name}: record {reader.count} of the trace is invalid: {fault}") from None


def constants_of(record: Record) -> tuple[tuple[str, float], ...]:
    constants = typed(record, "constants", dict, {})
    for value in constants.values():
        if type(value) not in (int, float) or not abs(value) < 1e300:
            raise Malformed("`constants` must hold finite numbers")
    return tuple(sorted((name, float(value)) for name, value in constants.items()))


class TraceReader:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.file = file
        self.name = name
        self.length = file.seek(0, os.SEEK_END)
        self.count = 0
        self.blobs: dict[int, Blob] = {}
        self.buffers: dict[int, Buffer] = {}
        self.shaders: dict[int, Shader] = {}
        self.textures = Textures(self.buffers, self.content)
        file.seek(0)

    def events(self) -> Iterator[Event]:
        self.check_header()
        while (record := self.next_record()).get("op") != "end":
            if record.get("op") == "texels":
                yield from self.textures.copied(record)
            elif event := self.interpret(record):
                yield event

    def cut_off(self) -> BadInput:
        return BadInput(
            f"{self.name}: the trace was cut off after {self.length} bytes: it has no `end` record",
            help="record again, and let the program finish (or await `stop()` of recorder.js)",
        )

    def next_record(self) -> Record:
        self.count += 1
        line = self.file.readline(MAX_LINE_BYTES)
        if len(line) == MAX_LINE_BYTES:
            raise Malformed(f"it is longer than {MAX_LINE_BYTES >> 20} MiB")
        try:
            record = parse_json(line.decode(), self.name)
        except (BadInput, UnicodeDecodeError):
            if not line.endswith(b"\n"):
                raise self.cut_off() from None
            raise Malformed("it is not JSON") from None
        if not isinstance(record, dict):
            raise Malformed("it is not a JSON object")
        return record

    def check_header(self) -> None:
        try:
            header = self.next_record()
        except Malformed:
            header = {}
        if header.get("format") != FORMAT:
            raise BadInput(f"{self.name}: this is not an nxpu trace")
        if header.get("version") not in range(1, VERSION + 1):
            raise BadInput(
                f"{self.name}: the trace has version {header.get('version')!r:.20}, "
                f"and this nxpu reads versions up to {VERSION}",
                help="record it again with this nxpu's recorder, or update nxpu",
            )

    def interpret(self, record: Record) -> Event | None:
        """The record's event, or None for a declaration."""
        match op := typed(record, "op", str):
            case "blob" | "buffer" | "shader":
                self.declare(op, record)
                return None
            case "texture":
                self.textures.declare(record)
                return None
            case "write":
                content = self.content(record)
                return Write(self.range(record, content.size), content)
            case "read":
                content = self.content(record)
                probe = typed(record, "probe", bool, False)
                return Read(self.range(record, content.size), content, probe)
            case "copy":
                source, target = typed(record, "from", dict), typed(record, "to", dict)
                size = record.get("size")
                return Copy(self.range(source, size), self.range(target, size))
            case "clear":
                return Clear(self.range(record, record.get("size")))
            case "opaque":
                return Opaque(self.range(record, record.get("size")), text(record, "what"))
            case "dispatch":
                return self.dispatch(record)
            case "render":
                ids = typed(record, "shaders", list)
                shaders = tuple(declared(self.shaders, id_, "shader") for id_ in ids)
                return Render(shaders, self.bindings(record), self.textures.targets(record))
            case "submit":
                return Submit()
            case "missed":
                raise BadInput(
                    f"{self.name}: the recorder could not follow {text(record, 'what')!r:.300}",
                    help="it must start before the program makes its first buffer, and every "
                    "call must be valid",
                )
        raise Malformed(f"there is no op {op!r:.40}")

    def declare(self, op: str, record: Record) -> None:
        id_ = natural(record.get("id"), "id")
        tables: dict[str, Container[int]] = {
            "blob": self.blobs,
            "buffer": self.buffers,
            "shader": self.shaders,
        }
        if id_ in tables[op]:
            raise Malformed(f"{op} {id_} is declared twice")
        if op == "shader":
            self.shaders[id_] = Shader(text(record, "label", ""), text(record, "code"))
            return
        size = natural(record.get("size"), "size")
        if op == "buffer":
            self.buffers[id_] = Buffer(id_, size, text(record, "label", ""))
            return
        self.blobs[id_] = Blob(self.file, self.file.tell(), size)
        if self.file.tell() + size >= self.length:
            raise self.cut_off()
        self.file.seek(size, os.SEEK_CUR)
        if self.file.read(1) != b"\n":
            raise Malformed(f"no line feed follows the blob's {size} bytes")

    def content(self, record: Record) -> Content:
        ids = typed(record, "data", list)
        return Content(tuple(declared(self.blobs, id_, "blob") for id_ in ids))

    def range(self, record: Record, size: object) -> Range:
        buffer = declared(self.buffers, record.get("buffer"), "buffer")
        span = Range(buffer, natural(record.get("offset", 0), "offset"), natural(size, "size"))
        if span.offset + span.size > buffer.size:
            raise Malformed(
                f"{span.size} bytes at offset {span.offset} do not fit buffer {buffer.id} "
                f"({buffer.label!r:.40}), which has {buffer.size}"
            )
        return span

    def bindings(self, record: Record) -> tuple[tuple[Slot, Resource], ...]:
        bound: list[tuple[Slot, Resource]] = []
        for entry in typed(record, "bindings", list):
            if not isinstance(entry, dict):
                raise Malformed("`bindings` must hold objects")
            slot = natural(entry.get("group"), "group"), natural(entry.get("binding"), "binding")
            if "texture" in entry:
                bound += [(slot, each) for each in self.textures.view(entry)]
            elif "sampler" in entry:
                bound.append((slot, sampler_of(typed(entry, "sampler", dict))))
            elif "resource" in entry:
                bound.append((slot, text(entry, "resource")))
            elif entry.get("size") == 0:
                raise Malformed("a binding cannot be empty")
            else:
                bound.append((slot, self.range(entry, entry.get("size"))))
        return tuple(bound)

    def dispatch(self, record: Record) -> Dispatch:
        shader = declared(self.shaders, record.get("shader"), "shader")
        parts = shader, text(record, "entry", "") or None, constants_of(record)
        counts: Counts | Range
        if "indirect" in record:
            counts = self.range(typed(record, "indirect", dict), COUNTS_BYTES)
        else:
            counts = triple(record, "workgroups", 2**32 - 1)
        immediates = self.content({"data": typed(record, "immediates", list, [])})
        return Dispatch(*parts, self.bindings(record), counts, immediates)
