"""The smallest values at which a kernel does all of its work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from grammar.frozen import frozen
from grammar.types import round_up
from lowering.formula.core.linear import affine, minus
from lowering.formula.core.nodes import Div
from lowering.launch.assume.faults import Faults, Trial, Weight, span
from lowering.launch.assume.forms import Form, Leaf, kind_of, parts
from lowering.launch.assume.roles import Role, Roles
from lowering.launch.assume.terms import Trace, Unknown

Values = dict[Unknown, int]
Judge = Callable[[Values], Faults]

NEUTRAL = {Role.OFFSET: 0, Role.MODE: 0, Role.STEP: 1, Role.DIVISOR: 1}
RISES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)
# A pitch of this size is out of the way, and the terms that it scales stand out.
WIDE = 720720 << 24
# The search looks at no more terms than this in all, and then keeps what it has.
EFFORT = 3_000_000


@frozen
class Choice:
    """The `settled` values follow from shapes that were given, so no others would do."""

    values: Values
    roles: dict[Unknown, Role]
    settled: frozenset[Unknown] = frozenset()


def smallest(trace: Trace, roles: Roles, size: int) -> Choice:
    """Every extent from `size` up. Only a trial tells a padding from an extent."""
    paddings = Search(trace, roles.of, size).paddings(roles.margins)
    of = roles.of | dict.fromkeys(paddings, Role.OFFSET)
    values = Search(trace, of, size).values_from({})
    raised = [unknown for unknown, role in of.items() if role is Role.OFFSET and values[unknown]]
    return Choice(values, of | dict.fromkeys(raised, Role.EXTENT))


class Search:
    """`room` is the least that a difference of two sizes may be."""

    def __init__(
        self, trace: Trace, roles: Mapping[Unknown, Role], size: int, room: int = 0
    ) -> None:
        self.trace = trace
        self.roles = roles
        self.size = size
        self.room = room
        self.modes = sum(trace.bits[u] for u, role in roles.items() if role is Role.MODE)
        self.trials = 0
        self._most_trials = max(EFFORT // (len(trace.terms) + 1), 100)

    def paddings(self, margins: Sequence[Unknown]) -> list[Unknown]:
        """Those of `margins` that can be zero at no cost."""
        if not margins:
            return []
        values = self._repaired(self._start({}), self.work_faults)
        for margin in margins:
            without = {**values, margin: 0}
            if self.work_faults(without).weight <= self.work_faults(values).weight:
                values = without
        return [margin for margin in margins if not values[margin]]

    def values_from(self, least: Mapping[Unknown, int]) -> Values:
        """First what makes the kernel do its work, then what keeps its buffers in order."""
        values = self.dense(self._repaired(self._start(least), self.work_faults))
        repaired = self._repaired(values, self._all_faults)
        if repaired == values:
            return values
        dense = self.dense(repaired)
        return self._repaired({u: max(n, dense[u]) for u, n in repaired.items()}, self._all_faults)

    def work_faults(self, values: Values) -> Faults:
        return self._trial(values).faults(self.modes, self.room)

    def _all_faults(self, values: Values) -> Faults:
        return self._trial(values).faults(self.modes, self.room, of_layout=True)

    def _start(self, least: Mapping[Unknown, int]) -> Values:
        first = NEUTRAL | {Role.EXTENT: self.size, Role.PITCH: WIDE}
        return {unknown: least.get(unknown, first[role]) for unknown, role in self.roles.items()}

    def _trial(self, values: Values) -> Trial:
        self.trials += 1
        return Trial(self.trace, values, self.size)

    def _repaired(self, values: Values, faults_at: Judge) -> Values:
        """Raise the values that are to blame, as long as that leaves lighter faults."""
        faults = faults_at(values)
        while faults.blamed:
            blamed = [u for u in self.trace.unknowns(faults.blamed) if u in values]
            for candidate in self._raised(values, blamed):
                if self.trials >= self._most_trials:
                    return values
                if (weight := faults_at(candidate).weight) < faults.weight:
                    values = self._lowered(candidate, values, faults_at, weight)
                    faults = faults_at(values)
                    break
            else:
                break
        return values

    def _raised(self, values: Values, blamed: Sequence[Unknown]) -> Iterator[Values]:
        """Small rises first: one extent or pitch, all of them, all but one, then anything else."""
        sizes = [u for u in blamed if self.roles[u] in (Role.EXTENT, Role.PITCH)]
        groups = [[unknown] for unknown in sizes]
        if len(sizes) > 1:
            groups.append(sizes)
        if len(sizes) > 2:
            groups += [[other for other in sizes if other != unknown] for unknown in sizes]
        for tier in (groups, [[unknown] for unknown in blamed if unknown not in sizes]):
            for rise in RISES:
                for group in tier:
                    yield values | {u: self._next(u, values[u]) + rise for u in group}
        trial = self._trial(values)
        for unknown in blamed:
            for number in trial.equal_candidates(unknown):
                # The next multiple is the number itself, unless the value is past it already.
                yield values | {unknown: round_up(values[unknown] + 1, number)}

    def _next(self, unknown: Unknown, value: int) -> int:
        """An offset that cannot be zero is the extent of something."""
        return max(value + 1, self.size if self.roles[unknown] is Role.OFFSET else 0)

    def _lowered(self, values: Values, floor: Values, faults_at: Judge, most: Weight) -> Values:
        """Each value as near to `floor` as it can be with faults that weigh `most` or less."""
        for unknown in [u for u in values if values[u] != floor[u]]:
            if faults_at(values | {unknown: floor[unknown]}).weight <= most:
                values = values | {unknown: floor[unknown]}
                continue
            low, high = self._next(unknown, floor[unknown]), values[unknown]
            while low < high:
                middle = (low + high) // 2
                if faults_at(values | {unknown: middle}).weight <= most:
                    high = middle
                else:
                    low = middle + 1
            values = values | {unknown: high}
        return values

    def dense(self, values: Values) -> Values:
        """Each pitch just past what the faster digits cover, the fastest first."""
        pitches = [unknown for unknown, role in self.roles.items() if role is Role.PITCH]
        ones = values | dict.fromkeys(pitches, 1)
        values = values | dict.fromkeys(pitches, 0)
        for pitch in sorted(pitches, key=lambda pitch: self._order(ones | {pitch: WIDE})):
            dense = 1
            for access, address, region in self._trial(values | {pitch: WIDE}).live():
                scaled = {atom: c for atom, c in parts(address).items() if _is_scaled(c)}
                covered = span(minus(address, affine(0, scaled)), region) + access.width
                if scaled and not _is_scaled(covered):
                    finest = min(map(abs, scaled.values()))
                    dense = max(dense, math.ceil(round(covered * WIDE / finest, 3)))
            values[pitch] = dense
        return values

    def _order(self, values: Values) -> tuple[int, float]:
        """A pitch that scales more digits is further in; so is one that scales a faster digit."""
        addresses = (address for _, address, _ in self._trial(values).live())
        scaled = [[atom for atom, c in parts(each).items() if _is_scaled(c)] for each in addresses]
        atoms = max(scaled, key=len, default=[])
        return -len(atoms), min(map(_pace, atoms), default=math.inf)


def _is_scaled(coefficient: int) -> bool:
    return abs(coefficient) > WIDE >> 10


def _pace(form: Form) -> float:
    if isinstance(form, Leaf) and kind_of(form) == "id":
        return form.origin.value.pace
    fastest = min(map(_pace, form.args), default=math.inf)
    return fastest * form.divisor if isinstance(form, Div) else fastest
