"""Attention over a length from a buffer, and recurrent cells, however their loops are written."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import Compiled, each

STEP = """struct State { top: f32, total: f32, sums: array<f32, 4> }
    fn step(s: ptr<function, State>, j: u32) {
        var score = 0.0;
        for (var d = 0u; d < 4; d++) { score += q[d] * keys[j * 4 + d]; }
        let top = max((*s).top, score / 3);
        let fade = exp((*s).top - top); let share = exp(score / 3 - top);
        (*s).top = top; (*s).total = (*s).total * fade + share;
        for (var d = 0u; d < 4; d++) { (*s).sums[d] = (*s).sums[d] * fade + share * v[j * 4 + d]; }
    }"""
PLAIN = "for (var j = 0u; j < n[0]; j++) { step(&s, j); }"
BLOCKS = (
    "for (var b = 0u; b < n[0] / 4; b++) { for (var u = 0u; u < 4; u++) { step(&s, b * 4 + u); } }"
)
LOOPS = {
    "plain": PLAIN,
    "tail": BLOCKS + "for (var j = n[0] & ~3u; j < n[0]; j++) { step(&s, j); }",
    "remainder": BLOCKS + "for (var j = 0u; j < n[0] % 4; j++) { step(&s, n[0] / 4 * 4 + j); }",
    "signed": """let count = i32(n[0]); var j = 0;
        for (; j < count / 2 * 2; j += 2) { step(&s, u32(j)); step(&s, u32(j + 1)); }
        for (; j < count; j++) { step(&s, u32(j)); }""",
    "tiles": """for (var b = 0u; b < (n[0] + 7) / 8; b++) {
        for (var u = 0u; u < min(8, n[0] - b * 8); u++) { step(&s, b * 8 + u); } }""",
}


def attend(loops, first=lambda length: 0, sink=-np.inf, most_ops=12):
    body = f"""var s: State; s.top = -1e30; {loops}
        for (var d = 0u; d < 4; d++) {{ y[d] = s.sums[d] / s.total; }}"""
    shapes = {"keys": [38, 4], "v": [38, 4]}
    model = each(1, body, "q keys v n:u32 y!", more=STEP, shapes=shapes)
    assert model.is_native and "SOFTMAX" in model.ops and len(model.arithmetic) <= most_ops
    for length in (1, 4, 7, 36, 38):
        q, keys, v, rows = (
            floats(4),
            floats(38, 4),
            floats(38, 4, seed=1),
            slice(first(length), length),
        )
        powers = np.exp(keys[rows] @ q / 3)
        expected = powers @ v[rows] / (powers.sum() + np.exp(sink))
        for unread in (keys, v):
            unread[: rows.start] = unread[length:] = np.nan
        model.check(expected, q=q, keys=keys, v=v, n=[length])


@pytest.mark.parametrize("loops", LOOPS)
def test_blocks_and_tails_are_one_masked_attention(loops):
    attend(LOOPS[loops])


def test_a_window_that_starts_at_a_position_from_a_buffer():
    window = PLAIN.replace("j = 0u", "j = select(0u, n[0] - 5, n[0] > 5)")
    attend(window, first=lambda length: max(length - 5, 0), most_ops=14)


@pytest.mark.parametrize("sink", [0.0, 1.5])
@pytest.mark.parametrize(
    "loops", ["s.top = SINK; s.total = 1.0;" + PLAIN, PLAIN + "s.total += exp(SINK - s.top);"]
)
def test_a_sink_is_one_more_logit(loops, sink):
    attend(loops.replace("SINK", str(sink)), sink=sink, most_ops=13)


def test_a_tail_that_leaves_a_gap_is_not_joined():
    body = """var s = 0.0;
        for (var j = 0u; j < n[0] / 4 * 4; j++) { s += x[j]; }
        for (var j = n[0] / 4 * 4 + 1; j < n[0]; j++) { s += x[j]; }
        y[0] = s;"""
    model, x = each(1, body, "x n:u32 y!", shapes={"x": [38]}), floats(38)
    model.check(x[:8].sum() + x[9:11].sum(), x=x, n=[11])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("steps", [5, 36])
def test_an_lstm_is_one_product_for_each_step(steps):
    body = f"""var c = 0.0; h[i] = 0.0;
        for (var t = 0u; t < {steps}; t++) {{
            workgroupBarrier();
            let gates = vec4f(gate(t, i), gate(t, 8 + i), gate(t, 16 + i), gate(t, 24 + i));
            let open = 1 / (1 + exp(-gates));
            c = open.y * c + open.x * tanh(gates.z);
            workgroupBarrier();
            h[i] = open.w * tanh(c); y[t * 8 + i] = open.w * tanh(c);
        }}"""
    more = """var<workgroup> h: array<f32, 8>;
        fn gate(t: u32, row: u32) -> f32 {
            var s = 0.0;
            for (var k = 0u; k < 3; k++) { s += w[row * 3 + k] * x[t * 3 + k]; }
            for (var k = 0u; k < 8; k++) { s += u[row * 8 + k] * h[k]; }
            return s;
        }"""
    x, w, u = floats(steps, 3), floats(32, 3), floats(32, 8) / 4
    model = Compiled(body, "x w u y!", more=more, dispatch=[1], weights={"w": w, "u": u})
    assert model.is_native and model.ops.count("FULLY_CONNECTED") <= steps + 1
    outputs, c = [np.zeros(8)], 0
    for frame in x:
        enter, keep, fresh, leave = np.split(w @ frame + u @ outputs[-1], 4)
        c = sigmoid(keep) * c + sigmoid(enter) * np.tanh(fresh)
        outputs.append(sigmoid(leave) * np.tanh(c))
    model.check(outputs[1:], x=x)


@pytest.mark.parametrize("place", ["at * 2 + side", "side * 40 + at", "at * 3 + side"])
def test_a_cell_that_runs_both_ways_through_its_output(place):
    body = """for (var n = 0u; n < 40; n++) {
        var s = x[select(39 - n, n, group.x == 0) * 8 + t];
        if (n > 0) {
            for (var k = 0u; k < 8; k++) { s += u[i * 8 + k] * y[row(n - 1, group.x) * 8 + k]; }
        }
        y[row(n, group.x) * 8 + t] = tanh(s);
        storageBarrier();
    }"""
    more = f"""fn row(n: u32, side: u32) -> u32 {{
        let at = select(39 - n, n, side == 0); return {place}; }}"""
    x, u = floats(40, 8), floats(2, 8, 8) / 4
    options = {"weights": {"u": u}, "shapes": {"y": [120, 8]}}
    model = Compiled(body, "x u y!", more=more, dispatch=[2], **options)
    expected = np.zeros((120, 8))
    for side, times in enumerate((range(40), range(39, -1, -1))):
        state = np.zeros(8)
        for at in times:
            state = expected[eval(place, {"at": at, "side": side})] = np.tanh(
                x[at] + u[side] @ state
            )
    assert model.is_native or "3" in place and "WHILE" not in model.ops
    model.check(expected, x=x)


def test_a_cell_that_reads_its_own_output_backwards():
    body = """for (var t = 38; t >= 0; t--) {
        let at = i * 40 + u32(t); y[at] = tanh(y[at + 1] + x[at]); }"""
    model, x, y = (
        each(3, body, shapes={"x": [3, 40], "y": [3, 40]}),
        floats(3, 40),
        floats(3, 40, seed=1),
    )
    expected = y.copy()
    for t in range(38, -1, -1):
        expected[:, t] = np.tanh(expected[:, t + 1] + x[:, t])
    assert model.is_native
    model.check(expected, x=x, y=y)
