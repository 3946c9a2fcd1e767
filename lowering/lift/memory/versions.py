"""Memory in SSA form. Storage, workgroup memory and local arrays differ only in who shares them.

A version gives a cell's value as a term over the cell and its `scope`: the ids that select one
instance of the memory, and the counters of the loops that were open.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from grammar.diagnostics import Span, Unsupported
from grammar.frozen import frozen
from lowering.formula.core import bits
from lowering.formula.core.arrays import Mapped, Scattered
from lowering.formula.core.linear import (
    linear,
    minus,
    plus,
    row_major,
    scaled,
    shifted,
    volume,
    without_atom,
)
from lowering.formula.core.logic import all_of, in_range, less, negate, tests_of
from lowering.formula.core.nodes import Load, loads_of
from lowering.formula.core.ranges import Facts, conjuncts
from lowering.formula.core.rewrite import Substitution, reduction, substitute
from lowering.formula.core.scalar import select
from lowering.formula.core.terms import (
    FALSE,
    TRUE,
    ZERO,
    Integer,
    Kind,
    Term,
    by_age,
    constant,
    located,
    variable,
    walk,
)
from lowering.formula.indices.tabulate import extremes, refitted
from lowering.formula.reductions.rerolling import Pattern, pattern_of
from lowering.lift.lazy_loads import Lazy, Resolver, lazy
from lowering.lift.memory.inverse import Inverse, invert, invert_on_table, overwritten
from lowering.lift.memory.writes import Write, as_lanes, stay_apart

_MOST_INLINED_LOADS = 6


@dataclass(eq=False)
class Memory:
    """Cells of one kind, shared by the invocations that differ only in the `sharers` ids.

    `measure` gives the number of cells, which for storage is known only once the kernel has run.
    """

    name: str
    space: str
    kind: Kind
    sharers: tuple[Term, ...]
    measure: Callable[[], int]
    span: Span
    cell: Term = field(default_factory=lambda: variable(1 << 40))


class Version:
    def __init__(self, memory: Memory, scope: frozenset[Term]) -> None:
        self.memory = memory
        self.scope = tuple(by_age(scope))

    def at(self, address: Term, is_result: bool = False) -> Term:
        """The cell at `address`. A result is read by the host, so it may be a cell nobody wrote."""
        return lazy(Read(self, is_result), (address, *self.scope), self.memory.kind)

    def read(self, reader: Reader) -> Term | None:
        raise NotImplementedError


@frozen
class Reader:
    """One look-up. `place` takes the version's scope, and its memory's cell, to the reader's."""

    address: Term
    scope: dict[Term, Term]
    place: Substitution
    resolver: Resolver
    facts: Facts
    is_result: bool

    def older(self, version: Version) -> Term:
        return self.place(version.at(version.memory.cell, self.is_result))

    def resolved(self, term: Term) -> Term:
        return self.resolver(term, self.facts)


@frozen
class Read:
    version: Version
    is_result: bool

    def resolve(self, args: Sequence[Term], resolver: Resolver, facts: Facts) -> Term | None:
        scope = dict(zip(self.version.scope, args[1:], strict=True))
        place = Substitution({self.version.memory.cell: args[0], **scope})
        return self.version.read(Reader(args[0], scope, place, resolver, facts, self.is_result))


class Contents(Version):
    """Every cell is given by a function of its address, and of whether it is read as a result."""

    def __init__(
        self,
        memory: Memory,
        value: Callable[[Term, bool], Term],
        scope: frozenset[Term] = frozenset(),
    ) -> None:
        super().__init__(memory, scope)
        self.value = value

    def read(self, reader: Reader) -> Term:
        return reader.resolved(reader.place(self.value(self.memory.cell, reader.is_result)))


def filled(memory: Memory, value: Term | None = None) -> Contents:
    return Contents(memory, lambda *_: value or constant(0, memory.kind))


