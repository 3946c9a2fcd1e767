"""The interpreter's child process: its answers, and its failures as messages."""

import importlib.util
import os
import signal
import time

import numpy as np
import pytest

from lowering.emit import serialize
from lowering.graph.builder import Builder
from lowering.runtimes import worker
from lowering.runtimes.interpreter import InterpreterError, Session, load
from tests.support.graphs import run_once as run

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def unary(kind, name="x"):
    builder = Builder()
    x = builder.input((2, 3), "float32", name)
    return builder.finish({name: x}, {"y": builder.op(kind, x)})


@pytest.mark.parametrize("fork", [hasattr(os, "fork"), False])
@pytest.mark.parametrize("from_file", [False, True])
def test_a_session_runs_many_times_in_silence(fork, from_file, tmp_path, capfd):
    model = serialize(unary("NEG"))
    (tmp_path / "m.tflite").write_bytes(model)
    with Session(tmp_path / "m.tflite" if from_file else model, fork=fork) as session:
        assert session.signature().inputs["x"].shape == (2, 3)
        for values in X, X.T:
            assert np.array_equal(session.run({"x": values})["y"], -values)
        assert len(session.time({"x": X}, 3)) == 3
    assert capfd.readouterr() == ("", "")


def test_signatures_are_chosen_by_key():
    with Session(serialize({"first": unary("NEG"), "second": unary("ABS")})) as session:
        assert np.array_equal(session.run({"x": X}, "second")["y"], abs(X))
        with pytest.raises(InterpreterError, match="only 'first', 'second'"):
            session.run({"x": X})


def test_any_name_can_be_an_input():
    assert np.array_equal(run(serialize(unary("NEG", "self")), {"self": X})["y"], -X)


@pytest.mark.parametrize("xnnpack", [True, False])
def test_xnnpack_can_be_switched_off(xnnpack):
    """The built-in ADD clamps an infinity, and XNNPACK's does not."""
    builder = Builder()
    x = builder.input((2, 3), "float32", "x")
    model = serialize(builder.finish({"x": x}, {"y": builder.op("ADD", x, x)}))
    assert np.isinf(run(model, {"x": X + np.inf}, xnnpack=xnnpack)["y"]).all() == xnnpack


def test_a_refused_run_does_not_end_the_session():
    with Session(serialize(unary("NEG"))) as session:
        with pytest.raises(InterpreterError, match="could not run the model.*FLOAT64"):
            session.run({"x": X.astype(np.float64)})
        with pytest.raises(InterpreterError, match="takes 'x', but was given 'z'"):
            session.run({"z": X})
        assert np.array_equal(session.run({"x": X})["y"], -X)


def test_bytes_that_are_no_model():
    with pytest.raises(InterpreterError, match="could not load the model"):
        load(b"not a model at all")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the fault is planted before the fork")
@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), "it crashed"),
        (lambda: time.sleep(60), "no answer"),
    ],
)
def test_a_crash_or_a_hang_is_a_message(fault, says, monkeypatch):
    monkeypatch.setattr(worker, "_open", lambda *_, **__: fault())
    with pytest.raises(InterpreterError, match=says):
        load(b"", timeout=0.5 if says == "no answer" else 60, fork=True)


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the tensorflow extra")
def test_tensorflow_runs_the_model():
    assert np.array_equal(run(serialize(unary("NEG")), {"x": X}, runtime="tensorflow")["y"], -X)
