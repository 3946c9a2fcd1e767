"""GPT-2 in float64 NumPy, as the reference. It has no cache: it runs the whole text each time."""

import numpy as np
from checkpoint import Checkpoint


class NumpyDecoder:
    def __init__(self, checkpoint: Checkpoint):
        self.checkpoint = checkpoint
        self.weights = {name: w.astype(np.float64) for name, w in checkpoint.weights.items()}
        self.tokens = []

    def norm(self, name, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + self.checkpoint.epsilon)
        centred = x - x.mean(-1, keepdims=True)
        return centred / spread * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, qkv):
        length = len(qkv)
        q, k, v = qkv.reshape(length, 3, self.checkpoint.heads, -1).transpose(1, 2, 0, 3)
        scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        return mixed.transpose(1, 0, 2).reshape(length, -1)

    def __call__(self, token: int, position: int) -> np.ndarray:
        self.tokens[position:] = [token]
        x = self.weights["wte.weight"][self.tokens] + self.weights["wpe.weight"][: position + 1]
        for layer in (f"h.{number}" for number in range(self.checkpoint.layers)):
            qkv = self.dense(f"{layer}.attn.c_attn", self.norm(f"{layer}.ln_1", x))
            x = x + self.dense(f"{layer}.attn.c_proj", self.attend(qkv))
            wide = self.dense(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x))
            wide = 0.5 * wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
            x = x + self.dense(f"{layer}.mlp.c_proj", wide)
        return self.weights["wte.weight"] @ self.norm("ln_f", x[-1])
