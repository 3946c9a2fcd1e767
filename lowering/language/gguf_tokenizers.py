"""A GGUF file's lists of tokens, as one of the two tokenizer files that LiteRT-LM reads.

GGUF names the rule that cuts text into words, and does not hold it. Only known ones are rebuilt.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 2, 3, 4, 5  # types of token, as in SentencePiece


def _words(digits: str) -> dict[str, Any]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _as_bytes(cuts_words: bool) -> dict[str, Any]:
    fixed = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {**fixed, "use_regex": cuts_words}


_DIGIT_BY_DIGIT = [{"type": "Digits", "individual_digits": True}, _as_bytes(True)]
PRE_TOKENIZERS = {
    "gpt-2": [_as_bytes(True)],
    "smollm": _DIGIT_BY_DIGIT,
    "starcoder": _DIGIT_BY_DIGIT,
    "refact": _DIGIT_BY_DIGIT,
    "llama-bpe": [_words(r"\p{N}{1,3}"), _as_bytes(False)],
    "qwen2": [_words(r"\p{N}"), _as_bytes(False)],
}


def tokenizer_of(found: Mapping[str, Any]) -> bytes | None:
    """`found` has the file's keys under `tokenizer.ggml`."""
    if found["model"] == "llama":
        return _sentencepiece(found)
    is_known = found["model"] == "gpt2" and found.get("pre") in PRE_TOKENIZERS
    return json.dumps(_byte_pairs(found)).encode() if is_known else None


def _byte_pairs(found: Mapping[str, Any]) -> dict[str, Any]:
    tokens = found["tokens"]
    as_written = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": tokens[number], "special": kind == CONTROL, **as_written}
        for number, kind in enumerate(found.get("token_type", ()))
        if kind in (CONTROL, USER_DEFINED)
    ]
    model = {
        "type": "BPE",
        "vocab": {token: number for number, token in enumerate(tokens)},
        "merges": found["merges"],
        "ignore_merges": found["pre"] == "llama-bpe",
    }
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[found["pre"]]},
        "decoder": _as_bytes(True),
        "model": model,
    }


def _sentencepiece(found: Mapping[str, Any]) -> bytes:
    from sentencepiece import sentencepiece_model_pb2

    schema: Any = sentencepiece_model_pb2
    model = schema.ModelProto()
    # SentencePiece never finds a control token in text, and a chat template spells them out.
    retyped = {CONTROL: USER_DEFINED}
    for token, score, kind in zip(
        found["tokens"], found["scores"], found["token_type"], strict=True
    ):
        model.pieces.add(piece=token, score=score, type=retyped.get(kind, kind))
        if kind == UNKNOWN:  # it allows only one, and Phi-3 pads its list with more
            retyped[UNKNOWN] = UNUSED
    model.trainer_spec.model_type = schema.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = schema.ModelProto.SentencePiece.BYTE in found["token_type"]
    model.normalizer_spec.add_dummy_prefix = found.get("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = False
    return model.SerializeToString()
