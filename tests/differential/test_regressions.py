"""One small kernel for each kind of fault that the differential tester has found."""

import numpy as np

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
