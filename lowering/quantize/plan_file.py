"""`precision_plan.json`: the types of each op, to read, to edit and to give back.

    {"op": "step 7: FULLY_CONNECTED 1", "source": "linear.wgsl:31", "activations": "int8", ...}

An op is named by its first step, its kind, and its count among those, so that a name outlasts
changes to other steps.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from grammar.diagnostics import BadInput
from grammar.frozen import frozen
from lowering.graph.ir import Graph, Op
from lowering.launch.files.reading import parse_json, read_text
from lowering.quantize.choice import Choice

FORMAT = 1
TYPES = {"activations": ("int8", "int16"), "weights": ("int8", "int4")}

Entries = Mapping[str, Mapping[str, str]]
"""For each op's name, its `activations` and its `weights`, where it has a choice of them."""


@frozen
class PrecisionPlan:
    file: str
    signatures: Mapping[str, Entries]


def op_names(graph: Graph) -> dict[Op, str]:
    counts: Counter[str] = Counter()
    names = {}
    for op in graph.ops:
        stem = f"step {min(op.steps) + 1}: {op.kind}" if op.steps else op.kind
        counts[stem] += 1
        names[op] = f"{stem} {counts[stem]}"
    return names


def entries_of(graph: Graph, choice: Choice, narrowest: Choice, widest: Choice) -> Entries:
    """Each op that could be other than it is."""
    entries = {}
    for op, name in op_names(graph).items():
        entry = {}
        if op in widest.int16 - narrowest.int16:
            entry["activations"] = TYPES["activations"][op in choice.int16]
        if op in narrowest.int4:
            entry["weights"] = TYPES["weights"][op in choice.int4]
        if entry:
            source = {"source": f"{Path(op.span.file).name}:{op.span.line}"} if op.span else {}
            entries[name] = source | entry
    return entries


def choice_of(
    graph: Graph, entries: Entries, default: Choice, narrowest: Choice, widest: Choice
) -> Choice:
    """What `entries` leave unsaid is as in `default`."""
    said = {op: entries.get(name, {}) for op, name in op_names(graph).items()}

    def chosen(field: str, able: frozenset[Op], usual: frozenset[Op]) -> frozenset[Op]:
        plain, special = TYPES[field]
        return frozenset(
            op for op in able if said[op].get(field, special if op in usual else plain) == special
        )

    int16 = narrowest.int16 | chosen("activations", widest.int16, default.int16)
    return Choice(int16, chosen("weights", narrowest.int4, default.int4))


def entries_for(plan: PrecisionPlan, signature: str, possible: Entries) -> Entries:
    """The plan's entries, once they are found to ask only for what is `possible`."""
    advice = "make it again with --target-snr, from the same kernels, samples and options"
    if signature not in plan.signatures:
        raise BadInput(f"{plan.file} has no signature `{signature}`", help=advice)
    for name, entry in plan.signatures[signature].items():
        for field in TYPES.keys() & entry.keys():
            if field not in possible.get(name, {}):
                message = f"{plan.file}: the model has no op `{name}` with a choice of {field}"
                raise BadInput(message, help=advice)
    return plan.signatures[signature]


def plan_json(signatures: Mapping[str, Entries]) -> str:
    """With a line for each op."""
    sections = (
        f"    {json.dumps(signature)}: [\n"
        + ",\n".join(
            f"      {json.dumps({'op': name, **entry})}" for name, entry in entries.items()
        )
        + "\n    ]"
        for signature, entries in signatures.items()
    )
    return f'{{\n  "format": {FORMAT},\n  "signatures": {{\n' + ",\n".join(sections) + "\n  }\n}\n"


def read_plan(path: Path) -> PrecisionPlan:
    contents = parse_json(read_text(path), str(path))
    signatures = contents.get("signatures") if isinstance(contents, dict) else None
    if not isinstance(signatures, dict) or not all(
        isinstance(x, list) for x in signatures.values()
    ):
        raise BadInput(f"{path} is not a precision plan", help="--target-snr writes one")
    if contents.get("format") != FORMAT:
        raise BadInput(f"{path} has the format {contents.get('format')!r}, and nxpu reads {FORMAT}")
    return PrecisionPlan(str(path), {key: _checked(ops, path) for key, ops in signatures.items()})


def _checked(ops: list[object], path: Path) -> Entries:
    entries: dict[str, Mapping[str, str]] = {}
    for number, entry in enumerate(ops, 1):
        if not isinstance(entry, dict) or not isinstance(name := entry.get("op"), str):
            raise BadInput(f'{path}: entry {number} has no "op" that names it')
        if name in entries:
            raise BadInput(f"{path}: `{name}` is listed twice")
        for field, value in entry.items():
            if field not in ("op", "source", *TYPES):
                raise BadInput(
                    f"{path}: `{name}` has the unknown key `{field}`",
                    help="use activations or weights",
                )
            if field in TYPES and value not in TYPES[field]:
                wanted = " or ".join(TYPES[field])
                raise BadInput(
                    f"{path}: the {field} of `{name}` are {value!r}, but must be {wanted}"
                )
        entries[name] = entry
    return entries
