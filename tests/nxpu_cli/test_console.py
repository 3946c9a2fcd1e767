import json

import pytest
from click import unstyle
from click.testing import CliRunner

from grammar.diagnostics import Diagnostic, Span
from lowering.compiler import build
from nxpu_cli.console import as_github, as_text
from nxpu_cli.main import COMMANDS, cli
from tests.support.command import nxpu

RACE = Diagnostic(
    "error",
    "data race: 100% sure",
    Span("a,b.wgsl", 12, 6, 4, "\t長 = y[0];\x1b[2J"),
    ((Span("a,b.wgsl", 3, 1, 1, "y[0] = 1;"), "written here"),),
    "add a barrier",
)


def test_text_has_carets_under_tabs_and_wide_characters():
    assert unstyle(as_text(RACE)).splitlines() == [
        "a,b.wgsl:12:6: error: data race: 100% sure",
        "  12 |     長 = y[0];?[2J",
        "     |          ^^^^",
        "a,b.wgsl:3:1: note: written here",
        "   3 | y[0] = 1;",
        "     | ^",
        "  help: add a barrier",
    ]


def test_a_long_line_is_cut_around_the_span():
    span = Span("k.wgsl", 1, 5001, 3, " " * 5000 + "bad" + ";" * 5000)
    _, line, carets = unstyle(as_text(Diagnostic("error", "no", span))).splitlines()
    assert len(line) < 200 and line.index("bad") == carets.index("^^^")


def test_github_annotations_are_escaped():
    assert as_github(RACE) == (
        "::error file=a%2Cb.wgsl,line=12,col=6,endColumn=10::data race: 100%25 sure"
        "%0Aa,b.wgsl:3:1: written here%0Ahelp: add a barrier"
    )


def test_json_has_the_place():
    record = json.loads(json.dumps(RACE.as_json()))
    assert (record["file"], record["line"], record["labels"][0]["line"]) == ("a,b.wgsl", 12, 3)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (KeyError("k"), "error: compiler bug: unexpected KeyError"),
        (KeyboardInterrupt(), "error: interrupted"),
        (MemoryError(), "error: out of memory"),
    ],
)
def test_whatever_stops_a_command_is_a_message(monkeypatch, error, said):
    def fail(*_):
        raise error

    monkeypatch.setattr(build, "plan", fail)
    result = CliRunner().invoke(cli, ["compile", "k.wgsl"])
    assert (result.exit_code, result.stderr.startswith(said)) == (1, True)
    assert "Traceback" not in result.stderr
    assert "Traceback" in CliRunner().invoke(cli, ["compile", "k.wgsl", "-vv"]).stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_takes_the_flag_that_a_bug_report_asks_for(name):
    assert "-v, --verbose" in nxpu(name, "--help").stdout


@pytest.mark.parametrize(
    ("word", "advice"), [("compil", "`compile`?"), ("k.wgsl", "`nxpu compile k.wgsl`?")]
)
def test_a_word_that_is_no_command(word, advice):
    assert f"did you mean {advice}" in nxpu(word, status=2).stderr


def test_the_shell_completes_flags():
    environment = {"_NXPU_COMPLETE": "bash_complete", "COMP_WORDS": "nxpu compile --sym"}
    result = CliRunner().invoke(cli, prog_name="nxpu", env={**environment, "COMP_CWORD": "2"})
    assert result.stdout.split() == ["plain,--symbolic-dim"]
