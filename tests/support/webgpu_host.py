"""A small host library on wgpu, the recorder around it, and a manifest run on the same device."""

import contextlib
import struct
import tomllib
from pathlib import Path

import numpy as np
import pytest

from grammar.frontend import load
from lowering.launch.parameters import named_fields
from nxpu_cli.capture.recorders.calls import Recorder
from nxpu_cli.capture.recorders.trace_writer import TraceWriter
from nxpu_cli.capture.recorders.wgpu_hook import install

STORAGE = "STORAGE|COPY_SRC|COPY_DST|INDIRECT"
UNIFORM = "UNIFORM|COPY_DST"
LAYOUTS = {"f32": "<f", "u32": "<I", "i32": "<i"}


def open_device():
    wgpu = pytest.importorskip("wgpu")
    try:
        return wgpu.gpu.request_adapter_sync().request_device_sync()
    except RuntimeError as error:
        pytest.skip(f"there is no WebGPU adapter: {error}")


@contextlib.contextmanager
def recording(folder):
    """Records this process into `folder`/trace.nxtrace, and then puts wgpu back as it was."""
    from wgpu.backends.wgpu_native import _api

    classes = [value for name, value in vars(_api).items() if name.startswith("GPU")]
    before = {owner: dict(vars(owner)) for owner in classes if isinstance(owner, type)}
    writer = TraceWriter(str(folder))
    install(Recorder(writer), _api)
    try:
        yield folder / "trace.nxtrace"
    finally:
        writer.close()
        Path(writer.file.name).replace(folder / "trace.nxtrace")
        for owner, members in before.items():
            for name in [name for name, now in vars(owner).items() if members.get(name) is not now]:
                setattr(owner, name, members[name]) if name in members else delattr(owner, name)


class Host:
    def __init__(self, device):
        self.device = device
        self.pipelines = {}

    def empty(self, label, count, usage=STORAGE):
        return self.device.create_buffer(label=label, size=4 * count, usage=usage)

    def upload(self, label, data, usage=STORAGE):
        return self.device.create_buffer_with_data(label=label, data=data, usage=usage)

    def uniform(self, layout, *values):
        return self.upload("", struct.pack(layout, *values), UNIFORM)

    def write(self, buffer, data, offset=0):
        self.device.queue.write_buffer(buffer, offset, data)

    def read(self, buffer, offset=0, size=None):
        return np.frombuffer(self.device.queue.read_buffer(buffer, offset, size), np.float32)

    @contextlib.contextmanager
    def encoder(self):
        encoder = self.device.create_command_encoder()
        yield encoder
        self.device.queue.submit([encoder.finish()])

    def copy(self, source, start, target, offset, size):
        with self.encoder() as encoder:
            encoder.copy_buffer_to_buffer(source, start, target, offset, size)

    def clear(self, buffer, offset=0, size=None):
        with self.encoder() as encoder:
            encoder.clear_buffer(buffer, offset, size)

    def run(self, code, *bindings, groups=(1,), constants=None, entry=None, indirect=None):
        """A binding is a buffer, a (buffer, offset, size), or a texture view."""
        key = code, entry, str(constants)
        if key not in self.pipelines:
            stage = {"module": self.device.create_shader_module(code=code), "entry_point": entry}
            self.pipelines[key] = self.device.create_compute_pipeline(
                layout="auto", compute={**stage, "constants": constants or {}}
            )
        pipeline = self.pipelines[key]
        entries = [{"binding": i, "resource": resource(bound)} for i, bound in enumerate(bindings)]
        layout = pipeline.get_bind_group_layout(0)
        with self.encoder() as encoder:
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, self.device.create_bind_group(layout=layout, entries=entries))
            if indirect is None:
                compute.dispatch_workgroups(*groups)
            else:
                compute.dispatch_workgroups_indirect(indirect, 0)
            compute.end()


def resource(bound):
    if isinstance(bound, tuple):
        return dict(zip(("buffer", "offset", "size"), bound, strict=True))
    return {"buffer": bound} if hasattr(bound, "map_state") else bound


class ManifestOnGpu:
    """What a manifest means, found by running its steps. It shares nothing with the compiler's
    reader. A run starts from zeros but for its weights, its inputs and its `inout` buffers."""

    CAPACITY = 4096

    def __init__(self, host, folder):
        self.host = host
        self.folder = folder
        self.manifest = tomllib.loads((folder / "pipeline.toml").read_text(encoding="utf-8"))
        self.carried = {path.stem: path.read_bytes() for path in folder.glob("weights/*.bin")}
        self.sizes = {name: len(data) for name, data in self.carried.items()}
        for name in self.manifest.get("inout", ()):
            self.carried[name] = (folder / "samples/0001/in" / f"{name}.bin").read_bytes()
        self.modules = {}

    def buffer(self, name):
        if name not in self.buffers:
            self.buffers[name] = self.host.empty(name, self.CAPACITY, STORAGE + "|UNIFORM")
            if name in self.given:
                self.host.write(self.buffers[name], self.given[name])
        return self.buffers[name]

    def __call__(self, **inputs):
        self.buffers, self.given = {}, {**self.carried, **inputs}
        for step in self.manifest["step"]:
            if copy := step.get("copy"):
                source, target = self.buffer(copy["from"]), self.buffer(copy["to"])
                start, offset = copy.get("from_offset", 0), copy.get("to_offset", 0)
                self.host.copy(source, start, target, offset, copy["size"])
            elif "clear" in step:
                self.host.clear(*self.range(step["clear"]))
            else:
                self.dispatch(step)
        for name in self.manifest.get("inout", ()):
            self.carried[name] = self.host.read(self.buffer(name))
        return {name: self.host.read(self.buffer(name)) for name in self.manifest["outputs"]}

    def range(self, bound):
        if isinstance(bound, str):
            return self.buffer(bound), 0, self.sizes[bound]
        return self.buffer(bound["buffer"]), bound.get("offset", 0), bound["size"]

    def dispatch(self, step):
        code = (self.folder / step["kernel"]).read_text(encoding="utf-8")
        if code not in self.modules:
            self.modules[code] = load(code, step["kernel"])
        module, bindings = self.modules[code], []
        for variable in (variable for variable in module.variables if variable.slot):
            if variable.name in step["bind"]:
                bindings.append(self.range(step["bind"][variable.name]))
                continue
            data = bytearray(256)
            for field in named_fields(module.variables):
                if field.variable is variable and field.name in step["params"]:
                    for offset, number in zip(field.offsets, self.param(step, field), strict=True):
                        struct.pack_into(LAYOUTS[field.scalar.name], data, offset, number)
            bindings.append(self.host.upload("", data, STORAGE + "|UNIFORM"))
        keys = {each.name: str(each.id or each.name) for each in module.overrides}
        constants = {keys[name]: value for name, value in step.get("overrides", {}).items()}
        self.host.run(code, *bindings, groups=step["dispatch"], constants=constants)

    def param(self, step, field):
        items = step["params"][field.name]
        items = items if isinstance(items, list) else [items]
        return [n for item in items for n in np.ravel(self.given.get(item, item)).tolist()]
