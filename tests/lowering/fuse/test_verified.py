"""Pipelines that verification passes, and fails once the condition that protects them is off."""

import numpy as np
import pytest

from tests.lowering.fuse.test_hard_values import CASES
from tests.support.command import Workspace
from tests.support.kernels import entry, kernel

RANDOM = np.random.default_rng(0)


def table(name, values):
    return f"const {name} = array({', '.join(f'{value:.9e}f' for value in np.ravel(values))});"


def rows(body, start="0.0"):
    """Accumulates `t` over the eight elements `j` of row `i`."""
    return f"var t = {start}; for (var k = 0u; k < 8u; k++) {{ let j = i * 8u + k; {body}; }}"


def product(left, right, into):
    """Eight rows by eight columns, of four terms each."""
    term = f"{left}[i / 8u * 4u + k] * {right}[i % 8u * 4u + k]"
    return f"var t = 0.0; for (var k = 0u; k < 4u; k++) {{ t += {term}; }} {into};"


def softmax(source, power="{}", seed=None, result="y[i] = p"):
    return [
        (8, rows(f"t = max(t, {source}[j])", seed or f"{source}[i * 8u]") + " b[i] = t;"),
        (64, f"c[i] = exp({power.format(f'({source}[i] - b[i / 8u])')});"),
        (8, rows("t += c[j]") + " d[i] = t;"),
        (64, f"let p = c[i] / d[i / 8u]; {result};"),
    ]


def each(*bodies):
    return [(64, body) for body in bodies]


GELU = each(
    "a[i] = 0.7978845608 * (x[i] + 0.044715 * x[i] * x[i] * x[i]);",
    "b[i] = tanh(a[i]);",
)
IS_NAN = "(bitcast<u32>(p) & 0x7fffffffu) > 0x7f800000u"
TABLES = " ".join(
    [
        table("W", RANDOM.normal(size=32)),
        table("TINY", 1e-32 * RANDOM.normal(size=32)),
        table("PICK", np.eye(4)[[0, 1, 2, 3, 3, 1, 0, 2]]),
    ]
)

# By the case that names the condition: the invocations and the body of each step.
PIPELINES = {
    "metres_from_an_origin": each(
        "a[i] = x[i] - 51.4779;", "b[i] = a[i] * 111320.0;", "y[i] = b[i] + 2.0;"
    ),
    "a_padding_mask_with_a_bonus": each(
        "a[i] = 1.0 - x[i];", "b[i] = a[i] * -1e9;", "y[i] = z[i] + (b[i] + 0.5);"
    ),
    "a_shift_there_and_back": each("a[i] = x[i] + 12582912.0;", "y[i] = a[i] - 12582912.0;"),
    "two_scales_whose_product_vanishes": each("a[i] = x[i] * 1e-25;", "y[i] = a[i] * 1e-25;"),
    "a_quotient_that_is_floored_far_away": each(
        "a[i] = x[i] / 82.0;", "b[i] = a[i] * 2.0;", "y[i] = floor(b[i]);"
    ),
    "a_layer_on_differences_from_an_origin": [
        (32, "a[i] = x[i] - 200.0;"),
        (64, product("a", "W", "y[i] = t")),
    ],
    "a_layer_that_picks_a_reading": each(
        product("x", "PICK", "a[i] = t - 51.4779"), "y[i] = a[i] * 111320.0;"
    ),
    "a_layer_that_is_rounded_by_a_shift": each(
        product("x", "W", "a[i] = t"), "b[i] = a[i] + 12582912.0;", "y[i] = b[i] - 12582912.0;"
    ),
    "weights_that_would_vanish": each(product("x", "TINY", "a[i] = t"), "y[i] = a[i] * 1e-11;"),
    "queries_that_would_vanish": each(product("x", "z", "a[i] = t"), "y[i] = a[i] * 1e-11;"),
    "a_square_that_vanishes_unless_scaled_first": each(
        "a[i] = x[i] * z[i];", "b[i] = x[i] * x[i];", "y[i] = a[i] * x[i] + min(b[i], 0.0);"
    ),
    "the_inverse_root_of_zero": each("a[i] = inverseSqrt(abs(x[i]));", "y[i] = min(a[i], 2.0);"),
    "a_temperature_on_large_logits": softmax("x", "{} * 1.3"),
    "a_row_far_below_the_seed_of_its_maximum": softmax(
        "x", seed="-1e4", result=f"y[i] = select(p, 0.0, {IS_NAN})"
    ),
    "a_mean_that_is_floored": [
        (
            8,
            "var t = 0.0; for (var k = 0u; k < 41u; k++) { t += x[i * 41u + k]; } a[i] = t / 41.0;",
        ),
        (8, "y[i] = floor(a[i]);"),
    ],
    "a_key_that_is_never_read": [
        (
            64,
            "a[i] = -1e30; if (i % 8u <= i / 8u && i % 8u != 3u) { "
            + product("x", "z", "a[i] = t")
            + " }",
        ),
        *softmax("a"),
    ],
    "scores_below_their_mask": [
        (64, product("x", "z", "a[i] = select(-1e9, t, i % 8u <= i / 8u)")),
        *softmax("a"),
    ],
    "a_maximum_whose_padding_an_input_is_below": [
        (64, "a[i] = -1e30; if (i % 8u < 7u) { a[i] = x[i / 8u * 7u + i % 8u]; }"),
        (8, rows("t = max(t, a[j])", "a[i * 8u]") + " y[i] = t;"),
    ],
    "the_low_half_of_a_float": each("h[i] = f16(x[i]);", "y[i] = (x[i] - f32(h[i])) * 2048.0;"),
    "gelu_with_a_threshold_far_out": [
        *GELU,
        (64, "y[i] = 0.5 * x[i] * (1.0 + b[i]) * sign(2e7 - x[i]) * sign(3e38 - x[i]);"),
    ],
}
# Verification does not yet see these go wrong. Only `test_hard_values.py` does.
UNSEEN = {
    "a_quotient_that_is_floored_far_away",
    "a_layer_on_differences_from_an_origin",
    "a_layer_that_picks_a_reading",
    "queries_that_would_vanish",
    "a_square_that_vanishes_unless_scaled_first",
    "a_row_far_below_the_seed_of_its_maximum",
    "a_mean_that_is_floored",
    "scores_below_their_mask",
    "a_maximum_whose_padding_an_input_is_below",
}


def compile_steps(folder, steps, status):
    declarations = kernel("", "", "x z a! b! c! d! h:f16! y!", more=TABLES)
    entries = [
        entry(f"s{n}", f"if (i >= {count}u) {{ return; }} {body}")
        for n, (count, body) in enumerate(steps)
    ]
    flags = " ".join(f"--entry s{n} --dispatch s{n}=1" for n in range(len(steps)))
    return Workspace(folder).compile(
        "\n".join(["enable f16;", declarations, *entries]), flags, status
    )


@pytest.mark.parametrize("name", PIPELINES)
def test_the_pipeline_is_verified(name, tmp_path):
    assert "verified" in compile_steps(tmp_path, PIPELINES[name], 0).output


@pytest.mark.parametrize("name", [name for name in PIPELINES if name not in UNSEEN])
def test_it_fails_without_the_condition(name, tmp_path, monkeypatch):
    monkeypatch.setattr(*CASES[name][1])
    said = compile_steps(tmp_path, PIPELINES[name], 1).output
    assert "differ" in said or "verification is inconclusive" in said
