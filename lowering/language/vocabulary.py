"""The tokenizer, the chat template and the special tokens, from a GGUF file or a hub folder."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grammar.diagnostics import BadInput, Unsupported
from grammar.frozen import frozen
from grammar.text import decode
from lowering.language.gguf_tokenizers import tokenizer_of
from lowering.launch.files import gguf
from lowering.launch.files.reading import parse_json, read_bytes, unreadable

MOST_BYTES = 1 << 28


@frozen
class Vocabulary:
    """`tokenizer` is a `tokenizer.json`, or else a SentencePiece model, of `size` tokens.

    `start` goes before a text, and any of `stops` ends a reply. `template` is in Jinja, and may
    name the `spellings` of special tokens, such as `eos_token`.
    """

    origin: Path
    tokenizer: bytes
    is_json: bool
    size: int
    start: int | None
    stops: tuple[int, ...]
    template: str
    spellings: Mapping[str, str]


def open_vocabulary(path: Path) -> Vocabulary:
    try:
        found = _from_folder(path) if path.is_dir() else _from_gguf(path)
    except (OSError, ValueError, RecursionError) as error:
        advice = "--chat takes a GGUF file, or a folder with tokenizer.json or tokenizer.model"
        reason = error if isinstance(error, OSError | ValueError) else ValueError("too deep")
        raise BadInput(str(unreadable(path, reason)), help=advice) from None
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        what = f"has no {error}" if isinstance(error, KeyError) else "has a value of the wrong kind"
        raise BadInput(f"the tokenizer in {path} {what}") from None
    if not found.stops:
        raise BadInput(f"{path} names no token that ends a reply")
    for token in (*found.stops, found.start or 0):
        if not isinstance(token, int) or not 0 <= token < found.size:
            raise BadInput(f"{path} names the special token {token!r}, of {found.size} tokens")
    return found


def _from_gguf(path: Path) -> Vocabulary:
    prefix = "tokenizer.ggml."
    everything = gguf.metadata(np.memmap(path, np.uint8, "r").data)
    found = {key.removeprefix(prefix): v for key, v in everything.items() if key.startswith(prefix)}
    if not (tokens := found.get("tokens")):
        raise ValueError("it holds no tokenizer")
    if not (tokenizer := tokenizer_of(found)):
        kind = f"{found['model']}, {found.get('pre', 'default')}"
        advice = "give --chat the model's folder from the hub"
        raise Unsupported(f"nxpu cannot rebuild the tokenizer in {path} ({kind})", help=advice)
    if not (is_json := found["model"] != "llama"):
        _pieces(tokenizer)  # or LiteRT-LM would be the first to refuse it
    special = {name: found.get(f"{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
    adds_start = found.get("add_bos_token", not is_json or found.get("pre") == "llama-bpe")
    stops = [n for name, n in special.items() if name != "bos" and n is not None]
    spellings = {f"{name}_token": tokens[n] for name, n in special.items() if n is not None}
    template = str(everything.get("tokenizer.chat_template", ""))
    stops += _ends_of_turn(template, dict(zip(tokens, range(len(tokens)), strict=True)))
    start = special["bos"] if adds_start else None
    stopping = tuple(dict.fromkeys(stops))
    return Vocabulary(path, tokenizer, is_json, len(tokens), start, stopping, template, spellings)


def _from_folder(folder: Path) -> Vocabulary:
    def text(name: str) -> str:
        path = folder / name
        return decode(read_bytes(path, MOST_BYTES), str(path)) if path.exists() else ""

    def table(name: str) -> dict[str, Any]:
        return parse_json(text(name) or "{}", str(folder / name))

    config, described = table("tokenizer_config.json"), table("tokenizer.json")
    if described:
        tokenizer, known = json.dumps(described).encode(), described["model"]["vocab"]
        numbers = dict(known) if isinstance(known, dict) else _numbered([t for t, _ in known])
        numbers |= {each["content"]: each["id"] for each in described.get("added_tokens") or ()}
    elif (folder / "tokenizer.model").exists():
        tokenizer = read_bytes(folder / "tokenizer.model", MOST_BYTES)
        numbers = _numbered(_pieces(tokenizer))
    else:
        raise ValueError("it holds no tokenizer")
    named = {key: config[key] for key in ("bos_token", "eos_token") if config.get(key)}
    spellings = {key: v if isinstance(v, str) else v["content"] for key, v in named.items()}
    template = text("chat_template.jinja") or config.get("chat_template") or ""
    if not isinstance(template, str):
        template = {each["name"]: each["template"] for each in template}["default"]
    stops = [numbers[spellings["eos_token"]]] if "eos_token" in spellings else []
    for name in "generation_config.json", "config.json":
        ends = table(name).get("eos_token_id")
        stops += ends if isinstance(ends, list) else [ends] * (ends is not None)
    stopping = tuple(dict.fromkeys([*stops, *_ends_of_turn(template, numbers)]))
    start = numbers.get(spellings.get("bos_token"))
    inserted = json.dumps(spellings.get("bos_token")) in json.dumps(described.get("post_processor"))
    start = start if config.get("add_bos_token", inserted or not described) else None
    size = max(numbers.values()) + 1
    return Vocabulary(
        folder, tokenizer, bool(described), size, start, stopping, template, spellings
    )


def _numbered(tokens: Sequence[str]) -> dict[Any, int]:
    return {token: number for number, token in enumerate(tokens)}


def _pieces(model: bytes) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    try:
        processor = SentencePieceProcessor(model_proto=model)
    except RuntimeError as error:
        raise ValueError(f"its tokenizer is not a SentencePiece model: {error}") from None
    return processor.id_to_piece(list(range(processor.get_piece_size())))


def _ends_of_turn(template: str, numbers: Mapping[str, int]) -> list[int]:
    """Many files name only the end of a text, though their template ends a turn another way."""
    usual = "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"
    return [numbers[token] for token in usual if token in template and token in numbers]
