"""Runs a program with the wgpu recorder loaded into every Python process that it starts."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from grammar.diagnostics import BadInput
from nxpu_cli.capture.browser import interrupts
from nxpu_cli.capture.recorders.wgpu_recorder import FOLDER_VARIABLE


def record_program(command: Sequence[str], folder: Path) -> None:
    """Leaves a trace in `folder` for each process that used wgpu."""
    hook = folder.resolve() / "hook"
    hook.mkdir()
    recorder = files("nxpu_cli.capture.recorders") / "wgpu_recorder.py"
    (hook / "sitecustomize.py").write_bytes(recorder.read_bytes())
    search_path = os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, FOLDER_VARIABLE: str(hook.parent)}
    try:
        # Ctrl-C reaches the program too. Its trace is finished as it exits, and is kept.
        with interrupts() as interrupted:
            status = subprocess.run(command, env=environment, check=False).returncode
    except OSError as error:
        raise BadInput(f"cannot run `{command[0]}`: {error.strerror}") from None
    if status != 0 and not interrupted.is_set():
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise BadInput(f"the program {ending}, so its trace may have been cut off")
