"""Runs a model once in an engine's child process, and keeps what the engine prints."""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path

from lowering.runtimes.channel import Arrays
from lowering.runtimes.interpreter import InterpreterError, Session
from lowering.runtimes.outcome import Refused, Runs


def run_logged(
    engine: str, config: str, model: bytes, runs: Runs, complaint: str
) -> tuple[list[Arrays], str]:
    """The outputs and the log. The pattern `complaint` finds the cause of a failure in the log."""
    # A Vulkan driver that is loaded already does not survive a fork.
    fork = sys.platform == "linux" and "wgpu" not in sys.modules
    with tempfile.TemporaryDirectory(prefix="nxpu-") as folder:
        log = Path(folder, "log")
        log.touch()
        try:
            with Session(
                model, xnnpack=False, fork=fork, engine=engine, config=config, log=str(log)
            ) as session:
                session.signatures  # noqa: B018  (waits for the model to load)
                outputs: list[Arrays] = [session.run(feeds, key) for key, feeds in runs]
        except InterpreterError as error:
            found = re.search(complaint, log.read_text(errors="replace"), re.M)
            raise Refused(found[1] if found else error.cause) from None
        return outputs, log.read_text(errors="replace")
