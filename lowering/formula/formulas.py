"""The formulas of one dispatch."""

from __future__ import annotations

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.formula.core.arrays import Input, Output
from lowering.formula.printing import show_outputs


@frozen
class Formulas:
    """What one dispatch computes. `touched` has the range of bytes read of each input.

    `appended` names the buffers that are written at a place which a position chooses at run time.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    touched: dict[Input, tuple[int, int]]
    warnings: tuple[Diagnostic, ...] = ()
    promises: tuple[Diagnostic, ...] = ()
    appended: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(array.name for array in self.inputs if array in self.touched)

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(output.buffer.name for output in self.outputs)

    @property
    def read_ranges(self) -> dict[str, tuple[int, int]]:
        return {array.name: read for array, read in self.touched.items()}

    @property
    def write_ranges(self) -> dict[str, tuple[int, int]]:
        return {output.buffer.name: output.byte_range for output in self.outputs}

    def __str__(self) -> str:
        return show_outputs(self.outputs)
