"""The minimum cut of a small graph, by Dinic's method. SciPy has one, but is not worth its size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

Capacities = dict[int, dict[int, float]]


def source_side(capacities: Mapping[tuple[int, int], float], source: int, sink: int) -> set[int]:
    """The smallest set with `source` and without `sink` whose outgoing edges weigh least."""
    room: Capacities = defaultdict(dict)
    for (start, end), capacity in capacities.items():
        room[start][end] = capacity
        room[end].setdefault(start, 0.0)
    while sink in (levels := _levels(room, source)):
        onward = {
            node: [end for end in room[node] if levels.get(end) == level + 1]
            for node, level in levels.items()
        }
        _saturate(room, onward, source, sink)
    return set(levels)


def _levels(room: Capacities, source: int) -> dict[int, int]:
    """How many edges with room lie between the source and each node that it reaches."""
    levels, reached = {source: 0}, [source]
    for node in reached:
        for end, capacity in room[node].items():
            if capacity > 0 and end not in levels:
                levels[end] = levels[node] + 1
                reached.append(end)
    return levels


def _saturate(room: Capacities, onward: dict[int, list[int]], source: int, sink: int) -> None:
    """Fills every path of `onward` edges. Each edge is dropped once it is full or leads nowhere."""
    path = [source]
    while path:
        node = path[-1]
        if node == sink:
            edges = list(zip(path, path[1:], strict=False))
            flow = min(room[start][end] for start, end in edges)
            for start, end in edges:
                room[start][end] -= flow
                room[end][start] += flow
            path = [source]
        elif not onward[node]:
            path.pop()
            if path:
                onward[path[-1]].pop()
        elif room[node][onward[node][-1]] > 0:
            path.append(onward[node][-1])
        else:
            onward[node].pop()
