"""What is wrong with a choice of values, and how much room the kernel needs at them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import chain
from operator import or_

from grammar.frozen import frozen
from grammar.ir import Variable
from grammar.types import U32, round_up, runtime_array
from grammar.walk import closure
from lowering.formula.core.linear import affine
from lowering.launch.assume.forms import Form, Forms, atoms_in, divisor_of, kind_of, origins, parts
from lowering.launch.assume.regions import Region, Regions
from lowering.launch.assume.terms import Access, Trace, Unknown
from lowering.launch.values import Number

Weight = tuple[int, ...]


@frozen
class Faults:
    """The sources to blame for each output not written, load or loop not run, and wrong result."""

    unwritten: list[int]
    idle: list[int]
    wrong: list[int]

    @property
    def weight(self) -> Weight:
        """Compared in this order: getting past a guard is progress, whatever shows behind it."""
        return len(self.unwritten), len(self.idle), len(self.wrong)

    @property
    def blamed(self) -> int:
        return reduce(or_, [*self.unwritten, *self.idle, *self.wrong], 0)


class Trial:
    """A trace at `values`. An index that is read from a buffer has `rows` values."""

    def __init__(self, trace: Trace, values: Mapping[Unknown, Number], rows: int) -> None:
        self.trace = trace
        self.values = values
        self.rows = rows
        self.forms = Forms(values)
        self.regions = Regions(self.forms)

    def faults(self, modes: int, room: int, of_layout: bool = False) -> Faults:
        """A load or a loop that `modes` alone switch off need not run.

        A difference of two sizes must be at least `room`.
        """
        loops = (self.regions.at(path).failures for path in self.trace.loops)
        optional = [*self._untouched(is_store=False), *loops]
        beyond_modes = ([blame & ~modes for blame in blames] for blames in optional)
        return Faults(
            unwritten=[*chain(*self._untouched(is_store=True))],
            idle=[blame for blames in beyond_modes if all(blames) for blame in blames],
            wrong=[*self._bad_arithmetic(room), *(self._bad_layout() if of_layout else ())],
        )

    def _bad_layout(self) -> list[int]:
        """Stores that overlap, and accesses past a length that is assumed."""
        faults = [
            access.address.sources
            for access, address, region in self.live()
            if access.is_store and not access.is_atomic and _overlaps(address, access.width, region)
        ]
        for unknown, length in self.values.items():
            if unknown.is_length and isinstance(unknown.owner, Variable):
                offset, stride = runtime_array(unknown.owner.type)
                if self.reach(unknown.owner.name) > offset + length * stride:
                    faults.append(self.trace.bits[unknown])
        return faults

    def _untouched(self, is_store: bool) -> Iterator[tuple[int, ...]]:
        """For each buffer, what is in the way of the access that is nearest to happening."""
        by_buffer: dict[Variable, list[tuple[int, ...]]] = {}
        for access in self.trace.accesses:
            if access.is_store == is_store:
                failures = self.regions.at(access.path).failures
                by_buffer.setdefault(access.buffer, []).append(failures)
        return (min(failures, key=len) for failures in by_buffer.values())

    def _bad_arithmetic(self, room: int) -> Iterator[int]:
        for count in self.trace.counts:
            if _is_below(self.forms.number(count), 1):
                yield count.sources
        for term, path in self.trace.arithmetic:
            tested = term if term.op == "-" else term.operands[1]
            if tested.varies or not tested.sources:
                continue
            if term.op == "-":
                is_size = term.scalar == U32 or (
                    term.operands[1].op == "const" and not term.scalar.is_float
                )
                is_bad = (is_size or room > 0) and _is_below(self.forms.number(term), room)
            else:
                is_bad = self.forms.number(tested) == 0
            if is_bad and self.regions.at(path).is_possible:
                yield (term.operands[0] if term.op == "-" else tested).sources

    def equal_candidates(self, unknown: Unknown) -> list[int]:
        """Values that may pass a test for equality, which no rise is likely to hit.

        They are the numbers that such a test sets against `unknown`, and their product: 256 for
        `n == 256`, 32 for `n % 32 == 0`, and 4, 8 and 32 for `n / 4 == 8`.
        """
        bit, found = self.trace.bits[unknown], set()
        for test in self.trace.terms:
            if test.op == "==" and test.sources & bit and not test.varies:
                reached = closure([test], lambda term: term.operands if term.sources & bit else ())
                values = (self.forms.number(term) for term in reached if not term.sources & bit)
                numbers = [int(value) for value in values if value and 1 < value < 2**31]
                found |= {*numbers, math.prod(numbers)}
        return sorted(number for number in found if number < 2**31)

    def live(self) -> Iterator[tuple[Access, Form, Region]]:
        """Each access that can happen, its address, and a region in which that has an end."""
        for access in self.trace.accesses:
            region = self.regions.at(access.path)
            if region.is_possible:
                address = self.forms.of(access.address)
                yield access, address, region.settled(address, self._rows(access, address, region))

    def _rows(self, access: Access, address: Form, region: Region) -> int:
        """Stores need distinct indices, so as many rows as there are indices."""
        rows = self.rows
        for term in origins(address) if access.is_store and not access.is_atomic else ():
            if term.op == "load":
                source = self.forms.of(term.operands[0])
                rows = max(rows, span(source, region.settled(source, self.rows)) // 4 + 1)
        return rows

    def period(self, axis: int) -> int:
        """A number of ids along `axis` that every address splits into whole rows."""
        divisors = [
            divisor_of(atom)
            for _, address, _ in self.live()
            for atom in atoms_in(address)
            if divisor_of(atom)
            for inner in parts(atom.args[0])
            if kind_of(inner) == "id" and origins(inner)[0].value.axis == axis
        ]
        return math.lcm(*filter(None, divisors))

    def reach(self, buffer: str) -> int:
        """The bytes of `buffer` up to the last that is touched, in whole rows of a table."""
        reach = 0
        for access, address, region in self.live():
            if access.buffer.name == buffer:
                rows = (abs(c) for atom, c in parts(address).items() if kind_of(atom) == "load")
                end = _finite(region.range(address)[1]) + access.width
                reach = max(reach, round_up(end, max(rows, default=1)))
        return reach


def span(form: Form, region: Region) -> int:
    low, high = region.range(form)
    return _finite(high - low)


def _finite(number: float) -> int:
    return max(int(number), 0) if math.isfinite(number) else 0


def _is_below(number: Number | None, least: int) -> bool:
    return number is not None and number < least


def _overlaps(address: Form, width: int, region: Region) -> bool:
    """Does some digit of `address` step by less than the smaller digits cover?"""
    whole = parts(address).items()
    digits = sorted((part for part in whole if span(part[0], region)), key=lambda p: abs(p[1]))
    idle = [part for part in whole if part not in digits]
    return any(
        span(affine(0, dict([*idle, *digits[:count]])), region) + width > abs(coefficient)
        for count, (_, coefficient) in enumerate(digits)
    )
