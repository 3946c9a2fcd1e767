"""The report as one page that needs nothing else. report.js draws it from embedded JSON."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from grammar.diagnostics import Diagnostic
from lowering.compiler.build import Built
from lowering.compiler.options import Verify
from lowering.compiler.report import as_strict_json
from nxpu_cli.reports.html_report.contents import contents


def page(models: Sequence[Built], diagnostics: Sequence[Diagnostic], verify: Verify) -> bytes:
    style, script = _asset("report.css"), _asset("graph.js") + _asset("report.js")
    # Without a `<`, no text of the user's can end the element that holds it.
    data = as_strict_json(contents(models, diagnostics, verify)).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    template = Template(_asset("report.html"))
    return template.substitute(policy=policy, style=style, script=script, data=data).encode()


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
