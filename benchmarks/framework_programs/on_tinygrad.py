"""Runs a network of `networks.py` on tinygrad: DEV=WEBGPU python on_tinygrad.py FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
from tinygrad import Tensor, TinyJit


def tensor(described):
    return Tensor(np.float32(described["values"]).reshape(described["shape"])).realize()


def layer(op, x, *rest, size=1, stride=1, pad=0, dilation=1, groups=1, heads=1):
    match op:
        case "conv":
            return x.conv2d(*rest, groups=groups, stride=stride, dilation=dilation, padding=pad)
        case "max_pool":
            return x.max_pool2d(size, stride, padding=pad)
        case "average_pool":
            return x.avg_pool2d(size, stride)
        case "dense":
            return x.linear(*rest)
        case "batch_norm":
            return x.batchnorm(*rest[:3], (rest[3] + 1e-5).rsqrt())
        case "layer_norm":
            return x.layernorm() * rest[0] + rest[1]
        case "attention":
            q, k, v = (t.reshape(*x.shape[:2], heads, -1).transpose(1, 2) for t in (x, *rest))
            return q.scaled_dot_product_attention(k, v).transpose(1, 2).reshape(x.shape)
        case "concat":
            return x.cat(*rest, dim=1)
        case "upsample":
            return x.interpolate([2 * side for side in x.shape[2:]], mode="nearest")
        case "mean":
            return x.mean((2, 3))
        case "flatten":
            return x.flatten(1)
        case "gate":
            return x * rest[0].reshape(1, -1, 1, 1)
    return getattr(x, op)(*rest)


def main():
    network = json.loads(Path(sys.argv[1], "network.json").read_text(encoding="utf-8"))
    weights = [[*map(tensor, each.pop("weights"))] for each in network["layers"]]

    @TinyJit
    def run(x):
        values = [x]
        for options, own in zip(map(dict, network["layers"]), weights, strict=True):
            inputs = [values[n] for n in options.pop("inputs")]
            values.append(layer(options.pop("op"), *inputs, *own, **options))
        return values[-1].realize()

    for each in network["runs"]:
        run(tensor(each)).numpy()


if __name__ == "__main__":
    main()
