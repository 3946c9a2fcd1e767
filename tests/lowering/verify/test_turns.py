"""Turns that run at once give, bit for bit, what they give one by one, in far fewer steps."""

import numpy as np
import pytest

from lowering.verify.executor import memory, turns
from lowering.verify.executor.run import Kernel
from tests.support.steps import data_of, step_of, wgsl

LOOP = "for (var k = 0u; k < 200u; k++)"
WINDOW = "for (var d = 0u; d < 3u; d++)"
SHARED = "var<workgroup> tile: array<f32, 200>;"
AT_ONCE = [
    f"{LOOP} {{ s += x[k] * x[200u * i + k]; }}",
    f"{LOOP} {{ let v = x[k + i]; s = fma(v, v, s); m = max(v, m); }}",
    f"if (t % 3u == 1u) {{ {LOOP} {{ var v = x[k] * 2.0; s -= select(v, 1.0, k < t); }} }}",
    "var k = t; for (; k < 1500u + 9u * t; k += 8u) { s += x[k]; } m = f32(k);",
    f"var v = vec2f(); {LOOP} {{ v += vec2f(x[k], x[k + i]); }} s = v.x; m = v.y;",
    f"var n = 7u; {LOOP} {{ n *= 2u * k + 2u * t + 1u; }} s = f32(n);",
    f"""var a: array<f32, 200>; {LOOP} {{ a[k] = x[k + t]; }} {LOOP} {{ a[k] = a[k] * 0.5 + x[k]; }}
        {LOOP} {{ s += a[k] * a[199u - k]; }}""",
    f"""for (var k = t; k < 200u; k += 8u) {{ tile[k] = x[k]; }} workgroupBarrier();
        for (var r = 0u; r < 9u; r++) {{ {LOOP} {{ s += tile[k] * x[k + r]; }} }}""",
    f"{LOOP} {{ {WINDOW} {{ if (t + d > 1u && t + d < 8u) {{ s += x[k + t + d - 2u]; }} }} }}",
    f"{LOOP} {{ {WINDOW} {{ if (d == t) {{ continue; }} m = max(m, x[k + d * i]); }} }}",
    f"{LOOP} {{ var p = 0.0; for (var d = 0u; d < t; d++) {{ p += x[k + d]; }} s -= p * x[k]; }}",
    f"{LOOP} {{ if (t < 3u) {{ s += x[k + i]; }} else if (t > 9u) {{ m *= x[k]; }} }}",
    f"var n = 7u; {LOOP} {{ if (t < 3u) {{ n += k * t; }} }} s = f32(n);",
    f"for (var r = 0u; r < 20u; r++) {{ let at = r * 7u; {LOOP} {{ s += x[at + k + i]; }} }}",
]
ONE_BY_ONE = [
    f"{LOOP} {{ if (x[k] > 0.0) {{ s += x[k + i]; }} }}",
    f"{LOOP} {{ for (var d = 0u; d < k % 4u; d++) {{ s += x[d + i]; }} }}",
    f"{LOOP} {{ {WINDOW} {{ if (d == t) {{ break; }} s += x[k * d * 12u]; }} }}",
    f"{LOOP} {{ if (t == 1u) {{ break; }} s += x[k]; }}",
    f"{LOOP} {{ {WINDOW} {{ m = x[k + d]; }} }}",
    f"{LOOP} {{ let v = vec2f(x[k], x[k + 1u]); s += v[t % 2u]; }}",
    f"{LOOP} {{ s += x[k] * s + 0.001; }}",
    f"{LOOP} {{ s += x[k]; m += s; }}",
    f"{LOOP} {{ s += x[k]; s *= 0.5; }}",
    f"{LOOP} {{ s = x[k] - s; }}",
    f"{LOOP} {{ s += x[k]; k += 1u; }}",
    "for (var k = 0u; k < 200u - u32(s); k++) { s += 0.5; }",
    f"var a: array<f32, 201>; {LOOP} {{ a[k] = a[max(k, 1u) - 1u] + x[k]; }} s = a[199];",
    f"{LOOP} {{ s += select(x[k * 1000u], 0.0, k > 2u); }}",
    f"{LOOP} {{ s += x[k * 1000u]; }}",
    f"tile[t] = x[t]; {LOOP} {{ s += tile[k]; }}",
]


def run(body):
    text = wgsl(f"var s = 0.0; var m = -9.0; {body} y[i] = vec2f(s, m);", "x y:vec2f!", more=SHARED)
    x = np.random.default_rng(0).standard_normal(4000).astype(np.float32)
    return Kernel(step_of(text, (2,))).run(data_of({"x": x, "y": np.zeros(32, np.float32)}))


@pytest.mark.parametrize("body", AT_ONCE + ONE_BY_ONE)
def test_the_same_as_one_by_one(body, monkeypatch):
    if body in AT_ONCE:
        monkeypatch.setattr(memory, "SINGLY_WATCHED_STEPS", 0)
    quick = run(body)
    monkeypatch.setattr(turns, "FEWEST_TURNS", np.inf)
    slow = run(body)
    assert quick.written[0].values.tobytes() == slow.written[0].values.tobytes()
    assert quick.turns == slow.turns
    assert [type(fault) for _, fault in quick.faults] == [type(fault) for _, fault in slow.faults]
    assert (quick.steps < slow.steps / 4) == (body in AT_ONCE)
