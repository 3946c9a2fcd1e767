"""Chromium's WebGPU, as a second opinion on what WGSL is valid and on what it computes."""

import contextlib

import numpy as np
import pytest

from nxpu_cli.capture.browser import FLAGS

_START = """async () => {
    const adapter = await navigator.gpu.requestAdapter();
    globalThis.device = await adapter.requestDevice({requiredFeatures: [...adapter.features]});
    return [[...adapter.features], [...navigator.gpu.wgslLanguageFeatures]];
}"""
_ERRORS = """async (code) => {
    device.pushErrorScope("validation");
    const info = await device.createShaderModule({code}).getCompilationInfo();
    await device.popErrorScope();
    return info.messages.filter((one) => one.type == "error").map((one) => one.message);
}"""
_RUN = """async ([code, contents, groups]) => {
    device.pushErrorScope("validation");
    const module = device.createShaderModule({code});
    const pipeline = device.createComputePipeline({layout: "auto", compute: {module}});
    const {STORAGE, COPY_SRC, COPY_DST, MAP_READ} = GPUBufferUsage;
    const entries = contents.map((bytes, binding) => {
        const usage = STORAGE | COPY_SRC | COPY_DST;
        const buffer = device.createBuffer({size: bytes.length, usage});
        device.queue.writeBuffer(buffer, 0, new Uint8Array(bytes));
        return {binding, resource: {buffer}};
    });
    const last = entries.at(-1).resource.buffer;
    const result = device.createBuffer({size: last.size, usage: MAP_READ | COPY_DST});
    const encoder = device.createCommandEncoder(), pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({layout: pipeline.getBindGroupLayout(0), entries}));
    pass.dispatchWorkgroups(...groups);
    pass.end();
    encoder.copyBufferToBuffer(last, 0, result, 0, last.size);
    device.queue.submit([encoder.finish()]);
    const error = await device.popErrorScope();
    if (error) throw new Error(error.message);
    await result.mapAsync(GPUMapMode.READ);
    return [...new Uint8Array(result.getMappedRange())];
}"""


class WebGpu:
    def __init__(self, page):
        self._page = page
        self.features, self.language_features = page.evaluate(_START)

    def errors(self, code):
        return self._page.evaluate(_ERRORS, code)

    def run(self, code, arrays, groups):
        """The last of `arrays`, which are bound in their order, after the dispatch."""
        contents = [list(array.tobytes()) for array in arrays]
        result = self._page.evaluate(_RUN, [code, contents, list(groups)])
        return np.frombuffer(bytes(result), arrays[-1].dtype)


@contextlib.contextmanager
def webgpu(path, folder):
    api = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
    (folder / "empty.html").write_text("")
    with api.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=path, args=list(FLAGS)).new_page()
        page.goto((folder / "empty.html").as_uri())
        yield WebGpu(page)
