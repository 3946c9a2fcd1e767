"""A float graph, readied on some samples so that it can be converted with any choice of types."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from grammar.diagnostics import Diagnostic
from grammar.frozen import frozen
from lowering.graph.aliasing import prevent_overwrites
from lowering.graph.check import check
from lowering.graph.edit import separate_outputs
from lowering.graph.ir import Graph, Op, Tensor
from lowering.quantize.choice import Choice, Converted
from lowering.quantize.grid import Range
from lowering.quantize.int4_blocks import BlockRounder
from lowering.quantize.integers.calibrated import calibrate
from lowering.quantize.integers.linear import Sketcher
from lowering.quantize.mixing.options import integer_options
from lowering.quantize.observing.parts import Part
from lowering.quantize.observing.samples import Samples
from lowering.quantize.settings import Settings
from lowering.quantize.weights import shrink_weights, to_half


@frozen
class Recipe:
    """`source` is the float graph whose ops the choices name, and `default` the precision's own.

    `sketch` gives the types that `build` gives, but quickly, and not their values.
    `ranges` are the activations'.
    """

    source: Graph
    build: Callable[[Choice], Converted]
    sketch: Callable[[Choice], Converted]
    default: Choice = Choice()
    narrowest: Choice = Choice()
    widest: Choice = Choice()
    int4_steps: Callable[[Op], np.ndarray] | None = None
    ranges: Mapping[str, Mapping[Tensor, Range]] | None = None
    diagnostics: tuple[Diagnostic, ...] = ()

    def convert(self, choice: Choice) -> Converted:
        converted = self.build(choice)
        # A cast that went may have been all that kept an output apart from another port.
        graph = prevent_overwrites(separate_outputs(converted.graph))
        check(graph)
        return replace(converted, graph=graph)


def integer_recipe(
    graph: Graph,
    settings: Settings,
    kept: Collection[Op],
    parts: Mapping[str, Sequence[Part]],
    samples: Samples,
) -> Recipe:
    found, notes = calibrate(graph, settings, samples, kept, parts)
    narrowest, widest = integer_options(found.graph, found.floating, found.port_type)
    return Recipe(
        found.graph,
        found.convert,
        replace(found, rounder=Sketcher()).convert,
        widest if found.port_type == "int16" else Choice(),
        narrowest,
        widest,
        partial(found.rounder.scales, dtype="int4"),
        found.ranges,
        notes,
    )


def weights_recipe(
    graph: Graph, settings: Settings, kept: Collection[Op], samples: Samples | None
) -> Recipe:
    if settings.precision in ("f16", "keep") or settings.needs_calibration:
        same = Converted(*to_half(graph, kept)) if settings.precision == "f16" else Converted(graph)
        return Recipe(graph, lambda _: same, lambda _: same)

    def build(rounder: BlockRounder | None, choice: Choice) -> Converted:
        blocks = {op: rounder.blocks(op).product for op in choice.int4 if rounder}
        return Converted(*shrink_weights(graph, kept, blocks))

    if not settings.may_use_int4:
        return Recipe(graph, partial(build, None), partial(build, None))
    careful, quick = BlockRounder(graph, kept, samples), BlockRounder(graph, kept, None)
    narrowest = Choice(int4=frozenset(careful.ops))
    default = narrowest if settings.precision == "int4-weights" else Choice()
    builds = partial(build, careful), partial(build, quick)
    return Recipe(graph, *builds, default, narrowest, Choice(), careful.steps, None, careful.notes)
