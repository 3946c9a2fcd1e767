"""Records a program that calls `webgpu.h`: builds `native.c`, and makes a trace of what it logs.

The log has the calls as they were made. The recorder of Python programs puts them in the order
in which the queue ran them.
"""

from __future__ import annotations

import json
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput
from nxpu_cli.capture.recorders import recorder_script
from nxpu_cli.capture.recorders.calls import Call, Recorder, Undescribed
from nxpu_cli.capture.recorders.trace_writer import TraceWriter


def build_auditor(folder: Path) -> Path | str:
    """The library for LD_AUDIT, or why there is none."""
    if platform.libc_ver()[0] != "glibc":
        return "a program that calls `webgpu.h` can be recorded only on Linux with glibc"
    if not (compiler := shutil.which("cc")):
        return "recording a program that calls `webgpu.h` needs a C compiler, `cc`, on PATH"
    library = folder / "native.so"
    command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
    built = subprocess.run(
        command, input=recorder_script("native.c"), capture_output=True, text=True, check=False
    )
    return (
        f"`cc` could not build the recorder: {built.stderr:.300}" if built.returncode else library
    )


class Handle:
    """An object of the C interface."""

    size = 0
    label = ""


class NativeRecorder(Recorder):
    """Takes the calls that wgpu's Python classes have in another form, or do not have."""

    def create_buffer(self, call: Call) -> None:
        call.result.size, call.result.label = call.size, call.label

    def labelled(self, call: Call) -> None:
        call.self.label = call.label

    def create_compute_pipeline(self, call: Call) -> None:
        pairs = call.compute["constants"]
        call.compute["constants"] = {pair["key"]: pair["value"] for pair in pairs}
        super().create_compute_pipeline(call)

    def pipeline_ready(self, call: Call) -> None:
        self.notes[call.result] = self.notes[call.self]

    def read_mapped(self, call: Call) -> None:
        self.writer.emit(self._transfer("read", call.self, call.buffer_offset, call.data))

    def write_encoded(self, call: Call) -> None:
        self._encode(call.self, self._transfer("write", call.buffer, call.offset, call.data))

    def texture_read(self, call: Call) -> None:
        size, what = call.buffer.size - call.offset, "a copy from a texture"
        place = self._place(call.buffer, call.offset)
        self._encode(call.self, {"op": "opaque", **place, "size": size, "what": what})

    def missed(self, call: Call) -> None:
        raise Undescribed(call.what)


def make_trace(log: Path) -> None:
    """Leaves a trace beside `log`, unless that is empty."""
    writer = TraceWriter(str(log.parent), f"{log.stem}.native")
    recorder, handles = NativeRecorder(writer), dict[int, Handle]()

    def resolved(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(resolved, value)]
        if not isinstance(value, dict):
            return value
        if "@" in value:
            return handles.setdefault(value["@"], Handle()) if value["@"] else None
        return {key: resolved(item) for key, item in value.items()}

    with log.open("rb") as file:
        for line in file:
            if not line.endswith(b"}\n"):
                raise BadInput("the log of the program's calls was cut off; is the disk full?")
            record = json.loads(line.decode(errors="replace"))
            # A new object may have the address of one that was released.
            handles.pop(record.get("result", {}).get("@"), None)
            call = Call(**resolved(record), data=memoryview(file.read(record["bytes"])))
            recorder.report(getattr(recorder, call.call), call)
    writer.close()
