"""MiniLM in float64 NumPy, with the exact error function. It needs no padding and no mask."""

import itertools
import math

import numpy as np


def embedding(weights: dict[str, np.ndarray], tokens: np.ndarray, heads: int) -> np.ndarray:
    def affine(name: str, x: np.ndarray) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def standardize(name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    x = weights["embeddings.word_embeddings.weight"][tokens].astype(np.float64)
    x += weights["embeddings.position_embeddings.weight"][: len(tokens)]
    x = standardize("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{number}" for number in itertools.count()):
        if f"{layer}.output.dense.weight" not in weights:
            break
        q, k, v = (
            affine(f"{layer}.attention.self.{part}", x).reshape(len(tokens), heads, -1)
            for part in ("query", "key", "value")
        )
        odds = np.exp(np.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1]))
        mixed = np.einsum("hij,jhd->ihd", odds / odds.sum(2, keepdims=True), v).reshape(x.shape)
        name = f"{layer}.attention.output"
        x = standardize(name, x + affine(f"{name}.dense", mixed))
        wide = affine(f"{layer}.intermediate.dense", x)
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = standardize(f"{layer}.output", x + affine(f"{layer}.output.dense", wide))
    return x.mean(0) / np.linalg.norm(x.mean(0))
