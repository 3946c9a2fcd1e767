"""Tries each other form on the whole graph in turn, and keeps it if Vela counts fewer cycles.

Vela's schedule decides too much for a formula to predict, so it is asked each time. A form that
matches no op, or only ops too small to matter, costs no run. One that puts an op on the CPU, where
Vela counts no cycles, is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from grammar.diagnostics import CompileError, Diagnostic
from lowering.devices.cycles import forms
from lowering.devices.placement import Placement, place
from lowering.devices.rewrites.tidying import Rewrite, rebuilt, tidy
from lowering.emit import serialize
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import WEIGHTED
from lowering.runtimes.vela import QUICK_ALLOCATOR, is_installed, run_vela

# A form whose ops cannot take this share of the cycles is not worth a run of Vela.
NEGLIGIBLE = 0.01
CYCLES_TO_START = 1000
# The forms of one group are rivals, and each is tried on the graph that the group was given.
GROUPS: Sequence[Mapping[str, Sequence[Rewrite]]] = [
    {"1x1 convolutions": [forms.convolve_pixels]},
    {
        "space to depth": [partial(forms.fold_pixels, together=1, rows=True)],
        "strides folded into channels": [partial(forms.fold_pixels, together=1)],
        "pixels in pairs": [partial(forms.fold_pixels, together=2)],
        "pixels in fours": [partial(forms.fold_pixels, together=4)],
    },
    {"pads folded into filters": [forms.fold_margins]},
    {
        "wider rows": [forms.widen_rows],
        "channels picked by a convolution": [
            forms.pick_by_convolving,
            forms.fold_normalization,
            forms.widen_rows,
        ],
    },
    {
        "sums as convolutions": [forms.sum_by_convolving],
        "reductions along the width": [forms.reduce_along_width],
    },
]


def fewer_cycles(
    placement: Placement, config: str = "", write: Callable[[Graph], bytes] = serialize
) -> tuple[Placement, list[Diagnostic]]:
    """For Vela's `config`, or else that of the first device. Without Vela, nothing changes.

    If `write` gives the final bytes, the run that checks or compiles them is spared.
    """
    device = next(iter(placement.targets.available()), None)
    if device is None or device.tool != "vela" or not is_installed():
        return placement, []
    flags = () if config else QUICK_ALLOCATOR
    config, best, used = config or device.config, placement, list[str]()
    first = least = None
    for group in GROUPS:
        given, chosen = best, None
        for name, form in group.items():
            graph, replaced = _with_form(given.graph, form)
            if not replaced:
                continue
            trial = place(graph, placement.targets)
            if trial.faulty or trial.failed or _off_npu(trial) > _off_npu(placement):
                continue
            first = first or _cost(write(placement.graph), config, flags)
            if not first[0] and sum(map(_most_cycles, replaced)) < NEGLIGIBLE * first[1]:
                continue
            if (cost := _cost(write(graph), config, flags)) < (least or first):
                best, least, chosen = trial, cost, name
        used += filter(None, [chosen])
    if not (first and least):
        return placement, []
    message = f"Vela estimates {least[1]:,.0f} cycles on {config} with {', '.join(used)}"
    return best, [Diagnostic("info", f"{message}, and {first[1]:,.0f} without")]


def _with_form(graph: Graph, rewrites: Sequence[Rewrite]) -> tuple[Graph, list[Op]]:
    """The new graph, and the ops that the first of `rewrites` has replaced in it."""
    replaced: list[Op] = []

    def noted(out: Builder, op: Op) -> Tensor | None:
        if made := rewrites[0](out, op):
            replaced.append(op)
        return made

    changed = rebuilt(graph, [noted, *rewrites[1:]])
    return tidy(changed) if replaced else graph, replaced


def _most_cycles(op: Op) -> int:
    """What it would take at one element, or one multiply-add, a cycle."""
    depth = op.operands[1].size // op.output.shape[-1] if op.kind in WEIGHTED else 1
    return CYCLES_TO_START + op.operands[0].size + op.output.size * depth


def _off_npu(placement: Placement) -> int:
    return sum(not assignment.on_npu for assignment in placement.assignments)


def _cost(model: bytes, config: str, flags: tuple[str, ...]) -> tuple[float, float]:
    """The ops on the CPU, and then the cycles."""
    try:
        result = run_vela(model, config, flags)
    except CompileError:
        return float("inf"), float("inf")
    return result.cpu_operators, result.cycles
