"""Input past a limit in docs/cli.md gets one message that names the limit, and no file."""

import pytest

from tests.support.kernels import MATMUL, SCALE, kernel


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (MATMUL, "--param m=70000 --param n=70000 --param k=2", "the limit is 2,147,483,647"),
        (SCALE, "--param n=4 --shape y=1073741824,4", "the limit is 8,589,934,592"),
        (kernel("loop { y[i] += x[i]; }", ""), "", "this loop never ends"),
    ],
    ids=["elements", "buffer", "endless loop"],
)
def test_a_kernel(work, source, flags, message):
    assert message in work.compile(source, flags, status=1).stderr
    assert work.files() == ["k.wgsl"]


def test_a_count(work):
    assert "from 1 to 2147483647" in work.compile(SCALE, "--dispatch 0x80000000", status=2).stderr


def test_the_steps_of_a_manifest(work):
    work.write("net.toml", "[[step]]\n" * 100_001)
    assert "the limit is 100000" in work.nxpu("compile net.toml", status=1).stderr


@pytest.mark.parametrize("words", ["big.toml", "big.wgsl", "k.wgsl --params big.toml"])
def test_the_size_of_a_text_file(work, words):
    work.write("k.wgsl", SCALE)
    with (work.folder / words.split()[-1]).open("wb") as file:
        file.truncate((64 << 20) + 1)
    assert "the limit of 64 MiB" in work.nxpu(f"compile {words}", status=1).stderr
