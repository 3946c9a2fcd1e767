"""Convolutions and pools, in both layouts."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.command import floats
from tests.support.compiled import each


@dataclass(frozen=True)
class Window:
    """A 2-D window over two images, written both in WGSL and in NumPy. Arrays are NCHW."""

    image: tuple = (9, 11)
    taps: tuple = (3, 2)
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    inputs: int = 4
    outputs: int = 6
    groups: int = 1
    channels_last: bool = True
    planar_ids: bool = False  # invocations count in NCHW order, whatever the layout

    @property
    def x(self):
        return floats(2, self.inputs, *self.image)

    @property
    def w(self):
        return floats(self.outputs, self.inputs // self.groups, *self.taps)

    @property
    def order(self):
        return (0, 2, 3, 1) if self.channels_last else (0, 1, 2, 3)

    def stored(self, array):
        return np.ascontiguousarray(array.transpose(self.order))

    def address(self, shape, *indices):
        text = "0"
        for axis in self.order:
            text = f"({text}) * {shape[axis]} + {indices[axis]}"
        return text

    def windows(self, fill=0.0):
        padded = np.pad(self.x, [(0, 0)] * 2 + [(self.pad,) * 2] * 2, constant_values=fill)
        spans = [(taps - 1) * self.dilation + 1 for taps in self.taps]
        strided = sliding_window_view(padded, spans, (2, 3))[:, :, :: self.stride, :: self.stride]
        return strided[..., :: self.dilation, :: self.dilation]

    def convolved(self, w):
        parts = zip(np.split(self.windows(), self.groups, 1), np.split(w, self.groups), strict=True)
        return np.concatenate([np.einsum("nchwyx,ocyx->nohw", *part) for part in parts], 1)

    def model(self, shape, start, tap, result, buffers="x y!", **options):
        """`tap` updates `acc` from the pixel at `row`, `column`, which is inside the image."""
        digits = "".join(
            f"let {('n', 'o', 'oy', 'ox')[axis]} = rest % {shape[axis]}; rest /= {shape[axis]};"
            for axis in reversed(range(4) if self.planar_ids else self.order)
        )
        body = f"""var rest = i32(i); {digits}
            var acc = {start}; var count = 0.0;
            for (var ky = 0; ky < {self.taps[0]}; ky++) {{
                for (var kx = 0; kx < {self.taps[1]}; kx++) {{
                    let row = oy * {self.stride} + ky * {self.dilation} - {self.pad};
                    let column = ox * {self.stride} + kx * {self.dilation} - {self.pad};
                    if (row < 0 || row >= {self.image[0]}) {{ continue; }}
                    if (column >= 0 && column < {self.image[1]}) {{ {tap} count += 1.0; }}
                }}
            }}
            y[{self.address(shape, "n", "o", "oy", "ox")}] = {result};"""
        shapes = {"x": self.stored(self.x).shape}
        return each(np.prod(shape), body, buffers, shapes=shapes, **options)

    def pixel(self, channel):
        return f"x[{self.address(self.x.shape, 'n', channel, 'row', 'column')}]"

    def convolution(self, result="acc", ky="ky", more_weights=None):
        depth = self.inputs // self.groups
        pixel = self.pixel(f"o / {self.outputs // self.groups} * {depth} + c")
        weight = f"w[{self.address(self.w.shape, 'o', 'c', ky, 'kx')}]"
        tap = f"for (var c = 0; c < {depth}; c++) {{ acc += {pixel} * {weight}; }}"
        weights = {"w": self.stored(self.w), **(more_weights or {})}
        buffers = " ".join(["x", *weights, "y!"])
        return self.model(self.convolved(self.w).shape, 0.0, tap, result, buffers, weights=weights)

    def check(self, model, expected):
        model.check(self.stored(expected), x=self.stored(self.x))


def unpadded(model):
    return [op for op in model.arithmetic if op not in ("PAD", "PADV2", "SLICE")]


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("CONV_2D", {}),
        ("CONV_2D", {"taps": (3, 3), "pad": 1}),
        ("CONV_2D", {"taps": (3, 3), "pad": 1, "stride": 2, "image": (8, 10)}),
        ("CONV_2D", {"pad": 2, "dilation": 2}),
        ("CONV_2D", {"taps": (2, 2), "stride": 2}),
        ("CONV_2D", {"image": (1, 20), "taps": (1, 5), "stride": 3}),
        ("CONV_2D", {"groups": 2, "pad": 1}),
        ("DEPTHWISE_CONV_2D", {"groups": 4, "outputs": 4, "pad": 1, "stride": 2}),
        ("DEPTHWISE_CONV_2D", {"groups": 4, "outputs": 8}),
    ],
    ids=str,
)
def test_convolution(op, settings, channels_last):
    window = Window(**settings, channels_last=channels_last)
    model = window.convolution()
    assert unpadded(model) == [op]
    window.check(model, window.convolved(window.w))


@pytest.mark.parametrize("settings", [{"stride": 2, "taps": (3, 3)}, {"groups": 2}], ids=str)
def test_invocations_need_not_count_in_the_order_of_the_output(settings):
    window = Window(**settings, image=(8, 10), pad=1, planar_ids=True)
    model = window.convolution()
    assert unpadded(model) == ["CONV_2D"]
    window.check(model, window.convolved(window.w))


def test_a_flipped_filter_stays_flipped():
    window = Window(pad=1)
    window.check(window.convolution(ky="2 - ky"), window.convolved(window.w[:, :, ::-1]))


def test_batch_norm_and_activation_fold_into_the_convolution():
    window, mean, variance = Window(taps=(3, 3), pad=1), floats(6, 1, 1), floats(6, 1, 1) ** 2 + 1
    result = "clamp((acc - mean[o]) / sqrt(variance[o] + 0.001), 0.0, 6.0)"
    model = window.convolution(result, more_weights={"mean": mean, "variance": variance})
    assert model.ops == ["CONV_2D"]
    expected = (window.convolved(window.w) - mean) / np.sqrt(variance + 0.001)
    window.check(model, expected.clip(0, 6))


def test_a_scale_after_the_activation_is_not_folded_before_it():
    window, gain = Window(), floats(6, 1, 1)
    model = window.convolution("max(acc, 0.0) * gain[o]", more_weights={"gain": gain})
    window.check(model, window.convolved(window.w).clip(0) * gain)


@pytest.mark.parametrize("crop", [0, 1])
def test_transposed_convolution(crop):
    x, w, full = floats(4, 5, 3), floats(2, 3, 3, 3), np.zeros((9, 11, 2))
    for ky, kx in np.ndindex(3, 3):
        full[ky : ky + 8 : 2, kx : kx + 10 : 2] += x @ w[:, ky, kx].T
    expected = full[crop : 9 - crop, crop : 11 - crop]
    width = expected.shape[1]
    body = f"""let o = i32(i % 2); var acc = 0.0;
        for (var k = 0; k < 9; k++) {{
            let r = i32(i / 2 / {width}) + {crop} - k / 3;
            let c = i32(i / 2 % {width}) + {crop} - k % 3;
            if (r < 0 || c < 0 || r % 2 != 0 || c % 2 != 0 || r >= 8 || c >= 10) {{ continue; }}
            for (var d = 0; d < 3; d++) {{
                acc += x[(r / 2 * 5 + c / 2) * 3 + d] * w[(o * 9 + k) * 3 + d];
            }}
        }}
        y[i] = acc;"""
    model = each(expected.size, body, "x w y!", weights={"w": w})
    assert unpadded(model) == ["TRANSPOSE_CONV"]
    model.check(expected, x=x)


POOLS = [
    Window(taps=(2, 2), stride=2, image=(8, 10)),
    Window(taps=(3, 3), stride=2, pad=1, image=(8, 10)),
    Window(taps=(3, 3), pad=1, channels_last=False),
]
TAPS = (-2, -1)


def pool(window, start, update, result):
    tap = f"let v = {window.pixel('o')}; acc = {update};"
    return window.model(window.windows().shape[:4], start, tap, result)


@pytest.mark.parametrize("window", POOLS)
def test_max_pool(window):
    model = pool(window, "-3.4e38f", "max(acc, v)", "acc")
    assert unpadded(model) == ["MAX_POOL_2D"]
    window.check(model, window.windows(-np.inf).max(TAPS))


@pytest.mark.parametrize("window", POOLS)
def test_a_maximum_that_starts_at_zero_keeps_its_floor(window):
    window.check(pool(window, 0.0, "max(acc, v)", "acc"), window.windows().max(TAPS).clip(0))


@pytest.mark.parametrize("window", POOLS)
def test_an_average_counts_the_padding_only_if_the_kernel_does(window):
    inside = pool(window, 0.0, "acc + v", "acc / count")
    assert "AVERAGE_POOL_2D" in inside.ops
    window.check(inside, np.nanmean(window.windows(np.nan), TAPS))
    whole = pool(window, 0.0, "acc + v", f"acc / {np.prod(window.taps)}")
    assert "AVERAGE_POOL_2D" in whole.ops
    window.check(whole, window.windows().mean(TAPS))


def test_a_dilated_maximum_skips_the_pixels_between_its_taps():
    window = Window(dilation=2)
    window.check(pool(window, "-3.4e38f", "max(acc, v)", "acc"), window.windows().max(TAPS))
