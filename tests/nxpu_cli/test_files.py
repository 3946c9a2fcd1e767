import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from grammar.diagnostics import BadInput
from lowering.files import write_all
from tests.support.kernels import ADD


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


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_kill_while_files_are_written_leaves_none_of_them(work, name):
    work.write("k.wgsl", ADD)
    work.write("output.tflite", "earlier")
    os.mkfifo(work.folder / "unread")  # The command waits at it, with the model written aside.
    words = ["compile", "k.wgsl", "--param", "n=4", "--verify", "none", "--depfile", "unread"]
    script = f"""import signal
from nxpu_cli.main import main
signal.signal(signal.{name}, signal.SIG_DFL)  # The tests may be running under nohup.
main()"""
    command = [sys.executable, "-c", script, *words]
    with subprocess.Popen(command, cwd=work.folder, stderr=subprocess.PIPE, text=True) as process:
        while len(work.files()) == 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.Signals[name])
        assert process.communicate()[1].endswith("error: interrupted\n")
    assert (process.returncode, work.files()) == (1, ["k.wgsl", "output.tflite"])
    assert work.read() == b"earlier"


def test_a_folder_in_the_way_is_found_before_anything_is_replaced(tmp_path):
    (tmp_path / "second").mkdir()
    with pytest.raises(BadInput, match="second: a folder has that name"):
        write_all({tmp_path / "first": b"1", tmp_path / "second": b"2"})
    assert not (tmp_path / "first").exists()


def test_pieces_are_joined(tmp_path):
    write_all({tmp_path / "new/file": [b"ab", memoryview(b"cd")]})
    assert (tmp_path / "new/file").read_bytes() == b"abcd"
