"""The smallest dispatch that a kernel's own bounds checks ask for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from grammar import ir
from grammar.diagnostics import Unsupported
from grammar.walk import reachable, walk
from lowering.formula.budget import Budget
from lowering.formula.core.ranges import bounds
from lowering.formula.core.terms import extent
from lowering.formula.core.terms import walk as walk_terms
from lowering.formula.indices.tabulate import extremes
from lowering.launch.step import Step
from lowering.lift.attempts import Run, attempted
from lowering.lift.loops.plan import Plan
from lowering.lift.memory.accesses import Access, flattened
from lowering.lift.memory.versions import without_storage_tests

_NEAR_WORKGROUPS, _MOST_INVOCATIONS = 65_535, 1 << 28
_MARGINS = (_NEAR_WORKGROUPS, 2048, 64, 1)


def smallest_dispatch(
    step: Step, budget: Budget | None = None
) -> tuple[int | None, int | None, int | None]:
    """The workgroups along each axis that its guards let store: None if any number would."""
    axes, plan = _axes_looked_at(step.entry.function), Plan()
    counts: list[int | None] = [1, 1, 1]
    sizes = [1, 1, 1]
    for position in axes:
        counts[position] = _bound(_with_dispatch(step, sizes), position, plan, budget)
        sizes[position] = counts[position] or sizes[position]
    if len(axes) > 1 and any(counts[position] for position in axes):
        counts = _jointly(step, axes, counts, plan, budget)
    return counts[0], counts[1], counts[2]


def _jointly(
    step: Step, axes: list[int], alone: list[int | None], plan: Plan, budget: Budget | None
) -> list[int | None]:
    """A guard may tie two axes, as a triangle's does, so look along all of them at once.

    The grid is the widest that WebGPU allows by default. Only if an index of the kernel wraps
    around on it, as `id.y * width + id.x` may, is a narrower one taken: no host would go that far.
    """
    pending = [position for position in axes if alone[position]]
    for margin in _MARGINS:
        wide = _with_dispatch(
            step, ((alone[n] or 0) + margin if n in axes else 1 for n in range(3))
        )
        if ends := _ends(wide, pending, plan, budget):
            return [count and max(count, end) for count, end in zip(alone, ends, strict=True)]
        if not attempted(wide, _may_wrap, plan, budget):
            break
    raise Unsupported(
        "cannot tell from the kernel's bounds checks how many workgroups have work to do",
        step.entry.function.span,
        help="give --dispatch, or the step's `dispatch`",
    )


def _ends(step: Step, pending: list[int], plan: Plan, budget: Budget | None) -> list[int] | None:
    """An axis that ends whatever the others do is held there, which may show the end of another."""
    sizes = list(step.dispatch)
    while pending:
        found = attempted(_with_dispatch(step, sizes), _along_each_axis, plan, budget)
        if not any(found[position] for position in pending):
            return None
        for position in pending:
            sizes[position] = found[position] or sizes[position]
        pending = [position for position in pending if not found[position]]
    return sizes


def _may_wrap(run: Run) -> bool:
    """Does an index in a guard outgrow 32 bits?"""
    paths = (event.path for event in flattened(run.state.events) if isinstance(event, Access))
    return any(
        bounds(operand)[1] >= 1 << 31
        for term in walk_terms(*paths)
        for operand in term.args
        if operand.kind == "int" and not operand.is_data
    )


def _with_dispatch(step: Step, counts: Iterable[int]) -> Step:
    x, y, z = counts
    return replace(step, dispatch=(x, y, z))


def _stretched(step: Step, position: int, count: int) -> Step:
    return _with_dispatch(step, (count if n == position else step.dispatch[n] for n in range(3)))


def _bound(step: Step, position: int, plan: Plan, budget: Budget | None) -> int | None:
    """Along one axis. A near horizon comes first, so that ids do not overflow."""
    storing = functools.partial(_workgroups_that_store, position)
    width, numbers = step.entry.local_size[position], _numbers(step)

    def within(invocations: int, plan: Plan) -> int | None:
        return attempted(_stretched(step, position, invocations // width), storing, plan, budget)

    # A guard may let a second range of ids through, beyond a gap. Its own numbers say how far out.
    named = max((number for number in numbers if number < _MOST_INVOCATIONS), default=0)
    near = max(_NEAR_WORKGROUPS * width, min(2 * named, _MOST_INVOCATIONS))
    count = within(near, plan) or within(_MOST_INVOCATIONS, plan)
    if count or math.prod(numbers[-3:]) < _MOST_INVOCATIONS:  # too small for a guard further out
        return count
    with suppress(Unsupported):  # an index may overflow this far out
        count = within(1 << 32, Plan())
    if count and count * width > _MOST_INVOCATIONS:
        raise Unsupported(
            f"the kernel's bounds checks ask for {count * width:,} invocations along "
            f"{'xyz'[position]}; the limit for an inferred dispatch is {_MOST_INVOCATIONS:,}",
            step.entry.function.span,
            help="check the sizes, or give --dispatch",
        )
    return count


def _numbers(step: Step) -> list[int]:
    given = [value for parameter in step.parameters for value in parameter.values or ()]
    written = [n.value for n in reachable(step.entry.function) if isinstance(n, ir.Literal)]
    return sorted(n for n in (*given, *written) if isinstance(n, int) and n > 0)


def _along_each_axis(run: Run) -> list[int | None]:
    return [_workgroups_that_store(position, run) for position in range(3)]


def _axes_looked_at(function: ir.Function) -> list[int]:
    """The axes along which the kernel can tell workgroups apart."""
    ids = [p for p in function.parameters if p.builtin in ("global_invocation_id", "workgroup_id")]
    nodes = list(walk(function))
    whole = {node for node in nodes if isinstance(node, ir.Use) and node.symbol in ids}
    lanes = [
        (node.base, node.index.value)
        for node in nodes
        if isinstance(node, ir.Index) and node.base in whole and isinstance(node.index, ir.Literal)
    ]
    if len(lanes) < sum(node in whole for node in nodes):  # an id is passed on as a vector
        return [0, 1, 2]
    return [axis for axis in range(3) if any(lane == axis for _, lane in lanes)]


def _workgroups_that_store(position: int, run: Run) -> int | None:
    group, count, is_used = run.state.grid.groups[position], 1, False
    for event in flattened(run.state.events):
        if isinstance(event, Access) and event.value and event.memory.space == "storage":
            facts = run.resolver.no_facts.given(run.resolver(without_storage_tests(event.path)))
            telling = [event.address, *([event.value] if event.is_atomic else [])]
            tests = [test for test in facts.ordered if event.is_atomic or not test.is_data]
            is_used |= any(group in run.resolver(term).free for term in (*telling, *tests))
            reach = extremes(group, facts)
            count = max(count, reach[1] + 1 if reach else 1)
    return 1 if not is_used else count if count < extent(group) else None
