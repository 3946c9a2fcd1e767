"""Records a program's use of the `wgpu` package as a trace (docs/trace-format.md).

`nxpu capture` puts this file on PYTHONPATH as `sitecustomize`, so it runs in the program's own
interpreter: it needs Python 3.9 and the standard library. A call is recorded after it succeeds.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import json
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, BinaryIO

FOLDER_VARIABLE = "NXPU_TRACE_FOLDER"
BACKEND = "wgpu.backends.wgpu_native._api"
BLOB_BYTES = 4 << 20
MAP_READ, COPY_SRC, COPY_DST, INDIRECT = 0x1, 0x4, 0x8, 0x100
COUNTS_BYTES = 12
VIEW_KEYS = ("format", "dimension", "swizzle", "base_array_layer", "array_layer_count")
SAMPLER_KEYS = (
    *("address_mode_u", "address_mode_v", "address_mode_w"),
    *("mag_filter", "min_filter", "compare", "max_anisotropy"),
)
HARMLESS = re.compile(r"_.*|.*_debug_.*|on_submitted_work_done.*|read_buffer|read_texture")
"""Methods that change no buffer, or that do so through those which are watched."""

Event = dict[str, Any]
Call = SimpleNamespace
"""A call's arguments by name, with `self` and `result`."""


class Undescribed(Exception):
    """A call that a trace cannot hold."""


def unknown_call(name: str, _: Call) -> None:
    raise Undescribed(f"a call of {name}")


