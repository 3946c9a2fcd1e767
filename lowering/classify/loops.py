"""Recurrences, unrolled or as WHILE. What does not change from turn to turn is computed once."""

from __future__ import annotations

from collections.abc import Callable

from lowering.classify.context import Lowerer
from lowering.classify.unrolling import Unroller
from lowering.formula.contexts import definition
from lowering.formula.core.arrays import Array, Final, Recurrence, State
from lowering.formula.core.nodes import Load
from lowering.formula.core.terms import Term
from lowering.formula.recurrences import can_unroll, reachable
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Tensor


class Dependencies:
    """Which loops' turns a value changes with."""

    def __init__(self) -> None:
        self._known: dict[Term | Array, frozenset[Recurrence]] = {}

    def __call__(self, item: Term | Array) -> frozenset[Recurrence]:
        if item not in self._known:
            self._known[item] = self._find(item)
        return self._known[item]

    def _find(self, item: Term | Array) -> frozenset[Recurrence]:
        if isinstance(item, State):
            return frozenset((item.loop,))
        if isinstance(item, Final):
            terms = [term for state in reachable(item.state) for term, _ in definition(state)]
            return frozenset().union(*map(self, terms)) - {item.state.loop}
        if isinstance(item, Array):
            return frozenset().union(*(self(term) for term, _ in definition(item)))
        inner = [self(arg) for arg in item.args if arg.is_data]
        return frozenset().union(
            *inner, *([self(item.cell.array)] if isinstance(item, Load) else [])
        )


class Inside:
    """The graph of a loop's condition or body. `captured` is shared by the two."""

    def __init__(
        self, loop: Recurrence, initial: dict[State, Tensor], captured: list[Tensor]
    ) -> None:
        self.loop, self.builder = loop, Builder()
        self.states = {state: self.builder.input(t.shape, t.dtype) for state, t in initial.items()}
        self._captured = captured
        self._passed: dict[Tensor, Tensor] = {}

    def passed(self, tensor: Tensor) -> Tensor:
        """A tensor of the enclosing graph, as this one sees it."""
        if tensor.data is not None:
            return tensor
        if tensor not in self._passed:
            self._passed[tensor] = self.builder.input(tensor.shape, tensor.dtype)
            if tensor not in self._captured:
                self._captured.append(tensor)
        return self._passed[tensor]

    def finish(self, results: list[Tensor], *, passes_on: bool) -> Graph:
        extras = [self.passed(tensor) for tensor in self._captured]
        inputs, outputs = (
            [*self.states.values(), *extras],
            [*results, *(extras if passes_on else [])],
        )
        return self.builder.finish(
            *({f"v{n}": t for n, t in enumerate(side)} for side in (inputs, outputs))
        )


def lower_loop(
    lowerer: Lowerer, wanted: list[State], within: Callable[[Inside], Lowerer]
) -> dict[State, Tensor]:
    loop, states = wanted[0].loop, reachable(*wanted)
    assert loop.condition is not None
    if can_unroll(loop, states):
        return Unroller(lowerer, loop, states).finals(wanted)
    initial = {state: lowerer.array(state.initial) for state in states if state.initial}
    captured: list[Tensor] = []
    test, body = (Inside(loop, initial, captured) for _ in range(2))
    goes_on = within(test).value(lowerer.prepared(loop.condition))
    in_body = within(body)
    following = [in_body.array(state.following) for state in states if state.following]
    lowerer.builder.spans = (loop.span,)
    lowerer.miss(loop.key, "WHILE", f"this loop has no tensor form: {loop.reason}")
    results = lowerer.builder.ops(
        "WHILE",
        *initial.values(),
        *captured,
        cond=test.finish([test.builder.reshape(goes_on.tensor, ())], passes_on=False),
        body=body.finish(following, passes_on=True),
    )
    return dict(zip(states, results, strict=False))
