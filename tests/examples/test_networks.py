"""The ResNet-18 and MiniLM examples, on small random weights."""

import numpy as np
import pytest

from examples.common.runners import TfliteRunner, WebGpuRunner, require_agreement
from tests.support.command import Model
from tests.support.example_networks import minilm_case, resnet_case
from tests.support.webgpu_host import open_device


@pytest.mark.parametrize(
    ("case", "counts"),
    [
        (resnet_case, {"CONV_2D": 20, "TRANSPOSE": 1, "MUL": 0, "RELU": 0}),
        (minilm_case, {"FULLY_CONNECTED": 12, "SOFTMAX": 2, "GELU": 2}),
    ],
)
def test_the_model_is_native_and_matches_numpy(case, counts):
    program, feeds, expected = case()
    result = program.compile(require_native=True)
    np.testing.assert_allclose(TfliteRunner(result.model)(**feeds), expected, atol=1e-5, rtol=1e-5)
    ops = Model(result.model).ops
    assert {kind: ops.count(kind) for kind in counts} == counts
    assert [each.message for each in result.diagnostics if each.level == "warning"] == []


@pytest.mark.parametrize("case", [resnet_case, minilm_case])
def test_the_dispatches_on_webgpu_match_numpy(case):
    open_device()  # Skips the test if there is none.
    program, feeds, expected = case()
    np.testing.assert_allclose(WebGpuRunner(program)(**feeds), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("wrong", [1.002, np.nan])
def test_the_check_fails_on_a_difference(wrong):
    with pytest.raises(SystemExit, match="differs from NumPy"):
        require_agreement(np.array([0, wrong]), np.array([0, 1]), "NumPy")
