"""Turns calls of WebGPU into the events of a trace, in the order in which the queue runs them."""

from __future__ import annotations

import itertools
import re
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .trace_writer import Event, TraceWriter

MAP_READ, COPY_DST = 0x1, 0x8
COUNTS_BYTES = 12
VIEW_KEYS = ("format", "dimension", "swizzle", "base_array_layer", "array_layer_count")
SAMPLER_KEYS = (
    *("address_mode_u", "address_mode_v", "address_mode_w"),
    *("mag_filter", "min_filter", "compare", "max_anisotropy"),
)

Call = SimpleNamespace
"""A call's arguments by name, with `self` and `result`."""


class Undescribed(Exception):
    """A call that a trace cannot hold."""


def field(record: Any, name: str, default: Any = None) -> Any:
    """A field of a descriptor, which wgpu takes as a dict or as one of its own structs."""
    value = record.get(name) if isinstance(record, dict) else getattr(record, name, None)
    return default if value is None else value


def bytes_of(data: Any) -> memoryview:
    view = memoryview(data)
    try:
        return view.cast("B")
    except (TypeError, ValueError):  # formats that a memoryview cannot cast, such as float16
        return memoryview(view.tobytes("A"))


def described(record: Any, keys: tuple[str, ...]) -> Event:
    """Those fields of a descriptor that are set, by their names in the WebGPU specification."""
    pairs = ((key, field(record, key)) for key in keys)
    return {
        re.sub("_(.)", lambda found: found[1].upper(), key): (
            value if isinstance(value, str) else int(value)
        )
        for key, value in pairs
        if value is not None
    }


def triple(given: Any, names: tuple[str, str, str], default: int) -> list[int]:
    if isinstance(given, (tuple, list)):
        return [*map(int, given), default, default][:3]
    return [int(field(given, name, default)) for name in names]


def extent(size: Any) -> list[int]:
    return triple(size, ("width", "height", "depth_or_array_layers"), 1)


