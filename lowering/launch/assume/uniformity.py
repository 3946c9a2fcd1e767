"""Decides from a kernel's text whether it does the same at every value of an extent.

It does if the extent only says where indices stop and how long rows are: `i < n`, `r * n + c`,
`i % n`. A small size then runs a part of what a large size runs, so one compile past all of the
kernel's own limits (`limits.py`) stands for every size. `i < n / 2 * 2`, `n == 64` and
`4 * i < n` set some sizes apart. Whatever is not known to be harmless counts as such a use.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations

from grammar.types import BOOL, F32
from lowering.launch.assume.linear import Atom, Forms, Linear, linear
from lowering.launch.assume.ranges import atoms_in
from lowering.launch.assume.terms import LOADED, Path, Term, Trace, Unknown, behind, plain

POLYNOMIAL = ("unknown", "same", "+", "-", "*")
LOGIC = ("!", "&&", "||")
FOLLOWED = (*POLYNOMIAL, *LOGIC, "id", "carried", "select", "<", "==", "min", "max", "/", "%")


def is_uniform_in(trace: Trace, unknowns: Collection[Unknown], fixed: Forms) -> bool:
    """`unknowns` are an extent and the pitches. `fixed` has values for all but sizes."""
    return _Uses(trace, sum(trace.bits[unknown] for unknown in unknowns), fixed).are_uniform()


class _Uses:
    def __init__(self, trace: Trace, bits: int, forms: Forms) -> None:
        self.trace, self.bits, self.forms = trace, bits, forms
        self.users: dict[Term, list[Term]] = defaultdict(list)
        for term in trace.terms:
            for operand in () if term.op == "load" else term.operands:
                self.users[operand].append(term)
        self.tests = [
            term
            for term in trace.terms
            if term.op in ("<", "==", "min", "max") and self._is_index(term) and term.sources & bits
        ]

    def are_uniform(self) -> bool:
        sized = [term for term in self.trace.terms if term.sources & self.bits]
        return (
            not any(count.sources & self.bits for count in self.trace.counts)
            and all(self._is_plain_size(term) for term in sized if not term.varies)
            and all(map(self._keeps_rows, filter(self._is_index, sized)))
            and all(self._is_exact(test) or self._only_skips_tiles(test) for test in self.tests)
            and self._bounds_keep_their_order()
            and all(map(self._is_followed, self._growing()))
        )

    def _is_index(self, term: Term) -> bool:
        is_whole = not any(operand.scalar.is_float for operand in term.operands)
        return term.varies and is_whole and not term.sources & LOADED

    def _is_plain_size(self, term: Term) -> bool:
        """A sum or product of sizes, a count of tiles, a test for no size, or a mean's divisor."""
        if term.scalar.is_float:
            return term.scalar == F32 and term.op in ("convert", "same", "*", "/")
        if term.op in ("<", "=="):
            left, right = map(self.forms.of, term.operands)
            size, limit = (left, right) if left.parts else (right, left)
            most = 1 if term.op == "<" and size is left else 0
            is_positive = size.constant >= 0 and all(
                factor > 0 and atom.term.op == "unknown" for atom, factor in size.parts
            )
            return is_positive and not limit.parts and limit.constant <= most
        return term.op in (*POLYNOMIAL, *LOGIC) or self._counts_tiles(term)

    def _counts_tiles(self, term: Term) -> bool:
        """Is it `(n + t - 1) / t`, and used for nothing but the end of a loop?"""
        if term.op != "/":
            return False
        size, tile = map(self.forms.of, term.operands)
        return not tile.parts and size.constant == tile.constant - 1 and self._only_ends(term)

    def _only_ends(self, term: Term) -> bool:
        return all(
            self._only_ends(user)
            if user.op == "same"
            else user.op == "<" and user.varies and user.operands[1] is term
            for user in self.users[term]
        )

    def _keeps_rows(self, term: Term) -> bool:
        """An index that has a size in it may be split by a size, but not by a number."""
        if term.op in ("/", "%"):
            return bool(self.forms.of(term.operands[1]).parts) or not self._has_size(term)
        return term.op in FOLLOWED or term.scalar == BOOL or not self._has_size(term)

    def _has_size(self, term: Term) -> bool:
        """Other than through the quotients and remainders that take a flat index apart."""
        pending = [plain(operand) for operand in term.operands]
        return any(
            each.sources & self.bits
            and each.op not in ("/", "%")
            and (not each.varies or self._has_size(each))
            for each in pending
            if each.op != "carried"
        )

    def _sides(self, test: Term) -> tuple[Linear, Linear]:
        """Its left side less its right, as the part that varies and the rest."""
        left, right = map(self.forms.of, test.operands)
        whole = left - right
        index = linear(part for part in whole.parts if part[0].term.varies)
        return index, whole - index

    def _is_exact(self, test: Term) -> bool:
        """Does the index take every value, so that it stops just where the size says?"""
        index, rest = self._sides(test)
        if any(atom.op == "/" for atom in atoms_in(rest)) or test.op == "==":
            return False
        if 1 not in (abs(factor) for _, factor in index.parts):
            return False
        kinds = {atom.op for atom, _ in index.parts}
        is_digit = len(index.parts) == 1 and kinds <= {"/", "%"}
        return kinds <= {"id", "*"} or is_digit or _is_cell_of_a_tile(index)

    def _only_skips_tiles(self, test: Term) -> bool:
        """Does it pass every tile that has a cell, while each access has its own exact guard?"""
        index, rest = self._sides(test)
        is_forward = all(atom.op == "id" and factor > 0 for atom, factor in index.parts)
        if test.op != "<" or rest.constant > 0 or not is_forward:
            return False
        ids = {atom for atom, _ in index.parts}
        return all(
            any(map(ids.issubset, self._guarded(access.path)))
            for access in self.trace.accesses
            if ids.intersection(atoms_in(self.forms.of(access.address)))
        ) and any(
            self._is_exact(other) and ids <= set(atoms_in(self._sides(other)[0]))
            for other in self.tests
        )

    def _guarded(self, path: Path) -> Iterator[set[Atom]]:
        for test in behind(path).intersection(self.tests):
            if self._is_exact(test):
                yield set(atoms_in(self._sides(test)[0]))

    def _bounds_keep_their_order(self) -> bool:
        """With `i < n && i < m`, which one stops `i` depends on the sizes."""
        bounds: dict[Linear, set[Linear]] = defaultdict(set)
        for term in self.trace.terms:
            if term.op in ("<", "min", "max") and self._is_index(term):
                index, rest = self._sides(term)
                if index.parts and rest.parts and self._is_exact(term):
                    sign = 1 if index.parts[0][1] > 0 else -1
                    bounds[index * sign].add(linear(rest.parts) * sign)
        return not any(
            len({factor > 0 for _, factor in (first - second).parts}) > 1
            and any(atom.term.sources & self.bits for atom, _ in (first - second).parts)
            for group in bounds.values()
            for first, second in combinations(group, 2)
        )

    def _growing(self) -> set[Term]:
        """The terms that are made of an index which runs further at a larger size."""
        atoms = (atom for test in self.tests for atom in atoms_in(self._sides(test)[0]))
        turns = {atom.term for atom in atoms if atom.op == "id"}
        pending = [
            term
            for term in self.trace.terms
            if _runs_on(term) or (term.op == "carried" and term.value and term.value[0] in turns)
        ]
        found = set(pending)
        while pending:
            fresh = {user for user in self.users[pending.pop()] if self._is_index(user)} - found
            found |= fresh
            pending += (term for term in fresh if term.scalar != BOOL)
        return found

    def _is_followed(self, term: Term) -> bool:
        """Is it an operation whose limits `limits.py` can see?"""
        if term.op in ("<<", ">>", "&"):
            return not self.forms.of(term.operands[1]).parts
        if term.op == "*":
            return not all(operand.varies for operand in term.operands)
        if term.op == "carried":
            return bool(term.value)
        return term.op in (*FOLLOWED, "pick") or term.scalar == BOOL


def _is_cell_of_a_tile(index: Linear) -> bool:
    """Is it like `64 * tile + lane / 8`, with digits of other ids than those that it adds whole?"""
    whole = {atom: factor for atom, factor in index.parts if atom.op == "id"}
    digits = linear(part for part in index.parts if part[0] not in whole)
    inner = [atom for atom in atoms_in(digits) if atom.op not in ("/", "%")]
    return (
        len({factor > 0 for _, factor in index.parts}) == 1
        and all(atom.op == "id" and atom not in whole and not _runs_on(atom.term) for atom in inner)
        and not any(abs(factor) == 1 and _runs_on(atom.term) for atom, factor in whole.items())
    )


def _runs_on(term: Term) -> bool:
    """Is it an id that grows with the dispatch?"""
    return term.op == "id" and term.value.count is None and term.value.axis is not None