class Store(Version):
    def __init__(self, previous: Version, write: Write) -> None:
        mentioned = write.guard.free | write.address.free | write.value.free
        super().__init__(previous.memory, mentioned.difference(write.axes).union(previous.scope))
        self.previous, self.write = previous, write

    @functools.cached_property
    def rolled(self) -> Version:
        """This version, with neighbouring stores that are lanes of one store made one."""
        return _with_lanes_rolled(self)

    def place(self, resolver: Resolver) -> tuple[Term, Term]:
        """The guard and the address, with their loads resolved."""
        guard = resolver(self.write.guard)
        address = resolver(self.write.address, resolver.no_facts.given(guard))
        return all_of(guard, self._promised(guard, address, resolver)), address

    def _promised(self, guard: Term, address: Term, resolver: Resolver) -> Term:
        """A position read from a buffer is promised to keep all of the stores inside this one.

        Where data decides whether all of them are made or none, that holds only if they are.
        """
        positions = [(atom, k) for atom, k in linear(address)[1].items() if atom.is_data]
        picks_stores = any(test.is_data and test.free for test in conjuncts(guard))
        if self.memory.space != "storage" or picks_stores or len(positions) != 1:
            return TRUE
        ((position, k),) = positions
        if not isinstance(position, Load) or position.free or position.cell.array.limits or k < 0:
            return TRUE
        reach = extremes(without_atom(address, position), resolver.no_facts.given(guard))
        if reach is None:
            return TRUE
        room = (self.memory.measure() - 1 - reach[1]) // k
        return in_range(shifted(position, reach[0] // k), room + reach[0] // k + 1)

    def inverse(self, resolver: Resolver) -> Inverse:
        def solve() -> Inverse:
            return invert(
                self.write.axes, *self.place(resolver), self.memory.cell, resolver.no_facts
            )

        return resolver.once((self, "inverse"), solve)

    def read(self, reader: Reader) -> Term:
        if self.rolled is not self:
            return reader.resolved(reader.older(self.rolled))
        if (found := reader.resolver.shortcut(self, reader)) is not None:
            return reader.resolved(found)
        named = reader.resolver.once((self, "named", reader.is_result), lambda: self._named(reader))
        return self._forwarded(reader) if named is None else reader.resolved(reader.place(named))

    def _forwarded(self, reader: Reader) -> Term:
        resolver, inverse = reader.resolver, self.inverse(reader.resolver)
        if inverse.overlaps and not self.write.op:
            irregular = resolver.once(
                (self, "irregular"), lambda: self._irregular_inverse(resolver)
            )
            if irregular is None:
                scattered = resolver.once((self, reader.is_result), lambda: self._scattered(reader))
                return reader.resolved(reader.place(scattered))
            inverse = irregular
        hit = resolver.condition(reader.place(inverse.hit), reader.facts)
        if hit is FALSE:
            return reader.resolved(reader.older(self.previous))
        writer = {axis: refitted(reader.place(digit)) for axis, digit in inverse.writer.items()}
        value = substitute(self._settled(resolver), reader.scope | writer)
        if op := self.write.op:
            old = replace(reader, is_result=False).older(self.previous)
            new = self.write.combined(old, reduction(op, inverse.loose, hit, value))
            return reader.resolved(bits.as_kind(new, old.kind))
        hit, value = _last_of(inverse.loose, hit, value)
        return reader.resolved(
            located(select(hit, value, reader.older(self.previous)), self.write.span)
        )

    def _irregular_inverse(self, resolver: Resolver) -> Inverse | None:
        """Writes that may overlap need no order if they store the same value."""
        inverse, (guard, address) = self.inverse(resolver), self.place(resolver)
        if not address.is_data and all(atom.op == "var" for atom in linear(address)[1]):
            value = resolver(substitute(self._settled(resolver), inverse.writer))
            if value.free.isdisjoint(inverse.loose):
                return inverse
        used = guard.free | address.free | self._settled(resolver).free
        axes = [axis for axis in self.write.axes if axis in used]
        return invert_on_table(axes, guard, address, self.memory.cell)

    def _settled(self, resolver: Resolver) -> Term:
        return resolver(self.write.value, resolver.no_facts.given(self.place(resolver)[0]))

    def _named(self, reader: Reader) -> Term | None:
        """This version as an array, if inlining each level, as of an FFT, grows too large."""
        memory, write = self.memory, self.write
        sources = {t.args[0] for t in walk(write.value, write.guard) if reads_memory(t, memory)}
        if write.guard.is_lazy:  # where data turns the store away, the cell is a source too
            sources.add(write.address)
        if len(sources) < 2:
            return None
        cell = variable(memory.measure())
        everywhere = replace(
            reader,
            address=cell,
            scope={},
            place=Substitution({memory.cell: cell}),
            facts=reader.resolver.no_facts,
        )
        value = self._forwarded(everywhere)
        loads = Counter(term.cell.array for term in loads_of(value))
        if value.is_lazy or max(loads.values(), default=0) <= _MOST_INLINED_LOADS:
            return None
        array = as_array(memory.name, write.span, (*by_age(value.free - {cell}), cell), value)
        index = row_major(
            array.axes, [memory.cell if axis is cell else axis for axis in array.axes]
        )
        return from_cell(bits.read(array, index), memory.kind)

    def _scattered(self, reader: Reader) -> Term:
        """The generic form of a store at addresses that depend on data."""
        memory, write, length = self.memory, self.write, self.memory.measure()
        cell, (guard, address) = variable(length), self.place(reader.resolver)
        value = self._settled(reader.resolver)
        old = self.previous.at(cell, reader.is_result)
        base = as_array(memory.name, write.span, (*self.scope, cell), old)
        instance = scaled(row_major(self.scope), length)
        used = guard.free | address.free | value.free
        axes = (*self.scope, *(axis for axis in write.axes if axis in used))
        turns = [axis for axis in write.axes if axis in used and axis not in memory.sharers]
        if (is_stale := overwritten(turns, guard, address, volume(axes))) is None:
            raise Unsupported(
                f"unrecognized pattern: each invocation stores to `{memory.name}` at too many "
                "indices from data to find which store is the last",
                write.span,
                help="give each store an invocation of its own",
            )
        stores = axes, all_of(guard, negate(is_stale)), plus(instance, address), as_cell(value)
        array = Scattered(
            base.name, base.span, base.kind, base.length, base, *stores, scope=self.scope
        )
        return from_cell(bits.read(array, plus(instance, memory.cell)), memory.kind)


def version_read(term: Term) -> Version | None:
    """The version of memory that `term` loads from, if it is an unresolved load."""
    return term.source.version if isinstance(term, Lazy) and isinstance(term.source, Read) else None


def reads_memory(term: Term, memory: Memory) -> bool:
    return (version := version_read(term)) is not None and version.memory is memory


def without_storage_tests(path: Term) -> Term:
    """`path`, less its tests on what the kernel has stored. They bound no index, and cost much."""

    def reads_storage(term: Term) -> bool:
        return (version := version_read(term)) is not None and version.memory.space == "storage"

    def is_kept(test: Term) -> bool:
        return not any(map(reads_storage, walk(test, into=lambda term: term.is_lazy)))

    return tests_of(path, is_kept)


def as_cell(value: Term) -> Term:
    """Arrays hold numbers, so a condition is stored as 0 or 1."""
    return select(value, constant(1, "int"), ZERO) if value.kind == "bool" else value


def from_cell(cell: Term, kind: Kind) -> Term:
    return less(ZERO, cell) if kind == "bool" else cell


def as_array(name: str, span: Span, axes: Sequence[Term], value: Term) -> Mapped:
    cell = as_cell(value)
    return Mapped(
        name, span, cell.kind, volume(axes), tuple(a for a in axes if a.op == "var"), cell
    )


def _last_of(loose: Sequence[Term], hit: Term, value: Term) -> tuple[Term, Term]:
    """Whether any of the writes over `loose` happens, and the value of the last that does."""
    anywhere = reduction("or", loose, hit, TRUE)
    for position, axis in enumerate(loose):
        if axis in value.free or not value.free.isdisjoint(loose[position:]):
            last = Substitution({axis: reduction("max", loose[position:], hit, axis)})
            hit, value = last(hit), last(value)
    return anywhere, value


def history(version: Version) -> Iterator[Store]:
    """The stores that lead straight to `version`, latest first."""
    while isinstance(version, Store):
        yield version
        version = version.previous


def _with_lanes_rolled(top: Store) -> Version:
    run = _lanes_of(top)
    groups: dict[object, list[tuple[Write, Pattern]]] = {}
    for store in reversed(run if len(run) > 1 else []):
        write = store.write
        terms = (write.address, write.value, write.update.change if write.update else write.value)
        pattern = pattern_of((), write.guard, terms, with_floats=True)
        assert pattern is not None
        groups.setdefault((pattern.template, write.update and write.update.op), []).append(
            (write, pattern)
        )
    if len(groups) in (0, len(run)):
        return top
    version = run[-1].previous
    for write in itertools.chain.from_iterable(map(as_lanes, groups.values())):
        version = store = Store(version, write)
        store.rolled = store
    return version


def _lanes_of(top: Store) -> list[Store]:
    """The latest stores, as long as they go to distinct cells next to each other."""
    first, offsets, run = top.write, set[int](), []
    is_in_loop = any(axis not in top.memory.sharers for axis in first.axes)
    for store in history(top):
        write, gap = store.write, minus(store.write.address, first.address)
        if any(
            getattr(write, name) != getattr(first, name)
            for name in ("axes", "op", "signed", "epoch")
        ):
            break
        if (
            not isinstance(gap, Integer)
            or gap.value in offsets
            or is_in_loop
            and not stay_apart(write, gap.value)
        ):
            break
        offsets.add(gap.value)
        run.append(store)
    return run
