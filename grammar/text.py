"""Bytes to text, however an editor or a shell saved them."""

import json
import re

from grammar.diagnostics import BadInput, Span

_NEWLINE = re.compile("\r\n?")


def decode(data: bytes, file: str) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte order mark and only `\\n`."""
    try:
        text = _NEWLINE.sub("\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        raise _not_text(f"is not valid {error.encoding.upper()} text", file, before) from None
    if "\0" in text:
        raise _not_text("holds a NUL byte, so it is not text", file, text[: text.index("\0")])
    return text


def _not_text(reason: str, file: str, before: str) -> BadInput:
    span = Span(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
    return BadInput(f"{file} {reason}", span, help="save it as UTF-8")
