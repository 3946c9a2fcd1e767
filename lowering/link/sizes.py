"""A pipeline whose extents were assumed, at other sizes: its true name, and what may be resized."""

from __future__ import annotations

from collections.abc import Mapping

from grammar.diagnostics import CompileError
from lowering.launch.assume.guess import Guess
from lowering.launch.assume.terms import Unknown
from lowering.link.listener import Collector
from lowering.link.program import Program, follow


def assumed_extents(program: Program) -> dict[Unknown, int]:
    """The extents that were left unsaid, each with its probe size."""
    guess = program.guess
    is_assumed = guess and any(flag in ("--param", "--shape") for flag, _ in guess.assumptions)
    return guess.analysis.probe() if guess and is_assumed else {}


def at_sizes(program: Program, extents: Mapping[Unknown, int]) -> Program | None:
    """None if the kernel or its weights do not allow these sizes."""
    assert program.guess is not None
    try:
        return follow(program.drafts, Guess(program.guess.analysis, extents), Collector(), False)
    except CompileError:
        return None


def at_probe_sizes(program: Program) -> Program:
    """Sizes at which a matmul is not a product of scalars."""
    extents = assumed_extents(program)
    return (extents and at_sizes(program, extents)) or program
