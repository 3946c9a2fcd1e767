"""Writes int8 models from TensorFlow's converter, as input for `vela_agreement.py`.

    python benchmarks/converter_models.py FOLDER

The weights are random: placement depends on ops, shapes and types alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import applications, layers, ops

# Each with the side of its input image.
APPLICATIONS = {
    "MobileNet": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "ResNet50": 64,
    "DenseNet121": 64,
    "EfficientNetB0": 64,
    "InceptionV3": 96,
    "Xception": 96,
}


def application(name: str) -> keras.Model:
    side = APPLICATIONS[name]
    return getattr(applications, name)(weights=None, input_shape=(side, side, 3), classes=10)


def transformer() -> keras.Model:
    tokens = x = keras.Input((24, 32), batch_size=1)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 8)(normal, normal)
        x = x + layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(5, "softmax")(layers.GlobalAveragePooling1D()(x)))


def unet() -> keras.Model:
    image = keras.Input((48, 48, 3), batch_size=1)
    fine = layers.LeakyReLU(0.1)(layers.Conv2D(8, 3, padding="same")(image))
    coarse = layers.Conv2D(16, 3, padding="same", activation="elu")(layers.MaxPooling2D(3)(fine))
    x = layers.Conv2DTranspose(8, 3, 2, padding="same")(layers.AveragePooling2D(2)(coarse))
    x = layers.UpSampling2D(3, interpolation="bilinear")(layers.Concatenate()([x, coarse]))
    x = layers.Conv2D(4, 3, padding="same", dilation_rate=2)(layers.Concatenate()([x, fine]))
    labels = layers.Lambda(partial(tf.argmax, axis=-1, output_type=tf.int32))
    return keras.Model(image, labels(layers.UpSampling2D(2)(x)))


def recurrent() -> keras.Model:
    frames = keras.Input((12, 16), batch_size=1)
    x = layers.Conv1D(16, 3, padding="causal", activation="relu")(frames)
    return keras.Model(frames, layers.Dense(4)(layers.GRU(16, unroll=True)(x)))


def shuffle_net() -> keras.Model:
    image = keras.Input((32, 32, 3), batch_size=1)
    x = layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(16, 7, 4, padding="same")(image))
    for _ in range(2):
        kept, changed = ops.split(x, 2, axis=-1)
        changed = layers.GroupNormalization(2)(layers.DepthwiseConv2D(3, padding="same")(changed))
        x = ops.reshape(ops.concatenate([kept, ops.silu(changed)], -1), (1, 8, 8, 2, 8))
        x = ops.reshape(ops.transpose(x, (0, 1, 2, 4, 3)), (1, 8, 8, 16))
    gate = ops.sigmoid(ops.mean(x, -1, keepdims=True) + ops.max(x, -1, keepdims=True))
    return keras.Model(image, layers.UnitNormalization()(layers.GlobalMaxPooling2D()(x * gate)))


def convert(model: keras.Model) -> bytes:
    random = np.random.default_rng(0)

    def samples() -> Iterator[list[np.ndarray]]:
        for _ in range(2):
            yield [random.normal(size=(1, *model.input_shape[1:])).astype(np.float32)]

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = samples
    return converter.convert()


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    makers: dict[str, Callable[[], keras.Model]] = {
        **{maker.__name__: maker for maker in (transformer, unet, recurrent, shuffle_net)},
        **{name: partial(application, name) for name in APPLICATIONS},
    }
    for name, make in makers.items():
        (folder / f"{name}.tflite").write_bytes(convert(make()))


if __name__ == "__main__":
    main()
