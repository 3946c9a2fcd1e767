"""Networks as lists of layers, with seeded random weights. Each framework's program reads these.

A layer is `{"op": ..., "inputs": [...], "weights": [...], ...}`. Value 0 is the network's input,
value n + 1 is the result of layer n, and the last one is the output. Images are NCHW and filters
OIHW, as in PyTorch. A dense layer's weights are [inputs, outputs].
"""

import json
from pathlib import Path

import numpy as np

RUNS = 3


class Network:
    def __init__(self, *shape):
        self.shape, self.layers = shape, []
        self._random = np.random.default_rng(0)
        self._channels = [shape[1] if len(shape) == 4 else shape[-1]]

    def layer(self, op, *inputs, channels=None, weights=(), **options):
        weights = [np.float32(array) for array in weights]
        self.layers.append({"op": op, "inputs": inputs, "weights": weights, **options})
        self._channels.append(channels or self._channels[inputs[0]])
        return len(self.layers)

    def conv(self, x, channels, size=1, stride=1, groups=1, dilation=1):
        shape = (channels, self._channels[x] // groups, size, size)
        weights = self._normal(shape, np.prod(shape[1:]) ** -0.5), self._normal(channels, 0.1)
        window = {"stride": stride, "pad": size // 2 * dilation, "dilation": dilation}
        return self.layer("conv", x, channels=channels, weights=weights, groups=groups, **window)

    def depthwise(self, x, size=3, stride=1):
        return self.conv(x, self._channels[x], size, stride, groups=self._channels[x])

    def dense(self, x, channels):
        inputs = self._channels[x]
        weights = self._normal((inputs, channels), inputs**-0.5), self._normal(channels, 0.1)
        return self.layer("dense", x, channels=channels, weights=weights)

    def batch_norm(self, x):
        """Its weights are the gain, the bias, the mean and the variance."""
        weights = [centre + self._normal(self._channels[x], 0.1) for centre in (1, 0, 0, 1)]
        return self.layer("batch_norm", x, weights=weights)

    def layer_norm(self, x):
        weights = [centre + self._normal(self._channels[x], 0.1) for centre in (1, 0)]
        return self.layer("layer_norm", x, weights=weights)

    def concat(self, *parts):
        return self.layer("concat", *parts, channels=sum(self._channels[x] for x in parts))

    def inputs(self, count, seed):
        return np.float32(np.random.default_rng(seed).normal(size=(count, *self.shape)))

    def save(self, folder: Path):
        """`network.json`, with the inputs of the recorded runs."""
        described = {"shape": self.shape, "layers": self.layers, "runs": list(self.inputs(RUNS, 1))}
        text = json.dumps(described, default=_as_json)
        (folder / "network.json").write_text(text, encoding="utf-8")

    def _normal(self, shape, spread):
        return self._random.normal(0, spread, shape)


def _as_json(array):
    return {"shape": array.shape, "values": array.ravel().tolist()}


def mobilenet():
    """Inverted residual blocks: depthwise and 1x1 convolutions, with and without a stride."""
    net = Network(1, 3, 64, 64)
    x, channels = net.layer("relu6", net.conv(0, 16, 3, 2)), 16
    for after, stride in (24, 2), (24, 1), (32, 2), (32, 1):
        y = net.layer("relu6", net.conv(x, 4 * channels))
        y = net.conv(net.layer("relu6", net.depthwise(y, 3, stride)), after)
        x, channels = net.layer("add", x, y) if stride == 1 else y, after
    net.dense(net.layer("mean", x), 10)
    return net


def resnet():
    """A 7x7 stem, a padded max pool, batch norms, and residual blocks with a strided shortcut."""
    net = Network(1, 3, 64, 64)
    x = net.layer("relu", net.batch_norm(net.conv(0, 16, 7, 2)))
    x = net.layer("max_pool", x, size=3, stride=2, pad=1)
    for channels, stride in (16, 1), (32, 2):
        y = net.layer("relu", net.batch_norm(net.conv(x, channels, 3, stride)))
        y = net.batch_norm(net.conv(y, channels, 3))
        x = net.batch_norm(net.conv(x, channels, 1, stride)) if stride > 1 else x
        x = net.layer("relu", net.layer("add", x, y))
    net.dense(net.layer("mean", x), 10)
    return net


def unet():
    """Pools, a dilated convolution, upsampling and concatenations. The output is an image."""
    net = Network(1, 3, 48, 48)
    fine = net.layer("relu", net.conv(0, 8, 3))
    middle = net.conv(net.layer("max_pool", fine, size=2, stride=2, pad=0), 16, 3)
    middle = net.layer("relu", middle)
    x = net.conv(net.layer("average_pool", middle, size=2, stride=2), 24, 3, dilation=2)
    for skipped, channels in (middle, 16), (fine, 8):
        x = net.concat(net.layer("upsample", net.layer("relu", x)), skipped)
        x = net.conv(x, channels, 3)
    net.layer("sigmoid", net.conv(net.layer("relu", x), 2))
    return net


def detector():
    """Odd sizes, SiLU, a 5x5 depthwise filter, a channel gate, and three branches joined."""
    net = Network(1, 3, 45, 61)
    x = net.layer("silu", net.conv(0, 12, 3, 2))
    x = net.layer("silu", net.depthwise(net.layer("silu", net.conv(x, 20)), 5, 2))
    gate = net.dense(net.layer("relu", net.dense(net.layer("mean", x), 5)), 20)
    x = net.layer("gate", x, net.layer("sigmoid", gate))
    pooled = net.layer("max_pool", x, size=5, stride=1, pad=2)
    x = net.conv(net.concat(x, pooled, net.layer("silu", net.conv(x, 6, 3))), 8, 3, 2)
    flat = net.layer("flatten", net.layer("relu", x), channels=8 * 6 * 8)
    net.layer("softmax", net.dense(flat, 7))
    return net


def transformer():
    """Two pre-norm blocks of four heads, with the tanh form of GELU."""
    net, x = Network(1, 32, 64), 0
    for _ in range(2):
        normal = net.layer_norm(x)
        mixed = net.layer("attention", *(net.dense(normal, 64) for _ in "qkv"), heads=4)
        x = net.layer("add", x, net.dense(mixed, 64))
        wide = net.layer("gelu", net.dense(net.layer_norm(x), 256))
        x = net.layer("add", x, net.dense(wide, 64))
    return net


NETWORKS = {make.__name__: make for make in (mobilenet, resnet, unet, detector, transformer)}
