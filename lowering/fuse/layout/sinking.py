"""One walk over a graph that carries rearrangements downward, through every op that allows it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from lowering.fuse.facts import PREFERRED_RANK, VIEWS, integers, is_static, with_rank
from lowering.fuse.layout.frames import Frame, Labelled
from lowering.fuse.layout.strides import Digit, Order, stored_order
from lowering.fuse.layout.values import Value, ValueBuilder
from lowering.fuse.rules.products import as_weights, is_static_matrix
from lowering.graph.arrays import is_per_channel
from lowering.graph.ir import Graph, Op, Shape, Tensor
from lowering.graph.table import ELEMENTWISE, OPERATIONS, REDUCTIONS

# Ops that take a list with an entry for each axis: its position, and the entry that does nothing.
# None stands for the whole extent.
PER_AXIS: dict[str, dict[int, Any]] = {
    "PAD": {1: [0, 0]},
    "PADV2": {1: [0, 0]},
    "MIRROR_PAD": {1: [0, 0]},
    "SLICE": {1: 0, 2: None},
    "STRIDED_SLICE": {1: 0, 2: None, 3: 1},
    "TILE": {1: 1},
}
# Ops along one axis, and the position of the operand that names it.
ONE_AXIS = {"CONCATENATION": None, "SPLIT": 0, "SPLIT_V": 2, "CUMSUM": 1, "REVERSE_V2": 1}
# These can work in blocks, on the first digit of an axis that has several.
BLOCKWISE = frozenset({"PAD", "PADV2", "SLICE", "CONCATENATION", "SPLIT"})
CARRIERS = frozenset({*VIEWS, *ELEMENTWISE, *REDUCTIONS, *PER_AXIS, *ONE_AXIS})


class Policy(Enum):
    """When a transpose goes through an op. Reshapes always do."""

    NEVER = "never"
    FREE = "if no other operand must be transposed for it"
    ALWAYS = "always"


class Sinker:
    """`origins` names, for each op made, the tensor of the old graph that it was made for."""

    def __init__(self, graph: Graph, policy_at: Callable[[Tensor], Policy]) -> None:
        self.origins: dict[Op, Tensor] = {}
        self._graph = graph
        self._policy_at = policy_at
        self._out = ValueBuilder()
        self._values: dict[Tensor, Value] = {}
        needed = (op.operands for op in graph.ops if op.kind not in (*VIEWS, *ELEMENTWISE))
        self._needed = {tensor for operands in needed for tensor in operands}

    def run(self) -> Graph:
        for op in self._graph.ops:
            self._out.spans, self._out.steps = op.spans, op.steps
            values = self._carry(op) or self._keep(op)
            self._values.update(zip(op.outputs, values, strict=True))
        producers, outputs = self._graph.producers(), {}
        for key, tensor in self._graph.outputs.items():
            if last := producers.get(tensor):
                self._out.spans, self._out.steps = last.spans, last.steps
            outputs[key] = self._tensor(tensor)
        return self._out.finish(self._graph.inputs, outputs)

    def _value(self, tensor: Tensor) -> Value:
        return self._values.get(tensor) or Value.of(tensor)

    def _tensor(self, tensor: Tensor) -> Tensor:
        return self._realize(self._value(tensor), tensor.shape, tensor)

    def _realize(self, value: Value, shape: Shape, origin: Tensor) -> Tensor:
        made = self._out.realize(value, shape)
        self._note(made, origin)
        return made

    def _transpose(self, tensor: Tensor, shape: Shape, permutation: Sequence[int]) -> Value:
        value = self._out.transpose(self._value(tensor), shape, permutation)
        self._note(value.stored, tensor)
        return value

    def _note(self, made: Tensor, origin: Tensor) -> None:
        if op := self._out.producer(self._out.before_reshapes(made)):
            self.origins.setdefault(op, origin)

    def _is_static(self, tensor: Tensor) -> bool:
        return is_static(self._out, self._value(tensor).stored)

    def _keep(self, op: Op) -> list[Value]:
        outputs = self._out.adopt(op, [tensor and self._tensor(tensor) for tensor in op.inputs])
        self._note(outputs[0], op.output)
        return list(map(Value.of, outputs))

    def _carry(self, op: Op) -> list[Value] | None:
        """The results of `op`, computed where its operands lie, or None if it needs them in order."""
        tensors = (*op.operands, *op.outputs)
        if all(map(self._is_static, op.operands)) or not all(
            tensor.size and takes_any_layout(tensor) for tensor in tensors
        ):
            return None
        if op.kind in PER_AXIS or op.kind in ONE_AXIS:
            return self._along_axes(op)
        if op.kind in VIEWS:
            value: Value | None = self._view(op)
        elif op.kind in ELEMENTWISE:
            value = self._elementwise(op)
        elif op.kind in REDUCTIONS:
            value = self._reduction(op)
        elif op.kind == "FULLY_CONNECTED":
            value = self._fully_connected(op)
        elif op.kind == "BATCH_MATMUL":
            value = self._channel_mix(op) or self._batch_matmul(op)
        else:
            return None
        return [value] if value else None

    def _view(self, op: Op) -> Value:
        x = op.operands[0]
        value = self._value(x)
        if op.kind == "TRANSPOSE":
            value = self._transpose(x, x.shape, integers(op, 1))
        if value.order.is_plain and op.output in self._needed:
            return Value.of(self._tensor_of(value, op.output))
        return value

    def _tensor_of(self, value: Value, tensor: Tensor) -> Tensor:
        return self._realize(value, tensor.shape, tensor)

    def _may_carry(
        self, lead: Tensor, others: Sequence[tuple[Tensor, Shape]], frame: Frame
    ) -> bool:
        """Whether the order of `lead` may be imposed on operands with these extents."""
        policy = self._policy_at(lead)
        if self._value(lead).order.is_plain and all(
            self._value(t).order.is_plain for t, _ in others
        ):
            return True
        if policy is not Policy.FREE:
            return policy is Policy.ALWAYS
        for tensor, extents in others:
            value = self._value(tensor)
            order = value.order.transposed(extents, frame.stored)
            free = order and self._out.is_realized(Value(value.stored, order))
            if not (free or self._is_static(tensor)):
                return False
        return True

    def _elementwise(self, op: Op) -> Value | None:
        shape = op.output.shape
        whole = [t for t in op.operands if t.size == op.output.size and not self._is_static(t)]
        if not whole:
            return None
        shapes = [with_rank(tensor.shape, len(shape)) for tensor in op.operands]
        absent = [[axis for axis, extent in enumerate(own) if extent == 1] for own in shapes]
        lead = max(whole, key=self._appeal)
        value = self._value(lead)
        if not (frame := Frame.of(value, shape)):
            return None
        extents = [frame.without(axes) for axes in absent]
        if not self._may_carry(lead, list(zip(op.operands, extents, strict=True)), frame):
            return None
        labels = [tuple(axis in axes for axes in absent) for axis in frame.axes]
        preferred = [value.stored.shape, *([shape] if value.order.is_plain else [])]
        stored = next(frame.shapes(labels, preferred))
        if len(stored) > max(PREFERRED_RANK, len(shape)):
            return None
        operands = []
        for position, (tensor, own) in enumerate(zip(op.operands, extents, strict=True)):
            moved = self._transpose(tensor, own, frame.stored)
            wanted = _broadcast_shape(stored, position)
            if tensor.size < op.output.size:
                wanted = _shortest_alias(wanted, moved.stored)
            operands.append(self._realize(moved, wanted, tensor))
        return Value(self._out.copy(op, operands)[0], value.order)

    def _appeal(self, tensor: Tensor) -> tuple[bool, bool, int]:
        """An operand leads if it has a transpose pending, else if its shape says the most."""
        value = self._value(tensor)
        return not value.order.is_plain, value.stored.rank <= PREFERRED_RANK, value.stored.rank

    def _frame(self, op: Op, x: Tensor) -> Frame | None:
        """The frame of the operand of an op along axes, if the op gains from running there."""
        value = self._value(x)
        if value.order.is_plain:
            return Frame.of(value, x.shape) if x.rank > PREFERRED_RANK else None
        return None if self._policy_at(x) is Policy.NEVER else Frame.of(value, x.shape)

    def _reduction(self, op: Op) -> Value | None:
        x = op.operands[0]
        if not (frame := self._frame(op, x)):
            return None
        value, axes = self._value(x), [axis % x.rank for axis in integers(op, 1)]
        stored = next(frame.shapes([axis in axes for axis in frame.axes], [value.stored.shape]))
        reduced = [axis for axis, (_, is_reduced) in enumerate(stored) if is_reduced]
        if not reduced or len(stored) > max(PREFERRED_RANK, x.rank):
            return None
        source = self._out.reshape(value.stored, [extent for extent, _ in stored])
        return Value(self._out.copy(op, [source, reduced])[0], frame.order(frame.without(axes)))

    def _along_axes(self, op: Op) -> list[Value] | None:
        parts = (
            op.operands if op.kind == "CONCATENATION" else [op.operands[OPERATIONS[op.kind].data]]
        )
        lead = max(parts, key=self._appeal)
        frame = self._frame(op, lead)
        active = _active_axes(op, lead) if frame else None
        if not frame or not active or not _works_in_blocks(op, frame, active):
            return None
        extents = [frame.resized(part.shape) for part in parts]
        labels: list[Hashable] = [
            axis if axis in active and frame.axes.index(axis) == digit else None
            for digit, axis in enumerate(frame.axes)
        ]
        stored = next(
            found
            for found in frame.shapes(labels, [self._value(lead).stored.shape])
            if sum(label is not None for _, label in found) == len(active)
        )
        if len(stored) > max(PREFERRED_RANK, lead.rank):
            return None
        if not self._may_carry(lead, list(zip(parts, extents, strict=True)), frame):
            return None
        moved = {}
        for part, own in zip(parts, extents, strict=True):
            shape = [part.shape[a] // frame.unit(a) if isinstance(a, int) else n for n, a in stored]
            moved[part] = self._realize(
                self._transpose(part, own, frame.stored), tuple(shape), part
            )
        operands: list[Any] = [moved.get(tensor) or self._tensor(tensor) for tensor in op.operands]
        options = _move_axes(op, operands, frame, stored)
        results = self._out.copy(op, operands, **options)
        return [
            Value(result, frame.order(frame.resized(old.shape)))
            for result, old in zip(results, op.outputs, strict=True)
        ]

    def _fully_connected(self, op: Op) -> Value | None:
        x, weights = op.operands[0], self._tensor(op.operands[1])
        value = self._value(x)
        if value.order.is_plain or self._policy_at(x) is Policy.NEVER:
            return None
        if not (moved := self._rows_in_place(value, weights)):
            return None
        source, weights, order = moved
        bias = [self._tensor(tensor) for tensor in op.operands[2:]]
        return Value(self._out.copy(op, [source, weights, *bias], keep_num_dims=False)[0], order)

    def _rows_in_place(self, value: Value, weights: Tensor) -> tuple[Tensor, Tensor, Order] | None:
        """Where each row of `value` is stored in one piece: those rows, weights for them, and the
        order of the product."""
        units, inner = weights.shape
        axes = value.order.by_axis((value.stored.size // inner, inner))
        if axes is None or any(digit.extent * digit.stride > inner for digit in axes[1]):
            return None
        rows, columns = axes
        if len(columns) > 1:
            if weights.data is None or weights.quantization:
                return None
            split = weights.data.reshape(units, *(digit.extent for digit in columns))
            data = split.transpose(0, *(1 + index for index in stored_order(columns)))
            weights = self._out.constant(data.reshape(units, inner), name=weights.name)
        source = value.stored
        if source.shape[-1:] != (inner,) or not 2 <= source.rank <= PREFERRED_RANK:
            source = self._out.reshape(source, (source.size // inner, inner))
        digits = [Digit(extent, stride // inner * units) for extent, stride in rows]
        return source, weights, Order.of([*digits, Digit(units, 1)])

    def _channel_mix(self, op: Op) -> Value | None:
        """constant @ x is a 1x1 convolution over x's columns, once they are stored as rows."""
        x, policy = op.operands[1], self._policy_at(op.operands[1])
        matrix = self._tensor(op.operands[0])
        if (
            policy is Policy.NEVER
            or not is_static_matrix(self._out, matrix)
            or x.dtype != "float32"
        ):
            return None
        value = self._value(x) if op.options["adj_y"] else self._transpose(x, x.shape, _swap(x))
        weights = as_weights(self._out, matrix, transposed=op.options["adj_x"])
        moved = self._rows_in_place(value, weights)
        if not moved and policy is Policy.ALWAYS:
            rows = self._realize(value, (x.size // weights.shape[1], weights.shape[1]), x)
            moved = self._rows_in_place(Value.of(rows), weights)
        if not moved:
            return None
        source, weights, order = moved
        (units, inner), bias = weights.shape, np.zeros(weights.shape[0], np.float32)
        if source.rank == 4:
            filter_ = self._out.reshape(weights, (units, 1, 1, inner))
            product = self._out.op("CONV_2D", source, filter_, bias)
        else:
            product = self._out.op("FULLY_CONNECTED", source, weights, bias)
        shape = (*op.output.shape[:-2], op.output.shape[-1], units)
        value = self._out.transpose(Value(product, order), shape, _swap(op.output))
        self._note(value.stored, op.output)
        return value

    def _batch_matmul(self, op: Op) -> Value:
        """A side that is stored transposed is read so."""
        operands, flags = [], {}
        for x, flag in zip(op.operands, ("adj_x", "adj_y"), strict=True):
            value = self._value(x)
            swapped = value.order.transposed(x.shape, _swap(x))
            if not value.order.is_plain and swapped and swapped.is_plain:
                flags[flag] = not op.options[flag]
                operands.append(self._out.reshape(value.stored, [x.shape[a] for a in _swap(x)]))
            else:
                operands.append(self._tensor(x))
        (product,) = self._out.copy(op, operands, **flags)
        self._note(product, op.output)
        return Value.of(product)


def takes_any_layout(tensor: Tensor) -> bool:
    return tensor.dtype in OPERATIONS["TRANSPOSE"].dtypes and not is_per_channel(tensor)


def _swap(matrix: Tensor) -> list[int]:
    return [*range(matrix.rank - 2), matrix.rank - 1, matrix.rank - 2]


def _broadcast_shape(stored: Labelled, position: int) -> Shape:
    return tuple(1 if isinstance(absent, tuple) and absent[position] else n for n, absent in stored)


def _shortest_alias(shape: Shape, stored: Tensor) -> Shape:
    """A shape that broadcasts as `shape` does: the operand's own if it can be, else the shortest."""
    if stored.data is None and with_rank(stored.shape, len(shape)) == shape:
        return stored.shape
    return shape[next((axis for axis, extent in enumerate(shape) if extent > 1), len(shape)) :]


def _active_axes(op: Op, x: Tensor) -> list[int] | None:
    """The axes that an op works along, or None if it is in a form that cannot be moved."""
    if op.kind in ONE_AXIS:
        position = ONE_AXIS[op.kind]
        axes = [op.options["axis"]] if position is None else integers(op, position)
        return [axes[0] % x.rank] if len(axes) == 1 else None
    if op.kind == "STRIDED_SLICE" and (any(op.options.values()) or op.operands[1].size != x.rank):
        return None
    return [
        axis
        for axis, extent in enumerate(x.shape)
        if any(
            np.any(_entries(op, position)[axis] != (extent if neutral is None else neutral))
            for position, neutral in PER_AXIS[op.kind].items()
        )
    ]


def _entries(op: Op, position: int) -> np.ndarray:
    if (op.kind, position) == ("SLICE", 2):
        return np.array(op.output.shape)
    return np.reshape(integers(op, position), op.operands[position].shape)


def _works_in_blocks(op: Op, frame: Frame, active: Sequence[int]) -> bool:
    """Whether all that the op does along each active axis is done to its first digit."""
    for axis in active:
        unit = frame.unit(axis)
        if axis not in frame.axes or (unit > 1 and op.kind not in BLOCKWISE):
            return False
        parts = op.operands if op.kind == "CONCATENATION" else op.outputs
        counts = [part.shape[axis] for part in parts]
        counts += [_entries(op, position)[axis] for position in PER_AXIS.get(op.kind, ())]
        if any(np.any(count % unit) for count in counts):
            return False
    return True


def _move_axes(op: Op, operands: list[Any], frame: Frame, stored: Labelled) -> dict[str, int]:
    """Rewrites the operands that name axes, and gives the options that do."""
    for position, neutral in PER_AXIS.get(op.kind, {}).items():
        entries = _entries(op, position)
        operands[position] = [
            (entries[axis] // frame.unit(axis)).tolist()
            if isinstance(axis, int)
            else (extent if neutral is None else neutral)
            for extent, axis in stored
        ]
    if op.kind not in ONE_AXIS:
        return {}
    moved = next(place for place, (_, axis) in enumerate(stored) if axis is not None)
    if (named := ONE_AXIS[op.kind]) is None:
        return {"axis": moved}
    operands[named] = np.full(op.operands[named].shape, moved, np.int32)
    return {}
