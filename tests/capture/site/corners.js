// Each function makes a trace of its own, and gives its bytes.
async function traced(program, before = () => {}) {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  const [parts, early] = [[], before(device)];
  const recording = nxpuRecord((bytes) => parts.push(...bytes));
  await program(device, early);
  await recording.stop();
  return parts;
}

const image = (device) => device.createTexture({
  label: "image", size: [2, 2], format: "r32float",
  usage: GPUTextureUsage.TEXTURE_BINDING | GPUTextureUsage.COPY_DST,
});
const hasImmediates = "setImmediates" in GPUComputePassEncoder.prototype;

// y = gain * image, twice. The gain is 3, and an immediate if the browser has those.
async function scale(device, early) {
  const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const code = `${hasImmediates ? "var<immediate> gain: f32;" : "const gain = 3.0;"}
    @group(0) @binding(0) var image: texture_2d<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(2, 2) fn main(@builtin(global_invocation_id) id: vec3u) {
      y[2 * id.y + id.x] = gain * textureLoad(image, id.xy, 0).x;
    }`;
  const module = device.createShaderModule({ code });
  const pipeline = device.createComputePipeline({ layout: "auto", compute: { module } });
  const texture = early ?? image(device);
  const y = device.createBuffer({ label: "y", size: 16, usage: STORAGE | COPY_SRC });
  const staging = device.createBuffer({ size: 16, usage: MAP_READ | COPY_DST });
  const entries = [texture.createView(), { buffer: y }].map((resource, binding) => ({ binding, resource }));
  const group = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
  for (const run of [1, 2]) {
    const rows = new Float32Array([run, 2, NaN, 3, 4]);
    if (!early) device.queue.writeTexture({ texture }, rows, { bytesPerRow: 12 }, [2, 2]);
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    if (hasImmediates) pass.setImmediates(0, new Float32Array([9, 3]), 1);
    pass.dispatchWorkgroups(1);
    pass.end();
    encoder.copyBufferToBuffer(y, staging);
    device.queue.submit([encoder.finish()]);
    await staging.mapAsync(GPUMapMode.READ);
    staging.getMappedRange();
    staging.unmap();
  }
}

globalThis.corners = {
  texture: () => traced(scale),
  early: () => traced(scale, image),
  refused: () => traced((device) => {
    const buffer = device.createBuffer({ size: 4, usage: GPUBufferUsage.STORAGE });
    device.queue.writeBuffer(buffer, 0, new Float32Array(1));
  }),
  iterator: () => traced((device) => device.createBindGroupLayout({ entries: [].values() })),
  unknown: () => traced((device) => device.queue.fill(), () => (GPUQueue.prototype.fill = () => {})),
};
