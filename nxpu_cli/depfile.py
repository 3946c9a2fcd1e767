"""The files that a compile read, as a rule for make or ninja."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from grammar.diagnostics import BadInput
from lowering.compiler.build import Planned
from lowering.compiler.flags import Flags
from lowering.compiler.options import Options
from lowering.launch.pipeline import Pipeline


def files_read(planned: Planned, options: Options, flags: Flags) -> Iterator[Path]:
    """A folder changes only when files come and go, so those inside it are listed too."""
    for pipelines in planned.values():
        for pipeline in pipelines:
            yield from _pipeline_files(pipeline)
    yield from map(Path, flags.get("params_files", ()))
    for profile in options.targets.profiles if options.targets else ():
        yield from profile.files
    if isinstance(calibration := flags.get("calibration"), Path):
        yield from (calibration, *sorted(calibration.glob("*.npy")))
    if pictures := options.precision.pictures:
        yield from (*(file.parent for file in pictures.files), *pictures.files)
    if isinstance(chat := flags.get("chat"), Path):
        patterns = "*.json", "*.jinja", "*.model"
        yield from (chat, *sorted(file for pattern in patterns for file in chat.glob(pattern)))
    if plan := options.precision.plan:
        yield Path(plan.file)


def _pipeline_files(pipeline: Pipeline) -> Iterator[Path]:
    if pipeline.manifest:
        yield Path(pipeline.manifest)
    if pipeline.samples:
        yield from (pipeline.samples, *sorted(pipeline.samples.glob("*/*/*.bin")))
    for kernel in dict.fromkeys(dispatch.kernel for dispatch in pipeline.dispatches):
        yield from map(Path, (kernel.file, *kernel.module.includes))
    yield from (Path(stored.origin) for stored in pipeline.weights.values())


def make_rule(targets: Iterable[Path], sources: Iterable[Path]) -> bytes:
    """Only what exists is listed: standard input is no file."""
    found = list(dict.fromkeys(_escaped(source) for source in sources if os.path.exists(source)))
    # make takes `a: b=c` for an assignment, and ninja knows no escape for `=`. But ninja skips
    # `$^`, and to make it is an empty word that comes first.
    listed = ["$^", *found] if found and "=" in found[0] else found
    rule = " \\\n  ".join([" ".join(_target(_escaped(each)) for each in targets) + ":", *listed])
    # Without a rule of its own, a source that has since been deleted would stop make.
    return os.fsencode("\n".join([rule, *(f"{_target(source)}:" for source in found), ""]))


def _target(name: str) -> str:
    """Before the colon, `%` would make a pattern, and `=` an assignment unless it is expanded."""
    name = name.replace("%", r"\%")
    return f"${{strip {name}}}" if "=" in name else name


def _escaped(path: Path) -> str:
    name = path.as_posix()
    if re.search(r"[\t\n\r;]|\\$", name):
        raise BadInput(f"--depfile: make and ninja cannot name the file {name!r}", help="rename it")
    if set(glob.glob(name)) - {name}:  # make would take the files that the name matches
        name = re.sub(r"[][*?]", r"\\\g<0>", name)
    return re.sub(r"(\\*)([ #:|])", r"\1\1\\\2", name).replace("$", "$$")
