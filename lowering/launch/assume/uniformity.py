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
from grammar.walk import closure
from lowering.formula.core.linear import affine, linear, minus, scaled
from lowering.formula.core.terms import Const
from lowering.launch.assume.forms import Form, Forms, atoms_in, kind_of, origins, parts
from lowering.launch.assume.terms import LOADED, Path, Term, Trace, Unknown, behind, plain

POLYNOMIAL = ("unknown", "same", "+", "-", "*")
LOGIC = ("!", "&&", "||")
QUOTIENTS = {"div", "quotient"}
DIGITS = {*QUOTIENTS, "remainder"}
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
            size, limit = (left, right) if parts(left) else (right, left)
            most = 1 if term.op == "<" and size is left else 0
            is_positive = linear(size)[0] >= 0 and all(
                factor > 0 and kind_of(atom) == "unknown" for atom, factor in parts(size).items()
            )
            return is_positive and isinstance(limit, Const) and limit.value <= most
        return term.op in (*POLYNOMIAL, *LOGIC) or self._counts_tiles(term)

    def _counts_tiles(self, term: Term) -> bool:
        """Is it `(n + t - 1) / t`, and used for nothing but the end of a loop?"""
        if term.op != "/":
            return False
        size, tile = self.forms.of(term.operands[0]), self.forms.number(term.operands[1])
        return linear(size)[0] + 1 == tile and self._only_ends(term)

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
            return self.forms.number(term.operands[1]) is None or not self._has_size(term)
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

    def _sides(self, test: Term) -> tuple[Form, Form]:
        """Its left side less its right, as the part that varies and the rest."""
        whole = minus(*map(self.forms.of, test.operands))
        moving = (atom for atom in parts(whole) if any(term.varies for term in origins(atom)))
        index = affine(0, {atom: parts(whole)[atom] for atom in moving})
        return index, minus(whole, index)

    def _is_exact(self, test: Term) -> bool:
        """Does the index take every value, so that it stops just where the size says?"""
        index, rest = self._sides(test)
        if any(atom.op in QUOTIENTS for atom in atoms_in(rest)) or test.op == "==":
            return False
        if 1 not in map(abs, parts(index).values()):
            return False
        kinds = set(map(kind_of, parts(index)))
        is_digit = len(parts(index)) == 1 and kinds <= DIGITS
        return kinds <= {"id", "mul"} or is_digit or _is_cell_of_a_tile(index)

    def _only_skips_tiles(self, test: Term) -> bool:
        """Does it pass every tile that has a cell, while each access has its own exact guard?"""
        index, rest = self._sides(test)
        is_forward = all(kind_of(atom) == "id" and k > 0 for atom, k in parts(index).items())
        if test.op != "<" or linear(rest)[0] > 0 or not is_forward:
            return False
        ids = set(parts(index))
        return all(
            any(map(ids.issubset, self._guarded(access.path)))
            for access in self.trace.accesses
            if ids.intersection(atoms_in(self.forms.of(access.address)))
        ) and any(
            self._is_exact(other) and ids <= set(atoms_in(self._sides(other)[0]))
            for other in self.tests
        )

    def _guarded(self, path: Path) -> Iterator[set[Form]]:
        for test in behind(path).intersection(self.tests):
            if self._is_exact(test):
                yield set(atoms_in(self._sides(test)[0]))

    def _bounds_keep_their_order(self) -> bool:
        """With `i < n && i < m`, which one stops `i` depends on the sizes."""
        bounds: dict[Form, set[Form]] = defaultdict(set)
        for term in self.trace.terms:
            if term.op in ("<", "min", "max") and self._is_index(term):
                index, rest = self._sides(term)
                if parts(index) and parts(rest) and self._is_exact(term):
                    sign = 1 if next(iter(parts(index).values())) > 0 else -1
                    bounds[scaled(index, sign)].add(scaled(rest, sign))
        gaps = (minus(*pair) for group in bounds.values() for pair in combinations(group, 2))
        return not any(
            len({factor > 0 for factor in parts(gap).values()}) > 1
            and any(term.sources & self.bits for term in origins(gap))
            for gap in gaps
        )

    def _growing(self) -> list[Term]:
        """The terms that are made of an index which runs further at a larger size."""
        turns = {term for test in self.tests for term in origins(self._sides(test)[0])}
        pending = [
            term
            for term in self.trace.terms
            if _runs_on(term) or (term.op == "carried" and term.value and term.value[0] in turns)
        ]
        return closure(
            pending,
            lambda term: filter(self._is_index, self.users[term] if term.scalar != BOOL else ()),
        )

    def _is_followed(self, term: Term) -> bool:
        """Is it an operation whose limits `limits.py` can see?"""
        if term.op in ("<<", ">>", "&"):
            return self.forms.number(term.operands[1]) is not None
        if term.op == "*":
            return not all(operand.varies for operand in term.operands)
        if term.op == "carried":
            return bool(term.value)
        return term.op in (*FOLLOWED, "pick") or term.scalar == BOOL


def _is_cell_of_a_tile(index: Form) -> bool:
    """Is it like `64 * tile + lane / 8`, with digits of other ids than those that it adds whole?"""
    whole = {atom: factor for atom, factor in parts(index).items() if kind_of(atom) == "id"}
    inner = [atom for atom in atoms_in(minus(index, affine(0, whole))) if atom.op not in DIGITS]
    finest = [atom for atom, factor in whole.items() if abs(factor) == 1]
    return (
        len({factor > 0 for factor in parts(index).values()}) == 1
        and all(kind_of(atom) == "id" and atom not in whole for atom in inner)
        and not any(_runs_on(origins(atom)[0]) for atom in (*inner, *finest))
    )


def _runs_on(term: Term) -> bool:
    """Is it an id that grows with the dispatch?"""
    return term.op == "id" and term.value.count is None and term.value.axis is not None
