"""Reductions and scans that a workgroup shares give the model of a plain loop."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import Compiled, integers
from tests.support.references import softmax

ROWS = 3
WIDTHS = [45, 4500]
SHARED = "var<workgroup> s: array<f32, 16>; var<workgroup> u: array<f32, 16>;"
SHARED += "var<workgroup> w: array<f32, 16>; var<workgroup> places: array<u32, 16>;"


def by_row(body, width, buffers="x y!", more="", **options):
    """A workgroup of 16 for each row, which starts at `row`."""
    body = f"const W = {width}u; let row = group.x * W; {body}"
    return Compiled(body, buffers, 16, SHARED + more, dispatch=[ROWS], **options)


def strided(statement):
    return f"for (var k = t; k < W; k += 16) {{ let v = x[row + k]; {statement} }}"


def plain(statement):
    return f"for (var k = 0u; k < W; k++) {{ let v = x[row + k]; {statement} }}"


def tree(statement, first=8):
    """`statement` merges the entries at `o` into those at `t`."""
    return f"""workgroupBarrier();
        for (var gap = {first}u; gap > 0; gap >>= 1) {{
            if (t < gap) {{ let o = t + gap; {statement} }}
            workgroupBarrier();
        }}"""


def result(value):
    return f"if (t == 0) {{ y[group.x] = {value}; }}"


UNROLLED = "".join(
    f"workgroupBarrier(); if (t < {gap}) {{ s[t] = join(s[t], s[t + {gap}]); }}"
    for gap in (8, 4, 2, 1)
)
# Each leaves the join of every invocation's `acc` in that of invocation 0.
NETWORKS = {
    "halving": f"s[t] = acc; {tree('s[t] = join(s[t], s[o]);')} acc = s[0];",
    "unrolled": f"s[t] = acc; {UNROLLED} acc = s[t];",
    "interleaved": """s[t] = acc;
        for (var gap = 1u; gap < 16; gap *= 2) {
            workgroupBarrier();
            if (t % (2 * gap) == 0) { s[t] = join(s[t], s[t + gap]); }
        }
        acc = workgroupUniformLoad(&s[0]);""",
    "butterfly": """for (var gap = 1u; gap < 16; gap <<= 1) {
            s[t] = acc; workgroupBarrier(); acc = join(acc, s[t ^ gap]); workgroupBarrier();
        }""",
    "serial": """s[t] = acc; workgroupBarrier();
        if (t == 0) { for (var n = 1; n < 16; n++) { acc = join(acc, s[n]); } }""",
    "subgroups": """acc = subgroupOP(acc);
        if (subgroupElect()) { s[t / 8] = acc; }
        workgroupBarrier(); acc = join(s[0], s[1]);""",
    "shuffles": """for (var gap = 4u; gap > 0; gap /= 2) {
            acc = join(acc, subgroupShuffleXor(acc, gap));
        }
        s[t] = acc; workgroupBarrier(); acc = join(s[0], s[8]);""",
}
JOINS = {
    "Add": ("0.0", "a + b", "SUM", np.sum),
    "Max": ("-3.4e38f", "max(a, b)", "REDUCE_MAX", np.max),
}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_is_one_reduction(network, join, width):
    start, joined, op, reference = JOINS[join]
    body = f"var acc = {start};" + strided("acc = join(acc, v);")
    body += NETWORKS[network].replace("OP", join) + result("acc")
    more = f"fn join(a: f32, b: f32) -> f32 {{ return {joined}; }}"
    options = {"subgroup_size": 8} if "subgroup" in body else {}
    model, x = by_row(body, width, more=more, **options), floats(ROWS, width)
    assert model.ops == [op]
    model.check(reference(x, 1), x=x)


@pytest.mark.parametrize(
    ("network", "weights"),
    [
        (tree("s[t] += s[o];", first=4), np.arange(16) < 8),
        (tree("s[t] -= s[o];"), [(-1) ** n.bit_count() for n in range(16)]),
        (tree("s[t] += 2.0 * s[o];"), [2 ** n.bit_count() for n in range(16)]),
        (tree("s[t] += s[o];", first=6), [1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 0, 0, 0, 0]),
    ],
    ids=["half the lanes", "differences", "weighted", "no power of two"],
)
def test_a_tree_that_is_no_plain_sum_keeps_its_weights(network, weights):
    x = floats(ROWS, 16)
    model = by_row(f"s[t] = x[i]; {network} {result('s[0]')}", 16, shapes={"x": x.shape})
    model.check(x @ weights, x=x)


def argmax(better, width):
    return by_row(
        f"""var best = -3.4e38f; var at = 0u; {strided("if (v > best) { best = v; at = k; }")}
        s[t] = best; places[t] = at;
        {tree(f"if ({better}) {{ s[t] = s[o]; places[t] = places[o]; }}")}
        {result("places[0]")}""",
        width,
        "x y:u32!",
    )


def tied(width):
    x = integers(0, 5, ROWS, width, dtype=np.float32)
    x[0, [3, 17, 32]] = x[1, [1, 2]] = 9
    return x


@pytest.mark.parametrize("width", WIDTHS)
def test_an_argmax_tree_that_breaks_ties_by_index(width):
    model = argmax("s[o] > s[t] || (s[o] == s[t] && places[o] < places[t])", width)
    assert model.arithmetic == ["ARG_MAX"]
    model.check(tied(width).argmax(1), x=tied(width))


def test_an_argmax_tree_that_leaves_ties_to_its_shape():
    lanes = [int(f"{n:04b}"[::-1], 2) for n in range(16)]
    order = np.array([k for lane in lanes for k in range(lane, 45, 16)])
    x = tied(45)
    model = argmax("s[o] > s[t]", 45)
    assert model.is_native and len(model.arithmetic) < 18
    model.check(order[x[:, order].argmax(1)], x=x)


WELFORD = "n += 1.0; let gap = v - mean; mean += gap / n; squares += gap * (v - mean);"
MERGE = """let n = s[t] + s[o]; let gap = u[o] - u[t];
    if (n > 0.0) {
        w[t] += w[o] + gap * gap * s[t] * s[o] / n; u[t] += gap * s[o] / n; s[t] = n;
    }"""


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "body",
    [
        plain(WELFORD) + result("squares / n"),
        f"{strided(WELFORD)} s[t] = n; u[t] = mean; w[t] = squares; {tree(MERGE)}"
        + result("w[0] / s[0]"),
    ],
    ids=["serial", "merged"],
)
def test_welford_is_a_variance(body, width):
    model = by_row(f"var n = 0.0; var mean = 0.0; var squares = 0.0; {body}", width)
    assert model.is_native and len(model.arithmetic) <= 5
    x = floats(ROWS, width) + 20
    model.check(x.astype(float).var(1), x=x)


@pytest.mark.parametrize(
    ("count", "counts"),
    [
        ("n = min(n + 1u, 20u);", np.minimum(np.arange(45) + 1, 20)),
        ("n = k % 20u + 1u;", np.arange(45) % 20 + 1),
        ("n = select(k + 1u, 9u, k > 30u);", np.where(np.arange(45) > 30, 9, np.arange(45) + 1)),
    ],
    ids=["capped", "restarted", "switched"],
)
def test_a_mean_whose_count_stops_rising_is_not_welford(count, counts):
    step = plain(f"{count} mean += (v - mean) / f32(n);")
    x, mean = floats(ROWS, 45), np.zeros(ROWS)
    for column, n in zip(x.T, counts, strict=True):
        mean += (column - mean) / n
    by_row(f"var n = 0u; var mean = 0.0; {step} {result('mean')}", 45).check(mean, x=x)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_compensated_sum_is_a_sum(width):
    step = "let term = v - lost; let next = sum + term; lost = (next - sum) - term; sum = next;"
    model = by_row(f"var sum = 0.0; var lost = 0.0; {plain(step)} {result('sum')}", width)
    assert model.ops == ["SUM"]
    model.check(floats(ROWS, width).sum(1), x=floats(ROWS, width))


ONLINE = "let top = max(peak, v); sum = sum * exp(peak - top) + exp(v - top); peak = top;"
RESCALE = """let top = max(s[t], s[o]);
    u[t] = u[t] * exp(s[t] - top) + u[o] * exp(s[o] - top); s[t] = top;"""


def normalized(body, width):
    store = strided("y[row + k] = exp(v - peak) / sum;")
    return by_row(f"var peak = -3.4e38f; var sum = 0.0; {body} {store}", width)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "body",
    [
        plain(ONLINE),
        f"{strided(ONLINE)} s[t] = peak; u[t] = sum; {tree(RESCALE)} peak = s[0]; sum = u[0];",
    ],
    ids=["serial", "merged"],
)
def test_an_online_softmax_is_a_softmax(body, width):
    model, x = normalized(body, width), 5 * floats(ROWS, width)
    assert model.ops == ["SOFTMAX"]
    model.check(softmax(x), x=x)


def test_an_online_softmax_that_forgets_to_rescale_is_not():
    model, x = normalized(plain("peak = max(peak, v); sum += exp(v - peak);"), 45), floats(ROWS, 45)
    assert model.ops != ["SOFTMAX"]
    totals = np.exp(x - np.maximum.accumulate(x, 1)).sum(1, keepdims=True)
    model.check(np.exp(x - x.max(1, keepdims=True)) / totals, x=x)


def test_an_online_sum_that_is_dropped_at_one_turn_is_not_a_softmax():
    model = normalized(plain(f"if (k == 290u) {{ sum = 0.0; }} {ONLINE}"), 300)
    x = floats(ROWS, 300)
    model.check(np.exp(x) / np.exp(x[:, 290:]).sum(1, keepdims=True), x=x)


def doubling(limit):
    return f"""s[t] = x[i];
        for (var gap = 1u; gap < {limit}; gap *= 2) {{
            workgroupBarrier(); var v = s[t]; if (t >= gap) {{ v += s[t - gap]; }}
            workgroupBarrier(); s[t] = v;
        }}
        y[i] = s[t];"""


SWEEPS = """s[t] = x[i];
    for (var gap = 1u; gap < 16; gap *= 2) {
        workgroupBarrier();
        if ((t + 1) % (2 * gap) == 0) { s[t] += s[t - gap]; }
    }
    if (t == 15) { s[t] = 0.0; }
    for (var gap = 8u; gap > 0; gap /= 2) {
        workgroupBarrier();
        if ((t + 1) % (2 * gap) == 0) { let v = s[t - gap]; s[t - gap] = s[t]; s[t] += v; }
    }
    workgroupBarrier(); y[i] = s[t];"""


@pytest.mark.parametrize(
    ("body", "exclusive"),
    [
        (doubling(16), False),
        (SWEEPS, True),
        ("y[i] = subgroupInclusiveAdd(x[i]);", False),
        ("y[i] = subgroupExclusiveAdd(x[i]);", True),
    ],
    ids=["doubling", "up and down", "subgroup inclusive", "subgroup exclusive"],
)
def test_a_scan_is_a_cumulative_sum(body, exclusive):
    options = {"subgroup_size": 16} if "subgroup" in body else {}
    model, x = by_row(body, 16, **options), floats(ROWS, 16)
    assert model.arithmetic == ["CUMSUM"]
    model.check(x.cumsum(1) - exclusive * x, x=x)


def test_a_scan_that_stops_early_is_a_window():
    x = floats(ROWS, 16)
    by_row(doubling(8), 16).check(x @ (np.tri(16) - np.tri(16, k=-8)).T, x=x)


@pytest.mark.parametrize("size", [4, 16])
def test_the_subgroup_size_decides_what_is_summed(size):
    model, x = by_row("y[i] = subgroupAdd(x[i]);", 16, subgroup_size=size), floats(ROWS * 16)
    model.check(x.reshape(-1, size).sum(1).repeat(size), x=x)


def halved(merge, *columns):
    """What `tree` leaves in the first lane, for a `merge` of (mine..., theirs...)."""
    while (half := columns[0].shape[1] // 2) > 0:
        columns = merge(*(c[:, :half] for c in columns), *(c[:, half:] for c in columns))
    return [column[:, 0] for column in columns]


@pytest.mark.parametrize(
    ("step", "merge"),
    [
        ("abs(s[t]) + abs(s[o])", lambda a, b: [abs(a) + abs(b)]),
        ("max(s[t] + s[o], 0.0)", lambda a, b: [np.maximum(a + b, 0)]),
        ("floor(s[t] + s[o])", lambda a, b: [np.floor(a + b)]),
    ],
)
def test_a_tree_that_adds_only_natural_numbers_is_no_sum(step, merge):
    model, x = by_row(f"s[t] = x[i]; {tree(f's[t] = {step};')} {result('s[0]')}", 16), floats(3, 16)
    model.check(halved(merge, x)[0], x=x)


def test_a_tree_that_skips_lanes_by_their_index():
    better = "found[o] >= 0 && (found[t] < 0 || s[o] > s[t])"
    body = f"""s[t] = select(0.0, x[i], t < 13); found[t] = select(-1, i32(t), t < 13);
        {tree(f"if ({better}) {{ s[t] = s[o]; found[t] = found[o]; }}")} {result("found[0]")}"""
    x, more = floats(3, 16) - 9, "var<workgroup> found: array<i32, 16>;"
    by_row(body, 16, "x y:i32!", more, shapes={"x": x.shape}).check(x[:, :13].argmax(1), x=x)


def test_a_mean_of_fractional_weights_is_not_one_of_counts():
    step = "let n = u[t] + u[o]; s[t] += (s[o] - s[t]) * u[o] / max(n, 1.0); u[t] = n;"
    model = by_row(f"s[t] = x[i]; u[t] = z[i]; {tree(step)} {result('s[0]')}", 16, "x z y!")
    x, z = floats(3, 16), np.abs(floats(3, 16)) / 20

    def merge(a, m, b, n):
        return a + (b - a) * n / np.maximum(m + n, 1), m + n

    model.check(halved(merge, x, z)[0], x=x, z=z)


def test_a_scan_that_pads_its_cells_against_bank_conflicts():
    body = """cells[padded(t)] = x[i];
        for (var gap = 1u; gap < 16; gap *= 2) {
            workgroupBarrier(); var v = cells[padded(t)];
            if (t >= gap) { v += cells[padded(t - gap)]; }
            workgroupBarrier(); cells[padded(t)] = v;
        }
        y[i] = cells[padded(t)];"""
    more = "var<workgroup> cells: array<f32, 20>; fn padded(n: u32) -> u32 { return n + n / 4; }"
    model = by_row(body, 16, more=more)
    assert model.ops == ["CUMSUM"]
    model.check(floats(ROWS, 16).cumsum(1), x=floats(ROWS, 16))
