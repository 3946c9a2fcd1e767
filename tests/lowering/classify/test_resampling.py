"""Resizes are found by their values, in any layout and with any of TFLite's conventions."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each

CHANNELS = 3
PLACES = {
    "half pixel": (
        "max((f32(o) + 0.5) * f32(n) / f32(m) - 0.5, 0.0)",
        lambda o, n, m: np.maximum((o + 0.5) * n / m - 0.5, 0),
    ),
    "corners": ("f32(o) * f32(n - 1) / f32(m - 1)", lambda o, n, m: o * (n - 1) / (m - 1)),
    "plain": ("f32(o) * f32(n) / f32(m)", lambda o, n, m: o * n / m),
    "shifted": ("f32(o) * f32(n) / f32(m) + 0.3", lambda o, n, m: o * n / m + 0.3),
}
SIZES = [((7, 9), (14, 18)), ((7, 9), (11, 20)), ((14, 19), (9, 11))]
BLEND = "mix(mix(at(c, r, q), at(c, r, q + 1), b), mix(at(c, r + 1, q), at(c, r + 1, q + 1), b), a)"


def resized(before, after, place, value, is_planar=True):
    (h, w), (rows, columns) = before, after
    pixel = f"(min(r, {h - 1}) * {w} + min(q, {w - 1}))"
    address = f"c * {h * w} + {pixel}" if is_planar else f"{pixel} * {CHANNELS} + c"
    more = f"""fn place(o: u32, n: u32, m: u32) -> f32 {{ return {place}; }}
        fn at(c: u32, r: u32, q: u32) -> f32 {{ return x[{address}]; }}"""
    count = rows * columns
    split = (
        (f"i / {count}", f"i % {count}") if is_planar else (f"i % {CHANNELS}", f"i / {CHANNELS}")
    )
    body = f"""let c = {split[0]}; let p = {split[1]};
        let down = place(p / {columns}, {h}, {rows});
        let across = place(p % {columns}, {w}, {columns});
        let r = u32(down); let q = u32(across); let a = fract(down); let b = fract(across);
        y[i] = {value};"""
    return each(CHANNELS * count, body, more=more, shapes={"x": [CHANNELS * h * w]})


def interpolated(x, after, place):
    for axis, m in zip((1, 2), after, strict=True):
        n = x.shape[axis]
        at = place(np.arange(m), n, m)
        x = np.apply_along_axis(lambda line, at=at, n=n: np.interp(at, np.arange(n), line), axis, x)
    return x


@pytest.mark.parametrize("is_planar", [True, False])
@pytest.mark.parametrize(("before", "after"), SIZES)
@pytest.mark.parametrize("name", ["half pixel", "corners", "plain"])
def test_a_bilinear_resize_is_one_operation(name, before, after, is_planar):
    model, x = resized(before, after, PLACES[name][0], BLEND, is_planar), floats(CHANNELS, *before)
    assert [op for op in model.ops if op != "RESHAPE"] == ["RESIZE_BILINEAR"]
    order = (0, 1, 2) if is_planar else (1, 2, 0)
    model.check(interpolated(x, after, PLACES[name][1]).transpose(order), x=x.transpose(order))


def test_another_grid_is_two_products():
    (before, after), (text, place) = SIZES[1], PLACES["shifted"]
    model, x = resized(before, after, text, BLEND), floats(CHANNELS, *before)
    assert model.is_native and len(model.arithmetic) == 2
    model.check(interpolated(x, after, place), x=x)


@pytest.mark.parametrize(("before", "after"), SIZES)
def test_a_nearest_resize_at_any_scale(before, after):
    model, x = resized(before, after, PLACES["plain"][0], "at(c, r, q)"), floats(CHANNELS, *before)
    assert model.arithmetic == ["RESIZE_NEAREST_NEIGHBOR"]
    rows, columns = (np.arange(m) * n // m for n, m in zip(before, after, strict=True))
    model.check(x[:, rows][:, :, columns], x=x)


def test_a_blend_along_the_diagonal_is_no_resize():
    (before, after), (text, place) = SIZES[1], PLACES["half pixel"]
    model = resized(before, after, text, "mix(at(c, r, q), at(c, r + 1, q + 1), a * b)")
    x = floats(CHANNELS, *before)
    down, across = np.ix_(*(place(np.arange(m), n, m) for n, m in zip(before, after, strict=True)))
    r, q, share = down.astype(int), across.astype(int), (down % 1) * (across % 1)
    far = x[:, np.minimum(r + 1, before[0] - 1), np.minimum(q + 1, before[1] - 1)]
    model.check(x[:, r, q] * (1 - share) + far * share, x=x)


def test_weights_of_eight_bits_are_not_those_of_a_resize():
    body = """let at = i * 4410 * 256 / 4800; let left = at / 256;
        y[i] = mix(x[left], x[min(left + 1, 4409)], f32(at % 256) / 256.0);"""
    x, at = floats(4410), np.arange(3000) * 4410 * 256 // 4800
    each(3000, body, shapes={"x": [4410]}).check(np.interp(at / 256, np.arange(4410), x), x=x)
