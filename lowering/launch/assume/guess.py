"""Fills in the values that some drafts leave unsaid, and says which they were."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count

from grammar.diagnostics import BadInput, Diagnostic, Span
from grammar.frozen import frozen
from grammar.ir import Override, Variable
from grammar.types import BOOL, U32, is_runtime_sized, runtime_array, scalar_types, size_of
from lowering.launch.assume.faults import Trial
from lowering.launch.assume.forms import Forms
from lowering.launch.assume.roles import Role, Roles, roles_in
from lowering.launch.assume.room import fitted_extents
from lowering.launch.assume.search import Choice, Search, Values, smallest
from lowering.launch.assume.terms import LOADED, Trace, Unknown
from lowering.launch.assume.trace import trace_kernels
from lowering.launch.assume.uniformity import is_uniform_in
from lowering.launch.names import quoted
from lowering.launch.step import Draft, Parameter
from lowering.launch.values import Number, fit, spell

# Probe sizes differ from each other, and divide by 4 for the sake of vectorised kernels.
FIRST_PROBE, PROBE_SPACING = 8, 4
PROBED_DIVISOR = 2
PROBE_ROOM = 2


@frozen
class Assumption:
    """`flag name=values` would have said it."""

    flag: str
    name: str
    values: tuple[Number, ...]
    role: str
    span: Span

    def __str__(self) -> str:
        return f"{self.flag} {self.name and f'{self.name}='}{spell(self.values)}"


def assumed_warning(assumptions: Sequence[Assumption]) -> Diagnostic:
    listed = ", ".join(f"{assumption} ({assumption.role})" for assumption in assumptions)
    return Diagnostic(
        "warning",
        f"assumed {listed}",
        assumptions[0].span,
        help="the model is for these values only: give the real ones with those flags, "
        "or set every extent with --symbolic-dim",
    )


def unset_overrides(draft: Draft) -> list[Override]:
    return [o for o in draft.entry.overrides if not o.default and o not in draft.overrides]


class Analysis:
    """What some drafts do with their unknowns. It is worked out only if a question needs it.

    `shapes_given` are by variable name. `positions` are about to become inputs, and count as 0.
    """

    def __init__(
        self,
        drafts: Sequence[Draft],
        size: int,
        shapes_given: Mapping[str, tuple[int, ...]] | None = None,
        positions: Sequence[Unknown] = (),
    ) -> None:
        self.drafts = drafts
        self.size = size
        self.shapes_given = shapes_given or {}
        self.positions = positions

    @cached_property
    def trace(self) -> Trace:
        return trace_kernels(self.drafts)

    @cached_property
    def roles(self) -> Roles:
        return roles_in(self.trace)

    @cached_property
    def unfitted(self) -> Choice:
        """The smallest values that work, whatever shapes were given."""
        least = smallest(self.trace, self.roles, self.size)
        return Choice(
            least.values | dict.fromkeys(self.positions, 0),
            least.roles | dict.fromkeys(self.positions, Role.OFFSET),
        )

    @cached_property
    def choice(self) -> Choice:
        if not self.shapes_given:
            return self.unfitted
        sizes = {name: size for draft in self.drafts for name, size in draft.sizes.items()}
        return fitted_extents(self.trace, self.unfitted, sizes, self.shapes_given)

    def unknowns(self, field: Parameter) -> list[Unknown]:
        return [Unknown(field.variable, field.scalar, offset) for offset in field.offsets]

    def shapes(self, field: Parameter) -> bool:
        """Is `field` unsaid, though indices, loops or guards depend on it?"""
        is_unsaid = field.values is None and field.maximum is None
        return is_unsaid and any(unknown in self.roles.of for unknown in self.unknowns(field))

    def role(self, field: Parameter) -> Role:
        """Of a field that `shapes`."""
        roles = self.choice.roles
        return min((roles[u] for u in self.unknowns(field) if u in roles), key=list(Role).index)

    def is_used(self, field: Parameter) -> bool:
        trace = self.trace
        bits = sum(trace.bits.get(unknown, 0) for unknown in self.unknowns(field))
        roots = [*trace.results, *trace.tests, *trace.indices, *(a.address for a in trace.accesses)]
        return any(term.sources & bits for term in roots)

    def needs_size(self, variable: Variable) -> bool:
        """Does the kernel ask for its length, or index it with what it reads from a buffer?"""
        addresses = (a.address for a in self.trace.accesses if a.buffer is variable)
        is_table = any(address.sources & LOADED for address in addresses)
        is_measured = Unknown(variable, U32) in self.trace.bits
        return is_runtime_sized(variable.type) and (is_table or is_measured)

    def require_said(self) -> None:
        """Refuse a manifest's step that leaves out a value which would have to be assumed."""
        (draft,) = self.drafts
        if unset := unset_overrides(draft):
            raise BadInput(
                f"no value for the override {quoted(override.name for override in unset)}",
                help="give it in the step's `overrides`",
                labels=[(unset[0].span, "it has no default")],
            )
        if shaping := [field for field in draft.parameters if self.shapes(field)]:
            raise BadInput(
                f"no value for {quoted(field.name for field in shaping)}, "
                "which the kernel's indices, loops or guards depend on",
                help="give it in the step's `params`, or give its largest value in `dynamic`",
                labels=[(shaping[0].variable.span, "the uniform")],
            )

    def is_uniform_in(self, extent: Unknown) -> bool:
        """Does the kernel do the same at every value of `extent`? If that is not known, no."""
        roles = self.choice.roles
        pitches = [unknown for unknown in roles if roles[unknown] is Role.PITCH]
        sizes = (Role.EXTENT, Role.PITCH)
        fixed = {
            unknown: value
            for unknown, value in self.choice.values.items()
            if roles[unknown] not in sizes or isinstance(unknown.owner, Override)
        }
        return is_uniform_in(self.trace, [extent, *pitches], Forms(fixed))

    def probe(self) -> dict[Unknown, int]:
        """Small, different sizes for the extents: none of them makes an operation degenerate."""
        divisors = subtracted = 0
        for term, _ in self.trace.arithmetic:
            if not term.varies and not term.scalar.is_float:
                if term.op == "/":
                    divisors |= term.operands[1].sources
                elif term.op == "-":
                    subtracted |= term.operands[1].sources
        bits, roles = self.trace.bits, self.choice.roles
        extents = [
            u
            for u in roles
            if roles[u] is Role.EXTENT
            and not isinstance(u.owner, Override)
            and u not in self.choice.settled
        ]
        # What is subtracted from another size gets a smaller one.
        extents.sort(key=lambda unknown: not bits[unknown] & subtracted)
        sizes = count(FIRST_PROBE, PROBE_SPACING)
        return {u: PROBED_DIVISOR if bits[u] & divisors else next(sizes) for u in extents}


