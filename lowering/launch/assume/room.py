"""Makes assumed extents and workgroup counts fill the buffers whose shapes were given.

With `--shape y=8,64`, the kernel `if (r < rows && c < cols) { y[r * cols + c] = ...; }` gets
rows = 8 and cols = 64, and one that stores a row for each workgroup gets 8 workgroups.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, product

from grammar.diagnostics import BadInput
from lowering.formula.core.linear import linear
from lowering.launch.assume.faults import Trial
from lowering.launch.assume.forms import parts
from lowering.launch.assume.roles import Role
from lowering.launch.assume.search import Choice, Search, Values
from lowering.launch.assume.terms import Term, Trace, Unknown, behind
from lowering.launch.assume.trace import trace_kernels
from lowering.launch.step import Draft

Shape = tuple[int, ...]
Counts = tuple[int, int, int]

LARGEST = (1 << 31) - 1
MOST_CANDIDATES = 1500


def largest(fits: Callable[[int], bool], low: int, high: int = LARGEST) -> int:
    """The last number from `low` to `high` that fits, given that all before it do; or `low`."""
    step = 1
    while low < high and fits(trial := min(low + step, high)):
        low, step = trial, 2 * step
    while step := step // 2:
        low += step * (low + step <= high and fits(low + step))
    return low


def fitted_extents(
    trace: Trace, choice: Choice, sizes: Mapping[str, int], shapes: Mapping[str, Shape]
) -> Choice:
    """`choice` with the extents that `shapes` settle. `sizes` are those shapes in bytes."""
    search = Search(trace, choice.roles, 1)
    values, settled = choice.values, set[Unknown]()

    def trial(changes: Values) -> Trial:
        return Trial(trace, search.dense({**values, **changes}), 1)

    def growing(name: str) -> list[Unknown]:
        free = (u for u in values if choice.roles[u] is Role.EXTENT and u not in settled)
        reach = trial({}).reach(name)
        return [u for u in free if trial({u: 2 * values[u] + 4096}).reach(name) > reach]

    pending = [name for name in _outputs_first(trace, shapes) if not _is_table(trace, name)]
    while pending := [name for name in pending if growing(name)]:
        fits = (_fit(trial, name, growing(name), sizes[name], shapes[name]) for name in pending)
        if not (found := next(filter(None, fits), None)):
            if trial({}).reach(pending[0]) >= sizes[pending[0]]:
                break
            raise BadInput(
                f"the shape of `{pending[0]}` does not tell the sizes that were left unsaid, "
                "and at assumed ones only a part of it would be used",
                growing(pending[0])[0].owner.span,
                help="give them with --param or --override; `nxpu check` lists them",
            )
        values = search.dense({**values, **found})
        settled |= set(found)
    return Choice(values, choice.roles, frozenset(settled))


def _fit(
    trial: Callable[[Values], Trial], name: str, extents: Sequence[Unknown], size: int, shape: Shape
) -> Values | None:
    """The one choice that follows most of the axes of `shape`, and then reaches furthest."""
    runs = combinations(range(len(shape) + 1), 2)
    lengths = {math.prod(shape[start:end]) for start, end in runs}
    pitches = {size // math.prod(shape[:axis]) for axis in range(1, len(shape))} - {size}
    candidates = []
    if len(extents) == 1:
        lengths.add(largest(lambda n: trial({extents[0]: n}).reach(name) <= size, 1, size))
    for numbers in product(sorted(lengths), repeat=len(extents)):
        if len(lengths) ** len(extents) > MOST_CANDIDATES:
            return None
        at = trial(found := dict(zip(extents, numbers, strict=True)))
        if 0 < (reach := at.reach(name)) <= size:
            candidates.append(((len(pitches.intersection(_strides(at, name))), reach), found))
    best = max((score for score, _ in candidates), default=None)
    winners = [found for score, found in candidates if score == best]
    if len(extents) == 1 and winners:  # a kernel that rounds its size up has several
        return winners[0]
    return winners[0] if len(winners) == 1 else None


def _strides(trial: Trial, name: str) -> Iterator[int]:
    for access, address, _ in trial.live():
        if access.buffer.name == name:
            yield from (abs(stride) for stride in parts(address).values())
            # An unsaid offset is 0 for now, but the rows that it picks are rows too.
            for unknown in trial.trace.unknowns(access.address.sources):
                if trial.values.get(unknown) == 0:
                    moved = Trial(trial.trace, {**trial.values, unknown: 1}, 1)
                    yield linear(moved.forms.of(access.address))[0] - linear(address)[0]


def _outputs_first(trace: Trace, names: Mapping[str, object]) -> list[str]:
    accesses = sorted(trace.accesses, key=lambda access: not access.is_store)
    return list(dict.fromkeys(a.buffer.name for a in accesses if a.buffer.name in names))


def _addressing(trace: Trace, name: str) -> set[Term]:
    return behind(access.address for access in trace.accesses if access.buffer.name == name)


def _is_table(trace: Trace, name: str) -> bool:
    """Is the place in a buffer read from another? Its size then says nothing of the work."""
    return any(term.op == "load" for term in _addressing(trace, name))


def spanned_buffers(draft: Draft, axes: Sequence[int]) -> list[str]:
    """The buffers of given size that workgroups along `axes` share out: outputs, or else inputs."""
    trace = trace_kernels([draft])
    names = []
    for name in _outputs_first(trace, draft.sizes):
        ids = [term.value for term in _addressing(trace, name) if term.op == "id"]
        is_placed = _is_table(trace, name) or any(each.is_dynamic for each in ids)
        if not is_placed and any(each.count is None and each.axis in axes for each in ids):
            names.append(name)
    stored = {access.buffer.name for access in trace.accesses if access.is_store}
    return [name for name in names if name in stored] or names


def filling_counts(
    draft: Draft, counts: Counts, axes: Sequence[int], names: Sequence[str], local_size: Counts
) -> Counts:
    """`counts`, raised along `axes` until the buffers `names` are full: the widest step first."""

    @cache
    def trial(workgroups: Counts) -> Trial:
        return Trial(trace_kernels([replace(draft, workgroups=workgroups)]), {}, 1)

    def room(name: str, axis: int, count: int) -> int:
        return draft.sizes[name] - trial(along(counts, axis, count)).reach(name)

    def step(name: str, axis: int) -> int:
        count = counts[axis]
        return room(name, axis, count) - room(name, axis, count + 1)

    def needed(name: str, axis: int, is_last: bool) -> int:
        most = draft.sizes[name]
        count = largest(lambda count: room(name, axis, count) >= 0, counts[axis], most)
        if count == most:  # more workgroups reach no further
            return counts[axis]
        stride = room(name, axis, count) - room(name, axis, count + 1)
        is_ragged = is_last and room(name, axis, count) * local_size[axis] >= stride
        return count + is_ragged

    widths = {axis: max(map(partial(step, axis=axis), names)) for axis in axes}
    for axis in (order := sorted(axes, key=widths.__getitem__, reverse=True)):
        counts = along(counts, axis, max(needed(name, axis, axis == order[-1]) for name in names))
    return counts


def along(counts: Counts, axis: int, count: int) -> Counts:
    x, y, z = (count if position == axis else counts[position] for position in range(3))
    return x, y, z
