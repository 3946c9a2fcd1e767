"""ResNet-18 and MiniLM on small random weights: a program, its inputs and NumPy's result."""

import numpy as np

from examples.minilm import reference as numpy_minilm
from examples.minilm.network import minilm
from examples.resnet18 import reference as numpy_resnet
from examples.resnet18.network import resnet18
from tests.support.command import floats

SIDE, LENGTH, HEADS, WIDTH, VOCABULARY = 36, 11, 3, 18, 50


def random_weights(shapes):
    random = np.random.default_rng(3)
    return {
        name: np.float32(random.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        for name, shape in shapes.items()
    }


def resnet_case():
    layers, before = [("conv1", "bn1", (4, 3, 7, 7))], 4
    for stage, width in enumerate((4, 6, 7, 9), 1):
        for name in (f"layer{stage}.0", f"layer{stage}.1"):
            layers.append((f"{name}.conv1", f"{name}.bn1", (width, before, 3, 3)))
            layers.append((f"{name}.conv2", f"{name}.bn2", (width, width, 3, 3)))
            if width != before:
                names = (f"{name}.downsample.0", f"{name}.downsample.1")
                layers.append((*names, (width, before, 1, 1)))
            before = width
    shapes = {"fc.weight": (5, before), "fc.bias": (5,)}
    for conv, norm, shape in layers:
        shapes[f"{conv}.weight"] = shape
        parts = ("weight", "bias", "running_mean", "running_var")
        shapes |= {f"{norm}.{part}": shape[:1] for part in parts}
    weights = random_weights(shapes)
    weights |= {name: 0.5 + abs(w) for name, w in weights.items() if name.endswith("var")}
    image = floats(1, 3, SIDE, SIDE)
    return resnet18(weights, SIDE), {"image": image}, numpy_resnet.logits(weights, image)


def minilm_case():
    parts = {"embeddings.LayerNorm": (WIDTH,)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            parts[f"{layer}.attention.{name}"] = (WIDTH, WIDTH)
        parts[f"{layer}.intermediate.dense"] = (40, WIDTH)
        parts[f"{layer}.output.dense"] = (WIDTH, 40)
        parts |= {f"{layer}.{name}.LayerNorm": (WIDTH,) for name in ("attention.output", "output")}
    tables = {"word": VOCABULARY, "position": LENGTH + 5, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = random_weights(shapes)
    tokens = np.random.default_rng(5).integers(VOCABULARY, size=LENGTH, dtype=np.int32)
    feeds = {"tokens": tokens, "mask": np.float32(np.arange(LENGTH) < 8)}
    return minilm(weights, LENGTH, HEADS), feeds, numpy_minilm.embedding(weights, tokens[:8], HEADS)
