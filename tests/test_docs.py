"""The manual says what the product does."""

import contextlib
import doctest
import re
import shlex
from pathlib import Path

import click
import numpy as np
import pytest

from lowering.compiler.flags import Flags
from nxpu_cli.main import COMMANDS, cli
from tests.support.command import floats

ROOT = Path(__file__).parent.parent
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("examples/*/README.md"),
]


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(("page", "kernel"), [("first-model", "dense"), ("architecture", "layer")])
def test_a_walk_through_goes_as_shown(work, page, kernel):
    np.savez(work.folder / "w.npz", w=floats(6, 10))
    for language, text in blocks(ROOT / f"docs/{page}.md"):
        if language == "wgsl":
            work.write(f"{kernel}.wgsl", text)
        elif language == "python":
            with contextlib.chdir(work.folder):
                exec(text, {})
        elif language == "console":
            line, _, shown = text.replace("\\\n", "").partition("\n")
            printed = work.nxpu(shlex.split(line.removeprefix("$ nxpu"))).output
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_manual(name):
    words = set(re.findall(r"--?[\w-]+", "".join(map(text_of, PAGES))))
    command = cli.get_command(click.Context(cli), name)
    options = [each.opts for each in command.params if isinstance(each, click.Option)]
    assert [spellings for spellings in options if words.isdisjoint(spellings)] == []


def test_every_keyword_is_in_the_manual():
    page = text_of(ROOT / "docs/python-api.md")
    assert [name for name in Flags.__annotations__ if f"`{name}`" not in page] == []
