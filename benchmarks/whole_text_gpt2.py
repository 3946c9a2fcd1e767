"""GPT-2 on a whole text at once, from MiniLM's kernels, so that a run scores 128 tokens.

Its GELU is that of those kernels, by the error function, where GPT-2 was trained with tanh.
"""

import math
from pathlib import Path

import numpy as np

from examples.common.program import Arrays, Program, groups
from examples.gpt2.checkpoint import CONTEXT, Checkpoint
from examples.minilm.network import KERNELS, embed, linear, softmax

PARTS = ("query", "key", "value")


def gpt2(checkpoint: Checkpoint) -> Program:
    """`tokens` (int32) [CONTEXT] in, `logits` [CONTEXT, vocabulary] out."""
    net = Program(renamed(checkpoint), {"tokens": (CONTEXT,)})

    def norm(name: str, x: str) -> str:
        params = {"width": checkpoint.width, "epsilon": checkpoint.epsilon}
        reads = {"x": x, "weight": f"{name}.weight", "bias": f"{name}.bias"}
        return net.add(KERNELS / "layer_norm.wgsl", (CONTEXT,), params, reads, name, net.shapes[x])

    def added(name: str, x: str, shortcut: str) -> str:
        reads, shape = {"a": linear(net, name, x), "b": shortcut}, net.shapes[shortcut]
        params, workgroups = {"count": math.prod(shape)}, (groups(math.prod(shape), 64),)
        return net.add(KERNELS / "add.wgsl", workgroups, params, reads, f"{name}.sum", shape)

    x = embed(net)
    for layer in (f"h.{number}" for number in range(checkpoint.layers)):
        mixed = attention(net, layer, norm(f"{layer}.ln_1", x), checkpoint.heads)
        x = added(f"{layer}.attn.c_proj", mixed, x)
        wide = linear(net, f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x), "gelu")
        x = added(f"{layer}.mlp.c_proj", wide, x)
    linear(net, "logits", norm("ln_f", x))
    return net


def attention(net: Program, layer: str, x: str, heads: int) -> str:
    queries, keys, values = (linear(net, f"{layer}.{part}", x) for part in PARTS)
    length, width = net.shapes[x]
    params = {"length": length, "heads": heads, "depth": width // heads}
    kernel = Path(__file__).parent / "kernels" / "causal_scores.wgsl"
    workgroups, shape = (groups(length, 8), groups(length, 8), heads), (heads, length, length)
    reads = {"queries": queries, "keys": keys}
    scores = net.add(kernel, workgroups, params, reads, f"{layer}.scores", shape)
    reads = {"shares": softmax(net, f"{layer}.shares", scores), "values": values}
    workgroups = (groups(width // heads, 8), groups(length, 8), heads)
    return net.add(KERNELS / "mix.wgsl", workgroups, params, reads, f"{layer}.mix", (length, width))


def renamed(checkpoint: Checkpoint) -> Arrays:
    """With the embeddings under BERT's names, and each matrix as [outputs, inputs]."""
    given = checkpoint.weights
    weights = {
        "embeddings.word_embeddings.weight": given["wte.weight"],
        "embeddings.position_embeddings.weight": given["wpe.weight"][:CONTEXT],
        "embeddings.token_type_embeddings.weight": np.zeros((1, checkpoint.width), np.float32),
        "logits.weight": given["wte.weight"],
        "logits.bias": np.zeros(len(given["wte.weight"]), np.float32),
    }
    for name, values in given.items():
        layer, joined, kind = name.partition(".attn.c_attn.")
        if joined:
            pieces = np.split(values.T, len(PARTS))
            weights |= {f"{layer}.{p}.{kind}": x for p, x in zip(PARTS, pieces, strict=True)}
        elif ".c_" in name or "ln_" in name:
            weights[name] = values.T
    return {name: np.ascontiguousarray(values) for name, values in weights.items()}
