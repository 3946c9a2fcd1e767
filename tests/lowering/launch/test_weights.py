import json
import random
import struct

import numpy as np
import pytest

import nxpu
from grammar.diagnostics import BadInput
from grammar.types import F16, F32, U32
from lowering.launch.files.arrays import open_arrays
from lowering.launch.weights import buffer_bytes
from lowering.runtimes.interpreter import Session

VALUES = np.arange(-3, 3, dtype=np.float32).reshape(2, 3) / 4
BFLOAT16 = VALUES.view(np.uint16)[:, 1::2].tobytes()


def safetensors(kind, data):
    entry = {"dtype": kind, "shape": [2, 3], "data_offsets": [0, len(data)]}
    header = json.dumps({"__metadata__": {}, "w": entry}).encode()
    return struct.pack("<Q", len(header)) + header + data


def gguf(*tensors):
    """Version 3, with an alignment of 64 and an array of strings to pass over."""

    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 2)
    head += string("tokens") + struct.pack("<IIQ", 9, 8, 2) + string("a") + string("bc")
    head += string("general.alignment") + struct.pack("<II", 4, 64)
    body = b""
    for name, kind, count, data in tensors:
        head += string(name) + struct.pack("<IQIQ", 1, count, kind, len(body))
        body += data + bytes(-len(data) % 64)
    return head + bytes(-len(head) % 64) + body


WRITERS = {
    "raw/w.bin": lambda path: VALUES.tofile(path),
    "plain/w.npy": lambda path: np.save(path, VALUES),
    "double/w.npy": lambda path: np.save(path, VALUES.astype(np.float64)),
    "fortran/w.npy": lambda path: np.save(path, np.asfortranarray(VALUES)),
    "big-endian/w.npy": lambda path: np.save(path, VALUES.astype(">f4")),
    "stored.npz": lambda path: np.savez(path, other=VALUES + 1, w=VALUES),
    "deflated.npz": lambda path: np.savez_compressed(path, w=np.asfortranarray(VALUES)),
    "f32.safetensors": lambda path: path.write_bytes(safetensors("F32", VALUES.tobytes())),
    "f16.safetensors": lambda path: path.write_bytes(
        safetensors("F16", VALUES.astype(np.float16).tobytes())
    ),
    "bf16.safetensors": lambda path: path.write_bytes(safetensors("BF16", BFLOAT16)),
    "bf16.gguf": lambda path: path.write_bytes(gguf(("w", 30, 6, BFLOAT16))),
    "f16.gguf": lambda path: path.write_bytes(
        gguf(("v", 0, 1, bytes(4)), ("w", 1, 6, VALUES.astype(np.float16).tobytes()))
    ),
}


def written(folder, name):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    WRITERS[name](path)
    return path


def contents(path, scalar=F32):
    return buffer_bytes("w", open_arrays(path)["w"], [scalar]).tobytes()


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_buffer(tmp_path, name):
    path = written(tmp_path, name)
    assert contents(path) == VALUES.tobytes()
    if "/" in name:
        assert contents(path.parent) == VALUES.tobytes()


@pytest.mark.parametrize("name", WRITERS)
def test_damage_is_a_message(tmp_path, name):
    path, rng = written(tmp_path, name), random.Random(name)
    whole, refused = path.read_bytes(), 0
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])] or b"x")
        data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            for stored in open_arrays(path).values():
                buffer_bytes("w", stored, [F32])
        except BadInput as error:
            assert path.name in str(error)
            refused += 1
    assert refused or name.endswith(".bin")


def test_a_large_file_is_mapped_and_not_copied(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones(1 << 19, np.float32))
    assert not buffer_bytes("w", open_arrays(tmp_path / "w.npz")["w"], [F32]).flags.writeable


@pytest.mark.parametrize("name", ["bf16.safetensors", "bf16.gguf"])
def test_bfloat16_is_converted_for_floats_and_stays_packed_in_words(tmp_path, name):
    path = written(tmp_path, name)
    assert contents(path, F16) == VALUES.astype(np.float16).tobytes()
    assert contents(path, U32) == BFLOAT16


def test_packed_data_may_end_within_a_word():
    kernel = nxpu.Source("""
        @group(0) @binding(0) var<storage> w: array<u32>;
        @group(0) @binding(1) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(6) fn main(@builtin(local_invocation_index) i: u32) {
            x[i] *= f32((w[i / 4] >> (i % 4 * 8)) & 255);
        }""")
    step = nxpu.Pipeline(outputs=["x"])
    step.dispatch(kernel, 1)
    with Session(nxpu.compile(step, weights={"w": np.arange(1, 7, dtype="u1")}).model) as model:
        assert model.run({"x": np.ones(6, "f4")})["x"].ravel().tolist() == [1, 2, 3, 4, 5, 6]


def test_quantized_blocks_are_raw_bytes(tmp_path):
    blocks = bytes(range(36))
    (tmp_path / "m.gguf").write_bytes(gguf(("w", 2, 64, blocks)))
    assert contents(tmp_path / "m.gguf", F16) == blocks


@pytest.mark.parametrize(
    ("array", "scalar", "expected"),
    [
        (VALUES, F16, VALUES.astype(np.float16)),
        (np.array([1, 2, -3, 4], np.int8), U32, np.array([1, 2, -3, 4], np.int8)),
        (np.array([1, (1 << 32) - 1], np.int64), U32, np.array([1, -1], np.int32)),
        (np.array([True, False]), U32, np.array([1, 0], np.uint32)),
        (np.array([1, 2]), F32, np.array([1, 2], np.float32)),
    ],
)
def test_values_take_the_element_type(tmp_path, array, scalar, expected):
    np.save(tmp_path / "w.npy", array)
    assert contents(tmp_path, scalar) == expected.tobytes()


@pytest.mark.parametrize(
    ("array", "scalar", "cause"),
    [
        (np.array([1e6], np.float32), F16, "out of range for float16"),
        (np.array([1 << 32]), U32, "out of range for uint32"),
        (VALUES, U32, "holds float32 values, but the buffer holds u32"),
        (np.array([{}], object), F32, "not numbers"),
    ],
)
def test_values_that_would_change_are_refused(tmp_path, array, scalar, cause):
    np.save(tmp_path / "w.npy", array)
    with pytest.raises(BadInput, match=cause):
        contents(tmp_path, scalar)


def test_one_name_in_two_files_is_ambiguous(tmp_path):
    np.save(tmp_path / "w.npy", VALUES)
    VALUES.tofile(tmp_path / "w.bin")
    with pytest.raises(BadInput, match="both .*w.bin and .*w.npy"):
        open_arrays(tmp_path)
