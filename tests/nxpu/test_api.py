import pytest

import nxpu
from tests.support.command import Model, assert_close, floats
from tests.support.kernels import MATMUL, SCALE, entry


def test_the_function_and_the_command_give_the_same_bytes(work, capsys):
    a, b = floats(3, 5), floats(5, 4)
    work.write("b.bin", b.tobytes())
    work.compile(MATMUL, "--param m=3 --param k=5 --param n=4 --weights b.bin")
    params = {"m": 3, "k": 5, "n": 4}
    result = nxpu.compile(work.folder / "k.wgsl", params=params, weights={"b": b.astype("f8")})
    assert result.model == work.read()
    assert_close(Model(result.model)(a=a)["c"], a @ b)
    assert capsys.readouterr().out == ""
    result.write(work.folder / "out")
    assert work.read("out/output.tflite") == result.model


def test_several_models_are_several_files():
    source = nxpu.Source(SCALE + entry("fill", "if (i < p.n) { y[i] = x[0]; }"))
    result = nxpu.compile(source, params={"n": 4}, verify="none")
    assert list(result.files) == ["main.tflite", "fill.tflite"]
    with pytest.raises(ValueError, match="several models"):
        _ = result.model


def test_a_refusal_has_its_place():
    with pytest.raises(nxpu.CompileError) as caught:
        nxpu.compile(nxpu.Source("\nfn f() { g(); }", "mine.wgsl"))
    assert str(caught.value.diagnostic.span) == "mine.wgsl:2:10"


def test_a_wrong_choice_is_refused():
    with pytest.raises(ValueError, match="verify is 'yes'"):
        nxpu.compile(nxpu.Source(SCALE), verify="yes")
