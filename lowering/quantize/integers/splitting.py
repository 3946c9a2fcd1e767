"""`--split-outputs`: each run of an output that is in one unit becomes an output of its own.

Slicing the finished output would be too late, since its one scale has by then erased the quiet
part. So that part is amplified where it is made, and turned down again after the slice:

    concat(boxes, scores)   ->   t = concat(boxes, scores * 512);  t[:400],  t[400:] / 512
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from grammar.frozen import frozen
from lowering.graph.builder import Builder, prune
from lowering.graph.ir import Graph, Op, Tensor
from lowering.graph.kinds import WEIGHTED
from lowering.quantize.integers.equalizing import SCALE_FREE, absorbed, absorbs
from lowering.quantize.observing.parts import Part, axis_views

MOST_OUTPUTS = 64


@frozen
class Split:
    graph: Graph
    diagnostics: tuple[Diagnostic, ...]


def split_outputs(graph: Graph, parts: Mapping[str, Sequence[Part]], kept: Collection[Op]) -> Split:
    """The output `y` becomes `y_0`, `y_1` and so on, in the order of its elements."""
    out, producers = Builder(), graph.producers()
    outputs, notes = {}, []
    for key, tensor in graph.outputs.items():
        if key not in parts or key in graph.inputs or tensor.dtype != "float32":
            outputs[key] = tensor
            continue
        loudest, view = parts[key][0].peak, parts[key][0].view
        gains = {part: 2.0 ** np.floor(np.log2(loudest / part.peak)) for part in parts[key]}
        runs = sorted(
            ((r, gains[p]) for p in gains for r in p.runs), key=lambda pair: pair[0].start
        )
        if len(runs) > MOST_OUTPUTS:
            message = (
                f"--split-outputs would make {len(runs)} outputs of `{key}`, over {MOST_OUTPUTS}"
            )
            raise BadInput(message, help="--target-snr gives it int16 instead")
        factors = sum(part.mask() * np.float32(gain) for part, gain in gains.items())
        if maker := producers.get(tensor):
            out.spans, out.steps = maker.spans, maker.steps
        even = _amplified(out, tensor, np.reshape(factors, tensor.shape), producers, kept)
        views = axis_views(tensor.shape)
        axis = (
            [a for a, n in enumerate(tensor.shape) if n > 1][views.index(view)]
            if view in views
            else 1
        )
        even = out.reshape(even, tensor.shape if view in views else view)
        for number, (run, gain) in enumerate(runs):
            if (name := f"{key}_{number}") in (*graph.inputs, *graph.outputs):
                raise BadInput(f"--split-outputs needs the name `{name}`, which a buffer has")
            begin, size = [0] * even.rank, list(even.shape)
            begin[axis], size[axis] = run.start, len(run)
            piece = out.op("SLICE", even, begin, size)
            outputs[name] = piece if gain == 1 else out.op("MUL", piece, float(1 / gain))
            notes.append(
                Diagnostic("info", f"the output `{name}` has {Part(view, (run,))} of `{key}`")
            )
    if not notes:
        notes.append(Diagnostic("info", "--split-outputs found no output with parts to split"))
    added = out.finish({}, outputs).ops
    return Split(prune(replace(graph, outputs=outputs, ops=(*graph.ops, *added))), tuple(notes))


def _amplified(
    out: Builder,
    tensor: Tensor,
    f: np.ndarray,
    producers: Mapping[Tensor, Op],
    kept: Collection[Op],
) -> Tensor:
    """`tensor * f`, with the factors moved up to where its parts are still apart."""

    def earlier(source: Tensor, factors: np.ndarray) -> Tensor:
        return _amplified(out, source, factors, producers, kept)

    few, op = _compact(f), producers.get(tensor)
    if (f == 1).all():
        return tensor
    if few.size == 1 or op is None or op in kept or op.activation not in SCALE_FREE:
        return out.op("MUL", tensor, few)
    first = op.operands[0]
    match op.kind:
        case "RESHAPE":
            return out.reshape(earlier(first, f.reshape(first.shape)), tensor.shape)
        case "TRANSPOSE":
            inputs = [earlier(first, f.transpose(np.argsort(op.integers(1)))), op.operands[1]]
        case "CONCATENATION":
            axis = op.options["axis"]
            ends = np.cumsum([each.shape[axis] for each in op.operands])[:-1]
            inputs = list(map(earlier, op.operands, np.split(f, ends, axis)))
        case "SELECT" | "SELECT_V2" if first.data is not None:
            chosen = np.broadcast_to(first.data, f.shape)
            inputs = [first, *map(earlier, op.operands[1:], (f * chosen, f * ~chosen))]
        case "ADD" | "SUB" | "RELU":
            inputs = [
                earlier(each, f) if each.shape == f.shape else out.op("MUL", each, few)
                for each in op.operands
            ]
        case "MUL":
            gain, other = sorted(op.operands, key=lambda each: each.data is None)
            inputs = [
                other,
                earlier(gain, f) if gain.shape == f.shape else out.op("MUL", gain, few),
            ]
        case kind if kind in WEIGHTED and absorbs(op, tensor) and few.size == few.shape[-1]:
            inputs = list(absorbed(op, 1 / few.ravel(), is_result=True).operands)
        case _:
            return out.op("MUL", tensor, few)
    return out.copy(op, inputs)[0]


def _compact(factors: np.ndarray) -> np.ndarray:
    """With one element along each axis on which they do not vary."""
    for axis in range(factors.ndim):
        if (factors == (first := factors.take([0], axis))).all():
            factors = first
    return np.ascontiguousarray(factors, np.float32)
