"""Small WebGPU programs, each with one habit of real ones.

Each is a function of a host that sets itself up and returns `run(x, turn)`. That takes 16 floats
and the number of the run, and returns its outputs by the names that a recording should find.
"""

import struct

import numpy as np

from tests.support.webgpu_host import UNIFORM

N = 16
BYTES = 4 * N


def kernel(body, *declarations, threads=N):
    """`declarations` are "name" (read), "name!" (written), or a whole `var<...> name: type`."""
    lines = []
    for binding, text in enumerate(declarations):
        access = "read_write" if text.endswith("!") else "read"
        text = text if " " in text else f"var<storage, {access}> {text.rstrip('!')}: array<f32>"
        lines.append(f"@group(0) @binding({binding}) {text};")
    return "\n".join(lines) + (
        f"\n@compute @workgroup_size({threads})\n"
        f"fn main(@builtin(global_invocation_id) id: vec3<u32>) {{\n  let i = id.x;\n  {body}\n}}\n"
    )


MULTIPLY = kernel("c[i] = a[i] * b[i];", "a", "b", "c!")
ADD = kernel("c[i] = a[i] + b[i];", "a", "b", "c!")
SINE = kernel("b[i] = sin(a[i]);", "a", "b!")
ACCUMULATE = kernel("b[i] = 0.5 * b[i] + a[i];", "a", "b!")
LOWER_HALF = kernel("b[i] = 2.0 * a[i];", "a", "b!", threads=N // 2)
SCALE = "struct P { alpha: f32, frame: u32 }\n" + kernel(
    "b[i] = p.alpha * a[i];", "var<uniform> p: P", "a", "b!"
)
APPEND = "struct P { position: u32 }\n" + kernel(
    "cache[p.position * 16u + i] = a[i];", "var<uniform> p: P", "a", "cache!"
)
SUM_ROWS = "struct P { last: u32, pitch: u32 }\n" + kernel(
    "var sum = 0.0; for (var t = 0u; t <= p.last; t++) { sum += a[t * p.pitch + i]; } b[i] = sum;",
    *("var<uniform> p: P", "a", "b!"),
)


def weights(seed, count=N):
    return np.random.default_rng(seed).normal(size=count).astype(np.float32)


def plain(host):
    w, x, h, y = host.upload("w", weights(1)), *(host.empty(name, N) for name in "xhy")

    def run(values, turn):
        host.write(x, values)
        host.run(MULTIPLY, x, w, h)
        host.run(SINE, h, y)
        return {"y": host.read(y)}

    return run


def fresh_buffers(host):
    def run(values, turn):
        y = host.empty("y", N)
        host.run(MULTIPLY, host.upload("x", values), host.upload("w", weights(1)), y)
        return {"y": host.read(y)}

    return run


def pool(host):
    """Unlabelled buffers change their jobs from run to run."""
    w, free = host.upload("", weights(1)), [host.empty("", N) for _ in range(4)]

    def run(values, turn):
        first, second, third = (free[(turn + k) % 4] for k in range(3))
        host.write(first, values)
        host.run(MULTIPLY, first, w, second)
        host.run(SINE, second, first)
        host.run(ADD, first, second, third)
        return {"c": host.read(third)}

    return run


def arena(host):
    """Weights, the input and results lie in ranges of two buffers."""
    constants, work = host.upload("w", weights(1, 128)), host.empty("x", 256)
    y = host.empty("y", N)

    def run(values, turn):
        host.write(constants, values, 256)
        host.run(MULTIPLY, (constants, 256, BYTES), (constants, 0, BYTES), y)
        host.copy(y, 0, work, 512, BYTES)
        host.run(ADD, (work, 512, BYTES), (constants, 256, BYTES), y)
        return {"y": host.read(y)}

    return run


def in_place(host):
    w, x = host.upload("w", weights(1)), host.empty("x", N)

    def run(values, turn):
        host.write(x, values)
        host.run(ACCUMULATE, w, x)
        return {"x": host.read(x)}

    return run


def overwritten_after_copy(host):
    x, h, saved, y = (host.empty(name, N) for name in ("x", "h", "saved", "y"))

    def run(values, turn):
        host.write(x, values)
        host.run(SINE, x, h)
        host.copy(h, 0, saved, 0, BYTES)
        host.run(ACCUMULATE, x, h)
        host.run(MULTIPLY, saved, h, y)
        return {"y": host.read(y), "saved": host.read(saved)}

    return run


def cleared(host):
    x, total = host.empty("x", N), host.empty("total", N)

    def run(values, turn):
        host.write(x, values)
        host.clear(total)
        host.run(ACCUMULATE, x, total)
        host.run(ACCUMULATE, x, total)
        return {"total": host.read(total)}

    return run


def recurrent(host):
    x, memory, y = host.empty("x", N), host.upload("memory", weights(2)), host.empty("y", N)

    def run(values, turn):
        host.write(x, values)
        host.run(SINE, memory, y)
        host.run(ACCUMULATE, x, memory)
        return {"y": host.read(y)}

    return run


def scratch_in_output(host):
    """The kernel loads from its output, but only what it has just stored."""
    code = kernel("b[i] = exp(a[i]); b[i] = b[i] / (1.0 + b[i]);", "a", "b!")
    x, y = host.empty("x", N), host.empty("y", N)

    def run(values, turn):
        host.write(x, values)
        host.run(code, x, y)
        return {"y": host.read(y)}

    return run


def one_heap(host):
    """All data is in one binding, and uniforms say where."""
    code = "struct P { a: u32, b: u32, c: u32 }\n" + kernel(
        "heap[p.c + i] = heap[p.a + i] * heap[p.b + i];", "var<uniform> p: P", "heap!"
    )
    heap = host.upload("x", weights(1, 4 * N))

    def run(values, turn):
        host.write(heap, values)
        host.run(code, host.uniform("3I", 0, N, 2 * N), heap)
        host.run(code, host.uniform("3I", 0, 2 * N, 3 * N), heap)
        return {"x_3": host.read(heap, 3 * BYTES, BYTES)}

    return run


def ping_pong(host):
    x, pair = host.empty("x", N), [host.upload("h", weights(2)), host.empty("other", N)]

    def run(values, turn):
        host.write(x, values)
        host.run(ADD, x, pair[turn % 2], pair[1 - turn % 2])
        return {"h": host.read(pair[1 - turn % 2])}

    return run


def prepared_on_gpu(host):
    """A kernel that runs once makes the weights, and half of a buffer is never overwritten."""
    w, x, y = host.empty("w", N), host.empty("x", N), host.empty("y", N)
    padded = host.upload("padded", weights(3))
    host.run(SINE, host.upload("raw", weights(1)), w)

    def run(values, turn):
        host.write(x, values)
        host.run(LOWER_HALF, x, padded)
        host.run(MULTIPLY, padded, w, y)
        return {"y": host.read(y)}

    return run


def changing_float(host):
    p, x, y = host.empty("", 2, UNIFORM), host.empty("x", N), host.empty("y", N)

    def run(values, turn):
        host.write(x, values)
        host.write(p, struct.pack("fI", 0.5 + turn, turn))
        host.run(SCALE, p, x, y)
        return {"y": host.read(y)}

    return run


def cache_app(append):
    def app(host):
        x, h, y = (host.empty(name, N) for name in "xhy")
        cache = host.empty("cache", 8 * 64)

        def run(values, turn):
            host.write(x, values)
            pitch = append(host, x, h, cache, turn)
            host.run(SUM_ROWS, host.uniform("II", turn, pitch), cache, y)
            return {"y": host.read(y)}

        return run

    app.__name__ = append.__name__
    return app


@cache_app
def cache_by_kernel(host, x, h, cache, turn):
    host.run(APPEND, host.uniform("I", turn), x, cache)
    return N


@cache_app
def cache_by_copy(host, x, h, cache, turn):
    host.run(SINE, x, h)
    host.copy(h, 0, cache, turn * BYTES, BYTES)
    return N


@cache_app
def cache_by_binding(host, x, h, cache, turn):
    host.run(SINE, x, (cache, turn * 256, 256))
    return 64


def unread_flag(host):
    """Nothing looks at the flag that an append raises, in the runs or in the set-up."""
    append = "struct P { position: u32 }\n" + kernel(
        "if (p.position > 7u) { flag[0] = 1.0; return; } cache[p.position * 16u + i] = a[i];",
        *("var<uniform> p: P", "a", "cache!", "flag!"),
    )
    x, y, flag = (host.empty(name, N) for name in ("x", "y", "flag"))
    cache = host.empty("cache", 8 * N)
    host.run(SINE, y, flag)

    def run(values, turn):
        host.write(x, values)
        host.run(append, host.uniform("I", turn), x, cache, flag)
        host.run(SUM_ROWS, host.uniform("II", turn, N), cache, y)
        return {"y": host.read(y)}

    return run


def indirect(host):
    """One dispatch takes its counts from the host, and one from a kernel."""
    counts = "var<storage, read_write> counts: array<u32>"
    write_counts = kernel("counts[i] = select(1u, 2u, i == 0u);", counts, threads=3)
    x, h, y, computed = (host.empty(name, N) for name in ("x", "h", "y", "counts"))
    given = host.upload("", struct.pack("3I", 2, 1, 1), "INDIRECT")

    def run(values, turn):
        host.write(x, values)
        host.run(write_counts, computed)
        host.run(LOWER_HALF, x, h, indirect=given)
        host.run(LOWER_HALF, h, y, indirect=computed)
        return {"y": host.read(y)}

    return run


def overrides(host):
    code = "override gain: f32 = 1.0;\n@id(7) override shift: u32 = 0u;\n" + kernel(
        "b[i] = gain * a[(i + shift) % 16u];", "a", "b!"
    )
    x, y = host.empty("x", N), host.empty("y", N)

    def run(values, turn):
        host.write(x, values)
        host.run(code, x, y, constants={"gain": 2.5, "7": 3})
        return {"y": host.read(y)}

    return run


def uniform_from_kernel(host):
    x, p, y = host.empty("x", N), host.empty("p", N, "STORAGE|UNIFORM"), host.empty("y", N)

    def run(values, turn):
        host.write(x, values)
        host.run(SINE, x, p)
        host.run(SCALE, (p, 0, 8), x, y)
        return {"y": host.read(y)}

    return run


def dynamic_offsets(host):
    """One bind group serves two dispatches, and the input comes through a mapped buffer."""
    device = host.device
    kinds = [("uniform", True), ("read-only-storage", False), ("storage", True)]
    layout = device.create_bind_group_layout(
        entries=[
            {"binding": i, "visibility": 4, "buffer": {"type": kind, "has_dynamic_offset": moves}}
            for i, (kind, moves) in reversed(list(enumerate(kinds)))
        ]
    )
    pipeline = device.create_compute_pipeline_async(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": device.create_shader_module(code=SCALE), "entry_point": "main"},
    ).sync_wait()
    records = b"".join(struct.pack("f252x", alpha) for alpha in (3.0, -0.25))
    x, staging = host.empty("x", N), host.empty("", N, "MAP_WRITE|COPY_SRC")
    y = host.upload("y", bytes(320))  # wgpu zeroes a new buffer's far end after it is written
    ranges = [(host.upload("", records, UNIFORM), 8), (x, BYTES), (y, BYTES)]
    entries = [
        {"binding": i, "resource": {"buffer": buffer, "offset": 0, "size": size}}
        for i, (buffer, size) in enumerate(ranges)
    ]
    group = device.create_bind_group(layout=layout, entries=entries)

    def run(values, turn):
        staging.map_sync("WRITE")
        staging.write_mapped(values)
        staging.unmap()
        with host.encoder() as encoder:
            encoder.copy_buffer_to_buffer(staging, 0, x, 0, BYTES)
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            for offsets in ([0, 256], [256, 0]):
                compute.set_bind_group(0, group, offsets)
                compute.dispatch_workgroups(1)
            compute.end()
        return {"y": host.read(y)}

    return run
