"""A manifest, built by calls instead of written as TOML."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lowering.compiler.flags import FilePath, Param
from lowering.compiler.inputs import Manifest
from lowering.launch.manifest import Source


@dataclass(frozen=True, slots=True)
class Range:
    """Part of a buffer, in bytes. Without a `size` it reaches to the buffer's end."""

    buffer: str
    offset: int = 0
    size: int | None = None


class Pipeline:
    """Commands in order. `name` is the signature's, when several pipelines make one model."""

    def __init__(self, name: str = "pipeline", *, outputs: Sequence[str] | None = None) -> None:
        self._name = name
        self._outputs = outputs
        self._steps: list[dict[str, Any]] = []

    def dispatch(
        self,
        kernel: FilePath | Source,
        workgroups: int | Sequence[int] | None = None,
        *,
        entry: str | None = None,
        params: Mapping[str, Param] | None = None,
        overrides: Mapping[str, float] | None = None,
        defines: Mapping[str, str | float] | None = None,
        bind: Mapping[str, str | Range] | None = None,
        name: str | None = None,
    ) -> None:
        """Run a kernel. A binding that `bind` leaves out is the buffer of the same name."""
        step = {
            "kernel": kernel if isinstance(kernel, Source) else os.fspath(kernel),
            "dispatch": workgroups,
            "entry": entry,
            "params": dict(params or {}),
            "overrides": dict(overrides or {}),
            "defines": dict(defines or {}),
            "bind": {key: _said(asdict(_range(where))) for key, where in (bind or {}).items()},
            "name": name,
        }
        self._steps.append(_said(step))

    def copy(self, source: str | Range, target: str | Range) -> None:
        source, target = _range(source), _range(target)
        sizes = {source.size, target.size} - {None}
        if len(sizes) > 1:
            raise ValueError(f"a copy of {source.size} bytes cannot fill a range of {target.size}")
        ends = {"from": source.buffer, "from_offset": source.offset}
        ends |= {"to": target.buffer, "to_offset": target.offset}
        self._steps.append({"copy": _said({**ends, "size": next(iter(sizes), None)})})

    def clear(self, target: str | Range) -> None:
        self._steps.append({"clear": _said(asdict(_range(target)))})

    def _manifest(self) -> Manifest:
        return Manifest(self._name, _said({"outputs": self._outputs, "step": self._steps}))


def _range(where: str | Range) -> Range:
    return where if isinstance(where, Range) else Range(where)


def _said(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}
