"""The folder of a recording: its trace is kept first, and the rest is worked out from that."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from grammar.diagnostics import BadInput, Diagnostic
from lowering.files import write_all
from lowering.launch.files.reading import unreadable
from lowering.recording.folder import HEADING, MANIFEST, files_of, samples_of
from lowering.recording.inference.choices import Choices
from lowering.recording.inference.routine import Progress, infer
from lowering.recording.summary import summarize
from lowering.recording.traces.events import Dispatch
from lowering.recording.traces.reader import read_trace

TRACE = "recording.nxtrace"
FOLDERS = ("kernels", "weights", "samples")


def check_folder(folder: Path) -> None:
    """Only an earlier recording is replaced: other files of these names are the user's."""
    if folder.is_file():
        raise BadInput(f"{folder} is a file", help="give a folder, or a name that ends in .tflite")
    manifest = folder / MANIFEST
    with contextlib.suppress(OSError), manifest.open("rb") as file:
        if file.readline().lstrip(b"\xef\xbb\xbf").startswith(HEADING.encode()):
            return
    for path in (manifest, *(folder / name for name in FOLDERS)):
        if path.exists():
            raise BadInput(
                f"{path} exists, and is not part of a recording", help="choose another folder"
            )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from None


def activity(path: Path) -> int:
    """How many dispatches a trace has, or -1 if WebGPU was not used at all."""
    with opened(path) as file:
        events = read_trace(file, "the recording")
    return sum(isinstance(event, Dispatch) for event in events) if events else -1


def keep_busiest(scratch: Path, folder: Path) -> Path | None:
    """Each process, frame and worker leaves a trace in `scratch`. None if none used WebGPU."""
    traces = {path: activity(path) for path in sorted(scratch.glob("*.nxtrace"))}
    if max(traces.values(), default=-1) < 0:
        return None
    return max(traces, key=traces.__getitem__).replace(folder / TRACE)


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A folder for the recorders. It goes afterwards, as does a new `folder` that stayed empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".nxpu-", dir=folder))
    except OSError as error:
        raise BadInput(f"cannot write in {folder}: {error.strerror}") from None
    try:
        yield scratch
    except OSError as error:
        raise BadInput(f"cannot record into {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()


def earlier_files(folder: Path) -> list[Path]:
    """What the folder's manifest uses. Other kernels and weights were put there by the user."""
    try:
        text = (folder / MANIFEST).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return []
    kernels = (p for p in folder.glob("kernels/*.wgsl") if f'"kernels/{p.name}"' in text)
    weights = (p for p in folder.glob("weights/*.bin") if f'"{p.stem}"' in text)
    return [*kernels, *weights, *folder.glob("samples/*/*/*.bin")]


def write_recording(
    trace: Path, folder: Path, choices: Choices, progress: Progress = lambda *_: None
) -> list[Diagnostic]:
    with opened(trace) as file:
        program = infer(read_trace(file, str(trace)), choices, progress)
        progress("preparing samples", 0, 1)
        samples = samples_of(program)
        files = {folder / path: data for path, data in files_of(program, samples).items()}
        earlier = earlier_files(folder)
        progress("writing the recording", 0, 1)
        write_all(files)
        summary = summarize(program, samples, choices)
    for stale in (path for path in earlier if path not in files):
        with contextlib.suppress(OSError):
            stale.unlink()
            for parent in stale.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()
    return summary
