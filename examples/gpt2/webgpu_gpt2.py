"""GPT-2 on WebGPU, one token at a time, with a KV cache. It knows nothing of nxpu."""

import argparse
import struct
from pathlib import Path

import numpy as np
import wgpu
from checkpoint import CONTEXT, MODEL, Checkpoint, generate, load_checkpoint, load_tokenizer

KERNELS = Path(__file__).parent / "kernels"
THREADS = 64
STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
UNIFORM = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST


def groups(count):
    return -(-count // THREADS)


class WebGpuDecoder:
    def __init__(self, checkpoint: Checkpoint):
        self.checkpoint = checkpoint
        self.device = wgpu.gpu.request_adapter_sync().request_device_sync()
        self.pipelines = {}
        self.dispatches = []
        self.token = self.empty("token", 1)
        self.now = self.device.create_buffer(label="now", size=4, usage=UNIFORM)
        self.hidden = self.empty("hidden", checkpoint.width)
        self.normed = self.empty("normed", checkpoint.width)

        # A binding has at most 128 MiB on many devices, so the token table is cut in two.
        table = checkpoint.weights["wte.weight"]
        split = groups(len(table) // 2) * THREADS
        parts = [self.upload("wte.low", table[:split]), self.upload("wte.high", table[split:])]
        positions = self.upload("wpe.weight", checkpoint.weights["wpe.weight"][:CONTEXT])
        sizes = self.uniform("II", checkpoint.width, split)
        buffers = [sizes, self.now, self.token, *parts, positions, self.hidden]
        self.add("embed", "main", [groups(checkpoint.width)], buffers)

        for layer in range(checkpoint.layers):
            self.attention(f"h.{layer}")
            self.feed_forward(f"h.{layer}")
        self.layer_norm("ln_f")

        self.logits = self.empty("logits", len(table))
        for part, start, count in zip(parts, (0, split), (split, len(table) - split), strict=True):
            sizes = self.uniform("II", checkpoint.width, count)
            logits = {"buffer": self.logits, "offset": 4 * start, "size": 4 * count}
            self.add("linear", "plain", [groups(count)], [sizes, self.normed, part, logits])

    def empty(self, label, count):
        return self.device.create_buffer(label=label, size=4 * count, usage=STORAGE)

    def upload(self, label, array):
        data = np.ascontiguousarray(array, np.float32)
        return self.device.create_buffer_with_data(label=label, data=data, usage=STORAGE)

    def weight(self, name):
        return self.upload(name, self.checkpoint.weights[name])

    def uniform(self, layout, *values):
        return self.device.create_buffer_with_data(data=struct.pack(layout, *values), usage=UNIFORM)

    def add(self, kernel, entry, workgroups, buffers):
        """Appends a dispatch. `buffers` are its bindings in order, each whole or a range."""
        if (kernel, entry) not in self.pipelines:
            code = (KERNELS / f"{kernel}.wgsl").read_text(encoding="utf-8")
            module = self.device.create_shader_module(label=kernel, code=code)
            self.pipelines[kernel, entry] = self.device.create_compute_pipeline(
                layout="auto", compute={"module": module, "entry_point": entry}
            )
        pipeline = self.pipelines[kernel, entry]
        ranges = [b if isinstance(b, dict) else {"buffer": b} for b in buffers]
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(ranges)]
        group = self.device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0), entries=entries
        )
        self.dispatches.append((pipeline, group, workgroups))

    def layer_norm(self, name):
        sizes = self.uniform("If", self.checkpoint.width, self.checkpoint.epsilon)
        gain, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        self.add("layer_norm", "main", [1], [sizes, self.hidden, gain, bias, self.normed])

    def linear(self, entry, name, x, y):
        matrix = self.checkpoint.weights[f"{name}.weight"]  # stored as [inputs, outputs]
        weight, bias = self.upload(f"{name}.weight", matrix.T), self.weight(f"{name}.bias")
        sizes = self.uniform("II", *matrix.shape)
        self.add("linear", entry, [groups(matrix.shape[1])], [sizes, x, weight, y, bias])

    def attention(self, layer):
        width, heads = self.checkpoint.width, self.checkpoint.heads
        qkv, mixed = self.empty(f"{layer}.qkv", 3 * width), self.empty(f"{layer}.mixed", width)
        caches = [self.empty(f"{layer}.{name}", CONTEXT * width) for name in ("keys", "values")]
        shared = [self.uniform("III", heads, width // heads, CONTEXT), self.now, qkv, *caches]
        self.layer_norm(f"{layer}.ln_1")
        self.linear("biased", f"{layer}.attn.c_attn", self.normed, qkv)
        self.add("append", "main", [groups(width // heads), heads], shared)
        self.add("attention", "main", [heads], [*shared, mixed])
        self.linear("residual", f"{layer}.attn.c_proj", mixed, self.hidden)

    def feed_forward(self, layer):
        wide = self.empty(f"{layer}.wide", 4 * self.checkpoint.width)
        self.layer_norm(f"{layer}.ln_2")
        self.linear("activated", f"{layer}.mlp.c_fc", self.normed, wide)
        self.linear("residual", f"{layer}.mlp.c_proj", wide, self.hidden)

    def __call__(self, token: int, position: int) -> np.ndarray:
        queue = self.device.queue
        queue.write_buffer(self.token, 0, struct.pack("I", token))
        queue.write_buffer(self.now, 0, struct.pack("I", position))
        encoder = self.device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, group, workgroups in self.dispatches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*workgroups)
        compute.end()
        queue.submit([encoder.finish()])
        return np.frombuffer(queue.read_buffer(self.logits), np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    options = parser.parse_args()
    tokenizer = load_tokenizer(options.model)
    decoder = WebGpuDecoder(load_checkpoint(options.model))
    tokens = generate(decoder, tokenizer.encode(options.prompt).ids, options.tokens)
    print(options.prompt + tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