class TraceWriter:
    """Streams events and contents to a file that is created with the first of them."""

    def __init__(self, folder: str, name: str = "") -> None:
        self.folder = folder
        self.name = name
        self.file: BinaryIO | None = None
        self.blobs: dict[bytes, int] = {}
        self.owner = 0

    def emit(self, event: Event, payload: memoryview | None = None) -> None:
        if self.file is None:
            self.owner = os.getpid()
            path = os.path.join(self.folder, f"{self.name or self.owner}.nxtrace")
            self.file = open(path, "wb", buffering=0)  # noqa: SIM115 - `close` runs at exit
            atexit.register(self.close)
            self.emit({"format": "nxpu-trace", "version": 2})
        if self.file.closed:
            return
        self.file.write(json.dumps(event).encode() + b"\n")
        if payload is not None:
            self.file.write(payload)
            self.file.write(b"\n")

    def store(self, data: memoryview) -> list[int]:
        """The blobs that make up `data`. Equal contents are written once."""
        ids = []
        for start in range(0, len(data), BLOB_BYTES):
            part = data[start : start + BLOB_BYTES]
            digest = hashlib.sha256(part).digest()
            if digest not in self.blobs:
                self.blobs[digest] = len(self.blobs)
                self.emit({"op": "blob", "id": self.blobs[digest], "size": len(part)}, part)
            ids.append(self.blobs[digest])
        return ids

    def close(self) -> None:
        if self.file is not None and self.owner == os.getpid():
            self.emit({"op": "end"})
            self.file.close()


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
    """Follows wgpu's objects, and writes their commands in the order in which they run."""

    def __init__(self, writer: TraceWriter) -> None:
        self.writer = writer
        self.notes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.mapped_from: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.ids = itertools.count()
        self.lock = threading.RLock()

    def install(self, api: Any) -> None:
        passes = ("GPUComputePassEncoder", "GPURenderPassEncoder", "GPURenderBundleEncoder")
        hooks: dict[str, dict[str, Callable[[Call], None]]] = {
            "GPUDevice": {
                "create_shader_module": self.shader_created,
                "create_bind_group_layout": self.layout_created,
                "create_pipeline_layout": self.pipeline_layout_created,
                "create_sampler": self.sampler_created,
                "create_bind_group": self.group_created,
                "create_compute_pipeline": self.compute_pipeline_created,
                "create_compute_pipeline_async": self.compute_pipeline_created,
                "create_render_pipeline": self.render_pipeline_created,
                "create_render_pipeline_async": self.render_pipeline_created,
                "create_command_encoder": self.encoder_created,
                "create_render_bundle_encoder": self.pass_begun,
            },
            "GPUBuffer": {
                "map_async": self.mapped,
                "map_sync": self.mapped,
                "write_mapped": self.written_mapped,
                "read_mapped": self.read_mapped,
            },
            "GPUTexture": {"create_view": self.view_created},
            "GPUComputePipeline": {"get_bind_group_layout": self.layout_asked},
            "GPURenderPipeline": {"get_bind_group_layout": self.layout_asked},
            "GPUQueue": {
                "write_buffer": self.written,
                "write_texture": self.texture_written,
                "submit": self.submitted,
            },
            "GPUCommandEncoder": {
                "begin_compute_pass": self.pass_begun,
                "begin_render_pass": self.render_pass_begun,
                "copy_buffer_to_buffer": self.copied,
                "clear_buffer": self.cleared,
                "copy_buffer_to_texture": self.texels_copied,
                "copy_texture_to_buffer": self.texels_copied,
                "copy_texture_to_texture": self.texels_copied,
                "resolve_query_set": self.queries_resolved,
                "finish": self.finished,
            },
            **{name: {"set_bind_group": self.group_set} for name in passes},
        }
        hooks["GPUComputePassEncoder"].update(
            set_pipeline=self.pipeline_set,
            set_immediates=self.immediates_set,
            dispatch_workgroups=self.dispatched,
            dispatch_workgroups_indirect=self.dispatched_indirectly,
            end=self.compute_pass_ended,
        )
        hooks["GPURenderPassEncoder"].update(
            set_pipeline=self.pipeline_set,
            execute_bundles=self.bundles_executed,
            end=self.render_pass_ended,
        )
        hooks["GPURenderBundleEncoder"].update(set_pipeline=self.pipeline_set, finish=self.finished)
        # A call that wgpu has gained since this was written must not go unseen.
        for class_name in ("GPUQueue", "GPUCommandEncoder", "GPUComputePassEncoder"):
            for name, _ in inspect.getmembers(getattr(api, class_name), inspect.isfunction):
                if not HARMLESS.fullmatch(name):
                    hooks[class_name].setdefault(name, functools.partial(unknown_call, name))
        raw = "_experimental_get_mapped_range"
        hooks["GPUBuffer"][raw] = functools.partial(unknown_call, raw)
        for class_name, methods in hooks.items():
            for name, hook in methods.items():
                if hasattr(getattr(api, class_name, None), name):
                    self.watch(getattr(api, class_name), name, hook)
        self.make_counts_readable(api)

    def watch(self, owner: type, name: str, hook: Callable[[Call], None]) -> None:
        original = getattr(owner, name)
        signature = inspect.signature(original)

        def report(result: Any, args: Any, kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            self.report(hook, Call(result=result, **bound.arguments))
            return result

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                return report(original(*args, **kwargs), args, kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return report(await original(*args, **kwargs), args, kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(original) else watched
        setattr(owner, name, functools.wraps(original)(wrapper))

    def report(self, hook: Callable[[Call], None], call: Call) -> None:
        """A fault of the recorder must not reach the program: it goes into the trace."""
        try:
            with self.lock:
                hook(call)
        except Undescribed as error:
            self.writer.emit({"op": "missed", "what": str(error)})
        except Exception as error:
            self.writer.emit({"op": "missed", "what": f"{hook.__name__}: {error!r}"})

    def make_counts_readable(self, api: Any) -> None:
        """Lets the recorder copy the workgroup counts of an indirect dispatch."""
        original = api.GPUDevice._create_buffer

        def create(device: Any, label: str, size: int, usage: Any, mapped: bool) -> Any:
            if isinstance(usage, str):
                usage = api.str_flag_to_int(api.flags.BufferUsage, usage)
            if usage & INDIRECT:
                usage |= COPY_SRC
            return original(device, label, size, usage, mapped)

        api.GPUDevice._create_buffer = create

    def buffer_id(self, buffer: Any) -> int:
        if buffer not in self.notes:
            self.notes[buffer] = next(self.ids)
            label = str(buffer.label or "")
            self.writer.emit(
                {"op": "buffer", "id": self.notes[buffer], "size": buffer.size, "label": label}
            )
        return self.notes[buffer]

    def place(self, buffer: Any, offset: int | None) -> Event:
        return {"buffer": self.buffer_id(buffer), "offset": int(offset or 0)}

    def texture_id(self, texture: Any) -> int:
        if texture not in self.notes:
            self.notes[texture] = next(self.ids)
            kind = described(
                texture, ("label", "format", "dimension", "mip_level_count", "sample_count")
            )
            size = extent(texture.size)
            self.writer.emit({"op": "texture", "id": self.notes[texture], "size": size, **kind})
        return self.notes[texture]

    def view_created(self, call: Call) -> None:
        view = described(call, VIEW_KEYS)
        self.notes[call.result] = {"texture": self.texture_id(call.self), "view": view}

    def sampler_created(self, call: Call) -> None:
        self.notes[call.result] = {"resource": "sampler", "sampler": described(call, SAMPLER_KEYS)}

    def shader_created(self, call: Call) -> None:
        self.notes[call.result] = shader = next(self.ids)
        code = call.code if isinstance(call.code, str) else ""
        self.writer.emit(
            {"op": "shader", "id": shader, "label": str(call.label or ""), "code": code}
        )

    def layout_created(self, call: Call) -> None:
        self.notes[call.result] = sorted(
            int(field(entry, "binding"))
            for entry in call.entries
            if field(field(entry, "buffer"), "has_dynamic_offset")
        )

    def pipeline_layout_created(self, call: Call) -> None:
        layouts = call.bind_group_layouts
        self.notes[call.result] = [self.notes[each] if each else [] for each in layouts]

    def dynamic_bindings(self, layout: Any) -> list[list[int]]:
        """By group. An automatic layout has none."""
        return [] if layout is None or isinstance(layout, str) else self.notes[layout]

    def layout_asked(self, call: Call) -> None:
        groups, index = self.notes[call.self].dynamic, int(call.index)
        self.notes[call.result] = groups[index] if index < len(groups) else []

    def resource(self, given: Any) -> Event:
        if hasattr(given, "create_view"):
            return {"texture": self.texture_id(given)}
        buffer = given if hasattr(given, "map_state") else field(given, "buffer")
        if buffer is None:
            return {"resource": "texture"} if isinstance(given, dict) else self.notes[given]
        place = self.place(buffer, field(given, "offset"))
        return {**place, "size": int(field(given, "size") or buffer.size - place["offset"])}

    def group_created(self, call: Call) -> None:
        bindings = [
            {"binding": int(field(entry, "binding")), **self.resource(field(entry, "resource"))}
            for entry in call.entries
        ]
        self.notes[call.result] = bindings, self.notes[call.layout]

    def note_pipeline(self, call: Call, stages: Event) -> None:
        # A promise can be waited for any number of times.
        pipeline = call.result.sync_wait() if hasattr(call.result, "then") else call.result
        dynamic = self.dynamic_bindings(call.layout)
        self.notes[pipeline] = SimpleNamespace(stages=stages, dynamic=dynamic)

    def compute_pipeline_created(self, call: Call) -> None:
        constants = field(call.compute, "constants", {})
        note = {
            "shader": self.notes[field(call.compute, "module")],
            "entry": field(call.compute, "entry_point"),
            "constants": {str(name): float(value) for name, value in constants.items()},
        }
        self.note_pipeline(call, note)

    def render_pipeline_created(self, call: Call) -> None:
        stages = [stage for stage in (call.vertex, call.fragment) if stage]
        shaders = [self.notes[field(stage, "module")] for stage in stages]
        self.note_pipeline(call, {"shaders": shaders})

    def mapped(self, call: Call) -> None:
        self.mapped_from[call.self] = int(call.offset or 0)

    def transfer(self, op: str, buffer: Any, offset: int | None, data: memoryview) -> Event:
        start = self.mapped_from.get(buffer, 0) if offset is None else offset
        return {"op": op, **self.place(buffer, start), "data": self.writer.store(data)}

    def written_mapped(self, call: Call) -> None:
        data = bytes_of(call.data)
        self.writer.emit(self.transfer("write", call.self, call.buffer_offset, data))

    def read_mapped(self, call: Call) -> None:
        event = self.transfer("read", call.self, call.buffer_offset, bytes_of(call.result))
        self.writer.emit({**event, "probe": call.self.label == "nxpu probe"})

    def written(self, call: Call) -> None:
        data = bytes_of(call.data)[int(call.data_offset) :]
        data = data[: int(call.size)] if call.size else data
        self.writer.emit(self.transfer("write", call.buffer, call.buffer_offset, data))

    def texel_end(self, given: Any) -> Event:
        """One end of a copy of texels: a texture, or bytes and their layout."""
        if (texture := field(given, "texture")) is not None:
            origin = triple(field(given, "origin", {}), ("x", "y", "z"), 0)
            return {"texture": self.texture_id(texture), "origin": origin}
        layout = described(given, ("offset", "bytes_per_row", "rows_per_image"))
        buffer = field(given, "buffer")
        return layout if buffer is None else {"buffer": self.buffer_id(buffer), **layout}

    def texture_written(self, call: Call) -> None:
        source = self.texel_end(call.data_layout)
        source["data"] = self.writer.store(bytes_of(call.data))
        target = self.texel_end(call.destination)
        self.writer.emit({"op": "texels", "from": source, "to": target, "size": extent(call.size)})

    def encode(self, encoder: Any, event: Event) -> None:
        self.notes[encoder].events.append(event)

    def encoder_created(self, call: Call) -> None:
        self.notes[call.result] = SimpleNamespace(device=call.self, events=[], probes=[])

    def pass_begun(self, call: Call) -> None:
        self.notes[call.result] = SimpleNamespace(
            encoder=call.self, pipelines=[], groups={}, ever_bound=[], indirect=[], immediates=b""
        )

    def render_pass_begun(self, call: Call) -> None:
        self.pass_begun(call)
        attachments = [*call.color_attachments, call.depth_stencil_attachment]
        views = [field(each, key) for each in attachments for key in ("view", "resolve_target")]
        self.notes[call.result].targets = [self.resource(view)["texture"] for view in views if view]

    def finished(self, call: Call) -> None:
        self.notes[call.result] = self.notes[call.self]

    def submitted(self, call: Call) -> None:
        recordings = [self.notes[commands] for commands in call.command_buffers]
        events = [event for recording in recordings for event in recording.events]
        for event in [*events, {"op": "submit"}] if events else []:
            self.writer.emit(event)
        for probe in (probe for recording in recordings for probe in recording.probes):
            probe.map_sync(MAP_READ)
            probe.read_mapped()
            probe.destroy()

    def copied(self, call: Call) -> None:
        source = self.place(call.source, call.source_offset)
        size = call.source.size - source["offset"] if call.size is None else int(call.size)
        target = self.place(call.destination, call.destination_offset)
        self.encode(call.self, {"op": "copy", "from": source, "to": target, "size": size})

    def cleared(self, call: Call) -> None:
        place = self.place(call.buffer, call.offset)
        size = call.buffer.size - place["offset"] if call.size is None else int(call.size)
        self.encode(call.self, {"op": "clear", **place, "size": size})

    def texels_copied(self, call: Call) -> None:
        ends = {"from": self.texel_end(call.source), "to": self.texel_end(call.destination)}
        self.encode(call.self, {"op": "texels", **ends, "size": extent(call.copy_size)})

    def queries_resolved(self, call: Call) -> None:
        place = self.place(call.destination, call.destination_offset)
        size = 8 * int(call.query_count)
        self.encode(call.self, {"op": "opaque", **place, "size": size, "what": "a query"})

    def pipeline_set(self, call: Call) -> None:
        self.notes[call.self].pipelines.append(self.notes[call.pipeline].stages)

    def group_set(self, call: Call) -> None:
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

    def immediates_set(self, call: Call) -> None:
        data = bytes_of(call.data)[field(call, "data_offset", 0) :][: field(call, "data_size")]
        state, start = self.notes[call.self], int(call.range_offset)
        old = state.immediates.ljust(start, b"\0")
        state.immediates = old[:start] + data + old[start + len(data) :]

    def dispatch(self, compute_pass: Any, counts: Event) -> None:
        state = self.notes[compute_pass]
        bindings = [binding for group in state.groups.values() for binding in group]
        event = {"op": "dispatch", **state.pipelines[-1], "bindings": bindings, **counts}
        if state.immediates:
            event["immediates"] = self.writer.store(memoryview(state.immediates))
        self.encode(state.encoder, event)

    def dispatched(self, call: Call) -> None:
        counts = (call.workgroup_count_x, call.workgroup_count_y, call.workgroup_count_z)
        self.dispatch(call.self, {"workgroups": [int(count) for count in counts]})

    def dispatched_indirectly(self, call: Call) -> None:
        self.notes[call.self].indirect.append((call.indirect_buffer, int(call.indirect_offset)))
        self.dispatch(
            call.self, {"indirect": self.place(call.indirect_buffer, call.indirect_offset)}
        )

    def compute_pass_ended(self, call: Call) -> None:
        """Copies the counts of indirect dispatches aside, to be read after the submission."""
        state = self.notes[call.self]
        recording = self.notes[state.encoder]
        for buffer, offset in state.indirect:
            probe = recording.device.create_buffer(
                label="nxpu probe", size=COUNTS_BYTES, usage=MAP_READ | COPY_DST
            )
            state.encoder.copy_buffer_to_buffer(buffer, offset, probe, 0, COUNTS_BYTES)
            recording.probes.append(probe)

    def bundles_executed(self, call: Call) -> None:
        state = self.notes[call.self]
        for bundle in call.bundles:
            state.pipelines += self.notes[bundle].pipelines
            state.ever_bound += self.notes[bundle].ever_bound

    def render_pass_ended(self, call: Call) -> None:
        state = self.notes[call.self]
        shaders = sorted({shader for note in state.pipelines for shader in note["shaders"]})
        used = {"shaders": shaders, "bindings": state.ever_bound, "targets": state.targets}
        self.encode(state.encoder, {"op": "render", **used})


class BackendFinder:
    """An import hook that installs the recorder as soon as wgpu has loaded its back end."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == BACKEND and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module
        # With this file there, `native.c` leaves the process to this recorder.
        open(os.path.join(self.folder, f"{os.getpid()}.calls"), "ab").close()

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            Recorder(TraceWriter(self.folder)).install(module)

        spec.loader.exec_module = execute_and_watch
        return spec


def run_hidden_sitecustomize() -> None:
    """Runs the environment's own `sitecustomize`, which this file stands in front of."""
    here = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize" and FOLDER_VARIABLE in os.environ:
    sys.meta_path.insert(0, BackendFinder(os.environ[FOLDER_VARIABLE]))
    run_hidden_sitecustomize()
