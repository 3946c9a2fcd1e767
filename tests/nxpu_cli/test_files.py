import errno

import pytest

from grammar.diagnostics import BadInput
from nxpu_cli.files import write_all


def failing(error):
    yield b"the beginning"
    raise error


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), BadInput), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_everything_as_it_was(tmp_path, error, raised):
    (tmp_path / "first").write_bytes(b"earlier")
    with pytest.raises(raised):
        write_all({tmp_path / "first": b"new", tmp_path / "a/b/second": failing(error)})
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [
        ("first", b"earlier")
    ]


def test_a_folder_in_the_way_is_found_before_anything_is_replaced(tmp_path):
    (tmp_path / "second").mkdir()
    with pytest.raises(BadInput, match="second: a folder has that name"):
        write_all({tmp_path / "first": b"1", tmp_path / "second": b"2"})
    assert not (tmp_path / "first").exists()


def test_pieces_are_joined(tmp_path):
    write_all({tmp_path / "new/file": [b"ab", memoryview(b"cd")]})
    assert (tmp_path / "new/file").read_bytes() == b"abcd"
