// Transformers.js, told to take its runtime and its models from this server.
import { env } from "./node_modules/@huggingface/transformers/dist/transformers.min.js";

env.allowRemoteModels = env.useBrowserCache = env.useWasmCache = false;
env.allowLocalModels = true;
env.localModelPath = "/models/";
const runtime = "/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
env.backends.onnx.wasm.wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };

export * from "./node_modules/@huggingface/transformers/dist/transformers.min.js";
