"""Works out bytes that kernels wrote and the trace lacks, such as the cache after a prompt.

Each dispatch that they depend on is compiled by itself, and run in NumPy on the recorded bytes.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from grammar.diagnostics import CompileError
from lowering.classify import classify
from lowering.graph.arrays import byte_size, storage
from lowering.graph.evaluate import evaluate
from lowering.graph.ir import Graph
from lowering.recording.inference.footprints import lifted
from lowering.recording.inference.readings import readings_of
from lowering.recording.inference.runs import signature
from lowering.recording.inference.uniforms import fixed
from lowering.recording.traces.memory import Foreign, Pieces, Written, bytes_of, cut
from lowering.recording.traces.replay import Launch, Timeline


class Unknown(Exception):
    """The bytes come from something that a model cannot do."""


class Computer:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.graphs: dict[Hashable, tuple[Graph, dict[str, tuple[int, int]]]] = {}
        self.results: dict[Written, bytes] = {}

    def bytes_of(self, pieces: Pieces) -> bytes | None:
        try:
            for number in self.launches_behind(pieces):
                self.run(number)
            return self.known(pieces)
        except (Unknown, CompileError):
            return None

    def launches_behind(self, pieces: Pieces) -> list[int]:
        numbers, pending = set[int](), list(pieces)
        while pending:
            origin = pending.pop().origin
            if (
                isinstance(origin, Written)
                and origin not in self.results
                and origin.launch not in numbers
            ):
                numbers.add(origin.launch)
                for needed in self.operands(self.timeline.launches[origin.launch]).values():
                    pending += needed
        return sorted(numbers)

    def compiled(self, launch: Launch) -> tuple[Graph, dict[str, tuple[int, int]]]:
        """The graph, and the bytes that it reads of each binding."""
        settings = [*map(fixed, readings_of([launch]))]
        key = signature(launch), tuple(setting.items for setting in settings)
        if key not in self.graphs:
            if (formulas := lifted(launch, settings)) is None:
                raise Unknown
            fragment = classify(formulas, constants={}, keep=formulas.writes, shapes={})
            self.graphs[key] = fragment.graph, dict(formulas.read_ranges)
        return self.graphs[key]

    def operands(self, launch: Launch) -> dict[str, Pieces]:
        graph, reads = self.compiled(launch)
        needed = {*graph.outputs.values(), *(each for op in graph.ops for each in op.operands)}
        sizes = {
            name: reads[name][1]
            if name in reads and name not in graph.outputs
            else byte_size(tensor)
            for name, tensor in graph.inputs.items()
            if tensor in needed
        }
        named = ((use.variable.name, use.before) for use in launch.uses)
        return {name: cut(before, 0, sizes[name]) for name, before in named if name in sizes}

    def run(self, number: int) -> None:
        launch = self.timeline.launches[number]
        graph, operands = self.compiled(launch)[0], self.operands(launch)
        feeds = {
            name: np.frombuffer(
                self.known(operands.get(name, ())).ljust(byte_size(tensor), b"\0"),
                storage(tensor.dtype),
            )
            for name, tensor in graph.inputs.items()
        }
        results = evaluate(graph, feeds)
        for name in (use.variable.name for use in launch.uses if use.is_stored):
            self.results[Written(number, name)] = (
                results[name].tobytes() if name in results else b""
            )

    def known(self, pieces: Pieces) -> bytes:
        """What lies past the end of a result is a pool's leftovers, and is taken as zeros."""
        parts = []
        for piece in pieces:
            if isinstance(piece.origin, Foreign):
                raise Unknown
            if isinstance(piece.origin, Written):
                data = self.results.get(piece.origin, b"")[piece.offset :][: piece.size]
                parts.append(data.ljust(piece.size, b"\0"))
            else:
                parts.append(bytes_of((piece,)))
        return b"".join(parts)
