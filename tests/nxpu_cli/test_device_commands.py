import json
from dataclasses import replace

import numpy as np
import pytest

from lowering.devices import drift
from lowering.devices.placement import place
from lowering.devices.probes import probes
from lowering.devices.profile_file import load_profile
from lowering.devices.report import placement_report
from lowering.emit import serialize
from lowering.graph.ir import Graph, Op, Tensor
from tests.support.command import nxpu
from tests.support.devices import GPU, chain, grid, profile_file, targets, zigzag
from tests.support.graphs import Sketch


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(folder, graph, **options):
    (folder / "m.tflite").write_bytes(serialize(graph, **options))
    return "m.tflite"


def test_devices_lists_every_profile_and_whether_it_was_checked():
    rows = {line.split()[0]: line for line in nxpu("devices").stdout.splitlines()[1:]}
    unchecked = [name for name, line in rows.items() if "never checked" in line]
    assert (len(rows), unchecked) == (11, ["edgetpu", "mediatek", "nnapi"])


def test_devices_shows_the_rules_of_one_level_with_their_sources():
    early, late = (nxpu("devices", name).stdout for name in ("nnapi@27", "nnapi@fl6"))
    assert "[dilation]" in early and "[dilation]" not in late
    taken = "".join(part for part in late.split("\n\n") if part.startswith("takes"))
    assert "BATCH_MATMUL" in taken and "MIRROR_PAD" not in taken
    assert "nnapi_delegate.cc" in late


def test_check_fails_on_drift_and_on_a_profile_with_no_tool(tmp_path, monkeypatch):
    few = [probe for probe in probes() if probe.label in ("SIN float32", "SIN int32")]
    monkeypatch.setattr(drift, "probes", lambda: few)
    nxpu("devices", "--check", "cpu")
    boastful = profile_file(tmp_path, "toy", ["SIN"], "cpu", rest="[check]\ntool = 'interpreter'")
    result = nxpu("devices", "--check", boastful, status=1)
    assert "SIN int32: the profile says it takes it; it fails the model" in result.stdout
    assert "nothing here can check" in nxpu("devices", "--check", "nnapi", status=1).stderr


def test_measure_writes_a_host_whose_rate_sets_the_cost_of_transfers():
    nxpu("devices", "--measure")
    rate = load_profile("host.toml").costs.bytes_per_us
    (transfer,) = place(chain("TANH", "CEIL"), targets(f"{GPU},host.toml")).transfers
    assert transfer.estimated_us == pytest.approx(200 + 60 / 1000 + 60 / rate)
    nxpu("devices", "--measure", "--check", status=2)


def test_inspect_shows_metadata_quantization_and_placement(tmp_path):
    s = Sketch()
    x = s.fed(np.zeros((2, 3), np.int8), grid(0.5, -1))
    graph = s.done(s.SIN(s.DEQUANTIZE(s.ADD(x, x, quantization=grid(2.0)))))
    metadata = {"nxpu": b'{"version": "9", "values": {"N": 3}}', "blob": b"\xff\x00\x01"}
    result = nxpu("inspect", saved(tmp_path, graph, metadata=metadata), "--device", "ethos-u55")
    assert [" ".join(line.split()) for line in result.stdout.splitlines() if line] == [
        "description:",
        "nxpu",
        "metadata:",
        "nxpu.version 9",
        'nxpu.values {"N": 3}',
        "blob <3 bytes>",
        "signature serving_default:",
        "input x0 i8[2,3]<scale 0.5, zero -1>",
        "output y0 f32[2,3]",
        "ops (1 ADD, 1 DEQUANTIZE, 1 SIN):",
        "0 ADD ethos-u55 (x0, x0) -> add_0: i8[2,3]<scale 2, zero 0>",
        "1 DEQUANTIZE cpu (add_0) -> dequantize_1: f32[2,3]",
        "2 SIN cpu (dequantize_1) -> y0: f32[2,3]",
        "partitions:",
        "0 ethos-u55 ops 0",
        "1 cpu ops 1 2",
        "transfers:",
        "add_0 ethos-u55 -> cpu 6 bytes shared an estimated 0.0 µs",
        "placement: 1 op on ethos-u55, 2 ops on cpu; 2 partitions, 1 transfer (an estimated 0 µs)",
    ]
    assert "SIN runs on cpu; not ethos-u55: it has no SIN [op]" in result.stderr


