"""Which port of a step is the token, the position or the logits, from what the graph does with it.

| Role | How it shows |
|---|---|
| cache | An input that is written to in part, at a place known only at run time |
| position | An integer that says where, or that becomes an angle, or that picks a row of a table |
| length | The position plus one: an integer that is only compared, or that writes the row before |
| tokens | The other integer that picks a row, from the table of most rows |
| mask | Floats that are added to the scores of a softmax |
| logits | The largest output that is no cache, or the operand of the ARG_MAX that gives it |
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.graph.builder import Builder
from lowering.graph.ir import Graph, Op, Tensor, prune
from lowering.graph.kinds import COMPARISONS, ELEMENTWISE, MOVES
from lowering.graph.table import OPERATIONS
from lowering.language.ports import APPEND, with_plain_ports
from lowering.language.settings import Role
from lowering.launch.names import quoted, suggest

LOOKUPS = ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")


@frozen
class Step:
    """`graph` is `source` on one token and one position, with the logits as its first output.

    `adapter` makes the inputs of `source` that are no `caches`. Positions lie below `context`.
    """

    source: Graph
    graph: Graph
    adapter: Graph
    roles: Mapping[str, Role]
    caches: Mapping[str, Tensor]
    context: int

    @property
    def token(self) -> Tensor:
        return self.adapter.inputs["token"]

    @property
    def position(self) -> Tensor:
        return self.adapter.inputs["position"]

    @property
    def logits(self) -> Tensor:
        return self.graph.outputs["logits"]


def readings(graph: Graph, stated: Mapping[str, Role], bounds: Mapping[str, int]) -> Iterator[Step]:
    """The ways to read the step. Only its masks can tell a position from a length."""
    graph = with_plain_ports(graph)
    for name, role in stated.items():
        ports = graph.outputs if role == "logits" else graph.inputs
        if name not in ports:
            side = "output" if role == "logits" else "input"
            advice = suggest(name, ports, f"{side}s")
            raise BadInput(f"--role: the model has no {side} `{name}`", help=advice)
    uses = _Uses(graph)
    written = {key: size for key, t in graph.inputs.items() if (size := uses.appended(t))}
    if not written:
        raise BadInput(
            "this is no step of a language model: it appends to no cache",
            help="a cache is an `inout` buffer, not in pages, written at a `dynamic` position",
        )
    # A buffer of scores may count as state, though each step fills it anew.
    scratch = {k for k, t in graph.inputs.items() if "float" in t.dtype} - written.keys()
    graph = prune(
        replace(graph, outputs={k: t for k, t in graph.outputs.items() if k not in scratch})
    )
    uses = _Uses(graph)
    graph = replace(graph, inputs={k: t for k, t in graph.inputs.items() if uses.reached(t)})
    roles = _roles(graph, uses, {**stated}, written)
    open_keys = [key for key in graph.inputs if key not in roles and key not in written]
    rows = min(graph.inputs[key].size // size for key, size in written.items())
    writers = [key for key, t in graph.inputs.items() if key in roles and uses.meets(t, APPEND)]
    ends = {key: bound + 1 for key, bound in bounds.items() if key in writers}
    for key in sorted(_misfits(graph, uses, roles, min([rows, *ends.values()])) - stated.keys()):
        raise _no_role(key)
    writers = [key for key in writers if roles[key] == "position" and key not in stated]
    guesses: tuple[Role, ...] = "position", "length"
    for writing, comparing in product(guesses[: 1 + bool(writers)], guesses[: 1 + bool(open_keys)]):
        full = roles | dict.fromkeys(writers, writing) | dict.fromkeys(open_keys, comparing)
        limits = [bounds[key] + (full[key] == "position") for key in bounds if _counts(full, key)]
        yield _step(graph, full, list(written), min([rows, *limits]))


def _counts(roles: Mapping[str, Role], key: str) -> bool:
    return roles.get(key) in ("position", "length")


def _no_role(key: str) -> BadInput:
    return BadInput(
        f"the input `{key}` is not a token, a position, a mask or a cache",
        help=f"give its value with --weights or --param, or its use with --role {key}=...",
    )


def _misfits(graph: Graph, uses: _Uses, roles: Mapping[str, Role], context: int) -> set[str]:
    """Inputs that only look like their roles: a scale, a flag, an offset, a window, a segment."""
    numbers = {key: t for key, t in graph.inputs.items() if t.size == 1 and "int" in t.dtype}
    sure = {key for key, t in numbers.items() if uses.meets(t, APPEND)}
    sure |= {key for key in numbers if roles.get(key) == "tokens"}
    masks = [key for key in roles if roles[key] == "mask"]  # a second is a window's, or a bias
    found = {key for key in masks if masks[1:] or graph.inputs[key].size < context}
    words = {uses.rows(numbers[key]) for key in numbers if roles.get(key) == "tokens"}
    for key in numbers.keys() & roles.keys() - sure:
        rows = uses.rows(numbers[key])
        found |= {key} if rows and (rows < context or rows in words) else set()
    # A position stands alone. A length is compared, with the rows or else with a position.
    unused = numbers.keys() - roles.keys()
    origins = {tensor: {key} for key, tensor in numbers.items()}
    for op in graph.ops:
        parts = [origins.get(each) for each in op.operands if each.data is None]
        if None in parts or op.operands[0].dtype == "bool" or op.kind in LOOKUPS:
            continue
        keys = {key for part in parts for key in part or ()}
        origins |= dict.fromkeys(op.outputs, keys)
        if op.kind in COMPARISONS and (op.output.size > 1) != (len(keys) > 1):
            unused -= keys
        elif len(keys) > 1 and op.kind in ("ADD", "SUB", "MUL", "DIV", "POW", *COMPARISONS):
            found |= keys - sure or keys
    return found | unused


def _roles(
    graph: Graph, uses: _Uses, roles: dict[str, Role], caches: Mapping[str, int]
) -> dict[str, Role]:
    """All but those of integers that are only compared."""
    tables: dict[str, int] = {}
    for key, tensor in graph.inputs.items():
        is_number = tensor.size == 1 and "int" in tensor.dtype
        if key in roles and roles[key] != "mask" and not is_number:
            raise BadInput(f"--role: `{key}` cannot be the {roles[key]}: it is not one integer")
        if key in roles or key in caches:
            continue
        kinds = {op.kind for op in uses.reached(tensor)}
        if is_number and not kinds.isdisjoint({APPEND, "SIN", "COS"}):
            roles[key] = "position"
        elif is_number and (lookups := uses.lookups(tensor)):
            tables[key] = sum(_data(op).size for op in lookups)
        elif tensor.dtype.startswith("float") and "SOFTMAX" in kinds:
            roles[key] = "mask"
        elif not is_number or kinds.isdisjoint(COMPARISONS):
            raise _no_role(key)
    if tables and "tokens" not in roles.values():
        roles[max(tables, key=tables.__getitem__)] = "tokens"
    roles |= {key: "position" for key in tables if key not in roles}
    if "logits" not in roles.values():
        results = {key: logits_of(graph, key) for key in graph.outputs if key not in caches}
        sizes = {key: t.size for key, t in results.items() if t.dtype.startswith("float")}
        roles |= {key: "logits" for key, size in sizes.items() if size == max(sizes.values())}
    for role in "tokens", "logits":
        if len(keys := [key for key in roles if roles[key] == role]) != 1:
            found = f"{quoted(keys)} may each be" if keys else "no port seems to be"
            raise BadInput(f"{found} the {role}", help=f"say which is, with --role NAME={role}")
    return roles


def logits_of(graph: Graph, key: str) -> Tensor:
    """For an integer output, the most floats of which it takes the greatest, however ties fall."""
    producers, result = graph.producers(), graph.outputs[key]
    readers, found = graph.consumers(), []
    for tensor in (reached := [result]):
        if not tensor.dtype.startswith("float") and (op := producers.get(tensor)):
            reached += [each for each in op.operands if each not in reached]
        elif tensor.dtype.startswith("float") and tensor.data is None:
            kinds = {op.kind for op in readers[tensor]}
            found += [tensor] if kinds & {"ARG_MAX", "REDUCE_MAX"} else []
    return max(found, key=lambda tensor: tensor.size, default=result)


def _data(op: Op) -> Tensor:
    return op.operands[OPERATIONS[op.kind].data]


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self._readers, self._varying = graph.consumers(), {*graph.inputs.values()}
        for op in graph.ops:
            if not self._varying.isdisjoint(op.operands):
                self._varying.update(op.outputs)

    def reached(self, tensor: Tensor) -> set[Op]:
        """The ops that read it, after any arithmetic on single elements, up to a lookup."""
        found: set[Op] = set()
        stack = [tensor]
        while stack:
            for op in set(self._readers[stack.pop()]) - found:
                found.add(op)
                goes_on = op.kind in (*ELEMENTWISE, *MOVES, "BITCAST")
                if goes_on and op.kind not in (APPEND, *LOOKUPS):
                    stack += op.outputs
        return found

    def meets(self, tensor: Tensor, kind: str) -> bool:
        return any(op.kind == kind for op in self.reached(tensor))

    def lookups(self, tensor: Tensor) -> list[Op]:
        """Those in constant tables."""
        found = (op for op in self.reached(tensor) if op.kind in LOOKUPS)
        return [op for op in found if _data(op) not in self._varying]

    def rows(self, tensor: Tensor) -> int:
        return max((_data(op).size // op.output.size for op in self.lookups(tensor)), default=0)

    def appends(self, tensor: Tensor) -> Iterator[Op]:
        for op in self._readers[tensor]:
            if op.kind in (APPEND, "RESHAPE", "CAST") and op.operands[0] is tensor:
                yield from [op] if op.kind == APPEND else []
                yield from self.appends(op.output)

    def appended(self, tensor: Tensor) -> int:
        """How many elements a step writes into it. A row that is written again counts once."""
        return sum({op.operands[2]: op.operands[1].size for op in self.appends(tensor)}.values())


def _step(source: Graph, roles: Mapping[str, Role], caches: list[str], context: int) -> Step:
    out = Builder()
    token, position = out.input([1], "int32"), out.input([1], "int32")
    made = {}
    for key, port in source.inputs.items():
        if key in caches:
            continue
        value = token if roles[key] == "tokens" else position
        if roles[key] == "length":
            value = out.op("ADD", position, np.int32(1))
        elif roles[key] == "mask":
            seen = out.op("GREATER_EQUAL", position, np.arange(port.size, dtype=np.int32))
            value = out.op("SELECT_V2", seen, np.float32(0), np.float32(-np.inf))
        if value.dtype != port.dtype:
            value = out.op("CAST", value, dtype=port.dtype)
        made[key] = out.reshape(value, port.shape)
    adapter = out.finish({"token": token, "position": position}, made)
    state = {key: source.inputs[key] for key in caches}
    (name,) = (key for key in roles if roles[key] == "logits")
    wanted = {"logits": logits_of(source, name)}
    wanted |= {f"cache {key}": source.outputs[key] for key in caches if key in source.outputs}
    results = out.inline(Graph(source.inputs, wanted, source.ops), made | state)
    inputs = {**adapter.inputs, **{f"cache {key}": tensor for key, tensor in state.items()}}
    return Step(source, out.finish(inputs, results), adapter, roles, state, context)
