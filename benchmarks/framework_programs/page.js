// Runs a network of networks.py on ?framework=NAME. ?folder=PATH has network.json and network.onnx.
const query = new URLSearchParams(location.search);
const folder = query.get("folder");
const network = await (await fetch(`${folder}/network.json`)).json();

// The network as a function, from a table of layers: (inputs, weights, options) => tensor.
function composed(layers, tensor, share = (x) => x) {
  const weights = network.layers.map((layer) => layer.weights.map((w) => tensor(w, layer)));
  return (input) => {
    const values = [input];
    network.layers.forEach((layer, n) => {
      const inputs = layer.inputs.map((at) => share(values[at]));
      values.push(layers[layer.op](inputs, weights[n].map(share), layer));
    });
    return values.at(-1);
  };
}

async function onnxRuntime(build) {
  const ort = await import(`./node_modules/onnxruntime-web/dist/${build}`);
  const options = { executionProviders: ["webgpu"] };
  const session = await ort.InferenceSession.create(`${folder}/network.onnx`, options);
  return ({ shape, values }) => session.run({ x: new ort.Tensor("float32", values, shape) });
}

async function jaxJs() {
  const jax = await import("./node_modules/@jax-js/jax/dist/index.js");
  const { numpy: np, nn, lax } = jax;
  if (!(await jax.init("webgpu")).includes("webgpu")) throw new Error("no WebGPU");
  jax.defaultDevice("webgpu");
  const planes = (x) => x.reshape([1, -1, 1, 1]);
  const pool = (x, reduce, { size, stride }) =>
    lax.reduceWindow(x, reduce, [size, size], [stride, stride]);
  const layers = {
    conv([x], [filter, bias], { stride, pad, dilation, groups }) {
      const options = { rhsDilation: [dilation, dilation], featureGroupCount: groups };
      const margins = [[pad, pad], [pad, pad]];
      return lax.convGeneralDilated(x, filter, [stride, stride], margins, options).add(planes(bias));
    },
    max_pool([x], _, options) {
      const margin = [options.pad, options.pad];
      if (!options.pad) return pool(x, np.max, options);
      // It pads only with zeros, so a mask puts minus infinity there.
      const margins = [[0, 0], [0, 0], margin, margin];
      const inside = np.pad(np.ones(x.shape), margins).greater(0);
      return pool(np.where(inside, np.pad(x, margins), -Infinity), np.max, options);
    },
    average_pool: ([x], _, options) => pool(x, np.sum, options).div(options.size ** 2),
    dense: ([x], [matrix, bias]) => np.matmul(x, matrix).add(bias),
    batch_norm(inputs, weights) {
      const [gain, bias, mean, variance] = weights.map(planes);
      return inputs[0].sub(mean).div(np.sqrt(variance.add(1e-5))).mul(gain).add(bias);
    },
    layer_norm: ([x], [gain, bias]) => nn.standardize(x, -1, { epsilon: 1e-5 }).mul(gain).add(bias),
    attention(inputs, _, { heads }) {
      const [q, k, v] = inputs.map((x) => x.reshape([1, network.shape[1], heads, -1]));
      return nn.dotProductAttention(q, k, v).reshape(network.shape);
    },
    concat: (parts) => np.concatenate(parts, 1),
    upsample: ([x]) => np.repeat(np.repeat(x, 2, 2), 2, 3),
    mean: ([x]) => x.mean([2, 3]),
    flatten: ([x]) => x.reshape([1, -1]),
    gate: ([x, gate]) => x.mul(planes(gate)),
    add: ([x, y]) => x.add(y),
  };
  for (const op of ["relu", "relu6", "sigmoid", "silu", "gelu", "softmax"]) {
    layers[op] = ([x]) => nn[op](x);
  }
  const tensor = ({ shape, values }) => np.array(Float32Array.from(values), { shape });
  const run = jax.jit(composed(layers, tensor, (x) => x.ref));
  return (input) => run(tensor(input)).data();
}

const script = (src) =>
  new Promise((onload, onerror) =>
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror })));

