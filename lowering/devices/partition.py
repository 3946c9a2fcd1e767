"""Groups placed ops into as few runs on one device as their dependencies allow."""

from __future__ import annotations

from collections.abc import Sequence

from grammar.frozen import frozen
from lowering.graph.ir import Op, Tensor

# How many ops the exact search may look at before the greedy answer stands.
_SEARCH_BUDGET = 200_000


@frozen
class Partition:
    """Positions of ops in the graph, ascending. They read only from this and earlier partitions."""

    device: str
    ops: tuple[int, ...]


def partition(ops: Sequence[Op], devices: Sequence[str]) -> tuple[Partition, ...]:
    """`devices[i]` runs `ops[i]`.

    A partition loses nothing by taking every op that it can, so all that is open is the order
    of the devices. Two devices must alternate, and trying both starts is exact. With more, the
    problem is NP-hard (it contains shortest common supersequence), so the search has a budget.
    """
    schedule = _Schedule(ops, devices)
    names = list(dict.fromkeys(devices))
    best = min((schedule.greedy(first) for first in names), key=len, default=())
    if len(names) > 2 and len(best) > max(schedule.changes_ahead) + 1:
        return schedule.search(names, len(best) - 1) or best
    return best


class _Schedule:
    def __init__(self, ops: Sequence[Op], devices: Sequence[str]) -> None:
        producer: dict[Tensor | None, int] = {t: i for i, op in enumerate(ops) for t in op.outputs}
        self.devices = devices
        self.needs = [sorted({producer[t] for t in op.inputs if t in producer}) for op in ops]
        self.users: list[list[int]] = [[] for _ in ops]
        # The most changes of device on any path from each op to an output.
        self.changes_ahead = [0] * len(ops)
        for user in reversed(range(len(ops))):
            for needed in self.needs[user]:
                self.users[needed].append(user)
                changes = self.changes_ahead[user] + (devices[user] != devices[needed])
                self.changes_ahead[needed] = max(self.changes_ahead[needed], changes)

    def greedy(self, device: str) -> tuple[Partition, ...]:
        """Starts on `device`, then always moves to the one that holds up the longest path."""
        waiting = [len(needs) for needs in self.needs]
        ready: dict[str, list[int]] = {name: [] for name in self.devices}
        urgency = dict.fromkeys(ready, -1)

        def release(op: int) -> None:
            ready[self.devices[op]].append(op)
            urgency[self.devices[op]] = max(urgency[self.devices[op]], self.changes_ahead[op])

        for op, count in enumerate(waiting):
            if count == 0:
                release(op)
        partitions = []
        while any(ready.values()):
            taken = []
            while ready[device]:
                taken.append(ready[device].pop())
                for user in self.users[taken[-1]]:
                    waiting[user] -= 1
                    if waiting[user] == 0:
                        release(user)
            if taken:
                partitions.append(Partition(device, tuple(sorted(taken))))
            urgency[device] = -1
            device = max(urgency, key=urgency.__getitem__)
        return tuple(partitions)

    def search(self, names: list[str], most: int) -> tuple[Partition, ...] | None:
        """The shortest schedule of up to `most` partitions, breadth first over what is done."""
        count, budget = len(self.devices), _SEARCH_BUDGET
        states: dict[frozenset[int], tuple[Partition, ...]] = {frozenset(): ()}
        for _ in range(most):
            following: dict[frozenset[int], tuple[Partition, ...]] = {}
            for done, partitions in states.items():
                for device in names:
                    if (budget := budget - count) < 0:
                        return None
                    if taken := self._runnable(done, device):
                        longer = (*partitions, Partition(device, taken))
                        if len(done) + len(taken) == count:
                            return longer
                        following.setdefault(done.union(taken), longer)
            states = following
        return None

    def _runnable(self, done: frozenset[int], device: str) -> tuple[int, ...]:
        finished = set(done)
        for op, needs in enumerate(self.needs):
            if self.devices[op] == device and finished.issuperset(needs):
                finished.add(op)
        return tuple(sorted(finished - done))
