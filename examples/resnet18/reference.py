"""ResNet-18 in float64 NumPy. It shares nothing with the kernels or with `network.py`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x: np.ndarray, size: int, stride: int, fill: float) -> np.ndarray:
    margin = (size // 2, size // 2)
    padded = np.pad(x, ((0, 0), margin, margin), constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]


def logits(weights: dict[str, np.ndarray], image: np.ndarray) -> np.ndarray:
    def conv_norm(conv: str, norm: str, x: np.ndarray, stride: int) -> np.ndarray:
        kernel = weights[f"{conv}.weight"]
        y = np.tensordot(kernel, windows(x, kernel.shape[-1], stride, 0), ((1, 2, 3), (0, 3, 4)))
        gain, bias, mean, variance = (
            weights[f"{norm}.{part}"].astype(np.float64)[:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = conv_norm("conv1", "bn1", image[0].astype(np.float64), 2).clip(0)
    x = windows(x, 3, 2, -np.inf).max((-2, -1))
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in weights
        y = conv_norm(f"{name}.conv1", f"{name}.bn1", x, 2 if shrinks else 1).clip(0)
        if shrinks:
            x = conv_norm(f"{name}.downsample.0", f"{name}.downsample.1", x, 2)
        x = (x + conv_norm(f"{name}.conv2", f"{name}.bn2", y, 1)).clip(0)
    return (weights["fc.weight"] @ x.mean((1, 2)) + weights["fc.bias"])[None]
