"""A depfile is given to make and ninja themselves."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from grammar.diagnostics import BadInput
from nxpu_cli.depfile import make_rule

NAMES = ["lr=0.1", "a b", "a#b", "a$b", "a:b", "50%", "a[1]", "a (2)", "größe", "a+=b c", "a\\ b"]
BUILD_FILES = {
    "make": ("Makefile", "%.tflite:\n\t@echo again\n-include rule\n"),
    "ninja": (
        "build.ninja",
        "rule r\n  command = echo again; cp rule d; touch $out\n  depfile = d\n  deps = gcc\n"
        "build m.tflite: r\n",
    ),
}


def rebuilds(tool, target="m.tflite"):
    done = subprocess.run([tool, target], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return "again" in done.stdout


def prepare(tool, source, target="m.tflite"):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    source.touch()
    os.utime(source, (1e9, 1e9))
    Path(target).touch()
    Path("rule").write_bytes(make_rule([Path(target)], [source]))
    Path(BUILD_FILES[tool][0]).write_text(BUILD_FILES[tool][1])
    rebuilds(tool, target)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("tool", "name"),
    [(tool, name) for tool in BUILD_FILES for name in NAMES]
    + [("make", name) for name in ("a|b", "a*", "it's", "b[1]")],
)
def test_a_model_is_rebuilt_just_when_its_source_changes(tool, name):
    source = Path(f"{name}.wgsl")
    Path("b1.wgsl").touch()
    os.utime("b1.wgsl", (1e9, 1e9))
    prepare(tool, source)
    assert not rebuilds(tool)
    later = Path("m.tflite").stat().st_mtime + 1e-3
    os.utime(source, (later, later))
    assert rebuilds(tool)


@pytest.mark.parametrize("name", ["lr=0.1", "a b"])
def test_a_deleted_source_does_not_stop_make(name):
    prepare("make", Path(name))
    Path(name).unlink()
    assert rebuilds("make")


@pytest.mark.parametrize("target", ["50%.tflite", "lr=0.1,n=2.tflite"])
def test_a_target_is_no_pattern_and_no_assignment(target):
    if not shutil.which("make"):
        pytest.skip("make is not installed")
    for name in target, "k":
        Path(name).touch()
    os.utime(target, (1e8, 1e8))
    Path("rule").write_bytes(make_rule([Path(target)], [Path("k")]))
    Path("Makefile").write_text(f"M := {target}\nall: $(M)\n{BUILD_FILES['make'][1]}")
    assert rebuilds("make", "all")


def test_a_name_that_no_rule_can_hold_is_refused():
    with pytest.raises(BadInput, match="cannot name"):
        make_rule([Path("a\nb")], [])
