"""The MiniLM sentence encoder as WebGPU dispatches. The weights have BERT's names."""

import math
from pathlib import Path

from examples.common.program import Arrays, Program, groups

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 128
HEADS = 12
EPSILON = 1e-12
KERNELS = Path(__file__).parent / "kernels"


def minilm(weights: Arrays, length: int = LENGTH, heads: int = HEADS) -> Program:
    """`tokens` (int32) and `mask` (1.0, or 0.0 for padding) [length] in, `embedding` out."""
    net = Program(weights, {"tokens": (length,), "mask": (length,)})
    x = layer_norm(net, "embeddings.LayerNorm", embed(net))
    for layer in layer_names(weights):
        name = f"{layer}.attention"
        q, k, v = (linear(net, f"{name}.self.{part}", x) for part in ("query", "key", "value"))
        x = residual(net, f"{name}.output", attention(net, name, q, k, v, heads), x)
        x = residual(
            net, f"{layer}.output", linear(net, f"{layer}.intermediate.dense", x, "gelu"), x
        )
    pool(net, x)
    return net


def layer_names(weights: Arrays) -> list[str]:
    count = sum(name.endswith(".query.weight") for name in weights)
    return [f"encoder.layer.{number}" for number in range(count)]


def embed(net: Program) -> str:
    tables = {"words": "word", "positions": "position", "segments": "token_type"}
    reads = {"tokens": "tokens"}
    reads |= {binding: f"embeddings.{name}_embeddings.weight" for binding, name in tables.items()}
    (length,), width = net.shapes["tokens"], net.weights[reads["words"]].shape[1]
    kernel, workgroups = KERNELS / "embed.wgsl", (groups(width, 64), length)
    return net.add(kernel, workgroups, {"width": width}, reads, "embedded", (length, width))


def linear(net: Program, name: str, x: str, entry: str = "main") -> str:
    rows, (columns, depth) = net.shapes[x][0], net.weights[f"{name}.weight"].shape
    params = {"rows": rows, "columns": columns, "depth": depth}
    reads = {"x": x, "weight": f"{name}.weight", "bias": f"{name}.bias"}
    workgroups = (groups(columns, 16), groups(rows, 16))
    return net.add(KERNELS / "linear.wgsl", workgroups, params, reads, name, (rows, columns), entry)


def layer_norm(net: Program, name: str, x: str) -> str:
    rows, width = shape = net.shapes[x]
    params = {"width": width, "epsilon": EPSILON}
    reads = {"x": x, "weight": f"{name}.weight", "bias": f"{name}.bias"}
    return net.add(KERNELS / "layer_norm.wgsl", (rows,), params, reads, name, shape)


def softmax(net: Program, name: str, x: str) -> str:
    *rows, width = shape = net.shapes[x]
    kernel = KERNELS / "softmax.wgsl"
    return net.add(kernel, (math.prod(rows),), {"width": width}, {"x": x}, name, shape)


def attention(net: Program, name: str, queries: str, keys: str, values: str, heads: int) -> str:
    length, width = net.shapes[queries]
    params = {"length": length, "heads": heads, "depth": width // heads}
    reads, shape = {"queries": queries, "keys": keys, "mask": "mask"}, (heads, length, length)
    workgroups = (groups(length, 8), groups(length, 8), heads)
    scores = net.add(KERNELS / "scores.wgsl", workgroups, params, reads, f"{name}.scores", shape)

    reads = {"shares": softmax(net, f"{name}.shares", scores), "values": values}
    workgroups = (groups(width // heads, 8), groups(length, 8), heads)
    return net.add(KERNELS / "mix.wgsl", workgroups, params, reads, name, (length, width))


def residual(net: Program, name: str, x: str, shortcut: str) -> str:
    """A projection of `x`, added to `shortcut` and normalized."""
    reads, shape = {"a": linear(net, f"{name}.dense", x), "b": shortcut}, net.shapes[shortcut]
    count = math.prod(shape)
    x = net.add(KERNELS / "add.wgsl", (groups(count, 64),), {"count": count}, reads, name, shape)
    return layer_norm(net, f"{name}.LayerNorm", x)


def pool(net: Program, x: str) -> str:
    length, width = net.shapes[x]
    params, reads = {"length": length, "width": width}, {"x": x, "mask": "mask"}
    x = net.add(KERNELS / "mean_pool.wgsl", (groups(width, 64),), params, reads, "mean", (width,))
    kernel = KERNELS / "unit_length.wgsl"
    return net.add(kernel, (1,), {"width": width}, {"x": x}, "embedding", (width,))
