import pytest

from grammar.diagnostics import CompileError
from lowering.launch.given import Launch
from lowering.launch.manifest import read_manifest
from lowering.launch.pipeline import Binding
from tests.support.kernels import SCALE, entry
from tests.support.wgsl import marked

MANIFEST = """outputs = ["out"]
shapes = { layer.in = [2, 3] }

[[step]]
kernel = "scale.wgsl"
dispatch = [2]
params = { p.n = "0x6", gain = 0.5 }
bind = { "0.0" = "layer.in", y = { buffer = "arena", offset = 256, size = 24 } }

[[step]]
copy = { from = "arena", from_offset = 256, to = "out", size = 24 }

[[step]]
clear = { buffer = "arena" }
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", **launch):
        (tmp_path / "scale.wgsl").write_text(SCALE)
        (tmp_path / "two.wgsl").write_text(SCALE + entry("other", ""))
        (tmp_path / "net.toml").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "net.toml", Launch(**launch))

    return read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_kind_of_step(read, encoding):
    pipeline = read(MANIFEST.replace("\n", "\r\n"), encoding)
    dispatch, copy, clear = pipeline.commands
    assert (pipeline.outputs, pipeline.shapes) == (("out",), {"layer.in": (2, 3)})
    assert (dispatch.workgroups, dispatch.params) == ((2, 1, 1), {"p.n": (6,), "gain": (0.5,)})
    assert dispatch.bind == {"x": Binding("layer.in"), "y": Binding("arena", 256, 24)}
    assert (copy.source, copy.target) == (Binding("arena", 256, 24), Binding("out", 0, 24))
    assert (clear.target, clear.span.line) == (Binding("arena"), 13)


def test_flags_fill_in_what_a_step_leaves_out(read):
    pipeline = read(MANIFEST.replace(", gain = 0.5", ""), params={"gain": (2,), "n": (9,)})
    assert pipeline.commands[0].params == {"p.n": (6,), "p.gain": (2,)}


def test_a_kernel_is_loaded_once(read):
    first, second = read('[[step]]\nkernel = "scale.wgsl"\n' * 2).commands
    assert first.entry is second.entry


@pytest.mark.parametrize(
    ("old", "new", "place", "said"),
    [
        ("outputs", "ouputs", (1, "ouputs"), "unknown key did you mean `outputs`?"),
        ('["out"]', '["outt"]', (1, "outputs"), "`outt` did you mean `out`?"),
        ("dispatch", "dispach", (6, "dispach"), "step 1 (scale.wgsl): `dispach`: unknown key"),
        ("[2]", "[2, 0]", (6, "dispatch"), "expected a whole number from 1"),
        ("[2]", "[1, 1, 1, 1]", (6, "dispatch"), "one to three"),
        ("gain =", "gian =", (7, "gian"), "`params.gian`: there is no uniform field"),
        ("0.5", "2024-01-01", (7, "gain"), "expected a number"),
        (" y =", " yy =", (8, "yy"), "no such binding did you mean `y`?"),
        ("offset = 256, size", "offset = 3, size", (8, "offset"), "`bind.y.offset`: 3 is odd"),
        ('"0.0" =', 'x = "a", "0.0" =', (8, "0.0"), "`x` is bound twice"),
        ('"0.0" = "layer.in"', r'"0.0" = "layer\u0000"', (8, "0.0"), "null character"),
        ("0.5", r'"g\u0000"', (7, "gain"), "null character"),
        ("scale.wgsl", "gone.wgsl", (5, "kernel"), "cannot read"),
        ("scale.wgsl", "two.wgsl", (5, "kernel"), "set `entry` to one of `main`, `other`"),
        ('to = "out", ', "", (11, "copy"), "step 2: `copy`: the key `to` is missing"),
        ("size = 24 }\n\n[[step]]\nclear", "size = }\n\n[[step]]\nclear", (11, "}"), "not valid"),
        ("outputs =", "version = 2\noutputs =", (1, "version"), "reads version 1"),
        ("outputs =", "subgroup_size = 24\noutputs =", (1, "subgroup_size"), "not a power of two"),
    ],
)
def test_a_mistake_names_its_step_key_and_line(read, old, new, place, said):
    with pytest.raises(CompileError) as caught:
        read(MANIFEST.replace(old, new, 1))
    diagnostic = caught.value.diagnostic
    assert said in f"{diagnostic.message} {diagnostic.help}"
    assert (diagnostic.span.line, marked(diagnostic)) == place


def test_a_manifest_needs_steps(read):
    with pytest.raises(CompileError, match="no steps"):
        read("")
