"""What is measured: the two example networks, and single ops at sizes that networks have."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from examples.common.command import load_weights
from examples.common.program import Arrays, Program
from examples.minilm import network as text
from examples.resnet18 import network as vision


def random_weights(shapes: dict[str, tuple[int, ...]]) -> Arrays:
    """Scaled so that a product with them keeps the size of its input."""
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        for name, shape in shapes.items()
    }


def random_feeds(program: Program) -> Arrays:
    random = np.random.default_rng(1)
    makers = {
        "tokens": lambda shape: random.integers(1000, 30000, shape, np.int32),
        "mask": lambda shape: np.float32(np.arange(*shape) < 0.9 * shape[0]),
    }
    return {
        name: makers.get(name, lambda shape: random.standard_normal(shape, np.float32))(shape)
        for name, shape in program.boundary().items()
        if name != program.output
    }


def matmul() -> Program:
    weights = random_weights({"y.weight": (3072, 768), "y.bias": (3072,)})
    net = Program(weights, {"x": (128, 768)})
    text.linear(net, "y", "x")
    return net


def conv() -> Program:
    net = Program(random_weights({"y.weight": (64, 64, 3, 3)}), {"x": (1, 64, 56, 56)})
    vision.conv(net, "y", "x")
    return net


def depthwise() -> Program:
    net = Program(random_weights({"y.weight": (144, 1, 3, 3)}), {"x": (1, 144, 56, 56)})
    vision.conv(net, "y", "x", kernel=Path(__file__).parent / "kernels" / "depthwise.wgsl")
    return net


def softmax() -> Program:
    net = Program({}, {"x": (3072, 256)})
    text.softmax(net, "y", "x")
    return net


def layer_norm() -> Program:
    net = Program(random_weights({"y.weight": (768,), "y.bias": (768,)}), {"x": (512, 768)})
    text.layer_norm(net, "y", "x")
    return net


def attention() -> Program:
    net = Program({}, {"q": (256, 768), "k": (256, 768), "v": (256, 768), "mask": (256,)})
    text.attention(net, "y", "q", "k", "v", text.HEADS)
    return net


def resnet18() -> Program:
    return vision.resnet18(load_weights(vision.MODEL))


def minilm() -> Program:
    return text.minilm(load_weights(text.MODEL))


PROGRAMS: dict[str, Callable[[], Program]] = {
    make.__name__: make
    for make in (matmul, conv, depthwise, softmax, layer_norm, attention, resnet18, minilm)
}
