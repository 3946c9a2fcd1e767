"""Bytes to text, however an editor or a shell saved them."""

import codecs

from grammar.diagnostics import BadInput, Span

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def decode(data: bytes, file: str) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte order mark and only `\\n`."""
    mark, encoding = _detect(data)
    data = data.removeprefix(mark)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = _unify_newlines(data[: error.start].decode(encoding))
        raise _not_text(f"is not valid {encoding.upper()} text", file, before) from None
    text = _unify_newlines(text)
    if "\0" in text:
        raise _not_text("holds a NUL byte, so it is not text", file, text[: text.index("\0")])
    return text


def _detect(data: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, encoding
    # Without a mark, UTF-16 shows in the zero half of a first character that is ASCII.
    if len(data) >= 2 and data[:2].count(0) == 1:
        return b"", "utf-16-be" if data[0] == 0 else "utf-16-le"
    return b"", "utf-8"


def _unify_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(reason: str, file: str, before: str) -> BadInput:
    span = Span(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
    return BadInput(f"{file} {reason}", span, help="save it as UTF-8")
