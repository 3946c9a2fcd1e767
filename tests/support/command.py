"""Runs `nxpu` in this process, and models in the interpreter."""

import contextlib
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner

from nxpu_cli.main import cli


def nxpu(*words, status=0, stdin=None):
    """The command must end with `status`, and not by an exception that nothing expected."""
    result = CliRunner().invoke(cli, list(map(str, words)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "bug: unexpected" not in result.output
    return result


class Workspace:
    """A folder to run commands in."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else bytes(contents))
        return path

    def read(self, name="output.tflite"):
        return (self.folder / name).read_bytes()

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def nxpu(self, words, status=0, stdin=None):
        words = words.split() if isinstance(words, str) else words
        with contextlib.chdir(self.folder):
            return nxpu(*words, status=status, stdin=stdin)

    def compile(self, source, flags="", status=0):
        self.write("k.wgsl", source)
        return self.nxpu(f"compile k.wgsl {flags}", status)

    def model(self, name="output.tflite", signature=None):
        return Model(self.read(name), signature)


class Model:
    def __init__(self, data, signature=None):
        self.interpreter = Interpreter(
            model_content=data.read_bytes() if isinstance(data, Path) else data
        )
        self.ops = [op["op_name"] for op in self.interpreter._get_ops_details()]
        self.runner = self.interpreter.get_signature_runner(signature)
        self.inputs = self.runner.get_input_details()
        self.outputs = self.runner.get_output_details()

    def __call__(self, **feeds):
        """Each feed takes its input's type and shape, and each output is flat."""
        assert set(feeds) == set(self.inputs)
        shaped = {
            name: np.asarray(feeds[name], port["dtype"]).reshape(port["shape"])
            for name, port in self.inputs.items()
        }
        return {name: values.ravel() for name, values in self.runner(**shaped).items()}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=1e-5, atol=1e-5)
