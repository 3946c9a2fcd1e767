// Records a program's use of WebGPU as a trace (docs/trace-format.md). No dependencies.
//
// Load it before the program makes its first buffer, in a page, a worker, Deno or Node:
//
//   const recording = nxpuRecord((bytes) => parts.push(bytes));
//   ...the program runs...
//   await recording.stop();
//
// The callback gets the file in pieces, in order, and may return a promise.
globalThis.nxpuRecord ??= function nxpuRecord(write, api = globalThis) {
  const BLOB_BYTES = 4 << 20;
  const COUNTS_BYTES = 12;
  const [MAP_READ, COPY_SRC, COPY_DST, INDIRECT] = [0x1, 0x4, 0x8, 0x100];
  const VIEW_KEYS = ["format", "dimension", "swizzle", "baseArrayLayer", "arrayLayerCount"];
  const SAMPLER_KEYS = ["addressModeU", "addressModeV", "addressModeW", "magFilter", "minFilter",
    "compare", "maxAnisotropy"];
  const LAYOUT_KEYS = ["offset", "bytesPerRow", "rowsPerImage"];
  const PROBE = "nxpu probe";
  // Of the calls that could change a buffer or a texture, those that cannot and are not watched.
  const HARMLESS = ["constructor", "pushDebugGroup", "popDebugGroup", "insertDebugMarker",
    "writeTimestamp"];

  const notes = new WeakMap(); // what is known about each WebGPU object
  const blobs = new Map(); // digest -> id
  const unfinished = new Set(); // promises that the program may be waiting for
  const probing = new Set(); // those of them that the recorder made
  const restore = [];
  const followed = new Set(); // "type.name" of each method that is watched
  const text = new TextEncoder();
  let nextId = 0;
  let written = Promise.resolve();
  let backlog = 0;
  let missed = false;

  // Hashing is asynchronous, so all output goes through one chain that keeps it in order.
  function later(job) {
    backlog++;
    written = written.then(job).finally(() => backlog--);
  }
  const line = (event) => write(text.encode(JSON.stringify(event) + "\n"));
  const emit = (event) => later(() => line(event));

  async function store(bytes) {
    const digest = new Uint32Array(await crypto.subtle.digest("SHA-256", bytes)).join();
    if (!blobs.has(digest)) {
      blobs.set(digest, blobs.size);
      await line({ op: "blob", id: blobs.get(digest), size: bytes.length });
      await write(bytes);
      await write(text.encode("\n"));
    }
    return blobs.get(digest);
  }

  // Copies `bytes` now, as the program may change them as soon as its call returns. The list
  // that it returns has their blobs by the time that the next event is written.
  function blobsOf(bytes) {
    const [parts, data] = [[], []];
    for (let start = 0; start < bytes.length; start += BLOB_BYTES) {
      parts.push(bytes.slice(start, start + BLOB_BYTES));
    }
    later(async () => {
      while (parts.length) data.push(await store(parts.shift()));
    });
    return data;
  }
  const transfer = (event, bytes) => emit({ ...event, data: blobsOf(bytes) });

  // `start` and `length` count the elements of a typed array, and otherwise bytes.
  function bytesOf(data, start = 0, length) {
    const unit = data.BYTES_PER_ELEMENT ?? 1;
    const all = ArrayBuffer.isView(data)
      ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
      : new Uint8Array(data);
    return all.subarray(start * unit, length === undefined ? undefined : (start + length) * unit);
  }

  const pick = (object, keys) => Object.fromEntries(keys.map((key) => [key, object?.[key]]));
  function list(given) {
    if (given.next) throw new TypeError("a list given as an iterator, which WebGPU has used up");
    return [...given];
  }
  const triple = (given, keys, missing) =>
    [0, 1, 2].map((i) => (given?.[Symbol.iterator] ? list(given)[i] : given?.[keys[i]]) ?? missing);
  const extent = (size) => triple(size, ["width", "height", "depthOrArrayLayers"], 1);

  // The note on an object. One that was made before recording began spoils the trace.
  function noteOn(object) {
    if (!notes.has(object)) throw new ReferenceError("an object from before the recording began");
    return notes.get(object);
  }

  function place(buffer, offset = 0) {
    const note = noteOn(buffer);
    if (note.id === undefined) {
      note.id = nextId++; // announced at first use, as labels are often set after creation
      emit({ op: "buffer", id: note.id, size: buffer.size, label: buffer.label ?? "" });
    }
    return { buffer: note.id, offset };
  }

  function textureId(texture) {
    const note = notes.get(texture) ?? { what: "a canvas, or a texture from before the recording" };
    if (note.id === undefined) {
      const [id, size] = [nextId++, extent(texture)];
      const kind = pick(texture, ["label", "format", "dimension", "mipLevelCount", "sampleCount"]);
      emit({ op: "texture", id, size, ...kind });
      if (note.what) emit({ op: "texels", from: note, to: { texture: id }, size });
      notes.set(texture, { id });
    }
    return notes.get(texture).id;
  }

  function replace(type, name, wrap) {
    const prototype = api[type]?.prototype;
    const original = prototype?.[name];
    if (!original) return;
    followed.add(`${type}.${name}`);
    prototype[name] = wrap(original);
    restore.push(() => (prototype[name] = original));
  }

  // A fault of the recorder must not reach the program: it goes into the trace.
  function guarded(hook) {
    try {
      hook();
    } catch (error) {
      if (!missed) emit({ op: "missed", what: error.message });
      missed = true;
    }
  }

  // Calls hook(object, result, ...arguments) after each call that returns.
  function watch(type, name, hook) {
    replace(type, name, (original) => function (...args) {
      const result = original.apply(this, args);
      guarded(() => hook(this, result, ...args));
      return result;
    });
  }

  function track(promise, hook = () => {}) {
    const settled = promise
      .then((value) => guarded(() => hook(value)), () => {})
      .then(() => unfinished.delete(settled));
    unfinished.add(settled);
    return settled;
  }

  // The recorder waits for this itself before it stops.
  function awaited(promise, hook) {
    const settled = track(promise, hook).then(() => probing.delete(settled));
    probing.add(settled);
  }

  // A call that the device refuses does nothing, so a trace that has it would be untrue.
  function validated(name) {
    replace("GPUQueue", name, (original) => function (...args) {
      const device = notes.get(this);
      device?.pushErrorScope("validation");
      try {
        return original.apply(this, args);
      } finally {
        if (device) {
          awaited(device.popErrorScope(), (error) => {
            if (error) throw new Error(`a call of ${name} that WebGPU refused: ${error.message}`);
          });
        }
      }
    });
  }
  ["submit", "writeBuffer", "writeTexture"].forEach(validated);

  replace("GPUDevice", "createBuffer", (original) => function (descriptor) {
    const { label, size, usage, mappedAtCreation } = descriptor;
    const readable = usage & INDIRECT ? usage | COPY_SRC : usage; // for the probe below
    const buffer = original.call(this, { label, size, usage: readable, mappedAtCreation });
    notes.set(buffer, { mapped: [], isNew: mappedAtCreation });
    notes.set(this.queue, this);
    return buffer;
  });
  watch("GPUDevice", "createTexture", (device, texture) => {
    notes.set(texture, {});
    notes.set(device.queue, device);
  });
  watch("GPUTexture", "createView", (texture, view, descriptor) => {
    notes.set(view, { texture: textureId(texture), view: pick(descriptor, VIEW_KEYS) });
  });
  watch("GPUDevice", "createSampler", (_, sampler, descriptor) => {
    notes.set(sampler, { resource: "sampler", sampler: pick(descriptor, SAMPLER_KEYS) });
  });
  watch("GPUDevice", "createShaderModule", (_, module, { label = "", code }) => {
    notes.set(module, nextId++);
    emit({ op: "shader", id: notes.get(module), label, code });
  });
  watch("GPUDevice", "createBindGroupLayout", (_, layout, { entries }) => {
    const dynamic = list(entries).filter((entry) => entry.buffer?.hasDynamicOffset);
    notes.set(layout, dynamic.map((entry) => entry.binding).sort((a, b) => a - b));
  });
  watch("GPUDevice", "createPipelineLayout", (_, layout, { bindGroupLayouts }) => {
    notes.set(layout, list(bindGroupLayouts).map((each) => notes.get(each)));
  });

  function resourceOf(given) {
    if (given.createView) return { texture: textureId(given) };
    const range = given instanceof api.GPUBuffer ? { buffer: given } : given;
    if (!range.buffer) return notes.get(given) ?? { resource: "external texture" };
    const { buffer, offset = 0, size = buffer.size - offset } = range;
    return { ...place(buffer, offset), size };
  }
  watch("GPUDevice", "createBindGroup", (_, group, { layout, entries }) => {
    const bindings = list(entries).map(({ binding, resource }) => ({ binding, ...resourceOf(resource) }));
    notes.set(group, { bindings, dynamic: notes.get(layout) ?? [] });
  });

  const describe = {
    Compute: ({ compute: { module, entryPoint = null, constants = {} } }) => ({
      shader: noteOn(module),
      entry: entryPoint,
      constants: Object.fromEntries(Object.entries(constants).map(([k, v]) => [k, Number(v)])),
    }),
    Render: ({ vertex, fragment }) => ({
      shaders: [vertex, fragment].filter(Boolean).map((stage) => noteOn(stage.module)),
    }),
  };
  for (const kind of ["Compute", "Render"]) {
    // `dynamic` has the dynamic bindings of each group. An automatic layout has none.
    const noteOf = (given) => ({ stages: describe[kind](given), dynamic: notes.get(given.layout) });
    watch("GPUDevice", `create${kind}Pipeline`, (_, pipeline, descriptor) => {
      notes.set(pipeline, noteOf(descriptor));
    });
    watch("GPUDevice", `create${kind}PipelineAsync`, (_, promise, descriptor) => {
      const note = noteOf(descriptor);
      track(promise, (pipeline) => notes.set(pipeline, note));
    });
    watch(`GPU${kind}Pipeline`, "getBindGroupLayout", (pipeline, layout, index) => {
      notes.set(layout, noteOn(pipeline).dynamic?.[index]);
    });
  }

  watch("GPU", "requestAdapter", (_, promise) => track(promise));
  watch("GPUAdapter", "requestDevice", (_, promise) => track(promise));
  watch("GPUBuffer", "mapAsync", (_, promise) => track(promise));
  watch("GPUQueue", "onSubmittedWorkDone", (_, promise) => track(promise));
  watch("GPUBuffer", "getMappedRange", (buffer, range, offset = 0) => {
    const note = noteOn(buffer);
    if (buffer.usage & MAP_READ && !note.isNew) {
      const probe = buffer.label === PROBE;
      transfer({ op: "read", ...place(buffer, offset), probe }, new Uint8Array(range));
    } else {
      note.mapped.push({ offset, range });
    }
  });
  replace("GPUBuffer", "unmap", (original) => function () {
    guarded(() => {
      for (const { offset, range } of noteOn(this).mapped.splice(0)) {
        transfer({ op: "write", ...place(this, offset) }, new Uint8Array(range));
      }
      noteOn(this).isNew = false;
    });
    return original.call(this);
  });
  watch("GPUQueue", "writeBuffer", (_, __, buffer, offset, ...data) => {
    transfer({ op: "write", ...place(buffer, offset) }, bytesOf(...data));
  });

  // One end of a copy of texels.
  function texelEnd(given) {
    if (!given.texture) return { ...pick(given, LAYOUT_KEYS), buffer: place(given.buffer).buffer };
    const origin = triple(given.origin, ["x", "y", "z"], 0);
    return { texture: textureId(given.texture), origin };
  }
  watch("GPUQueue", "writeTexture", (_, __, target, data, layout, size) => {
    const from = { ...pick(layout, LAYOUT_KEYS), data: blobsOf(bytesOf(data)) };
    emit({ op: "texels", from, to: texelEnd(target), size: extent(size) });
  });
  watch("GPUQueue", "copyExternalImageToTexture", (_, __, ___, target, size) => {
    const from = { what: "a copy from an image, a canvas or a video" };
    emit({ op: "texels", from, to: texelEnd(target), size: extent(size) });
  });

  watch("GPUDevice", "createCommandEncoder", (device, encoder) => {
    notes.set(encoder, { device, events: [], probes: [] });
  });
  const encode = (encoder, event) => noteOn(encoder).events.push(event);
  watch("GPUCommandEncoder", "copyBufferToBuffer", (encoder, _, ...args) => {
    const short = typeof args[1] === "object"; // (source, destination, size)
    const [source, from, target, to, size = source.size - from] = short
      ? [args[0], 0, args[1], 0, args[2]]
      : args;
    encode(encoder, { op: "copy", from: place(source, from), to: place(target, to), size });
  });
  watch("GPUCommandEncoder", "clearBuffer", (encoder, _, buffer, offset = 0, size) => {
    encode(encoder, { op: "clear", ...place(buffer, offset), size: size ?? buffer.size - offset });
  });
  for (const name of ["copyBufferToTexture", "copyTextureToBuffer", "copyTextureToTexture"]) {
    watch("GPUCommandEncoder", name, (encoder, _, source, target, size) => {
      const [from, to] = [source, target].map(texelEnd);
      encode(encoder, { op: "texels", from, to, size: extent(size) });
    });
  }
  watch("GPUCommandEncoder", "resolveQuerySet", (encoder, _, __, ___, count, buffer, offset) => {
    encode(encoder, { op: "opaque", ...place(buffer, offset), size: 8 * count, what: "a query" });
  });
  for (const type of ["GPUCommandEncoder", "GPURenderBundleEncoder"]) {
    watch(type, "finish", (encoder, commands) => notes.set(commands, noteOn(encoder)));
  }
  replace("GPUQueue", "submit", (original) => function (commandBuffers) {
    const all = [...commandBuffers];
    original.call(this, all);
    guarded(() => {
      const recordings = all.map(noteOn);
      for (const { events } of recordings) events.forEach(emit);
      emit({ op: "submit" });
      for (const probe of recordings.flatMap((recording) => recording.probes)) {
        awaited(probe.mapAsync(MAP_READ), () => {
          probe.getMappedRange();
          probe.destroy();
        });
      }
    });
  });

  function passBegun(encoder, pass) {
    notes.set(pass, { encoder, pipelines: [], groups: [], everBound: [], indirect: [] });
  }
  watch("GPUCommandEncoder", "beginComputePass", passBegun);
  watch("GPUCommandEncoder", "beginRenderPass", (encoder, pass, descriptor) => {
    passBegun(encoder, pass);
    const attachments = [...list(descriptor.colorAttachments), descriptor.depthStencilAttachment];
    const views = attachments.flatMap((each) => [each?.view, each?.resolveTarget]).filter(Boolean);
    noteOn(pass).targets = views.flatMap((view) => resourceOf(view).texture ?? []);
  });
  watch("GPUDevice", "createRenderBundleEncoder", passBegun);
  for (const type of ["GPUComputePassEncoder", "GPURenderPassEncoder", "GPURenderBundleEncoder"]) {
    watch(type, "setPipeline", (pass, _, pipeline) => {
      noteOn(pass).pipelines.push(noteOn(pipeline).stages);
    });
    watch(type, "setBindGroup", (pass, _, index, group, given = [], start = 0, length) => {
      const { bindings, dynamic } = group ? noteOn(group) : { bindings: [], dynamic: [] };
      const offsets = list(given).slice(start).slice(0, length);
      if (offsets.length !== dynamic.length) {
        throw new RangeError("dynamic offsets that do not fit the layout of their bind group");
      }
      const bound = bindings.map((binding) => {
        const rank = dynamic.indexOf(binding.binding);
        const moved = rank < 0 ? {} : { offset: binding.offset + offsets[rank] };
        return { ...binding, ...moved, group: index };
      });
      noteOn(pass).groups[index] = bound;
      noteOn(pass).everBound.push(...bound);
    });
  }

  for (const name of ["setImmediates", "setImmediateData"]) {
    watch("GPUComputePassEncoder", name, (pass, _, start, ...data) => {
      const [old, part] = [noteOn(pass).immediateBytes ?? [], bytesOf(...data)];
      const bytes = new Uint8Array(Math.max(old.length, start + part.length));
      bytes.set(old);
      bytes.set(part, start);
      noteOn(pass).immediateBytes = bytes;
    });
  }

  function dispatch(pass, counts) {
    const { encoder, pipelines, groups, immediateBytes } = noteOn(pass);
    const given = { bindings: groups.flat(), immediates: immediateBytes && blobsOf(immediateBytes) };
    encode(encoder, { op: "dispatch", ...pipelines.at(-1), ...given, ...counts });
  }
  watch("GPUComputePassEncoder", "dispatchWorkgroups", (pass, _, x, y = 1, z = 1) => {
    dispatch(pass, { workgroups: [x, y, z].map(Math.trunc) });
  });
  watch("GPUComputePassEncoder", "dispatchWorkgroupsIndirect", (pass, _, buffer, offset) => {
    noteOn(pass).indirect.push({ buffer, offset });
    dispatch(pass, { indirect: place(buffer, offset) });
  });
  // Copies the counts of indirect dispatches aside, to be read after the submission.
  watch("GPUComputePassEncoder", "end", (pass) => {
    const { encoder, indirect } = noteOn(pass);
    const { device, probes } = noteOn(encoder);
    for (const { buffer, offset } of indirect) {
      const usage = MAP_READ | COPY_DST;
      probes.push(device.createBuffer({ label: PROBE, size: COUNTS_BYTES, usage }));
      encoder.copyBufferToBuffer(buffer, offset, probes.at(-1), 0, COUNTS_BYTES);
    }
  });
  watch("GPURenderPassEncoder", "executeBundles", (pass, _, bundles) => {
    for (const bundle of list(bundles)) {
      noteOn(pass).pipelines.push(...noteOn(bundle).pipelines);
      noteOn(pass).everBound.push(...noteOn(bundle).everBound);
    }
  });
  watch("GPURenderPassEncoder", "end", (pass) => {
    const { encoder, pipelines, everBound, targets } = noteOn(pass);
    const shaders = [...new Set(pipelines.flatMap((pipeline) => pipeline.shaders))];
    encode(encoder, { op: "render", shaders, bindings: everBound, targets });
  });

  // A call that WebGPU has gained since this was written must not go unseen.
  for (const type of ["GPUQueue", "GPUCommandEncoder", "GPUComputePassEncoder"]) {
    const members = Object.getOwnPropertyDescriptors(api[type]?.prototype ?? {});
    for (const [name, { value }] of Object.entries(members)) {
      const isKnown = followed.has(`${type}.${name}`) || HARMLESS.includes(name);
      if (typeof value === "function" && !isKnown) {
        watch(type, name, () => {
          throw new TypeError(`a call of ${type}.${name}`);
        });
      }
    }
  }

  emit({ format: "nxpu-trace", version: 2 });
  return {
    // True while the program waits for the GPU, or part of the trace is still unwritten.
    get busy() {
      return unfinished.size > 0 || backlog > 0;
    },
    // Puts WebGPU back as it was, and finishes the trace.
    async stop() {
      await Promise.all(probing);
      for (const undo of restore.splice(0).reverse()) undo();
      emit({ op: "end" });
      await written;
    },
  };
};