class Guess:
    """The smallest values that work or, with `least`, those that work from there up."""

    def __init__(self, analysis: Analysis, least: Mapping[Unknown, int] | None = None) -> None:
        self.analysis = analysis
        self.least = least
        self.effort = 0  # the terms that the search for `values` has looked at
        self.assumptions: dict[tuple[str, str], Assumption] = {}

    @cached_property
    def values(self) -> Values:
        choice = self.analysis.choice
        if self.least is None:
            return choice.values
        search = Search(self.analysis.trace, choice.roles, self.analysis.size, PROBE_ROOM)
        fixed = {u: n for u, n in choice.values.items() if choice.roles[u] is not Role.PITCH}
        values = search.values_from({**fixed, **self.least})
        self.effort = search.trials * len(self.analysis.trace.terms)
        return values

    @property
    def is_sound(self) -> bool:
        """Do these values work as well as the smallest do?"""
        choice = self.analysis.choice
        faults_at = Search(self.analysis.trace, choice.roles, self.analysis.size).work_faults
        return faults_at(self.values).weight <= faults_at(choice.values).weight

    def note(self, flag: str, name: str, values: Iterable[Number], role: str, span: Span) -> None:
        self.assumptions[flag, name] = Assumption(flag, name, tuple(values), role, span)

    def parameter(self, field: Parameter) -> Parameter:
        if not self.analysis.shapes(field):
            return field
        unknowns = self.analysis.unknowns(field)
        values = tuple(fit(self.values.get(unknown, 1), field.scalar) for unknown in unknowns)
        self.note("--param", field.name, values, self.analysis.role(field), field.variable.span)
        return replace(field, values=values)

    def override(self, override: Override) -> Number:
        """One that is only data cannot be an input, so it gets a value that does least."""
        unknown = Unknown(override, override.type)
        value = fit(self.values.get(unknown, override.type != BOOL), override.type)
        role = self.analysis.choice.roles.get(unknown, "data")
        self.note("--override", override.name, [value], role, override.span)
        return value

    def workgroups(self, axis: int, local_size: int) -> int:
        """For an axis that nothing bounds. At probe sizes, one could end in the middle of a row."""
        if self.least is None:
            return 1
        period = Trial(self.analysis.trace, self.values, 1).period(axis)
        return period // math.gcd(period, local_size)

    def size(self, variable: Variable) -> int:
        """The bytes of a buffer whose size the kernel needs."""
        offset, stride = runtime_array(variable.type)
        length = next((n for u, n in self.values.items() if u.is_length and u.owner is variable), 0)
        if not length and is_runtime_sized(variable.type):
            rows = self.analysis.size if self.least is None else FIRST_PROBE - 1
            reach = Trial(self.analysis.trace, self.values, rows).reach(variable.name)
            length = -(-(reach - offset) // stride) if reach > offset else rows
        size = offset + (length or 1) * stride
        scalars = size // size_of(scalar_types(variable.type)[0])
        self.note("--shape", variable.name, [scalars], "size", variable.span)
        return size
