"""One small kernel for each kind of fault that the differential tester has found."""

import numpy as np
import pytest

from tests.support.command import floats
from tests.support.compiled import each, integers

WORDS = np.uint32([0, 1, 2, 5, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1])


def test_the_last_of_an_invocations_stores_to_one_cell_wins():
    body = "for (var k = 0u; k < 6u; k++) { y[i * 3u + at[i * 6u + k] % 3u] = x[k]; }"
    at, x, expected = integers(0, 3, 4, 6), floats(6), np.zeros((4, 3))
    for i, k in np.ndindex(4, 6):
        expected[i, at[i, k]] = x[k]
    each(4, body, "x at:u32 y!").check(expected, x=x, at=at)


def test_a_recurrence_carries_its_value_through_an_enclosing_loop():
    body = """var level = 1.0;
        for (var lap = 0u; lap < 2u; lap++) {
            for (var k = 0u; k < 40u; k++) { level = min(level + x[lap * 40u + k], f32(i)); }
        }
        y[i] = level;"""
    x, level = floats(80), np.ones(3)
    for step in x:
        level = np.minimum(level + step, np.arange(3))
    each(3, body).check(level, x=x)


def test_nested_remainders_of_a_full_word():
    model = each(8, "y[i] = (x[i] % 3u + 2u) % 3u;", "x:u32 y:u32!")
    model.check((WORDS % 3 + 2) % 3, x=WORDS.view(np.int32))


