"""The files that a compile read, as a rule for make or ninja."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lowering.launch.pipeline import Pipeline


def files_read(pipeline: Pipeline) -> Iterator[Path]:
    yield from filter(None, [pipeline.manifest and Path(pipeline.manifest), pipeline.samples])
    for kernel in dict.fromkeys(dispatch.kernel for dispatch in pipeline.dispatches):
        yield from map(Path, (kernel.file, *kernel.module.includes))
    yield from (Path(stored.origin) for stored in pipeline.weights.values())


def depfile(targets: Iterable[Path], sources: Iterable[Path]) -> bytes:
    """Only what exists is listed: standard input and a built-in profile are no files."""
    found = dict.fromkeys(_escaped(source) for source in sources if os.path.exists(source))
    rule = " \\\n  ".join([" ".join(map(_escaped, targets)) + ":", *found])
    # Without a rule of its own, a source that has since been deleted would stop make.
    return os.fsencode("\n".join([rule, *(f"{source}:" for source in found), ""]))


def _escaped(path: Path) -> str:
    return re.sub(r"([ #:])", r"\\\1", path.as_posix().replace("\n", " ")).replace("$", "$$")
