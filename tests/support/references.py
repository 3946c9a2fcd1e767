"""Operations written in NumPy, to compare models with."""

import numpy as np


def assert_matches(actual, expected):
    """The same elements in the same order: floats to 1e-5 of the largest, integers exactly."""
    actual, expected = np.ravel(actual), np.ravel(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    else:
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
