import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from lowering.emit import read, serialize
from lowering.graph.builder import Builder
from lowering.graph.lazy import Lazy, deferred, release

WEIGHTS = np.random.default_rng(0).standard_normal((300, 500), np.float32)


def turned_and_scaled(builder, weights):
    turned = builder.op("TRANSPOSE", weights, [1, 0])
    cut = builder.op("SLICE", builder.reshape(turned, (250, 600)), [10, 0], [240, 600])
    return builder.op("MUL", cut, np.arange(600, dtype=np.float32))


def expected(weights):
    return weights.T.reshape(250, 600)[10:] * np.arange(600, dtype=np.float32)


def test_folding_a_weight_holds_no_copy_of_it():
    tracemalloc.start()
    folded = turned_and_scaled(Builder(), WEIGHTS)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < WEIGHTS.nbytes / 4
    np.testing.assert_array_equal(folded.data, expected(WEIGHTS))


def test_a_recipe_reads_like_its_array():
    lazy, values = turned_and_scaled(Builder(), WEIGHTS).data, expected(WEIGHTS)
    assert (lazy.min(), lazy.max(), len(lazy)) == (values.min(), values.max(), 240)
    np.testing.assert_array_equal(lazy.max(axis=1), values.max(axis=1))
    np.testing.assert_array_equal(1 - abs(lazy)[3], 1 - abs(values)[3])
    moved = lazy.reshape(-1, 2, 300).transpose(2, 0, 1)
    assert isinstance(moved, Lazy)
    np.testing.assert_array_equal(moved, values.reshape(-1, 2, 300).transpose(2, 0, 1))


def test_only_equal_recipes_are_one_constant():
    builder = Builder()
    first = builder.constant(turned_and_scaled(Builder(), WEIGHTS).data)
    assert builder.constant(turned_and_scaled(Builder(), WEIGHTS).data) is first
    assert builder.constant(turned_and_scaled(Builder(), -WEIGHTS).data) is not first
    halves = builder.ops("SPLIT", 0, WEIGHTS, num_splits=2)
    np.testing.assert_array_equal([half.data for half in halves], np.split(WEIGHTS, 2))


def test_a_shared_part_of_a_recipe_is_made_once():
    calls = []

    def average(first, second):
        calls.append(1)
        return (first + second) / 2

    value = WEIGHTS
    for _ in range(12):
        value = deferred(average, value, value, shape=WEIGHTS.shape, dtype="float32")
    np.testing.assert_array_equal(np.asarray(value), WEIGHTS)
    assert len(calls) == 12


def test_signatures_store_equal_weights_once_however_they_were_made():
    def product(make):
        builder = Builder()
        x = builder.input((1, 600))
        y = builder.op("FULLY_CONNECTED", x, make(builder), None)
        return builder.finish({"x": x}, {"y": y})

    lazy = product(lambda builder: turned_and_scaled(builder, WEIGHTS))
    data = serialize({"lazy": lazy, "plain": product(lambda _: expected(WEIGHTS))})
    assert len(data) < 1.01 * expected(WEIGHTS).nbytes
    for graph in read(data).signatures.values():
        np.testing.assert_array_equal(graph.ops[0].operands[1].data, expected(WEIGHTS))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("mode", "is_released"), [("r", True), ("c", False)])
def test_the_pages_of_a_read_only_file_are_given_back(tmp_path, mode, is_released):
    path = tmp_path / "weights.bin"
    WEIGHTS.tofile(path)
    view = np.asarray(np.memmap(path, np.float32, mode)).reshape(WEIGHTS.shape)[1:]
    view.sum()
    release(view)
    maps = Path("/proc/self/smaps").read_text()
    resident = int(re.search(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", maps, re.DOTALL)[1])
    assert (resident == 0) == is_released
    np.testing.assert_array_equal(view, WEIGHTS[1:])
