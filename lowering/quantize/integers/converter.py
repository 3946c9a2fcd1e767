"""Rebuilds a float graph on integers, given each tensor's range."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from grammar.frozen import frozen
from lowering.graph.builder import Builder, prune
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import ARG_REDUCTIONS, COMPARISONS, WEIGHTED, bias_position, data_position
from lowering.quantize.choice import Choice, Converted
from lowering.quantize.grid import Grid, Range, hull, is_real
from lowering.quantize.integers.linear import Rounder
from lowering.quantize.integers.operators import (
    CONVERSIONS,
    FIXED_GRIDS,
    SHARING,
    bias_of,
    real_operands,
    touches_reals,
)
from lowering.quantize.observing.statistics import Statistics

# A kernel's multiplier, from its operands' scale to its result's, must stay below 256.
LARGEST_MULTIPLIER = 128.0


@frozen
class Calibration:
    """All that the samples decided. `ranges` has those for each type of activation.

    `floating` ops stay as they are, and `float_ports` are inputs and outputs that do. Other ports
    are at least as wide as `port_type`. `states` maps an output to the input whose grid it must
    have, because it is fed back there.
    """

    graph: Graph
    port_type: str
    ranges: Mapping[str, Mapping[Tensor, Range]]
    statistics: Mapping[Tensor, Statistics]
    rounder: Rounder
    floating: Collection[Op]
    float_ports: Collection[Tensor]
    states: Mapping[Tensor, Tensor]

    def convert(self, choice: Choice) -> Converted:
        graph = self.graph
        converter = _Converter(self, choice, _cast_bytes(graph, self.floating))
        readers = graph.consumers()
        inputs = {name: converter.declare(t, readers[t]) for name, t in graph.inputs.items()}
        for op in graph.ops:
            converter.convert(op)
        outputs = {name: converter.deliver(tensor) for name, tensor in graph.outputs.items()}
        return Converted(
            prune(Graph(inputs, outputs, tuple(converter.ops))), twins=converter.stored
        )


def _cast_bytes(graph: Graph, floating: Collection[Op]) -> set[str]:
    """The 8-bit types that are cast to float. With a scale of one they need no cast at all."""
    casts = (op for op in graph.ops if op.kind == "CAST" and op not in floating)
    return {op.operands[0].dtype for op in casts if is_real(op.output)} & {"int8", "uint8"}


class _Converter:
    def __init__(
        self, calibration: Calibration, choice: Choice, unit_scaled: Collection[str]
    ) -> None:
        self.calibration = calibration
        self.choice = choice
        self.dtype = calibration.port_type  # of the activations of the op or port at hand
        self.unit_scaled = unit_scaled
        self.ops: list[Op] = []
        self.origin = Op("", (), ())  # new ops take its spans and steps
        self.stored: dict[Tensor, Tensor] = {}
        self.copies: dict[tuple[Tensor, Grid | None], Tensor] = {}

    @property
    def ranges(self) -> Mapping[Tensor, Range]:
        return self.calibration.ranges[self.dtype]

    def declare(self, tensor: Tensor, readers: Sequence[Op]) -> Tensor:
        is_wide = not self.choice.int16.isdisjoint(readers)
        self.dtype = "int16" if is_wide else self.calibration.port_type
        if is_real(tensor) and tensor not in self.calibration.float_ports:
            self.stored[tensor] = self.natural_grid(tensor).tensor_like(tensor)
        return self.unconverted(tensor)

    def deliver(self, tensor: Tensor) -> Tensor:
        if tensor in self.calibration.float_ports or not is_real(tensor):
            return self.as_before(tensor)
        model = self.calibration.states.get(tensor, tensor)
        is_wide = self.unconverted(model).dtype == "int16"
        self.dtype = "int16" if is_wide else self.calibration.port_type
        return self.on(tensor, self.grid(model))

    def convert(self, op: Op) -> None:
        self.origin = op
        self.dtype = "int16" if op in self.choice.int16 else "int8"
        if op in self.calibration.floating or not touches_reals(op):
            self.emit([None if t is None else self.as_before(t) for t in op.inputs])
        elif op.kind in CONVERSIONS:
            self.conversion(op)
        elif op.kind in WEIGHTED:
            self.linear(op)
        elif op.kind in SHARING or op.kind in COMPARISONS:
            self.sharing(op)
        else:
            self.rescaling(op)

    def conversion(self, op: Op) -> None:
        source, result = op.operands[0], op.output
        if not is_real(result):
            stored = self.on(source, self.grid(source))
            if stored.dtype == "int16" and result.dtype == "uint8":
                grid = Grid.of(result)
                stored = self.on(source, Grid("int8", grid.scale, grid.zero_point - 128))
            self.emit([stored])
        elif is_real(source):
            self.stored[result] = self.on(source, self.grid(source))
        elif op.kind == "DEQUANTIZE" or self.is_unit_scaled(self.unconverted(source)):
            self.stored[result] = self.unconverted(source)
        elif source.dtype == "bool":
            self.emit([source], Grid("int8", 1.0))
        else:
            self.narrowing(source, self.ranges[result].reach)

    def narrowing(self, source: Tensor, reach: float) -> None:
        """Casts wide integers to int16, since Vela fails on a QUANTIZE of int32."""
        limit = 2**15 - 1
        shift = min((int(reach) // (limit + 1)).bit_length(), 31)
        builder = Builder()
        builder.spans, builder.steps = self.origin.spans, self.origin.steps
        if source.dtype not in ("int32", "uint32"):
            source = builder.op("CAST", source, dtype="int32")
        if shift:
            source = builder.op("RIGHT_SHIFT", source, builder.constant(shift, dtype=source.dtype))
        if source.dtype == "uint32":
            source = builder.op("CAST", source, dtype="int32")
        clamped = builder.op("MAXIMUM", builder.op("MINIMUM", source, limit), -limit)
        self.ops += builder.finish({}, {"clamped": clamped}).ops
        self.emit([clamped], Grid("int16", 2.0**shift))

    def linear(self, op: Op) -> None:
        source, float_weights = op.operands[data_position(op)], op.operands[1]
        data, result = self.grid(source), self.natural_grid(op.output)
        if float_weights.data is not None:
            dtype = "int4" if op in self.choice.int4 else "int8"
            weights = self.calibration.rounder.weights(op, dtype, data, result)
        else:
            weights = self.on(float_weights, self.symmetric_grid(float_weights, "int8"))
        assert weights.quantization is not None
        largest = data.scale * float(weights.quantization.scales.max())
        inputs = list(op.inputs)
        inputs[data_position(op)], inputs[1] = self.on(source, data), weights
        if bias_of(op) is not None:
            mean = self.calibration.statistics[source].steady_mean()
            inputs[bias_position(op)] = self.calibration.rounder.bias(op, data, weights, mean)
        self.emit(inputs, result.no_finer_than(largest / LARGEST_MULTIPLIER))

    def sharing(self, op: Op) -> None:
        grid = self.shared_grid(op)
        inputs = self.operands(op, dict.fromkeys(real_operands(op), grid))
        fill = inputs[-1]
        if op.kind == "PADV2" and fill and fill.data is not None and fill.data == grid.zero_point:
            self.origin, inputs = replace(op, kind="PAD"), inputs[:-1]
        self.emit(inputs, grid)

    def shared_grid(self, op: Op) -> Grid:
        """An operand's own grid if that will do, since a finer one cannot bring back precision."""
        operands = real_operands(op)
        if len(operands) == 1:
            return self.grid(operands[0])
        ends = operands if op.kind in COMPARISONS else op.outputs
        wanted = hull(self.ranges[tensor] for tensor in ends)
        grids = [self.grid(tensor) for tensor in operands if tensor.data is None]
        fitting = [grid for grid in grids if grid.extent.covers(wanted)]
        return min(fitting, key=lambda g: g.scale, default=Grid.covering(wanted, self.dtype))

    def rescaling(self, op: Op) -> None:
        grids = {tensor: self.grid(tensor) for tensor in real_operands(op)}
        first = op.operands[0]
        if op.kind in ARG_REDUCTIONS and self.dtype != "int8":
            grids[first] = Grid.covering(self.ranges[first], "int8")
        elif op.kind == "RSQRT" and grids[first].dtype == "int8" and grids[first].zero_point > -128:
            # The int8 kernel stops with an error at a value below zero.
            grids[first] = Grid.covering(Range(0.0, self.ranges[first].high or 1.0), "int8")
        elif op.kind == "BATCH_MATMUL" and (right := op.operands[1]).data is not None:
            grids[right] = self.symmetric_grid(right, self.dtype)
        self.emit(self.operands(op, grids), self.result_grid(op, grids))

    def result_grid(self, op: Op, grids: Mapping[Tensor, Grid]) -> Grid | None:
        if not is_real(op.output):
            return None
        if op.kind in FIXED_GRIDS:
            return FIXED_GRIDS[op.kind][self.dtype]
        scales = [grids[tensor].scale for tensor in real_operands(op)]
        match op.kind:
            case "MUL" | "BATCH_MATMUL":
                step = scales[0] * scales[1]
            case "SQUARED_DIFFERENCE":
                step = max(scales) ** 2
            case "EXP" | "LOG" | "RSQRT":
                step = 0.0
            case _:
                step = max(scales)
        return self.natural_grid(op.output).no_finer_than(step / LARGEST_MULTIPLIER)

    def operands(self, op: Op, grids: Mapping[Tensor, Grid]) -> list[Tensor | None]:
        return [
            None if t is None else self.on(t, grids[t]) if t in grids else self.unconverted(t)
            for t in op.inputs
        ]

    def emit(self, inputs: Sequence[Tensor | None], grid: Grid | None = None) -> None:
        """Adds the current op with new operands, and its real results on `grid`."""
        for tensor in self.origin.outputs:
            if grid is not None and is_real(tensor):
                self.stored[tensor] = grid.tensor_like(tensor)
        outputs = tuple(self.unconverted(tensor) for tensor in self.origin.outputs)
        self.ops.append(replace(self.origin, inputs=tuple(inputs), outputs=outputs))

    def natural_grid(self, tensor: Tensor) -> Grid:
        return Grid.covering(self.ranges[tensor], self.dtype)

    def symmetric_grid(self, tensor: Tensor, dtype: str) -> Grid:
        return Grid.covering(self.ranges[tensor], dtype, symmetric=True)

    def grid(self, tensor: Tensor) -> Grid:
        """The grid that a real tensor is already on, or else the best one to move it to."""
        stored = self.unconverted(tensor)
        if stored.dtype == self.dtype:
            return Grid.of(stored)
        if (stored.dtype, self.dtype) == ("int8", "int16") and tensor.data is None:
            return Grid("int16", Grid.of(stored).scale / 128)  # which has every one of its values
        if (stored.dtype, self.dtype) == ("uint8", "int8"):
            unsigned = Grid.of(stored)
            return Grid("int8", unsigned.scale, unsigned.zero_point - 128)
        return self.natural_grid(tensor)

    def is_unit_scaled(self, tensor: Tensor) -> bool:
        return tensor.quantization is not None and Grid.of(tensor) == Grid(tensor.dtype, 1.0)

    def unconverted(self, tensor: Tensor) -> Tensor:
        """The tensor in whatever form its producer leaves it."""
        if tensor not in self.stored:
            relabel = tensor.dtype in self.unit_scaled and tensor.quantization is None
            self.stored[tensor] = Grid(tensor.dtype, 1.0).tensor_like(tensor) if relabel else tensor
        return self.stored[tensor]

    def on(self, tensor: Tensor, grid: Grid) -> Tensor:
        stored = self.unconverted(tensor)
        if not is_real(stored) and Grid.of(stored) == grid:
            return stored
        if (tensor, grid) not in self.copies:
            copy = grid.tensor_like(tensor)
            if tensor.data is None:
                if stored.dtype == "float16":
                    stored = self.converted("CAST", stored, Tensor(tensor.shape, "float32"))
                copy = self.converted("QUANTIZE", stored, replace(copy, name=""))
            self.copies[tensor, grid] = copy
        return self.copies[tensor, grid]

    def as_before(self, tensor: Tensor) -> Tensor:
        """The tensor in its original type."""
        stored = self.unconverted(tensor)
        if stored.dtype == tensor.dtype:
            return stored
        if (tensor, None) not in self.copies:
            copy = self.converted("DEQUANTIZE", stored, Tensor(tensor.shape, "float32"))
            if tensor.dtype != copy.dtype:
                copy = self.converted("CAST", copy, Tensor(tensor.shape, tensor.dtype))
            self.copies[tensor, None] = copy
        return self.copies[tensor, None]

    def converted(self, kind: str, source: Tensor, result: Tensor) -> Tensor:
        self.ops.append(Op(kind, (source,), (result,), {}, self.origin.spans, self.origin.steps))
        return result
