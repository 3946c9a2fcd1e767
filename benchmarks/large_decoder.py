"""Compiles Llama-shaped decoders with random Q4_0 weights, verified, as `--precision int8-weights`.

python -m benchmarks.large_decoder [135M] [1B]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks.commands import inline_table, with_nxpu
from benchmarks.measuring import cost

KERNELS = Path(__file__).with_name("kernels") / "decoder.wgsl"
DEPTH, CONTEXT = 64, 1024


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    kv_heads: int
    words: int


MODELS = {"135M": Sizes(30, 576, 1536, 3, 49152), "1B": Sizes(16, 2048, 8192, 8, 128256)}
"""Those of SmolLM2-135M and of Llama 3.2 1B. Both tie their embeddings."""


class Decoder:
    def __init__(self, sizes: Sizes) -> None:
        self.steps: list[str] = []
        self.weights: dict[str, np.ndarray] = {}
        self.caches: list[str] = []
        self.sizes, self.random = sizes, np.random.default_rng(0)
        table = self.matrix(sizes.words, sizes.width)
        self.each("embed", sizes.width, {"width": sizes.width}, token="token", matrix=table, y="x")
        for _ in range(sizes.layers):
            self.attention()
            self.feed_forward()
        self.norm()
        self.project("n", sizes.width, "logits", sizes.words, table)

    def attention(self) -> None:
        width, kv_heads, position = self.sizes.width, self.sizes.kv_heads, {"position": "position"}
        self.norm()
        for name, heads in ("q", width // DEPTH), ("k", kv_heads), ("v", kv_heads):
            self.project("n", width, name, heads * DEPTH)
            if name != "v":
                self.step("rotate", [heads], position, y=name)
            if name != "q":
                self.caches.append(f"cache{len(self.caches)}")
                params = {"width": heads * DEPTH, **position}
                self.step("append", [heads], params, x=name, y=self.caches[-1])
        keys, values = self.caches[-2:]
        params = {"heads": width // DEPTH, "kv_heads": kv_heads, **position}
        self.step("attend", [width // DEPTH], params, x="q", keys=keys, values=values, y="a")
        self.project("a", width, "o", width)
        self.each("add", width, {}, x="o", y="x")

    def feed_forward(self) -> None:
        width, hidden = self.sizes.width, self.sizes.hidden
        self.norm()
        self.project("n", width, "g", hidden)
        self.project("n", width, "u", hidden)
        self.each("gate", hidden, {}, x="u", y="g")
        self.project("g", hidden, "o", width)
        self.each("add", width, {}, x="o", y="x")

    def norm(self) -> None:
        gain = self.weight(self.random.normal(1, 0.1, self.sizes.width).astype(np.float32))
        self.step("norm", [1], {"width": self.sizes.width}, x="x", gain=gain, y="n")

    def project(self, x: str, width: int, y: str, rows: int, matrix: str = "") -> None:
        matrix = matrix or self.matrix(rows, width)
        self.step("project", [64, rows // 64], {"width": width}, x=x, matrix=matrix, y=y)

    def matrix(self, rows: int, width: int) -> str:
        """As in a real file, the scales have both signs."""
        blocks = self.random.integers(0, 1 << 16, (rows * width // 32, 9), np.uint16)
        scales = self.random.normal(0, 0.15 * width**-0.5, len(blocks)).astype(np.float16)
        blocks[:, 0] = scales.view(np.uint16)
        return self.weight(blocks.ravel().view(np.uint32))

    def weight(self, values: np.ndarray) -> str:
        self.weights[name := f"w{len(self.weights)}"] = values
        return name

    def each(self, entry: str, count: int, params: dict, **bind: str) -> None:
        self.step(entry, [count // 64], params, **bind)

    def step(self, entry: str, workgroups: list[int], params: dict, **bind: str) -> None:
        self.steps += ["[[step]]", f"kernel = {json.dumps(str(KERNELS), ensure_ascii=False)}"]
        self.steps += [f'entry = "{entry}"', f"dispatch = {workgroups}"]
        self.steps += [f"params = {inline_table(params)}", f"bind = {inline_table(bind)}"]

    def save(self, folder: Path) -> None:
        lines = ['outputs = ["logits"]', 'weights = "weights.safetensors"']
        lines += [f"inout = {json.dumps(self.caches)}", f"dynamic.position = {CONTEXT - 1}"]
        (folder / "pipeline.toml").write_text("\n".join(lines + self.steps), encoding="utf-8")
        save_file(self.weights, folder / "weights.safetensors")


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            Decoder(MODELS[name]).save(folder)
            seconds, peak = cost(with_nxpu(folder, "--precision", "int8-weights"))
            size = (folder / "weights.safetensors").stat().st_size
            written = sum(file.stat().st_size for file in folder.glob("nxpu.*"))
        print(f"{name}: {size / 1e6:.0f} MB of weights")
        print(f"  time    {seconds:.0f} s, {1e9 * seconds / size:.0f} s for each GB")
        print(f"  memory  {peak / 1e6:.0f} MB = {peak / size:.2f} times the weights")
        print(f"  files   {written / 1e6:.0f} MB = {written / size:.3f} times", flush=True)


if __name__ == "__main__":
    main()
