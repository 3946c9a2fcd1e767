"""Packs a model and its vocabulary into a `.litertlm` file, with LiteRT-LM's own builder."""

from __future__ import annotations

import io
import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grammar.diagnostics import BadInput
from lowering.language.vocabulary import Vocabulary

# LiteRT-LM gives a message's content as a list of parts, where a hub's template expects its text.
AS_TEXT = (
    "{% set as_text = namespace(messages=[]) %}{% for each in messages %}"
    "{% if each.content is sequence and each.content is not string %}"
    "{% set each = dict(each, content=each.content | map(attribute='text') | join('')) %}"
    "{% endif %}{% set as_text.messages = as_text.messages + [each] %}"
    "{% endfor %}{% set messages = as_text.messages %}"
)


def require_builder() -> None:
    for package in "litert_lm_builder", "sentencepiece":
        if not find_spec(package):
            raise BadInput(f"--chat needs {package}", help="install nxpu with its `chat` extra")


def bundle(model: bytes, vocabulary: Vocabulary, context: int, *, only_cpu: bool) -> bytes:
    import litert_lm_builder

    with tempfile.TemporaryDirectory() as folder:

        def stored(name: str, data: bytes) -> str:
            Path(folder, name).write_bytes(data)
            return str(Path(folder, name))

        builder = litert_lm_builder.LitertLmFileBuilder()
        builder.add_llm_metadata(stored("metadata.pb", _metadata(vocabulary, context)))
        if vocabulary.is_json:
            builder.add_hf_tokenizer(stored("tokenizer.json", vocabulary.tokenizer))
        else:
            builder.add_sentencepiece_tokenizer(stored("tokenizer.model", vocabulary.tokenizer))
        builder.add_tflite_model(
            stored("model.tflite", model),
            litert_lm_builder.TfLiteModelType.PREFILL_DECODE,
            backend_constraint="cpu" if only_cpu else None,
        )
        builder.build(stream := io.BytesIO())
    return stream.getvalue()


def _metadata(vocabulary: Vocabulary, context: int) -> bytes:
    from litert_lm_builder.runtime.proto import llm_metadata_pb2

    schema: Any = llm_metadata_pb2
    metadata = schema.LlmMetadata(max_num_tokens=context)
    metadata.llm_model_type.generic_model.SetInParent()
    for token in vocabulary.stops:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    # A template that spells the start token out would otherwise begin with two.
    if vocabulary.start is not None and "bos_token" not in vocabulary.template:
        metadata.start_token.token_ids.ids.append(vocabulary.start)
    metadata.jinja_prompt_template = template_of(vocabulary)
    return metadata.SerializeToString()


def template_of(vocabulary: Vocabulary) -> str:
    """With the special tokens that it names defined. Without one, messages are plain text."""
    template = vocabulary.template or "{% for m in messages %}{{ m['content'] }}{% endfor %}"
    named = [(name, text) for name, text in vocabulary.spellings.items() if name in template]
    defined = (
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in named
    )
    return "".join([*defined, AS_TEXT, template])
