"""Between the IR's names and values, and those of LiteRT's generated schema classes."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from lowering.graph.arrays import CODES_IN_A_BYTE, storage
from lowering.graph.ir import Graph
from lowering.graph.operation import require

IDENTIFIER = b"TFL3"
SUBGRAPH_SUFFIX = "SubgraphIndex"
ENUM_FIELDS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "weightsFormat": schema.FullyConnectedOptionsWeightsFormat,
    **dict.fromkeys(
        ("outputType", "outType", "inDataType", "outDataType", "quantizedBiasType"),
        schema.TensorType,
    ),
}


@cache
def names_of(enum: type) -> Mapping[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def pack_options(table: str, options: Mapping[str, Any], index_of: Callable[[Graph], int]) -> Any:
    """The schema object for an op's options. `index_of` places a subgraph in the model."""
    packed = getattr(schema, f"{table}T")()
    for key, value in options.items():
        field = re.sub(r"_(.)", lambda match: match[1].upper(), key)
        if isinstance(value, Graph):
            field, value = field + SUBGRAPH_SUFFIX, index_of(value)
        elif field in ENUM_FIELDS and isinstance(value, str):
            value = getattr(ENUM_FIELDS[field], value)
        require(hasattr(packed, field), f"{table} has no field '{key}'")
        setattr(packed, field, value)
    return packed


def unpack_options(
    packed: Any, known: Container[str], graph_at: Callable[[int], Graph]
) -> dict[str, Any]:
    """The `known` options, and any other that is not at the schema's default."""
    options, blank = {}, type(packed)()
    for field, value in vars(packed).items():
        unset = np.array_equal(value, getattr(blank, field))
        if field.endswith(SUBGRAPH_SUFFIX):
            field, value = field.removesuffix(SUBGRAPH_SUFFIX), graph_at(value)
        elif isinstance(value, np.ndarray):
            value = value.tolist()
        elif field in ENUM_FIELDS and isinstance(value, int):
            value = names_of(ENUM_FIELDS[field]).get(value, value)
        key = re.sub(r"[A-Z]", lambda match: f"_{match[0].lower()}", field)
        if key in known or not unset:
            options[key] = value
    return options


def stored_size(data: np.ndarray, dtype: str) -> int:
    return -(-data.nbytes // CODES_IN_A_BYTE.get(dtype, 1))


def pack_values(data: np.ndarray, dtype: str) -> memoryview:
    """The bytes of a constant, copied only if they are not in order. Codes are low bits first."""
    flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    if (lanes := CODES_IN_A_BYTE.get(dtype)) is None:
        return flat.data
    bits = 8 // lanes
    packed = flat[::lanes] & (1 << bits) - 1
    for lane in range(1, lanes):
        codes = flat[lane::lanes] << 8 - bits
        packed[: codes.size] |= codes >> 8 - bits * (lane + 1)
    return packed.data


def unpack_values(raw: np.ndarray, dtype: str, count: int) -> np.ndarray:
    """The elements in the bytes `raw`."""
    if (lanes := CODES_IN_A_BYTE.get(dtype)) is None:
        return raw.view(storage(dtype))
    signed, rest = raw.view(np.int8), 8 - 8 // lanes
    codes = [signed << shift >> rest for shift in range(rest, -1, -8 // lanes)]
    return np.stack(codes, axis=1).reshape(-1)[:count]