def test_an_index_that_uses_one_id_twice():
    body = "let row = i / 5u; y[i * 5u + row % 5u] += 1.0;"
    y = floats(65, 5)
    expected = y + (np.arange(5) == np.arange(65)[:, None] // 5 % 5)
    each(65, body, "y!", shapes={"y": [325]}).check(expected, y=y)


@pytest.mark.parametrize("row", [0, 2, 3, -1])
def test_a_guarded_store_at_a_row_from_data(row):
    body = "if (at[0] < 3u) { y[at[0] * 4u + i] = x[i]; }"
    model = each(4, body, "x at:u32 y!", shapes={"y": [3, 4]}, inout="y")
    x, y = floats(4), floats(3, 4)
    model.check(np.where(np.arange(3)[:, None] == row, x, y), x=x, y=y, at=[row])


def test_a_buffer_of_shift_counts_stays_a_tensor_of_words():
    model = each(8, "y[i] = x[i] >> by[i];", "x:u32 by:u32 y:u32!")
    assert model.inputs["by"]["dtype"] == np.int32
    counts = np.arange(8, dtype=np.uint32) * 9
    model.check(WORDS >> counts % 32, x=WORDS.view(np.int32), by=counts)


def test_scaled_half_precision_weights_stay_half_precision():
    body = """var sum = 0.0;
        for (var k = 0u; k < 256u; k++) { sum += f32(w[i * 256u + k]) * scales[i] * x[k]; }
        y[i] = sum;"""
    w, scales, x = floats(64, 256).astype(np.float16), floats(64), floats(256)
    model = each(64, body, "x w:f16 scales y!", weights={"w": w, "scales": scales})
    assert len(model.result.model) < 1.2 * w.nbytes
    model.check(w.astype(np.float32) @ x * scales, x=x)


def test_a_scatter_in_place_keeps_the_end_of_its_last_row():
    body = "y[i * 8u + at[i] % 3u] = 9.0; y[i * 8u + 5u] += y[i * 9u];"
    model, at, y = each(7, body, "at:u32 y!"), integers(0, 3, 7), floats(7, 8)
    expected, rows = y.copy(), np.arange(7)
    expected[rows, at] = 9
    expected[:, 5] += expected[rows, rows]
    size = model.inputs["y"]["shape"].prod()
    model.check(expected.ravel()[:size], at=at, y=y.ravel()[:size])


def test_two_sums_that_feed_each_other_are_not_multiplied_out():
    body = """var near = 1.0; var far = 0.25;
        for (var k = 0u; k < 24u; k++) {
            let next = (near + far) * 0.5 + x[i * 24u + k]; far = near - far * 0.25; near = next;
        }
        y[i] = near;"""
    x, near, far = floats(3, 24), 1.0, 0.25
    for column in x.T:
        near, far = (near + far) * 0.5 + column, near - far * 0.25
    each(3, body).check(near, x=x)


def test_a_shifted_index_from_data_keeps_its_bound():
    model, x = each(8, "y[i] = x[min(at[i], 5u) >> 1u];", "x at:u32 y!"), floats(3)
    model.check(x[np.minimum(WORDS, 5) >> 1], x=x, at=WORDS.view(np.int32))


def test_a_mirrored_read_of_half_precision():
    x = floats(6).astype(np.float16)
    model = each(8, "y[i] = f32(x[abs(i32(i) - 2)]);", "x:f16 y!")
    model.check(np.pad(x, (2, 0), "reflect").astype(np.float32), x=x)


def test_two_stores_to_a_cell_under_one_test_of_memory():
    body = """var seen = array<u32, 2>();
        for (var k = 0u; k < 2u; k++) { seen[k] = x[i] & k; }
        if (seen[1] != 0u) { seen[0] = max(seen[0], x[i]); seen[0]++; }
        y[i] = seen[0];"""
    x = np.arange(8)
    each(8, body, "x:u32 y:u32!", shapes={"x": [8]}).check((x + 1) * (x % 2), x=x)


@pytest.mark.parametrize("at", range(3))
def test_a_row_is_read_back_after_a_store_at_a_column_from_data(at):
    body = "rows[i * 4u + at[0] % 3u] += rows[i * 4u + 2u]; y[i] = rows[i * 4u + 1u];"
    model = each(4, body, "at:u32 rows! y!", shapes={"rows": [16]})
    rows = floats(4, 4)
    model.check(rows[:, 1] + rows[:, 2] * (at == 1), rows=rows, at=[at])


def test_a_value_survives_arithmetic_on_its_reshaped_view():
    body = "y[i] = insertBits(min(x[i], 1u), x[i], 1u, 5u);"
    x = np.arange(13) * 7
    each(13, body, "x:u32 y:u32!").check(np.minimum(x, 1) | (x % 32) << 1, x=x)


def test_a_turn_that_reads_what_the_turn_before_scattered():
    body = """for (var k = 0u; k < 4u; k++) {
            let at = i * 4u + (u32(abs(i32(i) - 2)) + k) % 4u;
            y[at] = max(y[at], y[i * 4u + k] * 0.5);
        }"""
    y = floats(5, 4)
    expected = y.copy()
    for i, k in np.ndindex(5, 4):
        at = (abs(i - 2) + k) % 4
        expected[i, at] = max(expected[i, at], expected[i, k] * 0.5)
    each(5, body, "y!").check(expected, y=y)


def test_a_hash_whose_constants_outgrow_64_bits():
    body = """s[t] = t + 1000; workgroupBarrier(); var hash = 1u;
        for (var k = 0u; k < 8; k++) { hash = hash * s[k] * 31 + x[k]; }
        y[i] = hash;"""
    model = each(8, body, "x:u32 y:u32!", more="var<workgroup> s: array<u32, 8>;")
    expected = 1
    for k, word in enumerate(WORDS.tolist()):
        expected = (expected * (k + 1000) * 31 + word) % 2**32
    model.check(np.full(8, expected), x=WORDS.view(np.int32))


def test_the_last_writer_of_a_cell_that_nobody_writes():
    body = """var cells: array<f32, 4>;
        for (var k = 0u; k < 3; k++) { cells[min(i * 2 + k, 3u)] = x[k]; }
        for (var k = 0u; k < 4; k++) { y[i * 4 + k] = cells[k]; }"""
    x, expected = floats(3), np.zeros((8, 4))
    for i, k in np.ndindex(8, 3):
        expected[i, min(i * 2 + k, 3)] = x[k]
    each(8, body).check(expected, x=x)


def test_an_index_whose_outer_digit_starts_before_the_array():
    x, by = floats(12), np.array([2])
    model = each(
        4, "y[i] = x[(3 * i + min(by[0], 2) + 2) % 12];", "x by:u32 y!", shapes={"x": [12]}
    )
    model.check(x[(3 * np.arange(4) + 4) % 12], x=x, by=by)


def test_a_store_at_an_index_from_data_that_needs_the_turn_before():
    body = """for (var k = at[i] % 4; k < 3; k++) {
            y[i * 3] = y[i * 3] * 31 + y[i * 3 + 2];
            y[i * 3 + k]++;
        }"""
    at, y = np.arange(5), integers(0, 9, 5, 3)
    expected = y.copy()
    for row, first in zip(expected, at % 4, strict=True):
        for k in range(first, 3):
            row[0] = row[0] * 31 + row[2]
            row[k] += 1
    each(5, body, "at:u32 y:u32!").check(expected, at=at, y=y)


def test_a_variable_that_is_carried_through_a_store_at_an_index_from_data():
    body = """var level = 1.0;
        for (var k = 0u; k < 5; k++) {
            var cells: array<f32, 4>;
            for (var j = 0u; j < 3; j++) { cells[at[k * 3 + j] % 4] = level * x[j] + 1; }
            level = cells[i];
        }
        y[i] = level;"""
    at, x, level = integers(0, 4, 5, 3), floats(3), np.ones(4)
    for places in at:
        cells = np.zeros((4, 4))
        for place, factor in zip(places, x, strict=True):
            cells[:, place] = level * factor + 1
        level = cells.diagonal()
    each(4, body, "x at:u32 y!").check(level, x=x, at=at)


def test_a_load_in_a_test_that_only_later_turns_make():
    body = """var sum = 0.0; var other = 0.0;
        for (var k = 0u; k <= i; k++) {
            sum += x[k];
            if (stop[(i + 2) % 7] < -3) { break; }
            other = clamp(other + x[k], -4, 4);
        }
        y[i] = sum;"""
    x, stop = floats(7), np.array([0, -9, 0, 0, -9, 0, 0])
    expected = np.where(np.roll(stop, -2) < -3, x[0], x.cumsum())
    each(7, body, "x stop:i32 y!").check(expected, x=x, stop=stop)


@pytest.mark.filterwarnings("error")
def test_a_falling_table_of_words():
    sizes = np.uint32([4, 2, 0])
    body = "var sum = 0.0; for (var k = 0u; k < 3; k++) { sum += x[i + n[k]]; } y[i] = sum;"
    x = floats(8)
    each(4, body, "x n:u32 y!", weights={"n": sizes}).check(x[:4] + x[2:6] + x[4:], x=x)


def test_minus_infinity_stays_out_of_the_written_out_sums_that_lack_it():
    body = """let a = x[4 * i]; let b = x[4 * i + 1]; let c = x[4 * i + 2]; let d = x[4 * i + 3];
        y[4 * i] = a + b; y[4 * i + 1] = a + b + c; y[4 * i + 2] = b + d; y[4 * i + 3] = c + d;"""
    x = floats(8, 4)
    x[::2, 3] = -np.inf
    a, b, c, d = x.T
    expected = np.stack([a + b, a + b + c, b + d, c + d], 1)
    got = each(8, body)(x=x)["y"].reshape(8, 4)
    np.testing.assert_allclose(got.clip(-1e30), expected.clip(-1e30), atol=1e-5)


@pytest.mark.parametrize("op", ["/", "%"])
def test_a_divisor_from_data_that_can_only_be_zero(op):
    model = each(8, f"y[i] = x[i] {op} (i32(i / 8) >> by[i]);", "x:i32 by:u32 y:i32!")
    x = np.arange(-4, 4)
    model.check(x * (op == "/"), x=x, by=np.arange(8))
