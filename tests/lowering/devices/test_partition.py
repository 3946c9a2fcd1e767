import itertools
import random

import pytest

from lowering.devices.partition import partition
from lowering.graph.ir import Op, Tensor


def graph_of(needs):
    results = [Tensor((), "float32") for _ in needs]
    return [Op("X", tuple(results[n] for n in ns), (results[i],)) for i, ns in enumerate(needs)]


def fewest(needs, devices):
    """The fewest runs of one device, over every order in which the ops can run."""

    def orders(done):
        if len(done) == len(needs):
            yield done
        for op, needed in enumerate(needs):
            if op not in done and set(needed) <= set(done):
                yield from orders((*done, op))

    return min(len(list(itertools.groupby(order, devices.__getitem__))) for order in orders(()))


@pytest.mark.parametrize("names", ["ab", "abc", "abcd"])
def test_partitions_are_ordered_complete_and_as_few_as_any_order_allows(names):
    generator = random.Random(names)
    for _ in range(60):
        needs = [[n for n in range(op) if generator.random() < 0.3] for op in range(7)]
        devices = generator.choices(names, k=7)
        parts = partition(graph_of(needs), devices)
        order = [op for part in parts for op in part.ops]
        assert sorted(order) == list(range(7))
        assert all(devices[op] == part.device for part in parts for op in part.ops)
        assert all(order.index(n) < order.index(op) for op in order for n in needs[op])
        assert len(parts) == fewest(needs, devices)


def test_following_the_longest_path_is_not_enough_with_three_devices():
    devices = list("abc" + "acb" + "cbc")
    needs = [[op - 1] if op % 3 else [] for op in range(9)]
    assert len(partition(graph_of(needs), devices)) == fewest(needs, devices) == 4


def test_a_search_that_runs_out_of_budget_still_gives_a_valid_order():
    devices = random.Random(0).choices("abcd", k=600)
    needs = [[op - 6] if op >= 6 else [] for op in range(600)]
    order = [op for part in partition(graph_of(needs), devices) for op in part.ops]
    assert [[op for op in order if op % 6 == lane] for lane in range(6)] == [
        list(range(lane, 600, 6)) for lane in range(6)
    ]


def test_no_ops_no_partitions():
    assert partition([], []) == ()
