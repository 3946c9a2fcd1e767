import pytest

from grammar.frontend import load
from lowering.recording.traces.effects import effects_of
from tests.support.webgpu_apps import kernel

HELPERS = """
struct P { size: u32, position: u32 }
fn at(row: u32, i: u32) -> u32 { return row * 16u + i; }
fn put(slot: ptr<storage, f32, read_write>, value: f32) { *slot = value; }
"""


@pytest.mark.parametrize(
    ("body", "loads", "moves"),
    [
        ("if (i < p.size) { b[i] = a[p.position]; }", False, False),
        ("b[i] += a[i];", True, False),
        ("if (i < arrayLength(&b)) { b[i] = f32(p.position); }", False, False),
        (
            "var s = 0.0; for (var t = 0u; t < p.position; t++) { s += a[t]; } b[i] = s;",
            False,
            False,
        ),
        ("let q = p; if (i < q.size) { b[i] = a[q.position]; }", False, False),
        ("let q = p; b[q.position] = a[i];", False, True),
        ("let q = &p; b[(*q).position] = a[i];", False, True),
        ("b[at(p.position, i)] = a[i];", False, True),
        ("put(&b[p.position], a[i]);", False, True),
        ("let slot = &b[p.position]; *slot = *slot + a[i];", True, True),
        ("if (i != p.position) { return; } b[i] = a[i];", False, True),
        ("for (var t = 0u; t < 4u; t++) { if (t > p.position) { break; } b[t] = 1; }", False, True),
        ("var k = 0u; if (p.position > 3u) { k = 1u; } b[k] = a[i];", False, True),
    ],
)
def test_what_a_kernel_does_with_its_output(body, loads, moves):
    (entry,) = load(HELPERS + kernel(body, "var<uniform> p: P", "a", "b!"), "k").entry_points
    effects, output = effects_of(entry), entry.variables[-1]
    assert list(effects.steering) == [output]
    assert effects.loads(output) == loads
    assert any(part.end == 8 for part in effects.steering[output]) == moves
