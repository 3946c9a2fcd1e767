"""Two ways to run a program: its compiled model, and its own WGSL on WebGPU."""

import math
import struct
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from examples.common.program import Dispatch, Program

TOLERANCE = 1e-3
STORAGE = "STORAGE|COPY_SRC|COPY_DST"


class TfliteRunner:
    def __init__(self, model: bytes, threads: int = 1):
        self.run = Interpreter(model_content=model, num_threads=threads).get_signature_runner()

    def __call__(self, **feeds: np.ndarray) -> np.ndarray:
        (output,) = self.run(**feeds).values()
        return output


class WebGpuRunner:
    def __init__(self, program: Program):
        import wgpu

        self.device = wgpu.gpu.request_adapter_sync().request_device_sync()
        self.output, self.shape = program.output, program.shapes[program.output]
        self.buffers = {
            name: self.device.create_buffer(size=4 * math.prod(shape), usage=STORAGE)
            for name, shape in program.shapes.items()
        } | {
            name: self.device.create_buffer_with_data(data=values, usage=STORAGE)
            for name, values in program.bound_weights().items()
        }
        kernels = {(step.kernel, step.entry) for step in program.dispatches}
        self.pipelines = {kernel: self._pipeline(*kernel) for kernel in kernels}
        self.commands = [self._command(step) for step in program.dispatches]

    def _pipeline(self, kernel: Path, entry: str):
        module = self.device.create_shader_module(code=kernel.read_text(encoding="utf-8"))
        stage = {"module": module, "entry_point": entry}
        return self.device.create_compute_pipeline(layout="auto", compute=stage)

    def _command(self, step: Dispatch):
        values = step.params.values()
        data = struct.pack("".join("f" if isinstance(v, float) else "I" for v in values), *values)
        buffers = [self.device.create_buffer_with_data(data=data, usage="UNIFORM")]
        buffers += [self.buffers[name] for name in step.bind.values()]
        entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)]
        pipeline = self.pipelines[step.kernel, step.entry]
        layout = pipeline.get_bind_group_layout(0)
        group = self.device.create_bind_group(layout=layout, entries=entries)
        return pipeline, group, step.workgroups

    def __call__(self, **feeds: np.ndarray) -> np.ndarray:
        queue = self.device.queue
        for name, values in feeds.items():
            queue.write_buffer(self.buffers[name], 0, np.ascontiguousarray(values))
        encoder = self.device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, group, workgroups in self.commands:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*workgroups)
        compute.end()
        queue.submit([encoder.finish()])
        output = queue.read_buffer(self.buffers[self.output])
        return np.frombuffer(output, np.float32).reshape(self.shape)


def require_agreement(actual: np.ndarray, expected: np.ndarray, peer: str) -> None:
    """Prints the largest absolute difference, and exits if it is over the tolerance."""
    worst = np.abs(actual - expected).max()
    if not worst <= TOLERANCE:
        raise SystemExit(f"the model differs from {peer} by {worst:.1e}")
    print(f"the model is within {worst:.1e} of {peer}")