def test_inspect_gives_the_placement_of_the_compile(tmp_path):
    graph, devices = zigzag()[0], f"mediatek,{GPU}"
    result = nxpu("inspect", saved(tmp_path, graph), "--device", devices, "--format", "json")
    (signature,) = json.loads(result.stdout)["signatures"]
    assert signature["placement"] == placement_report(place(graph, targets(devices)))
    assert "`mediatek` was never checked" in json.loads(result.stderr.splitlines()[0])["message"]


def test_inspect_lists_a_custom_op_and_fails_only_when_asked_to_place_it(tmp_path):
    x, y = Tensor((2,), "float32"), Tensor((2,), "float32")
    op = Op("CUSTOM", (x,), (y,), {"custom_code": "Flex\x1b[2J"}, foreign={"version": 1})
    model = saved(tmp_path, Graph({"x": x}, {"y": y}, (op,)))
    plain, placed = nxpu("inspect", model), nxpu("inspect", model, "--device", "gpu", status=1)
    assert "custom_code=Flex?[2J" in plain.stdout
    assert "nowhere" in placed.stdout and "no device takes 1 op" in placed.stderr


def test_inspect_refuses_what_is_not_a_whole_model(tmp_path):
    graph = chain("TANH", "SIN")
    for data, said in [
        (b"", "not a TFLite model"),
        (serialize(graph)[:90], "damaged"),
        (serialize(replace(graph, ops=graph.ops[::-1])), "before it is computed"),
    ]:
        (tmp_path / "m.tflite").write_bytes(data)
        result = nxpu("inspect", "m.tflite", status=1)
        assert result.stdout == ""
        assert "m.tflite" in result.stderr and said in result.stderr


def miss(key, count, **others):
    return {"key": key, "fallback": "cpu", "device": "nnapi", "count": count, **others}


def report(folder, name, *misses, encoding="utf-8"):
    (folder / name).write_text(json.dumps({"schema_version": 1, "misses": misses}), encoding)
    return name


def test_misses_adds_up_reports_and_makes_up_no_key(tmp_path):
    first = report(tmp_path, "a.json", miss("GELU", 2, source="a:1"), miss("SIN", 3), {"count": 9})
    generic = miss("scan", 1, device=None, fallback="WHILE")
    second = report(tmp_path, "b.json", miss("GELU", 4, source="b:7"), generic, encoding="utf-16")
    result = nxpu("misses", first, second)
    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["6", "#" * 20, "2", "GELU", "nnapi", "cpu", "b:7", "-"],
        ["3", "#" * 10, "1", "SIN", "nnapi", "cpu", "-", "-"],
        ["1", "#" * 3, "1", "scan", "-", "WHILE", "-", "-"],
    ]
    assert "lack of a key: 1" in result.stderr
    found = json.loads(nxpu("misses", first, second, "--format", "json").stdout)
    assert (found["keyless"], found["misses"][0]["sources"]) == (1, {"b:7": 4, "a:1": 2})
    assert nxpu("misses", report(tmp_path, "c.json")).stdout == "no misses\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<html>", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "expected a JSON object"),
        ('{"misses": []}', "`schema_version` is missing"),
        ('{"schema_version": 7, "misses": []}', "version 7"),
        ('{"schema_version": 1}', "`misses`: expected a list"),
        ('{"schema_version": 1, "misses": [{"key": "k"}]}', "`count` is missing"),
        ('{"schema_version": 1, "misses": [{"key": "k", "count": -1}]}', "found -1"),
        ('{"schema_version": 1, "misses": [{"key": [], "count": 1}]}', "expected a string"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_report_is_an_error_that_names_it(tmp_path, text, said):
    (tmp_path / "r.json").write_text(text)
    result = nxpu("misses", "r.json", status=1)
    assert result.stdout == ""
    assert "r.json" in result.stderr and said in result.stderr
