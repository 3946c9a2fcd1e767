"""Runs a program with the recorders loaded into every process that it starts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from grammar.diagnostics import BadInput
from nxpu_cli.capture.native import build_auditor, make_trace
from nxpu_cli.capture.recorders import recorder_script
from nxpu_cli.capture.recorders.wgpu_hook import FOLDER_VARIABLE

SITECUSTOMIZE = """import os, _nxpu_recorders.wgpu_hook as hook
hook.start(os.path.dirname(os.path.abspath(__file__)))
"""


@contextlib.contextmanager
def interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C sets a flag, so that it ends the recording and keeps it."""
    flag, previous = threading.Event(), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return

    def note(*_: object) -> None:
        flag.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, note)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, previous)


def in_front(variable: str, path: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))}


def record_program(command: Sequence[str], folder: Path) -> str | None:
    """Leaves a trace in `folder` for each process that used WebGPU.

    Returns why calls of `webgpu.h` could not be seen, if they could not.
    """
    hook = folder.resolve() / "hook"
    (hook / "_nxpu_recorders").mkdir(parents=True)
    for name in ("wgpu_hook.py", "calls.py", "trace_writer.py"):
        (hook / "_nxpu_recorders" / name).write_text(recorder_script(name), encoding="utf-8")
    (hook / "sitecustomize.py").write_text(SITECUSTOMIZE)
    environment = {**os.environ, **in_front("PYTHONPATH", hook), FOLDER_VARIABLE: str(hook.parent)}
    if isinstance(auditor := build_auditor(hook), Path):
        environment |= in_front("LD_AUDIT", auditor)
    try:
        # Ctrl-C reaches the program too. Its trace is finished as it exits, and is kept.
        with interrupts() as interrupted:
            status = subprocess.run(command, env=environment, check=False).returncode
    except OSError as error:
        raise BadInput(f"cannot run `{command[0]}`: {error.strerror}") from None
    if status != 0 and not interrupted.is_set():
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise BadInput(f"the program {ending}, so its trace may have been cut off")
    for log in folder.glob("*.calls"):
        make_trace(log)
    return None if isinstance(auditor, Path) else auditor
