// deno run run.js MODEL.gguf COUNT PROMPT [RECORDER.js TRACE]
//
// Prints llama.cpp's greedy tokens and their log probabilities as JSON, and can record it meanwhile.
import { Wllama } from "@wllama/wllama/esm/index.js";

const [model, count, prompt, recorder, trace] = Deno.args;

// wllama makes its worker from a blob, and that is where WebGPU is used. These scripts go first.
const first = ["delete globalThis.process;"]; // or Emscripten takes Deno for Node
if (recorder) first.push(Deno.readTextFileSync(recorder), `(${record})(${JSON.stringify(trace)});`);
const { createObjectURL } = URL;
URL.createObjectURL = (blob) => createObjectURL(new Blob([...first, blob], { type: blob.type }));

// Runs in the worker.
function record(path) {
  const writer = Deno.createSync(path).writable.getWriter();
  const recording = nxpuRecord((bytes) => writer.write(bytes));
  const channel = new BroadcastChannel("recording");
  channel.onmessage = async () => {
    await recording.stop();
    await writer.close();
    channel.postMessage("written");
  };
}

globalThis.document = { baseURI: import.meta.url };
const quiet = () => {};
const wasm = Deno.readFileSync(new URL(import.meta.resolve("@wllama/wllama/esm/wasm/wllama.wasm")));
const llama = new Wllama(
  { default: createObjectURL(new Blob([wasm], { type: "application/wasm" })) },
  { logger: { debug: quiet, log: quiet, warn: quiet, error: console.error }, cacheManager: {} },
);
llama.setCompat(null); // the build for older browsers would come from a CDN
await llama.loadModel([new Blob([Deno.readFileSync(model)])], {
  n_ctx: 256,
  n_parallel: 1,
  n_threads: 1,
  warmup: false,
});
const reply = await llama.createCompletion({
  prompt,
  max_tokens: Number(count),
  temperature: 0,
  n_probs: 1,
});
console.log(JSON.stringify(reply.choices[0].logprobs.content));

if (recorder) {
  const channel = new BroadcastChannel("recording");
  channel.postMessage("stop");
  await new Promise((written) => (channel.onmessage = written));
}
Deno.exit();
