"""The size and the cost of the exact form of each GGUF type, for one matrix-vector product.

python -m benchmarks.packed_weights [TYPE...]

The run time is a ratio to that of the same product with float32 weights.
"""

import sys
import time
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import nxpu
from benchmarks.measuring import cpu_seconds
from tests.support.block_formats import FORMATS

SIZE = 4096
KERNEL = f"""
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> w: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{
    var sum = 0.0;
    for (var k = 0u; k < {SIZE}; k++) {{ sum += weight(id.x * {SIZE} + k) * x[k]; }}
    y[id.x] = sum;
}}
"""


def measured(weight: str, stored: np.ndarray) -> tuple[float, int, float, float]:
    """The bits for each weight, the ops, and the seconds to compile and to run."""
    start, source = time.process_time(), nxpu.Source(KERNEL + weight)
    model = nxpu.compile(source, dispatch=[SIZE // 64], weights={"w": stored}, verify="none").model
    compiling = time.process_time() - start
    interpreter = Interpreter(model_content=model, num_threads=1)
    ops = sum(op["op_name"] != "RESHAPE" for op in interpreter._get_ops_details())
    interpreter.get_signature_runner()(x=np.ones(SIZE, np.float32))
    running = min(cpu_seconds(interpreter.invoke) for _ in range(5))
    return 8 * len(model) / SIZE**2, ops, compiling, running


def main() -> None:
    floats = np.random.default_rng(0).standard_normal(SIZE * SIZE, np.float32).view(np.uint32)
    plain = measured("fn weight(n: u32) -> f32 { return bitcast<f32>(w[n]); }", floats)[3]
    print("| Type | Bits in GGUF | Bits in the model | Ops | Compile | Run, to float32 |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[1:] or FORMATS:
        form: Any = FORMATS[name]
        place = f"n / {form.elements} * {form.size}, n % {form.elements}"
        weight = f"{form.source} fn weight(n: u32) -> f32 {{ return element({place}); }}"
        bits, ops, compiling, running = measured(weight, form.blocks(SIZE, SIZE))
        sizes = f"{8 * form.size / form.elements:.2f} | {bits:.2f}"
        print(f"| {name} | {sizes} | {ops} | {compiling:.1f} s | {running / plain:.1f} |")


if __name__ == "__main__":
    main()
