"""Fuzz `inspect`: any bytes give a listing or a CompileError, and soon.

python -m tests.fuzz.model_files --seconds 600 [more .tflite seeds]
"""

import json
import random
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from grammar.diagnostics import CompileError
from lowering.devices import advice
from lowering.devices.placement import place
from lowering.devices.probes import probe_graph, probes
from lowering.devices.profile_file import builtin_names
from lowering.devices.targets import resolve_targets
from lowering.emit import serialize
from nxpu_cli.reports import inspection
from tests.fuzz.campaign import fuzz, option_parser
from tests.support.graphs import Sketch

EDGES = [0, 1, -1, 2, 3, 5, 127, 255, 65536, 2**31 - 1, -(2**31)]


def seed_models():
    """Every probe, six to a model, and a model with a loop and metadata."""
    every = [probe for probe in probes() if "int8" in probe.label or "float32" in probe.label]
    models = [serialize(probe_graph(every[start : start + 6])) for start in range(0, len(every), 6)]
    cond, body, main = Sketch(), Sketch(), Sketch()
    test, step = cond.done(cond.LESS(cond.x(), 9.0)), body.done(body.ADD(body.x(), 1.0))
    loop = main.done(main.WHILE(main.x(), cond=test, body=step))
    return [*models, serialize(loop, metadata={"note": b'{"a": [1, 2.5]}'})]


def damage_bytes(model, rng):
    data = bytearray(model)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(data) - 4)
        if rng.random() < 0.5:
            data[at] = rng.randrange(256)
        else:
            data[at & ~3 : (at & ~3) + 4] = rng.choice(EDGES).to_bytes(4, "little", signed=True)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def damage_fields(model, rng):
    """A well-formed FlatBuffer whose contents make no sense."""
    root = schema.ModelT.InitFromPackedBuf(model)
    graph = rng.choice(root.subgraphs)
    for _ in range(rng.choice([1, 2, 6])):
        op, tensor = rng.choice(graph.operators), rng.choice(graph.tensors)
        indices = [rng.randrange(-1, len(graph.tensors)) for _ in range(rng.randrange(5))]
        extents = [rng.choice(EDGES) for _ in range(rng.randrange(7))]
        scales = np.float32([rng.choice([0, -1, np.nan, np.inf, 1]) for _ in indices])
        target, field, value = rng.choice(
            [
                (op, rng.choice(["inputs", "outputs"]), indices),
                (op, "builtinOptions", None),
                (rng.choice(root.operatorCodes), "builtinCode", rng.randrange(220)),
                (tensor, rng.choice(["shape", "shapeSignature"]), extents),
                (tensor, "type", rng.randrange(25)),
                (tensor, "buffer", rng.randrange(len(root.buffers))),
                (tensor, "name", rng.choice([None, "", "in0", "\x1b[2J\n", b"\xff"])),
                (tensor, "quantization", schema.QuantizationParametersT(scale=scales)),
                (graph, rng.choice(["inputs", "outputs"]), indices),
                (root, "signatureDefs", None),
            ]
        )
        setattr(target, field, value)
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def every_device():
    """Each profile alone, since an op meets a second device only if the first declines it."""
    return [resolve_targets([name]) for name in builtin_names()]


def trial(seeds, devices, number):
    """Run the case with this number. Returns what became of it, or raises on a fault."""
    rng = random.Random(number)
    data = rng.choice([damage_bytes, damage_fields])(rng.choice(seeds), rng)
    try:
        model = inspection.read_model(data, "m.tflite")
    except CompileError as error:
        assert "m.tflite" in str(error)
        return "refused"
    for targets in rng.sample(devices, 3):
        placements = {key: place(graph, targets) for key, graph in model.signatures.items()}
        for placement in placements.values():
            list(advice.remarks(placement))
            advice.refusal(placement)
    json.dumps(inspection.as_json(model, placements), allow_nan=False)
    assert inspection.as_text(model, placements).replace("\n", "").isprintable()
    return "listed"


def main():
    parser = option_parser(__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    options = parser.parse_args()
    seeds, devices = seed_models() + [path.read_bytes() for path in options.files], every_device()
    fuzz(lambda number: trial(seeds, devices, number), options)


if __name__ == "__main__":
    main()
