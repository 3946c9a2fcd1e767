import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.graph.ir import Tensor
from lowering.quantize.grid import Grid, Range
from lowering.quantize.observing.clipping import Histogram, clipped_range
from lowering.quantize.observing.samples import Samples
from tests.support.networks import NETWORKS, one, two
from tests.support.quantized import integers, normal, uniform, warnings_of

METHODS = ["percentile", "kl-divergence", "mse"]
ZEROS = np.zeros((3, 6, 20), np.float32)


def clipped(values, method):
    histogram = Histogram(Range(values.min(), values.max()).with_zero())
    histogram.add(values)
    return clipped_range(histogram, method, "int8")


def squared_error(values, bounds):
    grid = Grid.covering(bounds, "int8")
    return np.mean(np.square(grid.decode(grid.encode(values)) - values))


def test_minmax_covers_exactly_what_was_seen():
    net = one("ABS")
    x = net.samples(12)["x"]
    grid = Grid.of(net.quantized(count=12, method="minmax").graph.inputs["x"])
    assert grid.scale == pytest.approx((x.max() - x.min()) / 255)
    assert grid.zero_point == round(-128 - x.min() / grid.scale)


def test_percentile_agrees_with_numpy():
    values = np.random.default_rng(0).laplace(size=200_000)
    found = clipped(values, "percentile")
    np.testing.assert_allclose([found.low, found.high], np.percentile(values, [0.01, 99.99]), 0.01)


def test_mse_is_as_good_as_an_exhaustive_search():
    values = np.abs(np.random.default_rng(0).laplace(size=300_000))
    values[0] = 25
    best = min(squared_error(values, Range(0, high)) for high in np.linspace(10, 25, 31))
    assert squared_error(values, clipped(values, "mse")) < 1.03 * best
    assert squared_error(values, Range(0, 25)) > 1.1 * best


def test_kl_divergence_drops_an_outlier_but_keeps_a_full_range():
    random = np.random.default_rng(0)
    spiked = np.append(random.normal(size=100_000), 60)
    assert 3 < clipped(spiked, "kl-divergence").high < 20
    flat = clipped(random.uniform(-2, 5, 100_000), "kl-divergence")
    assert flat.low < -1.9 and flat.high > 4.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["residual block", "mask as input", "layer norm"])
def test_each_method_gives_a_good_model(name, method):
    net = NETWORKS[name]
    assert net.decibels(net.quantized(method=method).graph) > 28


def test_one_wild_sample_spoils_minmax_but_not_percentile():
    net = one("ABS", draw=normal(50, 50))
    samples = net.samples(24)
    samples["x"][0, 0, 0] = 200
    decibels = {
        method: net.decibels(net.quantized(calibration=samples, method=method).graph)
        for method in ("minmax", "percentile")
    }
    assert decibels["percentile"] > 35 > 20 > decibels["minmax"]


@pytest.mark.parametrize("method", ["auto", "minmax", *METHODS])
@pytest.mark.parametrize("value", [0, 0.8])
def test_constant_samples_get_a_warning_and_a_sound_scale(value, method):
    net = one("MUL", 2.0, draw=uniform(6, 20, low=0, high=0.4))
    result = net.quantized(calibration={"x": ZEROS + value}, method=method)
    assert f"every calibration value of `x` is {value}" in warnings_of(result)[0]
    assert net.worst_decibels(result.graph) > 30


def with_element(value):
    samples = ZEROS.copy()
    samples[2, 1, 3] = value
    return samples


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "needs calibration samples"),
        ({"x": ZEROS}, "no samples of the input `z`"),
        ({"x": ZEROS, "z": ZEROS[:2]}, "3 of `x`, 2 of `z`"),
        ({"x": ZEROS, "z": ZEROS[:0]}, "`z` has no samples"),
        ({"x": ZEROS, "z": np.float32(1)}, "`z` has no samples"),
        ({"x": ZEROS, "z": ZEROS[0]}, r"shape \[20\] \(20 elements\), but .* \[6, 20\]"),
        ({"x": ZEROS, "z": np.zeros((3, 121))}, "121 elements"),
        ({"x": ZEROS, "z": np.zeros((3, 12, 20))}, "240 elements"),
        ({"x": ZEROS, "z": ZEROS.astype(complex)}, "complex128"),
        ({"x": ZEROS, "z": with_element(np.nan)}, "sample 2 of `z` has NaN at element 23"),
        ({"x": ZEROS, "z": with_element(np.inf)}, "has infinity"),
    ],
)
def test_bad_samples_are_refused_with_the_cause(samples, message):
    with pytest.raises(BadInput, match=message):
        two("ADD").quantized(calibration=samples)


def test_samples_outside_the_domain_are_refused():
    with pytest.raises(BadInput, match="NaN on every calibration sample"):
        one("LOG").quantized(calibration={"x": ZEROS - 1})


@pytest.mark.parametrize(
    ("shape", "doubt"),
    [((120,), None), ((20, 6), "not transposed"), ((7, 20), "only the first 120")],
)
def test_samples_of_another_shape_are_taken_in_order(shape, doubt):
    array = np.arange(np.prod(shape), dtype=np.uint8).reshape(1, *shape)
    samples = Samples({"x": array}, {"x": Tensor((6, 20), "float32")})
    np.testing.assert_array_equal(next(iter(samples))["x"], np.arange(120.0).reshape(6, 20))
    assert [doubt in warning.message for warning in samples.warnings] == [True] * bool(doubt)


def test_packed_words_are_taken_as_their_bytes():
    samples = Samples({"x": np.uint32([[0x04FF0201]])}, {"x": Tensor((4,), "int8")})
    assert next(iter(samples))["x"].tolist() == [1, 2, -1, 4]


def test_channels_first_samples_follow_a_channels_last_input():
    array = np.arange(24.0).reshape(1, 2, 3, 4)
    samples = Samples({"x": array}, {"x": Tensor((1, 3, 4, 2), "float32")}, ["x"])
    np.testing.assert_array_equal(next(iter(samples))["x"], array.transpose(0, 2, 3, 1))


def test_a_sample_with_an_index_out_of_range_is_named():
    with pytest.raises(BadInput, match="fails on calibration sample 1"):
        NETWORKS["embedding"].quantized(calibration={"x": np.int32([[1, 2], [3, 50]])})


def test_a_model_without_floats_needs_no_samples():
    net = one("ADD", 3, draw=integers(5, high=9))
    assert net.quantized(calibration=None).graph is net.graph
