import io
import json

import pytest

from grammar.diagnostics import BadInput
from lowering.recording.inference.choices import Choices
from lowering.recording.traces.events import Write
from lowering.recording.traces.reader import read_trace
from nxpu_cli.capture.recording import write_recording
from tests.support.traces import doubling_records, encode


def read(data):
    return read_trace(io.BytesIO(data), "t.nxtrace")


def test_a_trace_written_by_hand_becomes_a_recording(tmp_path):
    (tmp_path / "t.nxtrace").write_bytes(encode(doubling_records()))
    write_recording(tmp_path / "t.nxtrace", tmp_path / "out", Choices())
    assert "params = { gain = 2.0 }" in (tmp_path / "out/pipeline.toml").read_text()
    assert (tmp_path / "out/samples/0002/in/x.bin").read_bytes() == b"\0\0\0@" * 4
    assert (tmp_path / "out/samples/0002/out/y.bin").read_bytes() == b"\0\0\x80@" * 4


def test_contents_are_joined_from_blobs():
    records = [
        *doubling_records()[:1],
        {"op": "buffer", "id": 0, "size": 16},
        ({"op": "blob", "id": 0, "size": 4}, b"a\nb\n"),
        ({"op": "blob", "id": 1, "size": 3}, b"xyz"),
        {"op": "write", "buffer": 0, "offset": 4, "data": [0, 1, 0]},
        {"op": "end"},
    ]
    (write,) = read(encode(records))
    assert isinstance(write, Write)
    assert (write.target.offset, write.target.size) == (4, 11)
    assert b"".join(write.content.chunks(2, 7)) == b"b\nxyza\n"


def test_a_trace_that_is_cut_anywhere_says_so():
    whole = encode(doubling_records())
    for length in range(0, len(whole) - 1, 7):
        with pytest.raises(BadInput, match="cut off"):
            read(whole[:length])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"op": "paint"}, "record 4 of the trace is invalid: there is no op 'paint'"),
        ({"op": "clear", "buffer": 9, "size": 4}, "a buffer that no earlier record declares"),
        ({"op": "clear", "buffer": 0, "offset": 8, "size": 12}, "do not fit buffer 0"),
        ({"op": "clear", "buffer": 0, "size": -4}, "`size` must be a whole number"),
        ({"op": "buffer", "id": 0, "size": 4}, "declared twice"),
        ({"op": "buffer", "id": 7, "size": 2**60}, "`size` must be a whole number"),
        ({"op": "missed", "what": "an early buffer"}, "could not follow 'an early buffer'"),
        ([1], "not a JSON object"),
    ],
)
def test_a_bad_record_is_named(record, message):
    with pytest.raises(BadInput, match=message):
        read(encode([*doubling_records()[:3], record, {"op": "end"}]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(encode(doubling_records()[:1]) + b"[" * 10**6 + b"\n", "not JSON", id="deep"),
        (b"\x89PNG\r\n", "not an nxpu trace"),
        (json.dumps({"format": "nxpu-trace", "version": 3}).encode() + b"\n", "has version 3"),
    ],
)
def test_another_file_is_refused(data, message):
    with pytest.raises(BadInput, match=message):
        read(data)
