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

Event = dict[str, Any]
Call = SimpleNamespace
"""A call's arguments by name, with `self` and `result`."""


class TraceWriter:
    """Streams events and contents to a file that is created with the first of them."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.file: BinaryIO | None = None
        self.blobs: dict[bytes, int] = {}
        self.owner = 0

    def emit(self, event: Event, payload: memoryview | None = None) -> None:
        if self.file is None:
            self.owner = os.getpid()
            path = os.path.join(self.folder, f"{self.owner}.nxtrace")
            self.file = open(path, "wb", buffering=0)  # noqa: SIM115 - `close` runs at exit
            atexit.register(self.close)
            self.emit({"format": "nxpu-trace", "version": 1, "recorder": "wgpu-py"})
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
            "GPUQueue": {"write_buffer": self.written, "submit": self.submitted},
            "GPUCommandEncoder": {
                "begin_compute_pass": self.pass_begun,
                "begin_render_pass": self.pass_begun,
                "copy_buffer_to_buffer": self.copied,
                "clear_buffer": self.cleared,
                "copy_texture_to_buffer": self.texture_copied,
                "resolve_query_set": self.queries_resolved,
                "finish": self.finished,
            },
            **{name: {"set_bind_group": self.group_set} for name in passes},
        }
        hooks["GPUComputePassEncoder"].update(
            set_pipeline=self.pipeline_set,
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
        for class_name, methods in hooks.items():
            for name, hook in methods.items():
                if hasattr(getattr(api, class_name, None), name):
                    self.watch(getattr(api, class_name), name, hook)
        self.make_counts_readable(api)

    def watch(self, owner: type, name: str, hook: Callable[[Call], None]) -> None:
        original = getattr(owner, name)
        signature = inspect.signature(original)

        def report(result: Any, args: Any, kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                with self.lock:
                    hook(Call(result=result, **bound.arguments))
            except Exception as error:  # a fault of the recorder must not reach the program
                self.writer.emit({"op": "missed", "what": f"{name}: {error!r}"})
            return result

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                return report(original(*args, **kwargs), args, kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return report(await original(*args, **kwargs), args, kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(original) else watched
        setattr(owner, name, functools.wraps(original)(wrapper))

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

    def group_created(self, call: Call) -> None:
        bindings = []
        for entry in call.entries:
            resource = field(entry, "resource")
            buffer = resource if hasattr(resource, "map_state") else field(resource, "buffer")
            binding: Event = {"binding": int(field(entry, "binding"))}
            if buffer is None:
                binding["resource"] = "sampler" if "Sampler" in str(type(resource)) else "texture"
            else:
                binding.update(self.place(buffer, field(resource, "offset")))
                binding["size"] = int(field(resource, "size") or buffer.size - binding["offset"])
            bindings.append(binding)
        self.notes[call.result] = bindings, self.notes.get(call.layout, [])

    def note_pipeline(self, result: Any, note: Event) -> None:
        if not hasattr(result, "then"):
            self.notes[result] = note
        else:  # a promise, which can be waited for any number of times
            self.notes[result.sync_wait()] = note

    def compute_pipeline_created(self, call: Call) -> None:
        constants = field(call.compute, "constants", {})
        note = {
            "shader": self.notes[field(call.compute, "module")],
            "entry": field(call.compute, "entry_point"),
            "constants": {str(name): float(value) for name, value in constants.items()},
        }
        self.note_pipeline(call.result, note)

    def render_pipeline_created(self, call: Call) -> None:
        stages = [stage for stage in (call.vertex, call.fragment) if stage]
        shaders = [self.notes[field(stage, "module")] for stage in stages]
        self.note_pipeline(call.result, {"shaders": shaders})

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

    def encoder_created(self, call: Call) -> None:
        self.notes[call.result] = SimpleNamespace(device=call.self, events=[], probes=[])

    def pass_begun(self, call: Call) -> None:
        self.notes[call.result] = SimpleNamespace(
            encoder=call.self, pipelines=[], groups={}, ever_bound=[], indirect=[]
        )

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
        self.notes[call.self].events.append(
            {"op": "copy", "from": source, "to": target, "size": size}
        )

    def cleared(self, call: Call) -> None:
        place = self.place(call.buffer, call.offset)
        size = call.buffer.size - place["offset"] if call.size is None else int(call.size)
        self.notes[call.self].events.append({"op": "clear", **place, "size": size})

    def texture_copied(self, call: Call) -> None:
        buffer = field(call.destination, "buffer")
        place = self.place(buffer, field(call.destination, "offset"))
        size = buffer.size - place["offset"]
        self.notes[call.self].events.append(
            {"op": "opaque", **place, "size": size, "what": "a copy from a texture"}
        )

    def queries_resolved(self, call: Call) -> None:
        place = self.place(call.destination, call.destination_offset)
        self.notes[call.self].events.append(
            {"op": "opaque", **place, "size": 8 * int(call.query_count), "what": "a query"}
        )

    def pipeline_set(self, call: Call) -> None:
        self.notes[call.self].pipelines.append(self.notes[call.pipeline])

    def group_set(self, call: Call) -> None:
        bindings, dynamic = self.notes.get(call.bind_group, ([], []))
        offsets = list(call.dynamic_offsets_data)[call.dynamic_offsets_data_start or 0 :]
        shifts = dict(zip(dynamic, offsets))  # noqa: B905 - `strict` needs Python 3.10
        bound = [{**binding, "group": int(call.index)} for binding in bindings]
        for binding in bound:
            if binding["binding"] in shifts:
                binding["offset"] += int(shifts[binding["binding"]])
        state = self.notes[call.self]
        state.groups[int(call.index)] = bound
        state.ever_bound += bound

    def dispatch(self, compute_pass: Any, counts: Event) -> None:
        state = self.notes[compute_pass]
        bindings = [binding for group in state.groups.values() for binding in group]
        self.notes[state.encoder].events.append(
            {"op": "dispatch", **state.pipelines[-1], "bindings": bindings, **counts}
        )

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
        self.notes[state.encoder].events.append(
            {"op": "render", "shaders": shaders, "bindings": state.ever_bound}
        )


class BackendFinder:
    """An import hook that installs the recorder as soon as wgpu has loaded its back end."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == BACKEND and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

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
