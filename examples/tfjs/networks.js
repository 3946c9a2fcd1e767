// Two networks with seeded random weights. Every kernel and WebGPU call is TensorFlow.js's own.
// ?network=cnn|transformer chooses one, and ?seed=N the inputs.
"use strict";

let seeds = 0;
const random = (shape, spread = 1, mean = 0) =>
  tf.randomNormal(shape, mean, spread, "float32", ++seeds);

function cnn() {
  const { layers } = tf;
  const model = tf.sequential({
    layers: [
      layers.conv2d({ inputShape: [32, 32, 3], filters: 16, kernelSize: 3, padding: "same" }),
      layers.batchNormalization(),
      layers.reLU(),
      layers.maxPooling2d({ poolSize: 2 }),
      layers.depthwiseConv2d({ kernelSize: 3, padding: "same", activation: "relu6" }),
      layers.conv2d({ filters: 32, kernelSize: 1, activation: "relu" }),
      layers.conv2d({ filters: 32, kernelSize: 3, strides: 2, padding: "same", activation: "relu" }),
      layers.averagePooling2d({ poolSize: 2 }),
      layers.flatten(),
      layers.dense({ units: 64, activation: "relu" }),
      layers.dense({ units: 10, activation: "softmax" }),
    ],
  });
  const isScale = ({ name }) => /gamma|variance/.test(name);
  model.setWeights(model.weights.map((w) => random(w.shape, 0.1, isScale(w) ? 1 : 0)));
  return { shape: [1, 32, 32, 3], run: (image) => model.predict(image) };
}

function transformer() {
  const [length, width, heads] = [24, 64, 4];
  function dense(inputs, outputs) {
    const [weight, bias] = [random([inputs, outputs], inputs ** -0.5), random([outputs], 0.1)];
    return (x) => x.matMul(weight).add(bias);
  }
  function layerNorm() {
    const [gain, bias] = [random([width], 0.1, 1), random([width], 0.1)];
    return (x) => {
      const { mean, variance } = tf.moments(x, -1, true);
      return x.sub(mean).mul(variance.add(1e-5).rsqrt()).mul(gain).add(bias);
    };
  }
  const gelu = (x) => x.mul(0.5).mul(x.div(Math.SQRT2).erf().add(1));
  const split = (x) => x.reshape([length, heads, width / heads]).transpose([1, 0, 2]);
  const [query, key, value, mix] = [0, 1, 2, 3].map(() => dense(width, width));
  const [up, down] = [dense(width, 4 * width), dense(4 * width, width)];
  const [first, second] = [layerNorm(), layerNorm()];

  function run(x) {
    const normed = first(x);
    const [q, k, v] = [query, key, value].map((project) => split(project(normed)));
    const shares = q.matMul(k, false, true).mul((width / heads) ** -0.5).softmax();
    const attended = x.add(mix(shares.matMul(v).transpose([1, 0, 2]).reshape([length, width])));
    return attended.add(down(gelu(up(second(attended)))));
  }
  return { shape: [length, width], run };
}

globalThis.results = (async () => {
  const query = new URLSearchParams(location.search);
  if (!(await tf.setBackend("webgpu"))) throw new Error("this browser has no WebGPU");
  const network = { cnn, transformer }[query.get("network")]();
  seeds = 1000 * Number(query.get("seed") ?? 1);
  const results = [];
  for (let run = 0; run < 3; run++) {
    const input = random(network.shape);
    const values = Array.from(await input.data());
    const output = tf.tidy(() => network.run(input));
    results.push({ input: values, output: Array.from(await output.data()) });
    tf.dispose([input, output]);
  }
  document.getElementById("results").textContent = results.map((r) => r.output).join("\n");
  return results;
})();
