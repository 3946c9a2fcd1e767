"""The extra memory that recording takes: 1,000 dispatches on 500 MB of weights.

python -m benchmarks.recording_memory [python] [browser]

Each program runs alone and then under `nxpu capture`. The figure is the peak, sampled every
20 ms, of the proportional set sizes of the whole process tree. Linux only.
"""

import functools
import http.server
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.measuring import tree_bytes

LAYERS, FLOATS = 500, 250_000  # two runs of 500 dispatches, each with its own megabyte
WEIGHT_BYTES = 4 * LAYERS * FLOATS
KERNEL = """
@group(0) @binding(0) var<storage, read> w: array<f32>;
@group(0) @binding(1) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) { x[id.x] += w[id.x]; }
"""
PROGRAM = f"""
import numpy as np, wgpu
device = wgpu.gpu.request_adapter_sync().request_device_sync()
module = device.create_shader_module(code='''{KERNEL}''')
pipeline = device.create_compute_pipeline(layout="auto", compute={{"module": module}})
x = device.create_buffer(size=256, usage="STORAGE|COPY_SRC|COPY_DST")
groups = []
for layer in range({LAYERS}):
    w = device.create_buffer_with_data(data=np.full({FLOATS}, layer + 1, "f4"), usage="STORAGE")
    entries = [{{"binding": i, "resource": {{"buffer": b}}}} for i, b in enumerate((w, x))]
    layout = pipeline.get_bind_group_layout(0)
    groups.append(device.create_bind_group(layout=layout, entries=entries))
for run in (1, 2):
    device.queue.write_buffer(x, 0, np.full(64, run, "f4"))
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    for group in groups:
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(1)
    compute.end()
    device.queue.submit([encoder.finish()])
    device.queue.read_buffer(x)
"""
# The page uploads everything without a pause, which is the worst case for the recorder.
PAGE = f"""<!doctype html><link rel="icon" href="data:,"><script>globalThis.done = (async () => {{
const device = await (await navigator.gpu.requestAdapter()).requestDevice();
const module = device.createShaderModule({{ code: `{KERNEL}` }});
const pipeline = device.createComputePipeline({{ layout: "auto", compute: {{ module }} }});
const {{ STORAGE, COPY_SRC, COPY_DST, MAP_READ }} = GPUBufferUsage;
const x = device.createBuffer({{ size: 256, usage: STORAGE | COPY_SRC | COPY_DST }});
const staging = device.createBuffer({{ size: 256, usage: MAP_READ | COPY_DST }});
const values = new Float32Array({FLOATS});
const groups = Array.from({{ length: {LAYERS} }}, (_, layer) => {{
  const w = device.createBuffer({{ size: values.byteLength, usage: STORAGE | COPY_DST }});
  device.queue.writeBuffer(w, 0, values.fill(layer + 1));
  const entries = [w, x].map((buffer, binding) => ({{ binding, resource: {{ buffer }} }}));
  return device.createBindGroup({{ layout: pipeline.getBindGroupLayout(0), entries }});
}});
for (const run of [1, 2]) {{
  device.queue.writeBuffer(x, 0, new Float32Array(64).fill(run));
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  for (const group of groups) {{ pass.setBindGroup(0, group); pass.dispatchWorkgroups(1); }}
  pass.end();
  encoder.copyBufferToBuffer(x, 0, staging, 0, 256);
  device.queue.submit([encoder.finish()]);
  await staging.mapAsync(GPUMapMode.READ);
  staging.getMappedRange();
  staging.unmap();
}}
}})()</script>"""
VISIT = """
import sys
from playwright.sync_api import sync_playwright
from nxpu_cli.capture.browser import FLAGS, find_browser, page_route
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=find_browser(None), args=FLAGS)
    page = browser.new_page(proxy=page_route())
    page.goto(sys.argv[1])
    page.evaluate("done")
"""


def measure(command):
    start, peak = time.monotonic(), 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, tree_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit("the program failed")
    return peak, time.monotonic() - start


def compare(name, alone, target, folder):
    base, _ = measure(alone)
    peak, seconds = measure(["nxpu", "capture", "-q", "-o", folder, *target])
    stored = sum(path.stat().st_size for path in folder.glob("weights/*"))
    if stored != WEIGHT_BYTES:
        raise SystemExit(f"the recording has {stored} bytes of weights")
    print(
        f"{name}: {base / 1e6:.0f} MB alone, {peak / 1e6:.0f} MB recorded in {seconds:.0f} s; "
        f"the extra is {(peak - base) / WEIGHT_BYTES:.2f} times the weights"
    )


def main():
    wanted = sys.argv[1:] or ["python", "browser"]
    with tempfile.TemporaryDirectory() as scratch:
        if "python" in wanted:
            program = [sys.executable, "-c", PROGRAM]
            compare("python", program, ["--", *program], Path(scratch, "out"))
        if "browser" in wanted:
            Path(scratch, "index.html").write_text(PAGE)
            handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=scratch)
            with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
                threading.Thread(target=server.serve_forever, daemon=True).start()
                url = f"http://127.0.0.1:{server.server_port}/"
                compare("browser", [sys.executable, "-c", VISIT, url], [url], Path(scratch, "out"))


if __name__ == "__main__":
    main()
