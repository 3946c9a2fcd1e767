import pytest

import nxpu
from tests.support.command import Model, assert_close, floats
from tests.support.kernels import MATMUL, SCALE, entry, kernel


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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"verify": "yes"}, "verify is 'yes'"),
        ({"subgroup_size": 12}, "power of two"),
        ({"dynamic": {"n": -1}}, "whole numbers from 0"),
        ({"shapes": {"x": [2.5]}}, "whole numbers from 1"),
        ({"calibration": {"x": floats(2, 4)}}, "no effect without --precision"),
    ],
)
def test_what_the_command_calls_wrong_usage_is_a_value_error(flags, message):
    with pytest.raises(ValueError, match=message) as caught:
        nxpu.compile(nxpu.Source(SCALE), **flags)
    assert isinstance(caught.value, nxpu.CompileError)


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'param'"):
        nxpu.compile(nxpu.Source(SCALE), param={"n": 4})


def test_one_item_may_stand_for_a_list(work):
    work.write("lib/body.wgsl", kernel("y[i] = select(x[i], -x[i], NEGATE);", "", size="4"))
    result = nxpu.compile(
        nxpu.Source('#include "body.wgsl"'),
        include=str(work.folder / "lib"),
        defines={"NEGATE": True},
        dispatch=2,
        entries="main",
        devices="nnapi",
    )
    assert_close(Model(result.model)(x=floats(8))["y"], -floats(8))


def test_a_copy_between_ranges_of_two_sizes_is_refused():
    with pytest.raises(ValueError, match="8 bytes"):
        nxpu.Pipeline().copy(nxpu.Range("a", size=8), nxpu.Range("b", size=4))
