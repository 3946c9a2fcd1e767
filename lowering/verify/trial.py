"""One run of a kernel on one set of data, and how other results compare with it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from grammar.frozen import frozen
from grammar.types import round_up, scalar_types, size_of
from lowering.launch.step import DEFAULT_SUBGROUP_SIZE
from lowering.verify.executor.arithmetic import AS_WRITTEN, DOUBLE, SINGLE, STORED, disturbed
from lowering.verify.executor.flow import STEERING, Role
from lowering.verify.executor.numeric import APPROXIMATE
from lowering.verify.executor.probe import Probe
from lowering.verify.executor.run import STEP_BUDGET, Data, Kernel, Outcome, Written
from lowering.verify.gpu import Shader
from lowering.verify.gpu_parts import gpu_parts
from lowering.verify.ports import NO_BYTES, fitted, scalars_at
from lowering.verify.results import Ledger, Mismatch, on
from lowering.verify.sampling import affordable
from lowering.verify.tolerance import (
    Part,
    Spreads,
    Tally,
    compare,
    distance,
    jitters,
    pooled,
    rounding_of,
)

GPU_ROUNDING = 1e-4
"""WGSL lets a GPU's built-in functions be far less accurate than their last digit."""
HALF_ROUNDING = 2.0**-10
"""A model may keep or drop each rounding to f16."""
HARD_ROUNDING = 1e-3
"""Hard data is often ill-conditioned, so only a gross difference counts."""
FOLDED_SHIFT = 2.0**-15
"""What a shift may cost where the result's scale is 1, if folding it loses only a few bits."""
DISTURBED_STEPS = 3e6
_ACTIVATIONS = frozenset(APPROXIMATE) - {"sqrt", "inverseSqrt"}


class Hard(Enum):
    EDGE = auto()
    OFFSET = auto()  # all elements are alike, so the kernel's error in one speaks for the others


@frozen
class Variation:
    """Hard `data`, and `what` it holds, in words that follow "with"."""

    what: str
    data: Data
    hard: Hard = Hard.EDGE


