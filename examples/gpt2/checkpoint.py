"""The GPT-2 checkpoint and its tokenizer, and the greedy loop that every decoder here shares."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MODEL = "distilbert/distilgpt2"
CONTEXT = 128

Decoder = Callable[[int, int], np.ndarray]
"""(token, position) -> the logits of the next token. It keeps its own cache."""


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, np.ndarray]
    layers: int
    heads: int
    width: int
    epsilon: float


def model_file(model: str, name: str) -> Path:
    """From a folder, or else from the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def load_checkpoint(model: str) -> Checkpoint:
    from safetensors.numpy import load_file

    config = json.loads(model_file(model, "config.json").read_text(encoding="utf-8"))
    tensors = load_file(model_file(model, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in tensors.items()}
    sizes = (config[key] for key in ("n_layer", "n_head", "n_embd", "layer_norm_epsilon"))
    return Checkpoint(weights, *sizes)


def load_tokenizer(model: str):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(model_file(model, "tokenizer.json"))).compile()


def generate(decode: Decoder, prompt: list[int], count: int) -> list[int]:
    """The `count` most likely tokens after `prompt`, one at a time."""
    if not prompt or len(prompt) + count > CONTEXT + 1:
        raise SystemExit(f"the prompt must have from 1 to {CONTEXT + 1 - count} tokens")
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        logits = decode(tokens[position], position)
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]