// Its images are NHWC, and so is its input.
async function tensorFlowJs() {
  await script("node_modules/@tensorflow/tfjs/dist/tf.min.js");
  await script("node_modules/@tensorflow/tfjs-backend-webgpu/dist/tf-backend-webgpu.min.js");
  if (!(await tf.setBackend("webgpu"))) throw new Error("no WebGPU");
  const [, length, width] = network.shape;
  // A number is uploaded on every run, which makes it an input. A tensor that is kept is a weight.
  const numbers = new Map();
  const number = (x) => numbers.get(x) ?? numbers.set(x, tf.keep(tf.scalar(x))).get(x);
  const layers = {
    conv([x], [filter, bias], { stride, pad, dilation, groups }) {
      const convolve = groups > 1 ? tf.fused.depthwiseConv2d : tf.fused.conv2d;
      return convolve({ x, filter, bias, pad, strides: stride, dilations: dilation });
    },
    max_pool: ([x], _, { size, stride, pad }) => tf.maxPool(x, size, stride, pad),
    average_pool: ([x], _, { size, stride }) => tf.avgPool(x, size, stride, "valid"),
    dense: ([x], [matrix, bias]) => x.matMul(matrix).add(bias),
    batch_norm: ([x], [gain, bias, mean, variance]) => tf.batchNorm(x, mean, variance, bias, gain, 1e-5),
    layer_norm([x], [gain, bias]) {
      const { mean, variance } = tf.moments(x, -1, true);
      return x.sub(mean).mul(variance.add(number(1e-5)).rsqrt()).mul(gain).add(bias);
    },
    attention(inputs, _, { heads }) {
      const [q, k, v] = inputs.map((x) => x.reshape([length, heads, -1]).transpose([1, 0, 2]));
      const shares = q.matMul(k, false, true).mul(number((width / heads) ** -0.5)).softmax();
      return shares.matMul(v).transpose([1, 0, 2]).reshape(network.shape);
    },
    gelu([x]) {
      const inner = x.add(x.pow(number(3)).mul(number(0.044715))).mul(number(Math.sqrt(2 / Math.PI)));
      return x.mul(inner.tanh().add(number(1)).mul(number(0.5)));
    },
    concat: (parts) => tf.concat(parts, 3),
    upsample: ([x]) => tf.image.resizeNearestNeighbor(x, [2 * x.shape[1], 2 * x.shape[2]]),
    mean: ([x]) => x.mean([1, 2]),
    flatten: ([x]) => x.transpose([0, 3, 1, 2]).reshape([1, -1]),
    gate: ([x, gate]) => x.mul(gate),
    add: ([x, y]) => x.add(y),
    silu: ([x]) => x.mul(x.sigmoid()),
  };
  for (const op of ["relu", "relu6", "sigmoid", "softmax"]) layers[op] = ([x]) => tf[op](x);
  function tensor({ shape, values }, { groups }) {
    if (shape.length < 4) return tf.tensor(values, shape);
    const order = groups > 1 ? [2, 3, 0, 1] : [2, 3, 1, 0];
    const stored = tf.buffer(shape, "float32", Float32Array.from(values));
    const moved = tf.buffer(order.map((axis) => shape[axis]));
    stored.values.forEach((value, n) => {
      const at = stored.indexToLoc(n);
      moved.set(value, ...order.map((axis) => at[axis]));
    });
    return moved.toTensor();
  }
  const run = composed(layers, tensor);
  return async ({ shape, values }) => {
    const input = tf.tensor(values, shape.length < 4 ? shape : [0, 2, 3, 1].map((n) => shape[n]));
    const output = tf.tidy(() => run(input));
    await output.data();
    tf.dispose([input, output]);
  };
}

const run = await {
  "onnxruntime": () => onnxRuntime("ort.webgpu.min.mjs"),
  "onnxruntime-jsep": () => onnxRuntime("ort.min.mjs"),
  "jax-js": jaxJs,
  "tfjs": tensorFlowJs,
}[query.get("framework")]();
for (const input of network.runs) await run(input);
