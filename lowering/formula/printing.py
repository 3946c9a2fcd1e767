"""Formulas as text: `c[i<37, j<21] = sum{k<45} a[45i + k] * b[21k + j]`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from lowering.formula.contexts import with_definitions
from lowering.formula.core.arrays import Array, Computed, Final, Mapped, Output, Scattered, State
from lowering.formula.core.linear import affine, exact_quotient, linear, row_major, shifted
from lowering.formula.core.nodes import Binder, Div, Load
from lowering.formula.core.terms import BINDERS, TRUE, Const, Term, by_age, extent, is_bound, walk

_INFIX = {
    "add": (" + ", 4), "mul": (" * ", 5), "divide": (" / ", 5), "and": (" and ", 2),
    "or": (" or ", 1), "lt": (" < ", 3), "le": (" <= ", 3), "eq": (" == ", 3),
}  # fmt: skip
_TIGHTEST = 6


class _Printer:
    """Names each reduction or shared subterm once, before the line that first needs it."""

    def __init__(self, roots: Sequence[Term]) -> None:
        self.lines: list[str] = []
        self._names: dict[Term, str] = {}
        self._uses = Counter(arg for term in walk(*with_definitions(roots)) for arg in term.args)
        self._arrays: dict[Array, str] = {}
        self._temporaries = itertools.count()
        self._letters = {"klmn": itertools.count(), "ijpqrs": itertools.count()}

    def variable(self, var: Term) -> str:
        if var not in self._names:
            letters = "klmn" if is_bound(var) else "ijpqrs"
            number = next(self._letters[letters])
            suffix = str(number // len(letters) or "")
            self._names[var] = letters[number % len(letters)] + suffix
        return self._names[var]

    def box(self, axes: Sequence[Term]) -> str:
        return ", ".join(f"{self.variable(axis)}<{extent(axis)}" for axis in axes)

    def show(self, term: Term, tightness: int = 0, *, define: bool = True) -> str:
        if term.op == "var":
            return self.variable(term)
        is_short = term.op in ("load", "lin") and not any(arg.is_data for arg in term.args)
        is_shared = self._uses[term] > 1 and term.is_data and not is_short
        if define and term.args and (term.op in BINDERS or is_shared):
            if term not in self._names:
                text = self._text(term)[0]
                indices = ", ".join(map(self.variable, by_age(term.free)))
                self._names[term] = f"t{next(self._temporaries)}" + (indices and f"[{indices}]")
                self.lines.append(f"{self._names[term]} = {text}")
            return self._names[term]
        text, own = self._text(term)
        return f"({text})" if own < tightness else text

    def _text(self, term: Term) -> tuple[str, int]:
        op, args = term.op, term.args
        if isinstance(term, Const):
            text = f"{term.value:.7g}" if term.kind == "float" else str(term.value).lower()
            return text, _TIGHTEST
        if op == "lin":
            return self._affine(term), 4
        if isinstance(term, Div):
            return f"{self.show(args[0], 5)} // {term.divisor}", 4
        if op == "ge0":
            offset, coefficients = linear(args[0])
            negated = {atom: -k for atom, k in coefficients.items()}
            if max(coefficients.values()) < 0:
                return (
                    f"{self.show(affine(0, negated))} < {offset + 1}",
                    3,
                )
            return f"{self.show(affine(0, coefficients))} >= {-offset}", 3
        if op == "eq0":
            return f"{self.show(args[0])} == 0", 3
        if op == "add" and args[1].op == "neg":
            return f"{self.show(args[0], 4)} - {self.show(args[1].args[0], 5)}", 4
        if op in _INFIX:
            symbol, own = _INFIX[op]
            return symbol.join(self.show(x, own + bool(n)) for n, x in enumerate(args)), own
        if isinstance(term, Load):
            return self._load(term), _TIGHTEST
        if isinstance(term, Binder):
            name = term.name.replace("add", "sum") if op == "reduce" else op
            name = "last argmax" if term.name == "last" else name
            guard = "" if args[0] is TRUE else f" | {self.show(args[0])}"
            at = "".join(f" by {self.show(arg)}" for arg in args[2:])
            return f"{name}{{{self.box(term.variables)}{guard}}} {self.show(args[1], 5)}{at}", 0
        return f"{op}({', '.join(map(self.show, args))})", _TIGHTEST

    def _affine(self, term: Term) -> str:
        offset, coefficients = linear(term)
        parts = [
            ("-" if k == -1 else "" if k == 1 else f"{k}" if atom.op == "var" else f"{k} * ")
            + self.show(atom, _TIGHTEST)
            for atom, k in sorted(coefficients.items(), key=lambda item: -abs(item[1]))
        ]
        return " + ".join([*parts, *([str(offset)] if offset else [])]).replace("+ -", "- ")

    def _load(self, term: Load) -> str:
        cell = term.cell
        name = self._array(cell.array)
        if cell.width != 32:
            name += f".{'f' if cell.kind == 'float' else 'i' if cell.signed else 'u'}{cell.width}"
        index = exact_quotient(term.args[0], cell.width)
        return f"{name}[{self.show(index) if index else f'bit {self.show(term.args[0])}'}]"

    def _array(self, array: Array) -> str:
        if not isinstance(array, Computed):
            return array.name
        if array not in self._arrays:
            name = self._arrays[array] = f"{array.name}_{len(self._arrays)}"
            if isinstance(array, Mapped):
                self.assign(name, array)
            elif isinstance(array, Final):
                self.lines.append(f"{name} = last {self._array(array.state)}")
            elif isinstance(array, State) and array.initial and array.following:
                self.assign(f"first {name}", array.initial)
                self.assign(f"next {name}", array.following)
            elif isinstance(array, Scattered):
                self.assign(name, array.base)
                store = f"{name}[{self.show(array.address)}] = {self.show(array.value)}"
                self.lines.append(
                    f"for {{{self.box(array.axes)} | {self.show(array.guard)}}} {store}"
                )
        return self._arrays[array]

    def assign(self, name: str, array: Mapped) -> None:
        box = self.box(array.axes)
        self.lines.append(f"{name}[{box}] = {self.show(array.value, define=False)}")


def show_outputs(outputs: Sequence[Output]) -> str:
    printer = _Printer([output.value for output in outputs])
    for output in outputs:
        target = printer.box(output.axes)
        if output.start:
            target += f" at {printer.show(shifted(row_major(output.axes), output.start))}"
        value = printer.show(output.value, define=False)
        printer.lines.append(f"{output.buffer.name}[{target}] = {value}")
    return "\n".join(printer.lines)
