"""One run of a kernel on one set of data, and how other results compare with it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from grammar.types import round_up, scalar_types, size_of
from lowering.launch.step import DEFAULT_SUBGROUP_SIZE
from lowering.verify.executor.arithmetic import AS_WRITTEN, SINGLE, STORED, disturbed
from lowering.verify.executor.flow import Role
from lowering.verify.executor.numeric import APPROXIMATE
from lowering.verify.executor.run import STEP_BUDGET, Data, Kernel, Outcome, Written
from lowering.verify.gpu import Shader
from lowering.verify.gpu_parts import gpu_parts
from lowering.verify.inputs import changed
from lowering.verify.ports import NO_BYTES, fitted, scalars_at
from lowering.verify.results import Ledger, Mismatch
from lowering.verify.tolerance import (
    HUGE,
    Part,
    Spreads,
    Tally,
    compare,
    distance,
    jitters,
    rounding_of,
)

GPU_ROUNDING = 1e-4
"""WGSL lets a GPU's built-in functions be far less accurate than their last digit."""
HALF_ROUNDING = 2.0**-10
"""A model may keep or drop each rounding to f16."""
EDGE_ROUNDING = 1e-3
DISTURBED_STEPS = 3e6
_ACTIVATIONS = frozenset(APPROXIMATE) - {"sqrt", "inverseSqrt"}


@dataclass(frozen=True, slots=True)
class Trial:
    """`outcome` is what `workgroups` of `kernel` made of `data`, with f32 in place of f16.

    Data that `is_edge` is often ill-conditioned, so only a gross difference counts against it.
    """

    kernel: Kernel
    data: Data
    workgroups: np.ndarray
    outcome: Outcome
    is_edge: bool = False

    @classmethod
    def run(
        cls, kernel: Kernel, data: Data, workgroups: np.ndarray, budget: float = STEP_BUDGET
    ) -> Trial:
        outcome = kernel.run(data, workgroups, precision=SINGLE, budget=budget)
        return cls(kernel, data, workgroups, outcome)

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
        further = HALF_ROUNDING * kernel.flow.rounds_to_half + EDGE_ROUNDING * self.is_edge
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
            detail = ledger.named(f"the model disagrees with {other}: {tally.difference}")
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
        tally = compare(parts, self.rounding, self._spreads(parts), approximates)
        return replace(tally, total=tally.total + undefined)

    def _strays(self, name: str, output: np.ndarray, is_kept: bool) -> Part:
        """The cells that nothing writes, but that the model has changed."""
        variable = next(each for each in self.kernel.flow.buffers if each.name == name)
        dtype = STORED[min(scalar_types(variable.type), key=size_of)]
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

    def tamed(self) -> Data | None:
        """The data with no float larger than HUGE, or None if it has none already."""
        data = self._with_floats(_tamed)
        before = self.data.buffers
        return None if all(np.array_equal(data.buffers[n], before[n]) for n in before) else data

    def _with_floats(self, change: Callable[[np.ndarray], np.ndarray]) -> Data:
        buffers = dict(self.data.buffers)
        for variable in self.kernel.flow.buffers:
            for scalar in scalar_types(variable.type) if variable.name in buffers else ():
                if scalar.is_float:
                    contents = buffers[variable.name]
                    buffers[variable.name] = changed(variable.type, scalar, contents, change)
        return replace(self.data, buffers=buffers)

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
        # Data that can only earn a warning is not worth many runs.
        affordable = 0 if self.is_edge and self.tamed() else DISTURBED_STEPS / steps
        for precision in precisions + list(map(disturbed, jitters(affordable))):
            shake = partial(_shaken, precision.jitter)
            outcome = run(
                self._with_floats(shake) if self.is_edge else self.data, precision=precision
            )
            if not outcome.stalled:
                pairs = zip(firsts, results(outcome), strict=True)
                yield [
                    np.where(lost | was_lost, np.inf, distance(first, values))
                    for (first, was_lost), (values, lost) in pairs
                ]


def _shaken(seed: int, values: np.ndarray) -> np.ndarray:
    """With the values that repeat a neighbour made a few roundings smaller.

    In a row of -1e30, `x - max(x) + 1` is exactly 1, but only if it is added in that order.
    """
    repeats = (values == np.roll(values, 1)) | (values == np.roll(values, -1))
    roundings = np.random.default_rng([abs(seed), seed < 0]).integers(0, 8, len(values))
    return values * (1 - repeats * roundings * float(np.finfo(values.dtype).eps))


def _tamed(values: np.ndarray) -> np.ndarray:
    largest = min(HUGE, float(np.finfo(values.dtype).max))
    return np.clip(values, -largest, largest)
