"""Runs a model in the TFLite interpreter, in a child process: a bad model can kill or hang it."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from grammar.diagnostics import CompileError
from grammar.frozen import frozen
from lowering.runtimes import worker
from lowering.runtimes.channel import Arrays, receive, send

Model = bytes | Path
TIMEOUT_SECONDS = 300.0


class InterpreterError(CompileError):
    """The interpreter refused a model or its inputs, died, or did not answer."""

    cause = ""


@frozen
class Port:
    """An input or output. `scale` is 0 unless it is quantized; `signature` is -1 if resizable."""

    shape: tuple[int, ...]
    dtype: str
    scale: float = 0.0
    zero_point: int = 0
    signature: tuple[int, ...] = ()


@frozen
class Signature:
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]


class Loaded(Protocol):
    """A `Session`, or something that runs a model another way."""

    def signature(self, key: str | None = None) -> Signature: ...

    def run(self, feeds: Arrays, signature: str | None = None) -> dict[str, np.ndarray]: ...

    def close(self) -> None: ...


class _Fork:
    """A copy of this process: it starts at once, and shares the model's memory."""

    def __init__(self, model: bytes | str, settings: Mapping[str, Any]) -> None:
        requests, replies = os.pipe(), os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about NumPy's idle threads
            self._pid = os.fork()
        if self._pid == 0:
            try:
                faulthandler.disable()
                os.close(requests[1])
                os.close(replies[0])
                streams = os.fdopen(requests[0], "rb"), os.fdopen(replies[1], "wb")
                worker.serve(*streams, model, settings)
            finally:
                os._exit(0)
        os.close(requests[0])
        os.close(replies[1])
        self.stdin: IO[bytes] = os.fdopen(requests[1], "wb")
        self.stdout: IO[bytes] = os.fdopen(replies[0], "rb")
        self._status: int | None = None

    def kill(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status


def _spawn(model: bytes | str, settings: Mapping[str, Any]) -> Any:
    import subprocess

    command = [sys.executable, "-P", "-m", worker.__name__, json.dumps(settings)]
    child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if isinstance(model, str):
        send(child.stdin, {"path": model}, {})
    else:
        send(child.stdin, {}, {"model": np.frombuffer(model, np.uint8)})
    return child


class Session:
    """A loaded model, for any number of runs. Loading goes on while the caller does other work.

    `engine` names a module that runs the model in place of the interpreter, with its `config`.
    What the child prints is added to the file `log`.
    """

    def __init__(
        self,
        model: Model,
        *,
        runtime: str = "litert",
        xnnpack: bool = True,
        threads: int = 1,
        timeout: float = TIMEOUT_SECONDS,
        fork: bool = sys.platform == "linux",  # macOS's system libraries do not survive one
        engine: str = "",
        config: str = "",
        log: str = os.devnull,
    ) -> None:
        source = str(model) if isinstance(model, Path) else bytes(model)
        settings = {"runtime": runtime, "xnnpack": xnnpack, "threads": threads}
        settings |= {"engine": engine, "config": config, "log": log}
        self._child = (_Fork if fork else _spawn)(source, settings)
        self._timeout = timeout

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._child.stdout.close()
        with contextlib.suppress(OSError):
            self._child.stdin.close()

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        reply, _ = self._exchange("load", None, {})
        return {key: Signature(*map(_ports, sides)) for key, sides in reply["signatures"].items()}

    def signature(self, key: str | None = None) -> Signature:
        """The signature `key`, or else the only or default one."""
        return self.signatures[self._key(key)]

    def run(self, feeds: Arrays, signature: str | None = None) -> dict[str, np.ndarray]:
        """A feed whose shape is not its port's resizes the model."""
        return self._invoke(feeds, signature, 0)[1]

    def time(self, feeds: Arrays, repeat: int, signature: str | None = None) -> list[float]:
        """The seconds that each of `repeat` runs takes, after one that warms up."""
        return list(self._invoke(feeds, signature, repeat)[0]["seconds"])

    def _key(self, key: str | None) -> str:
        keys = list(self.signatures)
        if key is None:
            key = keys[0] if len(keys) == 1 else worker.DEFAULT_SIGNATURE
        if key not in keys:
            raise InterpreterError(f"the model has no signature '{key}', only {_listed(keys)}")
        return key

    def _invoke(
        self, feeds: Arrays, signature: str | None, repeat: int
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        key = self._key(signature)
        wanted = self.signatures[key].inputs
        if set(feeds) != set(wanted):
            raise InterpreterError(
                f"the model takes {_listed(list(wanted))}, but was given {_listed(list(feeds))}"
            )
        arrays = {name: np.asarray(values) for name, values in feeds.items()}
        return self._exchange("run", {"signature": key, "repeat": repeat}, arrays, 1 + repeat)

    def _exchange(
        self, verb: str, request: Mapping[str, Any] | None, feeds: Arrays, runs: int = 1
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        limit = min(self._timeout * runs, threading.TIMEOUT_MAX)
        expired = threading.Event()

        def give_up() -> None:
            expired.set()
            self._child.kill()

        timer = threading.Timer(limit, give_up)
        timer.start()
        try:
            if request is not None:
                send(self._child.stdin, request, feeds)
            reply, outputs = receive(self._child.stdout)
        except (EOFError, OSError):
            cause = f"no answer in {limit:g} s" if expired.is_set() else _death(self._child.wait())
            reply, outputs = {"error": cause}, {}
        finally:
            timer.cancel()
        if "error" in reply:
            cause = " ".join(reply["error"].split())
            error = InterpreterError(f"the interpreter could not {verb} the model: {cause}")
            error.cause = cause
            raise error
        return reply, outputs


def _ports(described: Mapping[str, Any]) -> dict[str, Port]:
    return {
        name: Port(**port | {key: tuple(port[key]) for key in ("shape", "signature")})
        for name, port in described.items()
    }


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "nothing"


def _death(status: int) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"it crashed ({cause})"


def opened(model: Model | Loaded, **options: Any) -> contextlib.closing[Loaded]:
    return contextlib.closing(Session(model, **options) if isinstance(model, Model) else model)


def load(model: Model, **options: Any) -> dict[str, Signature]:
    """Check that the interpreter accepts `model` and can plan its memory, without running it."""
    with Session(model, **options) as session:
        return session.signatures
