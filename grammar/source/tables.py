"""Lark's parser for `wgsl.lark`, with its tables kept in the user's cache folder.

Building them takes longer than compiling a kernel. Lark's own cache is a pickle, which would run
whatever it was made to hold, so the same data is stored as JSON under a checksum.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

_GRAMMAR = Path(__file__).parent.parent / "wgsl.lark"


def build_parser(transformer: lark.Transformer) -> lark.Lark:
    grammar = _GRAMMAR.read_text("utf-8")
    path = _cache_path(f"{lark.__version__}\n{grammar}")
    stored = path and _read(path)
    if not stored:
        parser = lark.Lark(grammar, parser="lalr", lexer="basic")
        stored = json.dumps(parser.memo_serialize([TerminalDef, Rule])).encode()
        if path:
            _write(path, stored)
    data, memo = json.loads(stored, object_pairs_hook=_restore_integer_keys)
    return lark.Lark._load_from_dict(data, memo, transformer=transformer)


def _restore_integer_keys(pairs: list[tuple[str, Any]]) -> dict[int | str, Any]:
    return {int(key) if key.isdigit() else key: value for key, value in pairs}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _cache_path(key: str) -> Path | None:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"parser-{_checksum(key.encode())[:16]}.json"
    return Path(folder, "nxpu", name) if os.path.isabs(folder) else None


def _read(path: Path) -> bytes | None:
    try:
        checksum, _, stored = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return stored if checksum == _checksum(stored).encode() else None


def _write(path: Path, stored: bytes) -> None:
    """A torn write fails its checksum, and a folder that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(_checksum(stored).encode() + b"\n" + stored)
