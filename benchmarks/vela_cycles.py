"""Vela's cycles for nxpu's int8 models and for TensorFlow's, on three Ethos-U NPUs.

    python -m benchmarks.vela_cycles [NETWORK...]

The two small networks have the layers of MLPerf Tiny's, with random weights. They are written as
TensorFlow likes them: channels last, SAME padding, and batch norms already folded.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import programs
from benchmarks.commands import save, with_tensorflow
from benchmarks.measuring import run
from examples.common.program import Program, groups
from examples.resnet18.network import KERNELS
from lowering.runtimes.vela import run_vela

NPUS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
LAYERS = Path(__file__).parent / "kernels" / "channels_last.wgsl"
SAMPLES = 4

# The input, the first window and its filters, each block's stride and filters, and the classes.
MOBILENET_BLOCKS = [(1, 16), (2, 32), (1, 32), (2, 64), (1, 64), (2, 128), *[(1, 128)] * 5]
SEPARABLE = {
    "mobilenet": ((96, 96, 3), (3, 3), 8, [*MOBILENET_BLOCKS, (2, 256), (1, 256)], 2),
    "keywords": ((49, 10, 1), (10, 4), 64, [(1, 64)] * 4, 12),
}


def separable(name: str) -> tuple[Program, list[tuple[str, str, int]]]:
    """The program, and the name, kind and stride of each convolution."""
    image, window, depth, blocks, classes = SEPARABLE[name]
    layers, shapes = [("stem", "full", 2)], {"stem": (depth, *window, image[2])}
    for number, (stride, filters) in enumerate(blocks):
        layers += [(f"spatial{number}", "depthwise", stride), (f"point{number}", "full", 1)]
        shapes |= {f"spatial{number}": (depth, 3, 3, 1), f"point{number}": (filters, 1, 1, depth)}
        depth = filters
    shapes["fc"] = (classes, depth)
    weights = programs.random_weights({f"{key}.weight": shape for key, shape in shapes.items()})
    random = np.random.default_rng(1)
    weights |= {
        f"{key}.bias": random.random(shape[0], np.float32) / 4 for key, shape in shapes.items()
    }

    net, x = Program(weights, {"image": (1, *image)}), "image"
    for layer, kind, stride in layers:
        (_, height, width, channels), (filters, rows, columns, _) = net.shapes[x], shapes[layer]
        params = {"height": height, "width": width, "channels": channels, "filters": filters}
        params |= {"rows": rows, "columns": columns, "stride": stride}
        shape = (1, groups(height, stride), groups(width, stride), filters)
        reads = {"x": x, "weight": f"{layer}.weight", "bias": f"{layer}.bias"}
        workgroups = (groups(shape[2], 8), groups(shape[1], 8), filters)
        x = net.add(LAYERS, workgroups, params, reads, layer, shape, kind)
    params |= {"height": shape[1], "width": shape[2], "channels": depth}
    x = net.add(LAYERS, (depth,), params, {"x": x}, "features", (1, depth), "average")
    reads = {"x": x, "weight": "fc.weight", "bias": "fc.bias"}
    params = {"classes": classes, "features": depth}
    net.add(KERNELS / "classifier.wgsl", (1,), params, reads, "logits", (1, classes))
    return net, layers


def convert_separable(net: Program, layers: list, samples: np.ndarray) -> bytes:
    import tensorflow as tf

    def network(x):
        for name, kind, stride in layers:
            taps = net.weights[f"{name}.weight"]
            if kind == "full":
                x = tf.nn.conv2d(x, taps.transpose(1, 2, 3, 0), stride, "SAME")
            else:
                x = tf.nn.depthwise_conv2d(
                    x, taps.transpose(1, 2, 0, 3), [1, stride, stride, 1], "SAME"
                )
            x = tf.nn.relu(tf.nn.bias_add(x, net.weights[f"{name}.bias"]))
        logits = tf.matmul(tf.reduce_mean(x, [1, 2]), net.weights["fc.weight"], transpose_b=True)
        return tf.nn.bias_add(logits, net.weights["fc.bias"])

    spec = tf.TensorSpec(samples.shape[1:])
    function = tf.function(network, autograph=False).get_concrete_function(spec)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample] for sample in samples)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def convert_resnet18(net: Program, samples: np.ndarray) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        folder = save(net, Path(scratch, "resnet18"))
        np.savez(folder / "calibration.npz", image=samples)
        run([*with_tensorflow(folder), "--precision", "int8"])
        return (folder / "tensorflow.tflite").read_bytes()


def main() -> None:
    for name in sys.argv[1:] or ["resnet18", *SEPARABLE]:
        net, layers = separable(name) if name in SEPARABLE else (programs.resnet18(), [])
        samples = np.random.default_rng(2).standard_normal(
            (SAMPLES, *net.shapes["image"]), np.float32
        )
        peer = convert_separable(net, layers, samples) if layers else convert_resnet18(net, samples)
        for npu in NPUS:
            ours = net.compile(
                precision="int8",
                calibration={"image": samples},
                devices=[npu.rpartition("-")[0]],
                require_npu=True,
                vela=npu,
                verify="none",
            ).report["models"][0]["vela"]["estimated_cycles"]
            theirs = run_vela(peer, npu).cycles
            print(f"{name}, {npu}: {ours:,} cycles, TensorFlow's {theirs:,}: {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
