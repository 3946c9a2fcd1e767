"""Forms that an Ethos-U runs in fewer cycles."""

from functools import partial

import numpy as np
import pytest

from lowering.devices.cycles import forms
from lowering.devices.cycles.search import fewer_cycles
from lowering.devices.placement import place
from lowering.devices.rewrites.tidying import rebuilt
from lowering.emit import serialize
from lowering.graph.check import check
from lowering.runtimes.vela import run_vela
from tests.support.devices import grid, installed, targets
from tests.support.graphs import Sketch, interpret

INPUT = 0.05


def q(s, *shape):
    return s.fed(s.random.integers(-128, 128, shape, np.int8), grid(INPUT, 3))


def layer(s, kind, x, shape, **options):
    scales = s.positive(shape[0]) / 500
    taps = s.constant(s.random.integers(-127, 128, shape, np.int8), grid(scales))
    steps = grid(scales * np.float32(INPUT))
    bias = s.constant(s.random.integers(-999, 999, shape[0], np.int32), steps)
    return s.op(kind, x, taps, bias, quantization=grid(0.1, -5), **options)


def assert_same(graph, changed, feeds, steps=0):
    check(changed)
    expected, actual = (interpret(g, feeds, xnnpack=False)["y0"] for g in (graph, changed))
    np.testing.assert_allclose(actual.astype(int), expected, atol=steps)


def test_folding_pixels_and_margins_changes_no_value():
    random, applied = np.random.default_rng(0), set()
    folds = {
        **{n: partial(forms.fold_pixels, together=n) for n in (1, 2, 4)},
        "rows": partial(forms.fold_pixels, together=1, rows=True),
        "margins": forms.fold_margins,
    }
    for seed in range(80):
        s = Sketch(seed)
        height, rows, columns, down, across, margin = random.integers(
            [7, 1, 1, 1, 1, 0], [12, 6, 6, 4, 3, 3]
        ).tolist()
        x = q(s, 1, height, 16, 3)
        x = s.PAD(x, [[0, 0], [margin] * 2, [margin] * 2, [0, 0]]) if margin else x
        options = {"stride_h": down, "stride_w": across, "padding": ["VALID", "SAME"][seed % 2]}
        graph = s.done(layer(s, "CONV_2D", x, (5, rows, columns, 3), **options))
        for name, fold in folds.items():
            changed = rebuilt(graph, [fold])
            if [op.operands[1].shape for op in changed.ops] != [
                op.operands[1].shape for op in graph.ops
            ]:
                applied.add(name)
                assert_same(graph, changed, s.feeds)
    assert applied == folds.keys()


def normalized(s, pixels=256):
    def channels(values, scale):
        return s.constant(np.rint(np.divide(values, scale)).astype(np.int8), grid(scale))

    rgba = s.fed(s.random.integers(0, 256, (pixels, 4), np.uint8), grid(1))
    rgb = s.QUANTIZE(s.SLICE(rgba, [0, 0], [pixels, 3]), dtype="int8", quantization=grid(1, -128))
    scaled = s.MUL(rgb, channels([0.017, -0.008, 0.012], 0.0002), quantization=grid(0.026, -45))
    return s.ADD(scaled, channels([-2.1, 1.0, -1.5], 0.02), quantization=grid(0.02))


FORMS = {
    "pixels": (
        lambda s: layer(s, "FULLY_CONNECTED", q(s, 1, 4, 5, 6), (7, 6)),
        [forms.convolve_pixels],
    ),
    "wide rows": (normalized, [forms.widen_rows]),
    "picked": (normalized, [forms.pick_by_convolving, forms.fold_normalization]),
    **{
        f"{kind} over {axes}, {form.__name__}": (
            lambda s, kind=kind, axes=axes: s.op(
                kind, q(s, 2, 4, 5, 6), axes, quantization=grid(0.1)
            ),
            [form],
        )
        for kind, axes, form in [
            ("MEAN", [1, 2], forms.sum_by_convolving),
            ("MEAN", [0, 1, 2], forms.sum_by_convolving),
            ("SUM", [3], forms.sum_by_convolving),
            ("MEAN", [3], forms.reduce_along_width),
        ]
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_differs_only_in_rounding(name):
    build, rewrites = FORMS[name]
    s = Sketch()
    graph = s.done(build(s))
    changed = rebuilt(graph, rewrites)
    assert [op.output.shape for op in changed.ops] != [op.output.shape for op in graph.ops]
    assert_same(graph, changed, s.feeds, steps=1)


def test_vela_chooses_a_form_for_camera_pixels():
    installed("ethos-u55")
    s = Sketch()
    graph = s.done(normalized(s, 1024))
    placement, _ = fewer_cycles(place(graph, targets("ethos-u55")))
    before, after = (run_vela(serialize(g), "ethos-u55-128") for g in (graph, placement.graph))
    assert after.cpu_operators == 0 and after.cycles < before.cycles / 10
    assert_same(graph, placement.graph, s.feeds, steps=1)
