"""The programs of `programs.py`, written for TensorFlow and put through its converter.

    python benchmarks/tensorflow_peer.py [--precision int8|int16x8] [--model FILE] FOLDER...

Each folder is from `commands.save`, and for an integer model also has a `calibration.npz`. This
process is itself timed, so it imports nothing of nxpu. The networks are written to convert well:
channels last between one transpose at each end, SAME where that equals the kernels' padding, and
matrices without a batch axis.
"""

import argparse
import tomllib
from pathlib import Path

import numpy as np
import tensorflow as tf
from safetensors.numpy import load_file

HEADS = 12
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
OPS = tf.lite.OpsSet
# In 16 bits the converter has no SQUARE, DIV or L2_NORMALIZATION, so those may stay in float.
INTEGER_MODES = {
    "int8": ([OPS.TFLITE_BUILTINS_INT8], tf.int8),
    "int16x8": (
        [OPS.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8, OPS.TFLITE_BUILTINS],
        tf.float32,
    ),
}


class Networks:
    def __init__(self, weights):
        self.weights = weights

    def matmul(self, x, name="y"):
        product = tf.matmul(x, self.weights[f"{name}.weight"], transpose_b=True)
        return tf.nn.bias_add(product, self.weights[f"{name}.bias"])

    def conv(self, x):
        return tf.transpose(self._conv("y", tf.transpose(x, TO_NHWC), 1), TO_NCHW)

    def depthwise(self, x):
        kernel = self.weights["y.weight"].transpose(2, 3, 0, 1)
        y = tf.nn.depthwise_conv2d(tf.transpose(x, TO_NHWC), kernel, [1, 1, 1, 1], "SAME")
        return tf.transpose(y, TO_NCHW)

    def softmax(self, x):
        return tf.nn.softmax(x)

    def layer_norm(self, x, name="y"):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        standard = (x - mean) * tf.math.rsqrt(variance + 1e-12)
        return standard * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attention(self, q, k, v, mask):
        length, width = q.shape
        q, k, v = (tf.transpose(tf.reshape(x, [length, HEADS, -1]), [1, 0, 2]) for x in (q, k, v))
        scores = tf.matmul(q * (width // HEADS) ** -0.5, k, transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(scores + (mask - 1) * 10000), v)
        return tf.reshape(tf.transpose(mixed, [1, 0, 2]), [length, width])

    def resnet18(self, image):
        x = tf.nn.relu(self._norm("bn1", self._conv("conv1", tf.transpose(image, TO_NHWC), 2)))
        x = tf.nn.max_pool2d(padded(x, 1), 3, 2, "VALID")
        for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
            stride = 2 if f"{name}.downsample.0.weight" in self.weights else 1
            y = tf.nn.relu(self._norm(f"{name}.bn1", self._conv(f"{name}.conv1", x, stride)))
            y = self._norm(f"{name}.bn2", self._conv(f"{name}.conv2", y, 1))
            if stride == 2:
                x = self._norm(f"{name}.downsample.1", self._conv(f"{name}.downsample.0", x, 2))
            x = tf.nn.relu(x + y)
        return self.matmul(tf.reduce_mean(x, [1, 2]), "fc")

    def minilm(self, tokens, mask):
        words, positions, segments = (
            self.weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = tf.gather(words, tokens) + (positions[: tokens.shape[0]] + segments[0])
        x = self.layer_norm(x, "embeddings.LayerNorm")
        for layer in (f"encoder.layer.{number}" for number in range(6)):
            names = (f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))
            mixed = self.attention(*(self.matmul(x, name) for name in names), mask)
            x += self.matmul(mixed, f"{layer}.attention.output.dense")
            x = self.layer_norm(x, f"{layer}.attention.output.LayerNorm")
            wide = tf.nn.gelu(self.matmul(x, f"{layer}.intermediate.dense"))
            x += self.matmul(wide, f"{layer}.output.dense")
            x = self.layer_norm(x, f"{layer}.output.LayerNorm")
        mean = tf.reduce_sum(x * mask[:, None], 0) / tf.maximum(tf.reduce_sum(mask), 1)
        return tf.math.l2_normalize(mean)

    def _conv(self, name, x, stride):
        kernel = self.weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        if stride == 1 or len(kernel) == 1:
            return tf.nn.conv2d(x, kernel, stride, "SAME")
        return tf.nn.conv2d(padded(x, len(kernel) // 2), kernel, stride, "VALID")

    def _norm(self, name, x):
        parts = ("running_mean", "running_var", "bias", "weight")
        return tf.nn.batch_normalization(x, *(self.weights[f"{name}.{p}"] for p in parts), 1e-5)


def padded(x, margin):
    return tf.pad(x, [[0, 0], [margin, margin], [margin, margin], [0, 0]])


def convert(folder: Path, precision: str | None) -> bytes:
    manifest = tomllib.loads((folder / "pipeline.toml").read_text(encoding="utf-8"))
    inputs = {
        name: tf.TensorSpec(shape, tf.int32 if name == "tokens" else tf.float32, name)
        for name, shape in manifest["shapes"].items()
        if name not in manifest["outputs"]
    }
    network = getattr(Networks(load_file(folder / "weights.safetensors")), folder.name)
    function = tf.function(network, autograph=False).get_concrete_function(**inputs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    if precision:
        arrays = np.load(folder / "calibration.npz")
        columns = [arrays[tensor.op.name] for tensor in function.inputs]
        operations, port = INTEGER_MODES[precision]
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: map(list, zip(*columns, strict=True))
        converter.target_spec.supported_ops = operations
        converter.inference_input_type = converter.inference_output_type = port
    return converter.convert()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--precision", choices=INTEGER_MODES)
    parser.add_argument("--model", default="tensorflow.tflite")
    options = parser.parse_args()
    for each in options.folders:
        (each / options.model).write_bytes(convert(each, options.precision))
