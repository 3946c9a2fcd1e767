"""A model as C++ source for TFLite Micro: its bytes, the ops to register, and the arena's size."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from grammar.diagnostics import BadInput, Diagnostic
from lowering.emit import read
from lowering.graph.arrays import byte_size
from lowering.graph.ir import Graph
from lowering.runtimes.engines import micro
from lowering.runtimes.outcome import Absent, Refused

BYTES_IN_A_LINE = 16
# The methods of MicroMutableOpResolver that are not an op's name in camel case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "CUSTOM": "EthosU",
}

HEADER = """\
// Written by nxpu. The model's bytes are in {name}_model.cc.
#ifndef {macro}_MODEL_H_
#define {macro}_MODEL_H_

#include <cstddef>

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

extern const unsigned char {name}_model[];
constexpr std::size_t {name}_model_size = {size};
{arena}
// The positions for `input()` and `output()`.
{ports}
using {name}_resolver = tflite::MicroMutableOpResolver<{count}>;

inline TfLiteStatus {name}_add_ops({name}_resolver& resolver) {{
{registrations}  return kTfLiteOk;
}}

#endif
"""
ARENA = """
// The model ran in an arena of this size, on a 64-bit host with the reference kernels.
// Optimized kernels may need more. Align it to 16 bytes.
constexpr std::size_t {name}_arena_size = {size};
"""
SCRATCH = """
// Vela planned this much of the arena. The runtime's own share cannot be measured without the
// NPU: begin with a few kilobytes more, and read `arena_used_bytes()` on the board.
constexpr std::size_t {name}_planned_arena_size = {size};
"""


def c_files(stem: str, model: bytes) -> tuple[dict[str, bytes], list[Diagnostic]]:
    """The header and the source, by file name. `model` may be one that Vela has compiled."""
    name, signatures = _identifier(stem), read(model).signatures
    if len(signatures) > 1:
        raise BadInput("--c-source takes one signature, which is all that TFLite Micro runs")
    ((key, graph),) = signatures.items()
    kinds = sorted(set(_kinds(graph)))
    arena, notes = _arena(name, model, key, graph)
    header = HEADER.format(
        name=name,
        macro=name.upper(),
        size=len(model),
        arena=arena,
        ports="".join(_ports(name, graph)),
        count=max(len(kinds), 1),
        registrations="".join(
            f"  TF_LITE_ENSURE_STATUS(resolver.Add{_method(kind)}());\n" for kind in kinds
        ),
    )
    array = f"alignas(16) const unsigned char {name}_model[] = {{\n{_listed(model)}}};\n"
    source = f'// Written by nxpu.\n#include "{name}_model.h"\n\n{array}'
    return {f"{name}_model.h": header.encode(), f"{name}_model.cc": source.encode()}, notes


def _identifier(text: str) -> str:
    return re.sub(r"^(?![A-Za-z])", "m", re.sub(r"[^A-Za-z0-9]+", "_", text))


def _method(kind: str) -> str:
    return _METHODS.get(kind) or "".join(
        word if word[0].isdigit() else word.capitalize() for word in kind.split("_")
    )


def _kinds(graph: Graph) -> Iterator[str]:
    for op in graph.ops:
        yield op.kind
        for inner in op.subgraphs.values():
            yield from _kinds(inner)


def _ports(name: str, graph: Graph) -> Iterator[str]:
    for side, ports in ("input", graph.inputs), ("output", graph.outputs):
        words = [re.sub(r"[^A-Za-z0-9]+", "_", key) for key in ports]
        for position, word in enumerate(words):
            unique = word if words.count(word) == 1 else f"{word}_{position}"
            yield f"constexpr int {name}_{side}_{unique} = {position};\n"


def _arena(name: str, model: bytes, key: str, graph: Graph) -> tuple[str, list[Diagnostic]]:
    """The header's lines about the arena."""
    if scratch := [
        t for op in graph.ops if op.kind == "CUSTOM" for t in op.operands if t.data is None
    ]:
        return SCRATCH.format(name=name, size=max(map(byte_size, scratch))), []
    feeds = {port: np.zeros(tensor.shape, tensor.dtype) for port, tensor in graph.inputs.items()}
    try:
        size = micro.arena_bytes(model, [(key, feeds)])
    except (Absent, Refused) as error:
        message = f"the header has no arena size, which could not be measured: {error}"
        return "", [Diagnostic("warning", message, help=error.diagnostic.help)]
    note = Diagnostic("info", f"TFLite Micro ran the model in an arena of {size:,} bytes")
    return ARENA.format(name=name, size=size), [note]


def _listed(data: bytes) -> str:
    rows = (data[start : start + BYTES_IN_A_LINE] for start in range(0, len(data), BYTES_IN_A_LINE))
    return "".join(f"    0x{row.hex(',').replace(',', ', 0x')},\n" for row in rows)
