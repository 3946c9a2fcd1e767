import lark
import pytest

from grammar.source.tables import build_parser


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "nxpu"


def first_terminals():
    return build_parser(lark.Transformer()).parse_interactive().accepts()


def test_tables_are_reused_and_rebuilt_when_damaged(cache):
    expected = first_terminals()
    assert "FN" in expected
    (path,) = cache.iterdir()
    written = path.stat().st_mtime_ns
    assert (first_terminals(), path.stat().st_mtime_ns) == (expected, written)
    path.write_bytes(path.read_bytes().replace(b'"FN"', b'"NF"'))
    assert first_terminals() == expected
    assert b'"NF"' not in path.read_bytes()


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file where the folder should be")
    assert "FN" in first_terminals()
