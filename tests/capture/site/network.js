// y = relu(w x + b), through the corners of the API that the recorder must follow.
globalThis.network = (async () => {
  const [inputs, outputs] = [8, 5];
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  const { STORAGE, UNIFORM, INDIRECT, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const buffer = (label, size, usage, mappedAtCreation) =>
    Object.assign(device.createBuffer({ size, usage, mappedAtCreation }), { label });
  const module = device.createShaderModule({
    label: "dense",
    code: `
      struct Sizes { inputs: u32, outputs: u32 }
      override floor: f32 = -1.0;
      @group(0) @binding(0) var<uniform> sizes: Sizes;
      @group(0) @binding(1) var<storage, read> x: array<f32>;
      @group(0) @binding(2) var<storage, read> w: array<f32>;
      @group(0) @binding(3) var<storage, read_write> y: array<f32>;
      @compute @workgroup_size(4) fn main(@builtin(global_invocation_id) id: vec3u) {
        if (id.x >= sizes.outputs) { return; }
        var sum = y[id.x];
        for (var k = 0u; k < sizes.inputs; k++) { sum += w[id.x * sizes.inputs + k] * x[k]; }
        y[id.x] = max(sum, floor);
      }`,
  });
  const layout = device.createBindGroupLayout({
    entries: ["uniform", "read-only-storage", "read-only-storage", "storage"].map((type, binding) => (
      { binding, visibility: GPUShaderStage.COMPUTE, buffer: { type, hasDynamicOffset: !binding } }
    )),
  });
  const pipeline = await device.createComputePipelineAsync({
    layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
    compute: { module, constants: { floor: 0 } },
  });

  const w = buffer("w", 4 * inputs * outputs, STORAGE, true);
  new Float32Array(w.getMappedRange()).forEach((_, i, all) => (all[i] = Math.sin(i * i)));
  w.unmap();
  const bias = buffer("bias", 4 * outputs, COPY_SRC | COPY_DST);
  device.queue.writeBuffer(bias, 0, new Float32Array([9, 9, 0.5, 1, 1.5, 2, 2.5, 9]), 2, outputs);
  const sizes = buffer("sizes", 512, UNIFORM | COPY_DST);
  device.queue.writeBuffer(sizes, 256, new Uint32Array([inputs, outputs]).buffer);
  const counts = buffer("counts", 12, INDIRECT | COPY_DST);
  device.queue.writeBuffer(counts, 0, new Uint32Array([2, 1, 1]));
  const x = buffer("x", 4 * inputs, STORAGE | COPY_DST);
  const y = buffer("y", 4 * outputs, STORAGE | COPY_SRC | COPY_DST);
  const staging = buffer("", 4 * outputs, MAP_READ | COPY_DST);
  const ranges = [{ buffer: sizes, size: 8 }, { buffer: x }, { buffer: w }, { buffer: y }];
  const group = device.createBindGroup({
    layout: pipeline.getBindGroupLayout(0),
    entries: ranges.map((resource, binding) => ({ binding, resource })),
  });

  async function run(values) {
    const data = new Float32Array(values);
    device.queue.writeBuffer(x, 0, data);
    data.fill(NaN); // the recorder must have its own copy by now
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(bias, 0, y, 0, y.size);
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group, [256]);
    pass.dispatchWorkgroupsIndirect(counts, 0);
    pass.end();
    encoder.copyBufferToBuffer(y, 0, staging, 0, y.size);
    device.queue.submit([encoder.finish()]);
    await staging.mapAsync(GPUMapMode.READ);
    const result = [...new Float32Array(staging.getMappedRange())];
    staging.unmap();
    return result;
  }
  for (const phase of [1, 2]) await run(Array.from({ length: inputs }, (_, i) => Math.cos(phase * i)));
  return run;
})();
