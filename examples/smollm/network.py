"""The step that takes one token, as dispatches of the kernels. It knows nothing of prompts."""

from pathlib import Path
from typing import Any

import gguf

import nxpu
from examples.common.program import groups

KERNELS = Path(__file__).parent / "kernels"


class Network:
    """`token` and `position` in, `logits` out, and two `caches` for each layer."""

    def __init__(self, path: Path, context: int) -> None:
        self.path, self.context = path, context
        file = gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in file.tensors}
        self.config = {
            key.removeprefix("llama."): field.contents()
            for key, field in file.fields.items()
            if key.startswith("llama.")
        }
        self.step, self.caches = nxpu.Pipeline(outputs=["logits"]), []
        self.by_blocks("look_up", "token_embd", token="token", y="hidden")
        for layer in (f"blk.{number}" for number in range(self.config["block_count"])):
            self.attention(layer)
            self.feed_forward(layer)
        self.norm("output_norm")
        self.by_blocks("multiply", "token_embd", x="normed", y="logits")

    def compile(self, **options: Any) -> nxpu.Result:
        positions = {"position": self.context - 1}
        return nxpu.compile(
            self.step, weights=self.path, inout=self.caches, dynamic=positions, **options
        )

    def by_blocks(self, entry: str, name: str, **bind: str) -> None:
        tensor = self.tensors[f"{name}.weight"]
        columns, rows = map(int, tensor.shape)
        bits = {"Q4_0": 4, "Q8_0": 8}[tensor.tensor_type.name]
        is_residual = entry == "multiply" and bind["y"] == "hidden"
        self.step.dispatch(
            KERNELS / "blocks.wgsl",
            groups(rows if entry == "multiply" else columns, 64),
            entry=entry,
            params={"rows": rows, "columns": columns},
            overrides={"BITS": bits, "ACCUMULATE": is_residual},
            bind={"weights": tensor.name, **bind},
        )

    def norm(self, name: str) -> None:
        epsilon = self.config["attention.layer_norm_rms_epsilon"]
        params = {"width": self.config["embedding_length"], "epsilon": epsilon}
        bind = {"x": "hidden", "gain": f"{name}.weight", "y": "normed"}
        self.step.dispatch(KERNELS / "rms_norm.wgsl", 1, params=params, bind=bind)

    def attention(self, layer: str) -> None:
        self.norm(f"{layer}.attn_norm")
        for part in "query", "key", "value":
            self.by_blocks("multiply", f"{layer}.attn_{part[0]}", x="normed", y=part)
        heads, shared = (self.config[f"attention.head_count{end}"] for end in ("", "_kv"))
        params = {"heads": heads, "groups": shared, "context": self.context}
        params |= {"position": "position", "base": self.config["rope.freq_base"]}
        caches = {name: f"{layer}.{name}" for name in ("keys", "values")}
        self.caches += caches.values()
        for entry, count, bind in (
            ("rotate", heads, {}),
            ("append", shared, caches),
            ("attend", heads, {**caches, "y": "mixed"}),
        ):
            kernel = KERNELS / "attention.wgsl"
            self.step.dispatch(kernel, count, entry=entry, params=params, bind=bind)
        self.by_blocks("multiply", f"{layer}.attn_output", x="mixed", y="hidden")

    def feed_forward(self, layer: str) -> None:
        self.norm(f"{layer}.ffn_norm")
        for part in "gate", "up":
            self.by_blocks("multiply", f"{layer}.ffn_{part}", x="normed", y=part)
        count = self.config["feed_forward_length"]
        self.step.dispatch(KERNELS / "swiglu.wgsl", groups(count, 64), params={"count": count})
        self.by_blocks("multiply", f"{layer}.ffn_down", x="up", y="hidden")
