"""Input past a limit in docs/cli.md gets one message that names the limit, and no file."""

import pytest

from lowering.launch.assume import trace
from tests.support.kernels import MATMUL, SCALE, kernel


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (MATMUL, "--param m=70000 --param n=70000 --param k=2", "the limit is 2,147,483,647"),
        (SCALE, "--param n=4 --shape y=1073741824,4", "the limit is 8,589,934,592"),
        (SCALE, "--param n=2147483647", "an inferred dispatch is 268,435,456"),
        (kernel("loop { y[i] += x[i]; }", ""), "", "this loop never ends"),
    ],
    ids=["elements", "buffer", "inferred dispatch", "endless loop"],
)
def test_a_kernel(work, source, flags, message):
    assert message in work.compile(source, flags, status=1).stderr
    assert work.files() == ["k.wgsl"]


def test_a_count(work):
    assert "from 1 to 2147483647" in work.compile(SCALE, "--dispatch 0x80000000", status=2).stderr


def test_a_tensor_joined_from_ranges(work):
    work.write("k.wgsl", SCALE)
    work.write(
        "net.toml",
        """[[step]]
        kernel = "k.wgsl"
        params = { n = 6, gain = 2.0 }
        bind = { x = "x", y = { buffer = "y", offset = 2147483648 } }""",
    )
    assert "the limit is 2,147,483,647" in work.nxpu("compile net.toml", status=1).stderr


@pytest.mark.parametrize(("space", "largest"), [("storage", 1 << 10), ("uniform", 1 << 16)])
def test_a_struct_that_param_can_set(work, space, largest):
    def struct(size):
        fields = f"n: u32, @align(16) @size({size - 16}) rest: u32"
        return kernel("if (i < p.n) { y[i] = x[i]; }", fields).replace("<uniform>", f"<{space}>")

    refused = work.compile(struct(largest + 16), "--param n=4", status=1)
    assert "there is no uniform field `n`" in refused.stderr
    assert "assumed" not in work.compile(struct(largest), "--param n=4").stderr


def test_the_operations_of_a_kernel_with_unsaid_values(work, monkeypatch):
    monkeypatch.setattr(trace, "MAX_TERMS", 1000)  # the real limit takes seconds to reach
    doubling = "fn f0(v: u32) -> u32 { return v * v + p.n; }" + "".join(
        f"fn f{n + 1}(v: u32) -> u32 {{ return f{n}(f{n}(v)); }}" for n in range(10)
    )
    source = kernel("if (i < p.n) { y[i] = f32(f10(i)); }", more=doubling)
    assert "the limit is 1,000 operations" in work.compile(source, "", status=1).stderr


def test_the_steps_of_a_manifest(work):
    work.write("net.toml", "[[step]]\n" * 100_001)
    assert "the limit is 100000" in work.nxpu("compile net.toml", status=1).stderr


@pytest.mark.parametrize("words", ["big.toml", "big.wgsl", "k.wgsl --params big.toml"])
def test_the_size_of_a_text_file(work, words):
    work.write("k.wgsl", SCALE)
    with (work.folder / words.split()[-1]).open("wb") as file:
        file.truncate((64 << 20) + 1)
    assert "the limit of 64 MiB" in work.nxpu(f"compile {words}", status=1).stderr
