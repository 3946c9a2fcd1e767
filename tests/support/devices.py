"""Small graphs and profiles for the tests of placement."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from grammar.diagnostics import Span
from lowering.devices.drift import ask
from lowering.devices.probes import probes
from lowering.devices.profile_file import load_profile
from lowering.devices.targets import resolve_targets
from lowering.graph.ir import Quantization
from lowering.runtimes.outcome import Absent
from tests.support.graphs import Sketch

GPU = str(Path(__file__).with_name("gpu.toml"))
HEADER = """\
format = 1
name = "{name}"
kind = "{kind}"
{top}
[sources]
manual = "the manual"

[[support]]
ops = {ops}
source = "manual"
"""


def profile_text(name="toy", ops=("ADD",), kind="npu", top="", rest=""):
    return HEADER.format(name=name, kind=kind, top=top, ops=list(ops)) + rest


def profile_file(folder, name="toy", *arguments, **options):
    path = folder / f"{name}.toml"
    path.write_text(profile_text(name, *arguments, **options))
    return str(path)


def targets(*devices, off=(), require_npu=False):
    return resolve_targets(devices, off, require_npu)


@cache
def _absence(name):
    try:
        ask(load_profile(name), probes()[:1])
    except Absent as absent:
        return str(absent)
    return ""


def installed(name):
    """The profile, if its runtime or compiler is here. Otherwise the test is skipped."""
    if reason := _absence(name):
        pytest.skip(reason)
    return load_profile(name)


def grid(scale, zero_point=0):
    scales = np.atleast_1d(np.float32(scale))
    return Quantization(scales, np.full(scales.size, zero_point, np.int64))


def chain(*kinds, shape=(3, 5)):
    """Unary ops in a row, the first from line 1 of k.wgsl, the second from line 2, and so on."""
    sketch = Sketch()
    x = sketch.x(*shape)
    for line, kind in enumerate(kinds, 1):
        sketch.spans = (Span("k.wgsl", line, 3),)
        x = sketch.op(kind, x)
    return sketch.done(x)


def zigzag():
    """A graph that moves between mediatek, `GPU` and cpu, and its feeds."""
    s = Sketch()
    x, y = s.x(4, 6), s.x(4, 6)
    early = s.TANH(s.ADD(x, y))
    wave = s.SIN(early)
    rounded = s.CEIL(s.MUL(wave, early))
    return s.done(s.SUB(s.ADD(rounded, s.COS(early)), x), wave), s.feeds
