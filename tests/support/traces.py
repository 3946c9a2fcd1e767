"""Traces as a native host would write them, and damaged ones."""

import copy
import io
import json
import struct

DOUBLING = """
@group(0) @binding(0) var<uniform> gain: f32;
@group(0) @binding(1) var<storage, read> a: array<f32>;
@group(0) @binding(2) var<storage, read_write> b: array<f32>;
@compute @workgroup_size(4)
fn main(@builtin(global_invocation_id) id: vec3u) { b[id.x] = gain * a[id.x]; }
"""
ODD_VALUES = (0, 1, 2, 3, 4, 8, 12, 16, -1, 2**31, 2**64, 1.5, True, None, "", "../x", "\ud800")


def encode(records):
    """A record is a JSON value, or a pair of one and the bytes that follow it."""
    lines = []
    for record in records:
        record, *payload = record if isinstance(record, tuple) else (record,)
        lines += [json.dumps(record).encode(), *payload]
    return b"\n".join(lines) + b"\n"


def decode(data):
    file, records = io.BytesIO(data), []
    while line := file.readline():
        record = json.loads(line)
        is_blob = record.get("op") == "blob"
        records.append((record, file.read(record["size"] + 1)[:-1]) if is_blob else record)
    return records


def doubling_records():
    """Two runs of y = 2 * x, on ones and on twos."""
    bindings = [
        {"group": 0, "binding": binding, "buffer": buffer, "offset": 0, "size": size}
        for binding, (buffer, size) in enumerate([(2, 4), (0, 16), (1, 16)])
    ]
    records = [
        {"format": "nxpu-trace", "version": 1},
        {"op": "buffer", "id": 0, "size": 16, "label": "x"},
        {"op": "buffer", "id": 1, "size": 16, "label": "y"},
        {"op": "buffer", "id": 2, "size": 4},
        {"op": "shader", "id": 0, "code": DOUBLING},
        *(({"op": "blob", "id": n, "size": 4}, struct.pack("<f", n)) for n in (1, 2, 4)),
        {"op": "write", "buffer": 2, "offset": 0, "data": [2]},
    ]
    for number in (1, 2):
        records += [
            {"op": "write", "buffer": 0, "offset": 0, "data": [number] * 4},
            {"op": "dispatch", "shader": 0, "bindings": bindings, "workgroups": [1, 1, 1]},
            {"op": "submit"},
            {"op": "read", "buffer": 1, "offset": 0, "data": [2 * number] * 4},
        ]
    return json_copies([*records, {"op": "end"}])


def json_copies(records):
    return [copy.deepcopy(record) for record in records]


def places_in(value):
    """Every (container, key) under `value`."""
    if isinstance(value, tuple):
        yield from places_in(value[0])
    elif isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value))):
            yield value, key
            yield from places_in(value[key])


def mutated(records, random):
    """The bytes of `records` after a few changes to values, to the order, or to the bytes."""
    records = json_copies(records)
    for _ in range(random.randint(1, 3)):
        index, other = random.randrange(len(records)), random.randrange(len(records))
        places = list(places_in(records[index]))
        container, key = random.choice(places) if places else ([0], 0)
        match random.randrange(6):
            case 0:
                records.insert(other, copy.deepcopy(records[index]))
            case 1:
                records.insert(other, records.pop(index))
            case 2:
                del container[key]
            case 3 if type(container[key]) is int:
                container[key] += random.choice((-4, -1, 1, 4))
            case _:
                container[key] = random.choice((*ODD_VALUES, [], {}))
    data = bytearray(encode(records))
    if random.random() < 0.2:
        data[random.randrange(len(data))] = random.randrange(256)
    return bytes(data)
