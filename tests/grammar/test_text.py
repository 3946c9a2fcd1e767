import pytest

from grammar.diagnostics import BadInput
from grammar.frontend import load
from grammar.printer import format_module
from grammar.text import decode
from tests.support.wgsl import kernel

SOURCE = kernel("var größe = 1; // 大きさ 😀\nlet 幅 = größe; let नमस्ते = 幅;")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_every_way_of_saving_gives_the_same_text(encoding, newline):
    assert decode(SOURCE.replace("\n", newline).encode(encoding), "k.wgsl") == SOURCE


@pytest.mark.parametrize(("data", "place"), [(b"ab\n// caf\xe9\n", "k:2:7"), (b"abc\0", "k:1:4")])
def test_what_is_not_text_is_refused_at_its_place(data, place):
    with pytest.raises(BadInput) as caught:
        decode(data, "k")
    assert str(caught.value.diagnostic.span) == place


def test_only_tokens_count():
    plain = load(SOURCE, "k.wgsl")
    respaced = "\ufeff/* a /* nested */ comment */" + SOURCE.replace(" ", "\t").replace(
        "\n", "\r\n"
    )
    other = load(respaced, "other.wgsl")
    assert (other.digest, format_module(other)) == (plain.digest, format_module(plain))
    assert "let नमस्ते: i32 = 幅;" in format_module(plain)
    assert load(SOURCE.replace("= 1", "= 2"), "k.wgsl").digest != plain.digest
