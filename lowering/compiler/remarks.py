"""What the user should hear about a program and its graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from grammar.diagnostics import BadInput, Diagnostic, Span, Unsupported
from lowering.compiler.program import Program
from lowering.graph.ir import Graph, Tensor
from lowering.launch.names import quoted, suggest
from lowering.launch.pipeline import Dispatch, Pipeline, placed, within
from lowering.misses import Miss

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")

MOST_SPARE_BYTES = 256
# Widening fewer weights than this takes under ten milliseconds a run.
FEWEST_SLOW_WEIGHTS = 1 << 23


def generic_lowerings(program: Program) -> list[tuple[Dispatch, Miss]]:
    """Each miss once, with the first step that has it and a count over all steps."""
    found: dict[tuple[str, Span | None], tuple[Dispatch, Miss]] = {}
    for step in program.steps.values():
        for miss in step.fragment.misses:
            dispatch, known = found.get((miss.key, miss.span), (step.dispatch, None))
            count = miss.count + (known.count if known else 0)
            found[miss.key, miss.span] = dispatch, replace(miss, count=count)
    return list(found.values())


def generic_warning(dispatch: Dispatch, miss: Miss) -> Diagnostic:
    message = f"generic lowering with {miss.fallback}: {miss.reason}"
    advice = "the result is right, but may be slow, and an NPU may not take it"
    return placed(Diagnostic("warning", message, miss.span, help=advice), dispatch)


def refuse_generic(misses: Sequence[tuple[Dispatch, Miss]]) -> None:
    """For --require-native."""
    if misses:
        (dispatch, first), *others = misses
        with within(dispatch):
            raise Unsupported(
                f"--require-native forbids the generic lowering with {first.fallback}: "
                f"{first.reason}",
                first.span,
                labels=[(miss.span, miss.reason) for _, miss in others if miss.span],
                help="rewrite this part of the kernel, or leave out --require-native",
            )


def runtime_filters(program: Program, graph: Graph) -> Iterator[Diagnostic]:
    """A warning for each input that is a convolution's filter, perhaps rearranged."""
    origin: dict[Tensor, str] = {tensor: name for name, tensor in graph.inputs.items()}
    filters: dict[str, None] = {}
    for op in graph.ops:
        sources = [tensor for tensor in op.operands if tensor.data is None]
        if op.kind in CONVOLUTIONS:
            if (weights := op.inputs[1]) in origin:
                filters[origin[weights]] = None
        elif len(sources) == 1 and sources[0] in origin:
            origin |= dict.fromkeys(op.outputs, origin[sources[0]])
    for dispatch in program.pipeline.dispatches if filters else ():
        for variable in dispatch.entry.resources:
            name = dispatch.binding(variable.name).buffer
            if filters.pop(name, True) is None:
                message = (
                    f"`{name}` is a graph input, so an NNAPI driver will refuse this convolution; "
                    "the GPU delegate takes it, but competes with the display"
                )
                advice = f"bake the filter in with --weights <DIR>/{name}.bin"
                yield placed(Diagnostic("warning", message, variable.span, help=advice), dispatch)


def faster_form(graph: Graph) -> Iterator[Diagnostic]:
    """The exact form widens packed weights, where the fast one multiplies by them as they are."""
    packed = {
        op.output for op in graph.ops if op.kind == "DEQUANTIZE" and _is_codes(op.operands[0])
    }
    count = 0
    for op in graph.ops:
        if op.kind == "FULLY_CONNECTED" and op.operands[1] in packed:
            count += op.operands[1].size
        elif {t for t in op.operands if t.data is None} <= packed and packed & {*op.operands}:
            packed.update(op.outputs)
    if count >= FEWEST_SLOW_WEIGHTS:
        message = f"this model is exact, and widens {count:,} packed weights to floats when it runs"
        advice = "--precision int8-weights is several times as fast: it rounds activations instead"
        yield Diagnostic("info", message, help=advice)


def _is_codes(tensor: Tensor) -> bool:
    return tensor.data is not None and tensor.quantization is not None


def new_warnings(program: Program, warnings: Sequence[Diagnostic]) -> list[Diagnostic]:
    """The executor finds again what the lifter has warned about, at the same place."""
    told = {str(w.span) for step in program.steps.values() for w in step.lifted.formulas.warnings}
    return [warning for warning in warnings if str(warning.span) not in told]


def unused_weights(pipelines: Sequence[Pipeline]) -> Iterator[Diagnostic]:
    bound = dict.fromkeys(
        binding.buffer
        for p in pipelines
        for command in p.commands
        for binding in command.bindings()
    )
    given = dict.fromkeys(name for pipeline in pipelines for name in pipeline.weights)
    if unused := [name for name in given if name not in bound]:
        read_only = dict.fromkeys(
            dispatch.binding(variable.name).buffer
            for pipeline in pipelines
            for dispatch in pipeline.dispatches
            for variable in dispatch.entry.resources
            if variable.space == "storage" and not variable.writable
        )
        others = [name for name in read_only if name not in given]
        yield Diagnostic(
            "warning",
            f"no step uses the weight{'s' * (len(unused) > 1)} {quoted(unused)}",
            help=suggest(unused[0], others, "read-only buffers without weights"),
        )


def _is_padding(program: Program, name: str, needed: int) -> bool:
    """Are a weight's bytes from `needed` on zeros, or a few spare words after packed data?"""
    data, scalars = program.flow.used_weights[name], program.flow.drafts.scalars[name]
    is_packed = not any(scalar.is_float for scalar in scalars)
    if is_packed and data.size - needed <= min(MOST_SPARE_BYTES, needed // 16):
        return True
    return bool(data[:needed].any()) and not data[needed:].any()


def check_weight_sizes(program: Program) -> None:
    """A kernel's weight that is longer than its buffer, and not by padding, is for other sizes.

    A manifest binds ranges of its weights, so there a longer one is no mistake.
    """
    if program.pipeline.manifest:
        return
    for name, data in program.flow.used_weights.items():
        users = [step for step in program.steps.values() if name in step.fragment.reaches]
        is_sized = any(name in step.lifted.step.sizes for step in users)
        needed = max((step.fragment.reaches[name] for step in users), default=data.size)
        if data.size > needed and not is_sized and not _is_padding(program, name, needed):
            with within(users[0].dispatch):
                raise BadInput(
                    f"wrong size: `{name}` has {data.size} bytes in "
                    f"{program.pipeline.weights[name].origin}, but the kernel reads {needed}",
                    next(v.span for v in users[0].dispatch.entry.resources if v.name == name),
                    help="check the sizes given with --param; "
                    f"if the buffer really is longer, say so with --shape {name}=...",
                )
