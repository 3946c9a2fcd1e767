"""The smallest values at which a kernel does all of its work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from lowering.launch.assume.faults import Trial, span
from lowering.launch.assume.linear import Atom, linear
from lowering.launch.assume.roles import Role, Roles
from lowering.launch.assume.terms import Trace, Unknown

Values = dict[Unknown, int]
Faults = Callable[[Values], list[int]]

NEUTRAL = {Role.OFFSET: 0, Role.MODE: 0, Role.STEP: 1, Role.DIVISOR: 1}
RISES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)
# A pitch of this size is out of the way, and the terms that it scales stand out.
WIDE = 720720 << 24
# The search looks at no more terms than this in all, and then keeps what it has.
EFFORT = 3_000_000


@dataclass(frozen=True, slots=True)
class Choice:
    values: Values
    roles: dict[Unknown, Role]


class Search:
    """`room` is the least that a difference of two sizes may be."""

    def __init__(self, trace: Trace, size: int, room: int = 0) -> None:
        self.trace = trace
        self.size = size
        self.room = room
        self.roles: dict[Unknown, Role] = {}
        self.trials_left = max(EFFORT // (len(trace.terms) + 1), 100)

    def choose(self, roles: Roles) -> Choice:
        """Every extent from `size` up. Only a trial tells a padding from an extent."""
        self.roles = dict(roles.of)
        if roles.margins:
            values = self._repaired(self._start({}), self._work_faults)
            for margin in roles.margins:
                without = {**values, margin: 0}
                if len(self._work_faults(without)) <= len(self._work_faults(values)):
                    values, self.roles[margin] = without, Role.OFFSET
        values = self.choose_from(self.roles, {})
        raised = [u for u, role in self.roles.items() if role is Role.OFFSET and values[u]]
        return Choice(values, self.roles | dict.fromkeys(raised, Role.EXTENT))

    def choose_from(self, roles: Mapping[Unknown, Role], least: Mapping[Unknown, int]) -> Values:
        self.roles = dict(roles)
        values = self._dense(self._repaired(self._start(least), self._work_faults))
        repaired = self._repaired(values, self._all_faults)
        if repaired == values:
            return values
        dense = self._dense(repaired)
        return self._repaired({u: max(n, dense[u]) for u, n in repaired.items()}, self._all_faults)

    def count_faults(self, roles: Mapping[Unknown, Role], values: Values) -> int:
        self.roles = dict(roles)
        return len(self._work_faults(values))

    def _start(self, least: Mapping[Unknown, int]) -> Values:
        first = NEUTRAL | {Role.EXTENT: self.size, Role.PITCH: WIDE}
        return {unknown: least.get(unknown, first[role]) for unknown, role in self.roles.items()}

    def _trial(self, values: Values) -> Trial:
        self.trials_left -= 1
        return Trial(self.trace, values, self.size)

    def _modes(self) -> int:
        return sum(self.trace.bits[u] for u, role in self.roles.items() if role is Role.MODE)

    def _work_faults(self, values: Values) -> list[int]:
        return self._trial(values).faults(self._modes(), self.room)

    def _all_faults(self, values: Values) -> list[int]:
        trial = self._trial(values)
        return trial.faults(self._modes(), self.room) + trial.layout_faults()

    def _repaired(self, values: Values, faults_at: Faults) -> Values:
        """Raise the values that are to blame, as long as that leaves fewer faults."""
        faults = faults_at(values)
        while faults:
            blamed = [u for u in self.trace.unknowns(reduce(or_, faults)) if u in values]
            for candidate in self._raised(values, blamed):
                if self.trials_left <= 0:
                    return values
                if len(fewer := faults_at(candidate)) < len(faults):
                    values = self._lowered(candidate, values, faults_at, len(fewer))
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

    def _next(self, unknown: Unknown, value: int) -> int:
        """An offset that cannot be zero is the extent of something."""
        return max(value + 1, self.size if self.roles[unknown] is Role.OFFSET else 0)

    def _lowered(self, values: Values, floor: Values, faults_at: Faults, most: int) -> Values:
        """Each value as near to `floor` as it can be with no more than `most` faults."""
        for unknown in [u for u in values if values[u] != floor[u]]:
            if len(faults_at(values | {unknown: floor[unknown]})) <= most:
                values = values | {unknown: floor[unknown]}
                continue
            low, high = self._next(unknown, floor[unknown]), values[unknown]
            while low < high:
                middle = (low + high) // 2
                if len(faults_at(values | {unknown: middle})) <= most:
                    high = middle
                else:
                    low = middle + 1
            values = values | {unknown: high}
        return values

    def _dense(self, values: Values) -> Values:
        """Each pitch just past what the faster digits cover, the fastest first."""
        pitches = [unknown for unknown, role in self.roles.items() if role is Role.PITCH]
        ones = values | dict.fromkeys(pitches, 1)
        values = values | dict.fromkeys(pitches, 0)
        for pitch in sorted(pitches, key=lambda pitch: self._order(ones | {pitch: WIDE})):
            dense = 1
            for access, address, region in self._trial(values | {pitch: WIDE}).live():
                scaled = [abs(c) for _, c in address.parts if _is_scaled(c)]
                rest = linear(part for part in address.parts if not _is_scaled(part[1]))
                covered = span(rest, region) + access.width
                if scaled and not _is_scaled(covered):
                    dense = max(dense, math.ceil(round(covered * WIDE / min(scaled), 3)))
            values[pitch] = dense
        return values

    def _order(self, values: Values) -> tuple[int, float]:
        """A pitch that scales more digits is further in; so is one that scales a faster digit."""
        addresses = (address for _, address, _ in self._trial(values).live())
        scaled = [[atom for atom, c in address.parts if _is_scaled(c)] for address in addresses]
        atoms = max(scaled, key=len, default=[])
        return -len(atoms), min(map(_pace, atoms), default=math.inf)


def _is_scaled(coefficient: int) -> bool:
    return abs(coefficient) > WIDE >> 10


def _pace(atom: Atom) -> float:
    if atom.op == "id":
        return atom.term.value.pace
    inner = (_pace(part) for operand in atom.operands for part, _ in operand.parts)
    return min(inner, default=math.inf) * (atom.operands[1].constant if atom.op == "/" else 1)
