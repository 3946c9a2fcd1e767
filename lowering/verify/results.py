"""What a verification is asked, and what it finds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from grammar.diagnostics import CompileError, CompilerBug, Diagnostic, Span
from grammar.frozen import frozen
from lowering.verify.tolerance import Tally


@frozen
class Options:
    """`shapes` resizes inputs, and `given` supplies them; the other inputs are drawn at random.

    A model that `will_be_quantized` may fold any shift, as its inputs are to be rounded coarsely.
    """

    runtime: str = "litert"
    xnnpack: bool = True
    signature: str | None = None
    channels_last: frozenset[str] = frozenset()
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    given: Mapping[str, np.ndarray] = field(default_factory=dict)
    seed: int = 0
    will_be_quantized: bool = False


class Mismatch(CompilerBug):
    """The model and the kernel differ. `detail` says how, without blaming the compiler."""

    def __init__(self, detail: str, span: Span | None) -> None:
        super().__init__(
            f"compiler bug: {detail}",
            span,
            help="nothing was written; please report this kernel and the command",
        )
        self.detail = detail


class Inconclusive(CompileError):
    """Too few values could be compared to say that the model is right."""


def on(what: str) -> str:
    """The words that name a kind of hard data in a message."""
    return f" on inputs with {what}" if what else ""


@frozen
class Verification:
    """`worst_error` is relative to an element's size plus its buffer's typical one."""

    compared: int
    worst_error: float
    trials: int
    workgroups_run: int
    workgroups: int
    reference: str
    warnings: tuple[Diagnostic, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return {
            "status": "passed",
            "reference": self.reference,
            "trials": self.trials,
            "values_compared": self.compared,
            "worst_relative_error": float(f"{self.worst_error:.2g}"),
            "workgroups_run": self.workgroups_run,
            "workgroups": self.workgroups,
        }


@dataclass(slots=True)
class Ledger:
    """Adds up the trials of one step, or of a pipeline's final comparison."""

    span: Span | None
    label: str = ""
    workgroups: int = 0
    workgroups_run: int = 0
    tallies: list[Tally] = field(default_factory=list)
    obstacle: Diagnostic | None = None
    warnings: dict[Diagnostic, None] = field(default_factory=dict)

    def warn(self, warning: Diagnostic) -> None:
        self.warnings[replace(warning, message=self.named(warning.message))] = None

    def named(self, message: str) -> str:
        return f"{self.label}: {message}" if self.label else message

    @property
    def is_empty(self) -> bool:
        """No trial has written anything."""
        return not any(tally.total for tally in self.tallies)

    def doubt(self) -> Diagnostic | None:
        """Why the trials prove little, unless one of them compared most of what was written."""
        if any(tally.compared * 2 > tally.total for tally in self.tallies):
            return None
        cause = self.obstacle or Diagnostic(
            "warning",
            "the workgroups that were run write nothing"
            if self.is_empty
            else "on random inputs, most results are not finite, undefined, or too sensitive",
            self.span,
            help="check the sizes and values that were given",
        )
        return replace(cause, message=self.named(f"verification is inconclusive: {cause.message}"))


def summary(ledgers: list[Ledger], reference: str) -> Verification:
    """Raises Inconclusive if any of them is in doubt."""
    for doubt in filter(None, map(Ledger.doubt, ledgers)):
        unchecked = (
            "`--verify load` writes the model unchecked, and `nxpu verify --input` then "
            "compares it on your own data"
        )
        raise Inconclusive(
            doubt.message, doubt.span, help="; ".join(filter(None, [doubt.help, unchecked]))
        )
    tallies = [tally for ledger in ledgers for tally in ledger.tallies]
    return Verification(
        compared=sum(tally.compared for tally in tallies),
        worst_error=max((tally.worst_error for tally in tallies), default=0.0),
        trials=max(len(ledger.tallies) for ledger in ledgers),
        workgroups_run=sum(ledger.workgroups_run for ledger in ledgers),
        workgroups=sum(ledger.workgroups for ledger in ledgers),
        reference=reference,
        warnings=tuple(warning for ledger in ledgers for warning in ledger.warnings),
    )