@frozen
class Trial:
    """`outcome` is what `workgroups` of `kernel` made of `data`, with f32 in place of f16."""

    kernel: Kernel
    data: Data
    workgroups: np.ndarray
    outcome: Outcome
    probe: Probe | None = None
    what: str = ""
    hard: Hard | None = None

    @classmethod
    def run(
        cls,
        kernel: Kernel,
        data: Data,
        workgroups: np.ndarray,
        budget: float = STEP_BUDGET,
        drawn: Collection[str] = (),
        races: bool = True,
    ) -> Trial:
        """The buffers that are `drawn` are probed."""
        probe = Probe(drawn) if drawn else None
        outcome = kernel.run(
            data, workgroups, precision=SINGLE, budget=budget, probe=probe, races=races
        )
        return cls(kernel, data, workgroups, outcome, probe)

    def varied(self, variation: Variation) -> Trial:
        """Races that this trial did not have can only come of data that steers the kernel."""
        races = bool(self.outcome.faults) or any(
            roles & STEERING for roles in self.kernel.flow.roles.values()
        )
        budget = 4 * self.outcome.steps + 3e5
        trial = Trial.run(self.kernel, variation.data, self.workgroups, budget, races=races)
        return replace(trial, what=variation.what, hard=variation.hard)

    def completed(self, budget: float = STEP_BUDGET) -> Trial | None:
        """The same on every workgroup, if `budget` pays for that."""
        kernel, drawn = self.kernel, self.probe.drawn if self.probe else ()
        if self.is_whole:
            return self
        if affordable(kernel, len(self.workgroups), self.outcome.steps, budget) < kernel.workgroups:
            return None
        whole = Trial.run(kernel, self.data, np.arange(kernel.workgroups), drawn=drawn)
        return None if whole.outcome.stalled else whole

    def is_as_defined_as(self, plain: Trial) -> bool:
        """It ended, had no race, and sent no further index out of range, even to no effect."""
        outcome, before = self.outcome, plain.outcome
        strays = outcome.strays - before.strays or len(outcome.dropped) > len(before.dropped)
        return not (outcome.stalled or outcome.faults or strays or outcome.divergence)

    @property
    def is_whole(self) -> bool:
        return len(self.workgroups) == self.kernel.workgroups

    @property
    def rounding(self) -> float:
        """No sum has more terms than a workgroup, or with atomics the dispatch, has operations."""
        kernel = self.kernel
        cooperates = kernel.flow.uses_subgroups or "workgroupBarrier" in kernel.flow.builtins
        lanes = kernel.width * kernel.workgroups if kernel.flow.entangled else 0
        terms = self.outcome.turns + kernel.width * cooperates + lanes
        further = HALF_ROUNDING * kernel.flow.rounds_to_half + HARD_ROUNDING * bool(self.hard)
        return rounding_of(terms) + further

    def require_defined(self, promises_hold: bool = False) -> None:
        """Refuse a result that is undefined, unless the data broke the caller's promise."""
        for buffer, fault in self.outcome.faults:
            if promises_hold or not fault.steered:
                error = fault.error(buffer)
                advice = error.diagnostic.help
                if self._subgroup_size_is_open and "--subgroup-size" not in advice:
                    advice += f"; --subgroup-size was taken to be {DEFAULT_SUBGROUP_SIZE}"
                error.diagnostic = replace(error.diagnostic, help=advice)
                raise error

    def warnings(self) -> list[Diagnostic]:
        return [fault.warning() for fault in self.outcome.dropped if not fault.steered]

    @property
    def may_be_undefined(self) -> bool:
        """Could the data have sent an index out of range, in any workgroup of the dispatch?"""
        outcome, roles = self.outcome, self.kernel.flow.roles.values()
        unseen = not self.is_whole and any(Role.INDEX in each for each in roles)
        return bool(outcome.faults or outcome.dropped or outcome.stalled or unseen)

    def examine(self, ledger: Ledger, promises_hold: bool = False) -> None:
        """Refuse a kernel that has no one result, and note what else is amiss with it."""
        if self.outcome.divergence:
            raise self.outcome.divergence
        self.require_defined(promises_hold)
        self._require_any_subgroup_size()
        ledger.obstacle = self.stall()
        for warning in self.warnings():
            ledger.warn(warning)

    def stall(self) -> Diagnostic | None:
        if self.outcome.stalled is None:
            return None
        return Diagnostic(
            "warning",
            "this code never ends, or takes more steps than a check is given",
            self.outcome.stalled,
            help="compile the kernel at a smaller size to have it checked",
        )

    @property
    def _subgroup_size_is_open(self) -> bool:
        return self.kernel.flow.uses_subgroups and self.kernel.step.subgroup_size is None

    def _require_any_subgroup_size(self) -> None:
        if not self._subgroup_size_is_open or self.outcome.stalled:
            return
        size = 8 if self.kernel.width > 8 else 4
        budget = 16 * self.outcome.steps + 1e6
        other = self.kernel.run(
            self.data, self.workgroups, precision=SINGLE, subgroup_size=size, budget=budget
        )
        parts, differs = [], bool(other.stalled)
        for mine, theirs in zip(self.outcome.written, other.written, strict=True):
            cells = mine.cells[mine.causes == 0]
            got, undefined = self._values(theirs, cells)
            parts.append(Part(mine.buffer, cells, mine.values[mine.causes == 0], got))
            differs |= bool(undefined.any()) or len(theirs.cells) > len(mine.cells)
        if differs or compare(parts, self.rounding, self._spreads(parts)).difference:
            raise BadInput(
                f"the result depends on the subgroup size: it differs between {size} and "
                f"{DEFAULT_SUBGROUP_SIZE} invocations",
                self.kernel.step.entry.function.span,
                help="give the size that the kernel was written for, with --subgroup-size N",
            )

    def judge(
        self,
        ledger: Ledger,
        outputs: Mapping[str, np.ndarray],
        kept: Collection[str],
        shader: Shader | None,
    ) -> None:
        """Compare the bytes of a model's `outputs`. Unwritten cells are zero, unless `kept`."""
        tally = self._against_gpu(outputs, kept, shader) if shader else self._against(outputs, kept)
        if tally.difference:
            other = "the kernel on wgpu" if shader else "the kernel"
            detail = ledger.named(
                f"the model disagrees with {other}{on(self.what)}: {tally.difference}"
            )
            raise Mismatch(detail, ledger.span)
        ledger.tallies.append(tally)
        ran = self.kernel.workgroups if shader else len(self.workgroups)
        ledger.workgroups_run = max(ledger.workgroups_run, ran)

    def _against(self, outputs: Mapping[str, np.ndarray], kept: Collection[str]) -> Tally:
        parts = []
        for written in self.outcome.written:
            defined = written.causes == 0
            cells, values = written.cells[defined], written.values[defined]
            got = scalars_at(outputs.get(written.buffer, NO_BYTES), values.dtype, cells)
            parts.append(Part(written.buffer, cells, values, got))
        undefined = sum(int(np.count_nonzero(each.causes)) for each in self.outcome.written)
        if self.is_whole:
            parts += [self._strays(name, outputs[name], name in kept) for name in outputs]
        approximates = bool(self.kernel.flow.builtins & _ACTIVATIONS)
        tally = compare(
            parts, self.rounding, self._spreads(parts), approximates, floor_of(self.hard)
        )
        return replace(tally, total=tally.total + undefined)

    def _strays(self, name: str, output: np.ndarray, is_kept: bool) -> Part:
        """The cells that nothing writes, but that the model has changed."""
        dtype = STORED[min(scalar_types(self.kernel.flow.types[name]), key=size_of)]
        before = self.data.buffers.get(name, NO_BYTES) if is_kept else NO_BYTES
        size = round_up(len(output), 4)
        expected, got = fitted(before[: len(output)], size), fitted(output, size)
        differs = expected != got
        for written in self.outcome.written:
            if written.buffer == name:
                cells = written.cells[written.cells < size // written.values.itemsize]
                differs.reshape(-1, written.values.itemsize)[cells] = False
        cells = differs.reshape(-1, np.dtype(dtype).itemsize).any(axis=1).nonzero()[0]
        return Part(name, cells, scalars_at(expected, dtype, cells), scalars_at(got, dtype, cells))

    def _against_gpu(
        self, outputs: Mapping[str, np.ndarray], kept: Collection[str], shader: Shader
    ) -> Tally:
        """The executor still says what is undefined, and how sensitive each value is."""
        parts = gpu_parts(shader, self.kernel, self.data, self.outcome, outputs, kept)

        def spreads() -> Spreads:
            whole = Trial.run(self.kernel, self.data, np.arange(self.kernel.workgroups))
            yield from whole._spreads(parts)

        tally = compare(parts, self.rounding + GPU_ROUNDING, spreads())
        if tally.difference and not self._against(outputs, kept).difference:
            note = "; the built-in executor agrees with the model, so the driver may be at fault"
            return replace(tally, difference=tally.difference + note)
        return tally

    def _values(self, written: Written, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What a run left in `cells`, and where that is undefined."""
        values = scalars_at(
            self.data.buffers.get(written.buffer, NO_BYTES), written.values.dtype, cells
        )
        undefined = np.zeros(len(cells), bool)
        if len(written.cells):
            at = np.minimum(np.searchsorted(written.cells, cells), len(written.cells) - 1)
            found = written.cells[at] == cells
            values[found] = written.values[at[found]]
            undefined = found & (written.causes[at] != 0)
        return values, undefined

    def _spreads(self, parts: Sequence[Part]) -> Spreads:
        def results(outcome: Outcome) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            planes = {(each.buffer, each.values.dtype): each for each in outcome.written}
            for part in parts:
                written = planes.get((part.buffer, part.expected.dtype))
                stable = part.expected, np.zeros(len(part.cells), bool)
                yield stable if written is None else self._values(written, part.cells)

        firsts, steps = list(results(self.outcome)), self.outcome.steps + 1
        run = partial(
            self.kernel.run, workgroups=self.workgroups, races=False, budget=4 * steps + 1e5
        )
        precisions = [AS_WRITTEN] if self.kernel.flow.rounds_to_half else []
        if self.hard:
            precisions.insert(0, DOUBLE)
        seeds = jitters(DISTURBED_STEPS / steps)
        for precision in [*precisions, *(disturbed(seed, bool(self.hard)) for seed in seeds)]:
            outcome = run(self.data, precision=precision)
            if outcome.stalled:
                continue
            pairs = zip(firsts, results(outcome), strict=True)
            moved = [
                np.where(lost | was_lost, np.inf, distance(first, values))
                for (first, was_lost), (values, lost) in pairs
            ]
            is_alike = precision is DOUBLE and self.hard is Hard.OFFSET
            yield list(map(pooled, parts, moved)) if is_alike else moved


def floor_of(hard: Hard | None) -> float:
    """The absolute error that is always allowed."""
    return FOLDED_SHIFT if hard is Hard.OFFSET else 0.0
