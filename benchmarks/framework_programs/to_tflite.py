"""Networks of `networks.py` through TensorFlow's converter, written to convert well.

    python -m benchmarks.framework_programs.to_tflite FOLDER NETWORK...

It writes FOLDER/NETWORK/{nchw,nhwc}-{float32,int8}.tflite, by the layout of the ports. Images are
NHWC inside, padding is SAME where that is equal, and matrices have no batch axis.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.framework_programs.networks import NETWORKS, RUNS

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def padded(x, span, stride, pad, fill=0.0):
    """The image for a window, and the `padding` that is left to do."""
    margins = (max((-(-n // stride) - 1) * stride + span - n, 0) for n in x.shape[1:3])
    if not pad or all(margin // 2 == pad for margin in margins):
        return x, "SAME" if pad else "VALID"
    is_rectified = x.op.type == "Relu"
    margins = [[0, 0], [pad, pad], [pad, pad], [0, 0]]
    return tf.pad(x, margins, constant_values=0.0 if is_rectified else fill), "VALID"


def conv(x, kernel, bias, stride, pad, dilation, groups):
    x, padding = padded(x, (kernel.shape[-1] - 1) * dilation + 1, stride, pad)
    window = {"strides": [1, stride, stride, 1], "padding": padding}
    if groups > 1:
        x = tf.nn.depthwise_conv2d(x, kernel.transpose(2, 3, 0, 1), **window)
    else:
        x = tf.nn.conv2d(x, kernel.transpose(2, 3, 1, 0), dilations=dilation, **window)
    return tf.nn.bias_add(x, bias)


def attention(q, k, v, heads):
    length, width = q.shape
    q, k, v = (tf.transpose(tf.reshape(x, [length, heads, -1]), [1, 0, 2]) for x in (q, k, v))
    shares = tf.nn.softmax(tf.matmul(q * (width // heads) ** -0.5, k, transpose_b=True))
    return tf.reshape(tf.transpose(tf.matmul(shares, v), [1, 0, 2]), [length, width])


def layer(op, x, *rest, **options):
    match op:
        case "conv":
            return conv(x, *rest, **options)
        case "attention":
            return attention(x, *rest, **options)
        case "max_pool":
            x, padding = padded(x, options["size"], options["stride"], options["pad"], -np.inf)
            return tf.nn.max_pool2d(x, options["size"], options["stride"], padding)
        case "average_pool":
            return tf.nn.avg_pool2d(x, options["size"], options["stride"], "VALID")
        case "dense":
            return tf.nn.bias_add(tf.matmul(x, rest[0]), rest[1])
        case "batch_norm":
            gain, bias, mean, variance = rest
            return tf.nn.batch_normalization(x, mean, variance, bias, gain, 1e-5)
        case "layer_norm":
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            return (x - mean) * tf.math.rsqrt(variance + 1e-5) * rest[0] + rest[1]
        case "concat":
            return tf.concat([x, *rest], 3)
        case "upsample":
            return tf.image.resize(x, [2 * side for side in x.shape[1:3]], "nearest")
        case "mean":
            return tf.reduce_mean(x, [1, 2])
        case "flatten":
            return tf.reshape(x, [1, -1])
        case "gate":
            return x * rest[0]
        case "add":
            return x + rest[0]
        case "gelu":
            return tf.nn.gelu(x, approximate=True)
    return getattr(tf.nn, op)(x)


def run(network, x, is_planar):
    is_image = len(network.shape) == 4
    values = [tf.transpose(x, TO_NHWC) if is_image and is_planar else x]
    for options in map(dict, network.layers):
        inputs, weights = [values[n] for n in options.pop("inputs")], options.pop("weights")
        if options["op"] == "dense" and inputs[0].op.inputs[0].shape.rank == 4:
            weights = for_flat_pixels(inputs[0].op, *weights)
        values.append(layer(options.pop("op"), *inputs, *weights, **options))
    y = values[-1]
    return tf.transpose(y, TO_NCHW) if y.shape.rank == 4 and is_planar else y


def for_flat_pixels(source, matrix, bias):
    """The weights of a dense layer after a flatten, which is then done in NHWC."""
    if source.type != "Reshape":
        return matrix, bias
    planes = matrix.reshape(source.inputs[0].shape[-1], -1, len(bias))
    return planes.transpose(1, 0, 2).reshape(matrix.shape), bias


def convert(network, layout, precision):
    shape = network.shape
    if len(shape) < 4:
        shape = shape[1:]
    elif layout == "nhwc":
        shape = [shape[axis] for axis in TO_NHWC]
    function = tf.function(lambda x: run(network, x, layout == "nchw"), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    if precision == "int8":
        samples = network.inputs(RUNS, 1).reshape(RUNS, 1, *shape)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: map(list, samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        made = NETWORKS[name]()
        precisions = ["float32", *["int8"] * (len(made.shape) == 4)]
        for kind in itertools.product(("nchw", "nhwc"), precisions):
            Path(sys.argv[1], name, f"{'-'.join(kind)}.tflite").write_bytes(convert(made, *kind))
