"""What any backend makes of a model, whether it runs it or compiles it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from importlib import metadata

from grammar.diagnostics import BadInput, CompileError
from grammar.frozen import frozen
from lowering.runtimes.channel import Arrays

Runs = Sequence[tuple[str, Arrays]]
"""For each run of a model, a signature's key and its inputs."""


@frozen
class Outcome:
    """`tool` is a name and a version. A runtime gives each run's `outputs`.

    A compiler gives the `compiled` model, which shows the ops that are left to the CPU. A runtime
    only names the kinds of op that it `declined`, each with its reason, and counts all it leaves.
    """

    tool: str
    outputs: Sequence[Arrays] = ()
    compiled: bytes | None = None
    ops_on_cpu: int = 0
    declined: Mapping[str, str] = field(default_factory=dict)
    figures: Mapping[str, int] = field(default_factory=dict)


class Absent(BadInput):
    """The backend is not on this machine. `help` says how to get it."""


class Refused(CompileError):
    """The backend does not load, run or compile the model."""


def installed(package: str, extra: str) -> str:
    """The package's name and version."""
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        raise Absent(f"{package} is not installed", help=f"pip install 'nxpu[{extra}]'") from None
