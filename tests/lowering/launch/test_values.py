import math

import pytest

from grammar.diagnostics import BadInput
from grammar.limits import recursion_room
from grammar.types import BOOL, F16, F32, I32, U32
from lowering.launch.values import fit, parse_numbers, read_values


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("64", (64,)),
        ("0x40", (64,)),
        ("0X1f", (31,)),
        ("64u", (64,)),
        ("-3i", (-3,)),
        ("1_024", (1024,)),
        ("1e-5", (1e-5,)),
        ("1E3f", (1000.0,)),
        (".5h", (0.5,)),
        ("0x1.8p1", (3.0,)),
        ("\N{MINUS SIGN}2", (-2,)),
        ("True", (True,)),
        ("-inf, Infinity", (-math.inf, math.inf)),
        ("[1, 2u, 3]", (1, 2, 3)),
    ],
)
def test_spellings(text, numbers):
    parsed = parse_numbers(text)
    assert parsed == numbers
    assert [type(n) for n in parsed] == [type(n) for n in numbers]


@pytest.mark.parametrize("text", ["", "abc", "1,", "1 2", "0x", "1e", "²", "9" * 5000, "0xp1"])
def test_what_is_no_number(text):
    with pytest.raises(BadInput, match="is not a number"):
        parse_numbers(text)


def test_numbers_take_their_field_type():
    assert fit(3.0, U32) == 3
    assert fit(True, I32) == 1
    assert fit(1, BOOL) is True
    assert fit(0.1, F32) == 0.10000000149011612


@pytest.mark.parametrize(
    ("number", "scalar"),
    [(-1, U32), (1 << 32, U32), (1 << 31, I32), (2.5, I32), (math.nan, U32), (1e39, F32)]
    + [(70000, F16), (2, BOOL), (10**400, F32)],
)
def test_a_number_that_would_change_is_refused(number, scalar):
    with pytest.raises(BadInput):
        fit(number, scalar)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '{"dims": {"M": "0x10"},\r\n "größe": [[1, 2], [3, 4]]}'),
        ("p.toml", 'dims.M = 16\r\n"größe" = "1,2,3,4"'),
    ],
)
def test_params_files(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_values(tmp_path / name) == {"dims.M": (16,), "größe": (1, 2, 3, 4)}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.json", '{"M": 1,\n}', "not valid JSON"),
        ("p.json", "[1]", "must hold names"),
        ("p.json", '{"M": null}', "`M`: expected a number"),
        ("p.json", "[" * 200_000, "not valid JSON"),
        ("p.toml", "M = " + "[" * 200_000, "not valid TOML"),
        ("p.toml", "M = 1\nM = 2", "not valid TOML"),
    ],
    ids=["comma", "list", "null", "deep JSON", "deep TOML", "twice"],
)
def test_bad_params_files(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with recursion_room(), pytest.raises(BadInput, match=cause):
        read_values(tmp_path / name)
