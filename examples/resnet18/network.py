"""ResNet-18 as WebGPU dispatches. Widths come from the weights, which have timm's names."""

import math
from pathlib import Path

from examples.common.program import Arrays, Program, groups

MODEL = "timm/resnet18.a1_in1k"
SIDE = 224
EPSILON = 1e-5
KERNELS = Path(__file__).parent / "kernels"


def resnet18(weights: Arrays, side: int = SIDE) -> Program:
    """`image` [1, 3, side, side] in, `logits` [1, classes] out."""
    net = Program(weights, {"image": (1, 3, side, side)})
    x = max_pool(net, batch_norm(net, "bn1", conv(net, "conv1", "image", stride=2), "rectified"))
    for stage in range(1, 5):
        x = block(net, f"layer{stage}.0", x, stride=1 if stage == 1 else 2)
        x = block(net, f"layer{stage}.1", x, stride=1)
    classify(net, x)
    return net


def block(net: Program, name: str, x: str, stride: int) -> str:
    y = batch_norm(net, f"{name}.bn1", conv(net, f"{name}.conv1", x, stride), "rectified")
    y = batch_norm(net, f"{name}.bn2", conv(net, f"{name}.conv2", y))
    if stride > 1:
        x = batch_norm(net, f"{name}.downsample.1", conv(net, f"{name}.downsample.0", x, stride))
    shape, reads = net.shapes[y], {"x": y, "shortcut": x}
    count = math.prod(shape)
    workgroups = (groups(count, 64),)
    return net.add(KERNELS / "add_relu.wgsl", workgroups, {"count": count}, reads, name, shape)


def conv(
    net: Program, name: str, x: str, stride: int = 1, kernel: Path = KERNELS / "conv2d.wgsl"
) -> str:
    filters, channels, window, _ = net.weights[f"{name}.weight"].shape
    side = net.shapes[x][-1]
    out_side = groups(side, stride)
    params = {"channels": channels, "side": side, "out_side": out_side}
    params |= {"window": window, "stride": stride, "padding": window // 2}
    workgroups = (groups(out_side, 8), groups(out_side, 8), filters)
    reads = {"x": x, "weight": f"{name}.weight"}
    return net.add(kernel, workgroups, params, reads, name, (1, filters, out_side, out_side))


def batch_norm(net: Program, name: str, x: str, entry: str = "main") -> str:
    _, channels, side, _ = shape = net.shapes[x]
    parts = ("weight", "bias", "running_mean", "running_var")
    reads = {"x": x} | {part: f"{name}.{part}" for part in parts}
    params = {"area": side * side, "epsilon": EPSILON}
    workgroups = (groups(side * side, 64), channels)
    return net.add(KERNELS / "batch_norm.wgsl", workgroups, params, reads, name, shape, entry)


def max_pool(net: Program, x: str) -> str:
    _, channels, side, _ = net.shapes[x]
    out_side = groups(side, 2)
    workgroups = (groups(out_side, 8), groups(out_side, 8), channels)
    params, shape = {"side": side, "out_side": out_side}, (1, channels, out_side, out_side)
    return net.add(KERNELS / "max_pool.wgsl", workgroups, params, {"x": x}, "pooled", shape)


def classify(net: Program, x: str) -> str:
    classes, features = net.weights["fc.weight"].shape
    params = {"channels": features, "area": net.shapes[x][-1] ** 2}
    kernel, workgroups = KERNELS / "channel_mean.wgsl", (groups(features, 64),)
    x = net.add(kernel, workgroups, params, {"x": x}, "features", (1, features))

    params = {"classes": classes, "features": features}
    kernel, workgroups = KERNELS / "classifier.wgsl", (groups(classes, 64),)
    reads = {"x": x, "weight": "fc.weight", "bias": "fc.bias"}
    return net.add(kernel, workgroups, params, reads, "logits", (1, classes))
