"""Drives the `.tflite` with LiteRT's interpreter alone, as LiteRT-LM does with the bundle."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

# As in LiteRT-LM. The caches' length sets the order of a softmax's sum, and so its last bits.
ROWS_ADDED = 16


class Decoder:
    """For a model with one prefill of any length, whose caches grow."""

    def __init__(self, path: Path) -> None:
        interpreter = Interpreter(model_path=str(path))
        self.runners = {key: interpreter.get_signature_runner(key) for key in ("prefill", "decode")}
        ports = self.runners["decode"].get_input_details()
        self.shapes = {k: v["shape_signature"] for k, v in ports.items() if "kv_cache" in k}
        self.reset()

    def reset(self) -> None:
        self.filled = self.rows = 0
        self.caches = {key: np.zeros(shape.clip(0), "f4") for key, shape in self.shapes.items()}

    def grow(self, rows: int) -> None:
        self.rows += rows
        for key, shape in self.shapes.items():
            self.caches[key] = np.pad(self.caches[key], [(0, rows * (n < 0)) for n in shape])

    def run(self, signature: str, tokens: Sequence[int]) -> np.ndarray | None:
        positions = np.arange(self.filled, self.filled + len(tokens), dtype=np.int32)
        self.filled += len(tokens)
        if self.filled > self.rows:
            self.grow(ROWS_ADDED if signature == "decode" else self.filled - self.rows)
        mask = np.where(np.arange(self.rows) <= positions[:, None], 0, -1e38)
        self.caches = self.runners[signature](
            tokens=np.array([tokens], np.int32),
            input_pos=positions,
            mask=mask.astype(np.float32)[None, None],
            **self.caches,
        )
        return self.caches.pop("logits", None)

    def greedy(self, prompt: Sequence[int]) -> Iterator[int]:
        self.reset()
        *before, token = prompt
        if before:
            self.run("prefill", before)
        while True:
            yield (token := int(self.run("decode", [token]).argmax()))
