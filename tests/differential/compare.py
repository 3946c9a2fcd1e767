"""Runs a case as a model, in the executor and on wgpu, and says how they differ.

The case's own data is small and exact. The compile's verification adds the hard values: large
offsets, masks, tiny and huge sizes, and NaN in the bytes that are not read.
"""

import contextlib
import random
import re
import signal
import traceback
from dataclasses import dataclass

import ai_edge_litert.interpreter  # noqa: F401  (so that each forked session finds it loaded)
import numpy as np

import nxpu
from grammar.diagnostics import CompileError
from lowering.emit import read
from lowering.runtimes.interpreter import InterpreterError, Session
from lowering.verify import gpu
from lowering.verify.executor.run import Kernel
from lowering.verify.ports import fitted, raw
from lowering.verify.results import Mismatch
from tests.differential import idioms, kernels, spellings
from tests.support.steps import bytes_after, data_of, step_of

GENERATORS = [
    kernels.expression_kernel,
    kernels.statement_kernel,
    kernels.memory_kernel,
    kernels.workgroup_kernel,
    idioms.row_kernel,
    idioms.delicate_kernel,
    lambda rng: rng.choice([kernels.statement_kernel, kernels.memory_kernel])(rng),
    kernels.window_kernel,
    lambda rng: rng.choice([idioms.row_kernel, idioms.tiled_kernel, kernels.workgroup_kernel])(rng),
    spellings.respelled_kernel,
]
CPU_SECONDS = 5
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Fault:
    """`kind` is wrong, crash, hang, refused or ops for the compiler, else executor or generator."""

    kind: str
    detail: str


class OutOfTime(BaseException):
    """Not an Exception, so that nothing in the compiler takes it for its own."""


def generate(number):
    return GENERATORS[number % len(GENERATORS)](random.Random(number))


def find_fault(case, *, on_gpu=True):
    """None if all agree."""
    try:
        step = step_of(case.text, case.dispatch, params=case.params)
    except CompileError as error:
        return Fault("generator", error.diagnostic.message)
    data = data_of(case.arrays)
    outcome = Kernel(step).run(data)
    if outcome.faults or outcome.stalled or outcome.dropped:
        return Fault("generator", "the kernel has no defined result")
    expected = {name: bytes_after(outcome, name, before) for name, before in data.buffers.items()}
    if on_gpu:
        try:
            real = gpu.run_on_gpu(gpu.Shader(case.text), step, data)
        except CompileError as error:
            return Fault("generator", error.diagnostic.message)
        if difference := _difference(case, expected, real):
            return Fault("executor", difference)
    try:
        with _time_limit():
            return _model_fault(case, outcome)
    except OutOfTime:
        return Fault("hang", f"over {CPU_SECONDS} s")
    except (InterpreterError, Mismatch) as error:
        return Fault("wrong", error.diagnostic.message)
    except CompileError as error:
        is_idle = not any(written.cells.size for written in outcome.written)
        # A kernel that never writes has no model, or none that could be compared.
        is_right = is_idle and re.search("stores nothing|write nothing", error.diagnostic.message)
        return None if is_right else Fault("refused", error.diagnostic.message)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Fault("crash", f"{type(error).__name__} in {place.name}: {str(error)[:200]}")


def _model_fault(case, outcome):
    model = compiled(case, "run")
    # Unwritten cells are zero in a buffer that the model neither takes nor was told to keep.
    kept = {*read(model).graph.inputs, *case.inout}
    before = {name: raw(values) * (name in kept) for name, values in case.arrays.items()}
    expected = {name: bytes_after(outcome, name, contents) for name, contents in before.items()}
    if difference := _difference(case, expected, _results(case, model, before)):
        return Fault("wrong", difference)
    if case.plain and (ops := ops_of(model)) != (plain := ops_of(compiled(case.plain))):
        return Fault("ops", f"{' '.join(ops)}, but plainly {' '.join(plain)}")
    return None


def compiled(case, verify="none"):
    return nxpu.compile(
        nxpu.Source(case.text),
        params=case.fixed_params(),
        dynamic=case.dynamic,
        dispatch=case.dispatch,
        shapes=case.shapes,
        inout=case.inout,
        weights={name: case.arrays[name] for name in case.constants} or None,
        verify=verify,
    ).model


def ops_of(model):
    return sorted(op.kind for op in read(model).graph.ops if op.kind != "RESHAPE")


def _results(case, model, before):
    """The bytes of every buffer after the model has run."""
    given = before | {name: raw(np.uint32([case.params[name]])) for name in case.dynamic}
    with Session(model, timeout=12 * CPU_SECONDS) as session:
        feeds = {}
        for name, port in session.signature().inputs.items():
            size = int(np.prod(port.shape)) * np.dtype(port.dtype).itemsize
            feeds[name] = fitted(given[name], size).view(port.dtype).reshape(port.shape)
        after = {name: raw(values) for name, values in session.run(feeds).items()}
    return before | {name: np.append(new, before[name][len(new) :]) for name, new in after.items()}


def _difference(case, expected, actual):
    for name, contents in actual.items():
        like = case.arrays[name]
        want, got = (each[: like.nbytes].view(like.dtype) for each in (expected[name], contents))
        if like.dtype.kind == "f":
            size = np.abs(want[np.isfinite(want)]).max(initial=1.0)
            agree = ~np.isfinite(want) | (np.abs(got - want) <= TOLERANCE * size)
        else:
            agree = got == want
        if not agree.all():
            at = int(agree.argmin())
            return f"{name}[{at}] is {got[at]}, not {want[at]} ({(~agree).sum()} of {agree.size})"
    return None


@contextlib.contextmanager
def _time_limit():
    def give_up(*_):
        raise OutOfTime

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS, 0.1)  # a finalizer may swallow one
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
