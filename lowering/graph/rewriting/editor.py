"""The driver of rewrite rules: a graph that knows who reads what, and a list of ops to revisit."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count
from typing import Any

from grammar.frozen import frozen
from lowering.graph.builder import Builder, Operand
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.operation import require
from lowering.graph.rewriting.bounds import Analysis
from lowering.graph.rewriting.jumps import BLURS, is_jump
from lowering.graph.rewriting.promises import NO_PROMISES, Promises
from lowering.identities.graphs import justification

Rewrite = Callable[["Editor", Op], Tensor | None]


@frozen
class Rule:
    """`rewrite` gives a tensor equal to the output of an op of one of these `kinds`, or None."""

    kinds: tuple[str, ...]
    rewrite: Rewrite

    def __post_init__(self) -> None:
        justification(self.rewrite)


def rule(*kinds: str) -> Callable[[Rewrite], Rule]:
    return lambda rewrite: Rule(kinds, rewrite)


class Editor(Builder):
    """Ops are visited in order, and again when an operand changes or loses its other readers."""

    def __init__(
        self, graph: Graph, promises: Promises = NO_PROMISES, *, is_loop: bool = False
    ) -> None:
        super().__init__()
        self.promises = promises
        self.bounds = Analysis(self, assume_finite=False)
        # "Of ordinary size" is no number, so these only tell data from masks and seeds.
        self.promised = Analysis(self, assume_finite=True) if promises.finite else self.bounds
        self._before_jumps: set[Tensor] = set()
        self.inputs = graph.inputs
        self.kinds: set[str] = set()  # of all ops so far, so that a rule can give up early
        self._readers: defaultdict[Tensor, dict[Op, None]] = defaultdict(dict)
        self._ranks: dict[Op, tuple[int, int]] = {}
        self._serials = count()
        self._position = 0
        self._pending: list[tuple[tuple[int, int], int, Op]] = []
        self._suspects: list[Tensor] = []
        values: dict[Tensor, Tensor] = {}
        for op in graph.ops:
            self._position += 1
            operands = op.inputs_through(values)
            values.update(zip(op.outputs, self.adopt(op, operands), strict=True))
        self.outputs = {key: values.get(tensor, tensor) for key, tensor in graph.outputs.items()}
        self._exposed = Counter(self.outputs.values())
        if is_loop:
            self._mark_before_jumps(self.outputs.values())
        self._sweep()

    def rewrite(self, rules: Iterable[Rule]) -> Editor:
        """Applies `rules` until none applies."""
        by_kind = defaultdict(list)
        for each in rules:
            for kind in each.kinds:
                by_kind[kind].append(each.rewrite)
        waiting = (op for op in self._ranks if op.kind in by_kind)
        self._pending = sorted((self._ranks[op], next(self._serials), op) for op in waiting)
        while self._pending:
            op = heapq.heappop(self._pending)[-1]
            if op in self._ranks:
                self._visit(op, by_kind[op.kind])
        return self

    def graph(self) -> Graph:
        """The ops as near to their first order as their operands allow."""
        ordered: dict[Op, None] = {}
        stack = sorted(self._ranks, key=self._ranks.__getitem__, reverse=True)
        while stack:
            producers = map(self.producer, stack[-1].operands)
            if missing := [op for op in producers if op and op not in ordered]:
                stack.extend(reversed(missing))
            else:
                ordered[stack.pop()] = None
        return Graph(self.inputs, dict(self.outputs), tuple(ordered))

    def ops_of(self, kind: str) -> list[Op]:
        return [op for op in self._ranks if op.kind == kind] if kind in self.kinds else []

    def readers(self, tensor: Tensor) -> list[Op]:
        return list(self._readers[tensor])

    def is_output(self, tensor: Tensor) -> bool:
        return self._exposed[tensor] > 0

    def is_private(self, tensor: Tensor) -> bool:
        """Whether one op reads it and nothing else does, so it may vanish into that op."""
        return len(self._readers[tensor]) == 1 and not self.is_output(tensor)

    def feeds_a_jump(self, tensor: Tensor) -> bool:
        """Whether an op rounds or compares it, however far on, with no product in between."""
        return tensor in self._before_jumps

    def private_path(self, tensor: Tensor, through: Container[str]) -> list[Op]:
        """The producers of private tensors from `tensor` up, ending with one not in `through`."""
        path: list[Op] = []
        while self.is_private(tensor) and (op := self.producer(tensor)):
            path.append(op)
            if op.kind not in through:
                break
            tensor = op.operands[0]
        return path

    def remake(self, op: Op, inputs: Sequence[Operand], **options: Any) -> Tensor:
        """An op like `op` that also does the work of the op being rewritten, and credits both."""
        spans, steps = self.spans, self.steps
        self.credit(op)
        (output,) = self.copy(op, inputs, **options)
        self.spans, self.steps = spans, steps
        return output

    def replay(self, path: Sequence[Op], tensor: Tensor) -> Tensor:
        """The ops of `path`, last first, on a new first operand."""
        for op in reversed(path):
            tensor = self.remake(op, [tensor, *op.inputs[1:]])
        return tensor

    def credit(self, op: Op) -> None:
        """Stamps the ops made from now on with the source of `op` too."""
        self.spans = tuple(dict.fromkeys((*op.spans, *self.spans)))
        self.steps = tuple(sorted({*op.steps, *self.steps}))

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Makes everything that reads `old` read `new`."""
        fits = (old.shape, old.dtype) == (new.shape, new.dtype)
        require(fits, f"a rewrite made {new.dtype}{new.shape} of {old.dtype}{old.shape}")
        moved = {old: new}
        stack = [old]
        while stack:
            old = stack.pop()
            new = _latest(moved, old)
            self._suspects.append(old)
            if self.feeds_a_jump(old):
                self._mark_before_jumps([new])
            if uses := self._exposed.pop(old, 0):
                self._exposed[new] += uses
                self.outputs = {key: new if t is old else t for key, t in self.outputs.items()}
            for op in self.readers(old):
                self._position = self._ranks[op][0]
                self._remove(op)
                results = self.adopt(op, [t and _latest(moved, t) for t in op.inputs])
                if results != op.outputs:
                    moved.update(zip(op.outputs, results, strict=True))
                    stack.extend(op.outputs)

    def _visit(self, op: Op, rewrites: Iterable[Rewrite]) -> None:
        stamp = op.spans, op.steps, self._ranks[op][0]
        for rewrite in rewrites:
            self.spans, self.steps, self._position = stamp
            result = rewrite(self, op)
            if result is not None and result is not op.output:
                self.substitute(op.output, result)
                self._sweep()
                return
            if self._suspects:
                self._sweep()

    def _sweep(self) -> None:
        """Removes the ops that have lost their last reader."""
        while self._suspects:
            tensor = self._suspects.pop()
            op = self.producer(tensor)
            if op and not any(self._readers[t] or self.is_output(t) for t in op.outputs):
                self._remove(op)
                for operand in op.operands:
                    if operand.data is None and self.is_private(operand):
                        self._revisit(self.readers(operand)[0])

    def _revisit(self, op: Op) -> None:
        heapq.heappush(self._pending, (self._ranks[op], next(self._serials), op))

    def _add(self, op: Op) -> None:
        super()._add(op)
        self.kinds.add(op.kind)
        self._ranks[op] = self._position, next(self._serials)
        for tensor in op.operands:
            self._readers[tensor][op] = None
        self._suspects.append(op.output)
        self._revisit(op)
        if is_jump(op) or (op.kind not in BLURS and any(map(self.feeds_a_jump, op.outputs))):
            self._mark_before_jumps(op.operands)

    def _mark_before_jumps(self, tensors: Iterable[Tensor]) -> None:
        stack = list(tensors)
        while stack:
            tensor = stack.pop()
            if tensor not in self._before_jumps:
                self._before_jumps.add(tensor)
                if (op := self.producer(tensor)) and op.kind not in BLURS:
                    stack.extend(op.operands)

    def _remove(self, op: Op) -> None:
        super()._remove(op)
        del self._ranks[op]
        for tensor in op.operands:
            self._readers[tensor].pop(op, None)
        self._suspects.extend(op.operands)


def _latest(moved: dict[Tensor, Tensor], tensor: Tensor) -> Tensor:
    while tensor in moved:
        tensor = moved[tensor]
    return tensor