class Recorder:
    """Follows WebGPU's objects. Each method takes the call of its name, after that succeeded."""

    def __init__(self, writer: TraceWriter) -> None:
        self.writer = writer
        self.notes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.mapped_from: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.ids = itertools.count()
        self.lock = threading.RLock()

    def report(self, hook: Callable[[Call], None], call: Call) -> None:
        """A fault of the recorder must not reach the program: it goes into the trace."""
        try:
            with self.lock:
                hook(call)
        except Undescribed as error:
            self.writer.emit({"op": "missed", "what": str(error)})
        except Exception as error:
            self.writer.emit({"op": "missed", "what": f"{hook.__name__}: {error!r}"})

    def _buffer_id(self, buffer: Any) -> int:
        if buffer not in self.notes:
            self.notes[buffer] = next(self.ids)
            label = str(buffer.label or "")
            self.writer.emit(
                {"op": "buffer", "id": self.notes[buffer], "size": buffer.size, "label": label}
            )
        return self.notes[buffer]

    def _place(self, buffer: Any, offset: int | None) -> Event:
        return {"buffer": self._buffer_id(buffer), "offset": int(offset or 0)}

    def _texture_id(self, texture: Any) -> int:
        if texture not in self.notes:
            self.notes[texture] = next(self.ids)
            kind = described(
                texture, ("label", "format", "dimension", "mip_level_count", "sample_count")
            )
            size = extent(texture.size)
            self.writer.emit({"op": "texture", "id": self.notes[texture], "size": size, **kind})
        return self.notes[texture]

    def create_view(self, call: Call) -> None:
        view = described(call, VIEW_KEYS)
        self.notes[call.result] = {"texture": self._texture_id(call.self), "view": view}

    def create_sampler(self, call: Call) -> None:
        self.notes[call.result] = {"resource": "sampler", "sampler": described(call, SAMPLER_KEYS)}

    def create_shader_module(self, call: Call) -> None:
        self.notes[call.result] = shader = next(self.ids)
        code = call.code if isinstance(call.code, str) else ""
        self.writer.emit(
            {"op": "shader", "id": shader, "label": str(call.label or ""), "code": code}
        )

    def create_bind_group_layout(self, call: Call) -> None:
        self.notes[call.result] = sorted(
            int(field(entry, "binding"))
            for entry in call.entries
            if field(field(entry, "buffer"), "has_dynamic_offset")
        )

    def create_pipeline_layout(self, call: Call) -> None:
        layouts = call.bind_group_layouts
        self.notes[call.result] = [self.notes[each] if each else [] for each in layouts]

    def _dynamic_bindings(self, layout: Any) -> list[list[int]]:
        """By group. An automatic layout has none."""
        return [] if layout is None or isinstance(layout, str) else self.notes[layout]

    def get_bind_group_layout(self, call: Call) -> None:
        groups, index = self.notes[call.self].dynamic, int(call.index)
        self.notes[call.result] = groups[index] if index < len(groups) else []

    def _resource(self, given: Any) -> Event:
        if hasattr(given, "create_view"):
            return {"texture": self._texture_id(given)}
        buffer = given if hasattr(given, "map_state") else field(given, "buffer")
        if buffer is None:
            return {"resource": "texture"} if isinstance(given, dict) else self.notes[given]
        place = self._place(buffer, field(given, "offset"))
        return {**place, "size": int(field(given, "size") or buffer.size - place["offset"])}

    def create_bind_group(self, call: Call) -> None:
        bindings = [
            {"binding": int(field(entry, "binding")), **self._resource(field(entry, "resource"))}
            for entry in call.entries
        ]
        self.notes[call.result] = bindings, self.notes[call.layout]

    def _note_pipeline(self, call: Call, stages: Event) -> None:
        # A promise can be waited for any number of times.
        pipeline = call.result.sync_wait() if hasattr(call.result, "then") else call.result
        dynamic = self._dynamic_bindings(call.layout)
        self.notes[pipeline] = SimpleNamespace(stages=stages, dynamic=dynamic)

    def create_compute_pipeline(self, call: Call) -> None:
        constants = field(call.compute, "constants", {})
        note = {
            "shader": self.notes[field(call.compute, "module")],
            "entry": field(call.compute, "entry_point"),
            "constants": {str(name): float(value) for name, value in constants.items()},
        }
        self._note_pipeline(call, note)

    def create_render_pipeline(self, call: Call) -> None:
        stages = [stage for stage in (call.vertex, call.fragment) if stage]
        shaders = [self.notes[field(stage, "module")] for stage in stages]
        self._note_pipeline(call, {"shaders": shaders})

    def map(self, call: Call) -> None:
        self.mapped_from[call.self] = int(call.offset or 0)

    def _transfer(self, op: str, buffer: Any, offset: int | None, data: memoryview) -> Event:
        start = self.mapped_from.get(buffer, 0) if offset is None else offset
        return {"op": op, **self._place(buffer, start), "data": self.writer.store(data)}

    def write_mapped(self, call: Call) -> None:
        data = bytes_of(call.data)
        self.writer.emit(self._transfer("write", call.self, call.buffer_offset, data))

    def read_mapped(self, call: Call) -> None:
        event = self._transfer("read", call.self, call.buffer_offset, bytes_of(call.result))
        self.writer.emit({**event, "probe": call.self.label == "nxpu probe"})

    def write_buffer(self, call: Call) -> None:
        data = bytes_of(call.data)[int(call.data_offset) :]
        data = data[: int(call.size)] if call.size else data
        self.writer.emit(self._transfer("write", call.buffer, call.buffer_offset, data))

    def _texel_end(self, given: Any) -> Event:
        """One end of a copy of texels: a texture, or bytes and their layout."""
        if (texture := field(given, "texture")) is not None:
            origin = triple(field(given, "origin", {}), ("x", "y", "z"), 0)
            return {"texture": self._texture_id(texture), "origin": origin}
        layout = described(given, ("offset", "bytes_per_row", "rows_per_image"))
        buffer = field(given, "buffer")
        return layout if buffer is None else {"buffer": self._buffer_id(buffer), **layout}

    def write_texture(self, call: Call) -> None:
        source = self._texel_end(call.data_layout)
        source["data"] = self.writer.store(bytes_of(call.data))
        target = self._texel_end(call.destination)
        self.writer.emit({"op": "texels", "from": source, "to": target, "size": extent(call.size)})

    def _encode(self, encoder: Any, event: Event) -> None:
        self.notes[encoder].events.append(event)

    def create_command_encoder(self, call: Call) -> None:
        self.notes[call.result] = SimpleNamespace(device=call.self, events=[], probes=[])

    def begin_compute_pass(self, call: Call) -> None:
        self.notes[call.result] = SimpleNamespace(
            encoder=call.self, pipelines=[], groups={}, ever_bound=[], indirect=[], immediates=b""
        )

    def begin_render_pass(self, call: Call) -> None:
        self.begin_compute_pass(call)
        attachments = [*call.color_attachments, call.depth_stencil_attachment]
        views = [field(each, key) for each in attachments for key in ("view", "resolve_target")]
        self.notes[call.result].targets = [
            self._resource(view)["texture"] for view in views if view
        ]

    def finish(self, call: Call) -> None:
        self.notes[call.result] = self.notes[call.self]

    def submit(self, call: Call) -> None:
        recordings = [self.notes[commands] for commands in call.command_buffers]
        events = [event for recording in recordings for event in recording.events]
        for event in [*events, {"op": "submit"}] if events else []:
            self.writer.emit(event)
        for probe in (probe for recording in recordings for probe in recording.probes):
            probe.map_sync(MAP_READ)
            probe.read_mapped()
            probe.destroy()

    def copy_buffer_to_buffer(self, call: Call) -> None:
        source = self._place(call.source, call.source_offset)
        size = call.source.size - source["offset"] if call.size is None else int(call.size)
        target = self._place(call.destination, call.destination_offset)
        self._encode(call.self, {"op": "copy", "from": source, "to": target, "size": size})

    def clear_buffer(self, call: Call) -> None:
        place = self._place(call.buffer, call.offset)
        size = call.buffer.size - place["offset"] if call.size is None else int(call.size)
        self._encode(call.self, {"op": "clear", **place, "size": size})

    def copy_texture_to_texture(self, call: Call) -> None:
        ends = {"from": self._texel_end(call.source), "to": self._texel_end(call.destination)}
        self._encode(call.self, {"op": "texels", **ends, "size": extent(call.copy_size)})

    def resolve_query_set(self, call: Call) -> None:
        place = self._place(call.destination, call.destination_offset)
        size = 8 * int(call.query_count)
        self._encode(call.self, {"op": "opaque", **place, "size": size, "what": "a query"})

    def set_pipeline(self, call: Call) -> None:
        self.notes[call.self].pipelines.append(self.notes[call.pipeline].stages)

    def set_bind_group(self, call: Call) -> None:
        bindings, dynamic = self.notes[call.bind_group] if call.bind_group else ([], [])
        offsets = list(call.dynamic_offsets_data)[field(call, "dynamic_offsets_data_start", 0) :]
        offsets = offsets[: field(call, "dynamic_offsets_data_length")]
        if len(offsets) != len(dynamic):
            raise Undescribed("dynamic offsets that do not fit the layout of their bind group")
        shifts = dict(zip(dynamic, offsets))  # noqa: B905 - `strict` needs Python 3.10
        bound = [{**binding, "group": int(call.index)} for binding in bindings]
        for binding in bound:
            if binding["binding"] in shifts:
                binding["offset"] += int(shifts[binding["binding"]])
        state = self.notes[call.self]
        state.groups[int(call.index)] = bound
        state.ever_bound += bound

    def set_immediates(self, call: Call) -> None:
        data = bytes_of(call.data)[field(call, "data_offset", 0) :][: field(call, "data_size")]
        state, start = self.notes[call.self], int(call.range_offset)
        old = state.immediates.ljust(start, b"\0")
        state.immediates = old[:start] + data + old[start + len(data) :]

    def _dispatch(self, compute_pass: Any, counts: Event) -> None:
        state = self.notes[compute_pass]
        bindings = [binding for group in state.groups.values() for binding in group]
        event = {"op": "dispatch", **state.pipelines[-1], "bindings": bindings, **counts}
        if state.immediates:
            event["immediates"] = self.writer.store(memoryview(state.immediates))
        self._encode(state.encoder, event)

    def dispatch_workgroups(self, call: Call) -> None:
        counts = (call.workgroup_count_x, call.workgroup_count_y, call.workgroup_count_z)
        self._dispatch(call.self, {"workgroups": [int(count) for count in counts]})

    def dispatch_workgroups_indirect(self, call: Call) -> None:
        self.notes[call.self].indirect.append((call.indirect_buffer, int(call.indirect_offset)))
        self._dispatch(
            call.self, {"indirect": self._place(call.indirect_buffer, call.indirect_offset)}
        )

    def end(self, call: Call) -> None:
        """The counts of indirect dispatches are copied aside, to be read after the submission."""
        state = self.notes[call.self]
        if hasattr(state, "targets"):  # a render pass
            shaders = sorted({shader for note in state.pipelines for shader in note["shaders"]})
            used = {"shaders": shaders, "bindings": state.ever_bound, "targets": state.targets}
            self._encode(state.encoder, {"op": "render", **used})
        recording = self.notes[state.encoder]
        for buffer, offset in state.indirect:
            probe = recording.device.create_buffer(
                label="nxpu probe", size=COUNTS_BYTES, usage=MAP_READ | COPY_DST
            )
            state.encoder.copy_buffer_to_buffer(buffer, offset, probe, 0, COUNTS_BYTES)
            recording.probes.append(probe)

    def execute_bundles(self, call: Call) -> None:
        state = self.notes[call.self]
        for bundle in call.bundles:
            state.pipelines += self.notes[bundle].pipelines
            state.ever_bound += self.notes[bundle].ever_bound

    create_render_bundle_encoder = begin_compute_pass
    copy_buffer_to_texture = copy_texture_to_buffer = copy_texture_to_texture
