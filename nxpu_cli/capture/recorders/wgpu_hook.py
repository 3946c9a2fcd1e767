"""Shows a `Recorder` each call that a program makes of the `wgpu` package."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .calls import Call, Recorder, Undescribed
from .trace_writer import TraceWriter

FOLDER_VARIABLE = "NXPU_TRACE_FOLDER"
BACKEND = "wgpu.backends.wgpu_native._api"
COPY_SRC, INDIRECT = 0x4, 0x100
OBJECTS = ("GPUDevice", "GPUBuffer", "GPUTexture", "GPUComputePipeline", "GPURenderPipeline")
DRAWING = ("GPURenderPassEncoder", "GPURenderBundleEncoder")
COMMANDING = ("GPUQueue", "GPUCommandEncoder", "GPUComputePassEncoder")
HARMLESS = re.compile(r"_.*|.*_debug_.*|on_submitted_work_done.*|read_buffer|read_texture")
"""Methods that change no buffer, or that do so through those which are watched."""


def install(recorder: Recorder, api: Any) -> None:
    for class_name in (*OBJECTS, *DRAWING, *COMMANDING):
        owner: Any = getattr(api, class_name, None)
        for name, _ in inspect.getmembers(owner, inspect.isfunction):
            hook = None if name[0] == "_" else getattr(recorder, re.sub("_a?sync$", "", name), None)
            # A call that wgpu has gained since this was written must not go unseen.
            is_unknown = class_name in COMMANDING and not HARMLESS.fullmatch(name)
            if hook or is_unknown or name == "_experimental_get_mapped_range":
                watch(recorder, owner, name, hook or functools.partial(unknown_call, name))
    make_counts_readable(api)


def unknown_call(name: str, _: Call) -> None:
    raise Undescribed(f"a call of {name}")


def watch(recorder: Recorder, owner: type, name: str, hook: Callable[[Call], None]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    def report(result: Any, args: Any, kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        recorder.report(hook, Call(result=result, **bound.arguments))
        return result

    def watched(*args: Any, **kwargs: Any) -> Any:
        with recorder.lock:
            return report(original(*args, **kwargs), args, kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return report(await original(*args, **kwargs), args, kwargs)

    wrapper = awaited if inspect.iscoroutinefunction(original) else watched
    setattr(owner, name, functools.wraps(original)(wrapper))


def make_counts_readable(api: Any) -> None:
    """Lets the recorder copy the workgroup counts of an indirect dispatch."""
    original = api.GPUDevice._create_buffer

    def create(device: Any, label: str, size: int, usage: Any, mapped: bool) -> Any:
        if isinstance(usage, str):
            usage = api.str_flag_to_int(api.flags.BufferUsage, usage)
        if usage & INDIRECT:
            usage |= COPY_SRC
        return original(device, label, size, usage, mapped)

    api.GPUDevice._create_buffer = create


class BackendFinder:
    """An import hook that installs the recorder as soon as wgpu has loaded its back end."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == BACKEND and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module
        # With this file there, `native.c` leaves the process to this recorder.
        open(os.path.join(self.folder, f"{os.getpid()}.calls"), "ab").close()

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            install(Recorder(TraceWriter(self.folder)), module)

        spec.loader.exec_module = execute_and_watch
        return spec


def start(here: str) -> None:
    """Called by the `sitecustomize` in the folder `here`. It runs the one that this hides, too."""
    if FOLDER_VARIABLE in os.environ:
        sys.meta_path.insert(0, BackendFinder(os.environ[FOLDER_VARIABLE]))
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
