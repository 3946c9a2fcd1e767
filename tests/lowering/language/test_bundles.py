"""Bundles in LiteRT-LM's own runtime."""

import json
import string

import pytest

from grammar.diagnostics import BadInput, Unsupported
from lowering.language.bundle import bundle
from lowering.language.vocabulary import open_vocabulary
from tests.support.decoders import CONTEXT, WORDS, Form

gguf = pytest.importorskip("gguf")
litert_lm = pytest.importorskip("litert_lm")

LETTERS = string.ascii_lowercase
PAIRS = [a + b for a in LETTERS for b in LETTERS][: WORDS - 4 - len(LETTERS)]
TOKENS = ["<unk>", "<s>", "</s>", "<|end|>", *LETTERS, *PAIRS]
TEMPLATE = (
    "{% for m in messages %}{{ m['role'][0] + m['content'] + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ eos_token }}{% endif %}"
)
PROMPT = ["<s>", "u", "z", "ab", "<|end|>", "</s>"]


def write_gguf(path, model="gpt2", pre="gpt-2", template=TEMPLATE, last_type=1):
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model(model)
    file.add_tokenizer_pre(pre)
    file.add_token_list(TOKENS)
    file.add_token_types([2, 3, 3, 3] + [1] * (WORDS - 5) + [last_type])
    file.add_token_scores([-float(number) for number in range(WORDS)])
    file.add_token_merges([" ".join(pair) for pair in PAIRS])
    file.add_bos_token_id(1)
    file.add_eos_token_id(2)
    file.add_add_bos_token(True)
    file.add_add_space_prefix(False)
    file.add_chat_template(template)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.close()
    return path


def write_folder(folder):
    (folder / "tokenizer.json").write_bytes(
        open_vocabulary(write_gguf(folder / "v.gguf")).tokenizer
    )
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-16")
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    return folder


def expected_reply():
    tokens = [TOKENS.index(token) for token in PROMPT]
    while len(tokens) < len(PROMPT) + 12 and (token := Form().logits(tokens)[-1].argmax()) > 3:
        tokens.append(token)
    assert len(tokens) >= len(PROMPT) + 3
    return "".join(TOKENS[token] for token in tokens[len(PROMPT) :])


def reply(data, folder):
    (folder / "m.litertlm").write_bytes(data)
    greedy = litert_lm.SamplerConfig(top_k=1)
    with (
        litert_lm.Engine(str(folder / "m.litertlm"), cache_dir=":nocache") as engine,
        engine.create_conversation(sampler_config=greedy, max_output_tokens=12) as chat,
    ):
        assert engine.eos_token_ids == [[2], [3]]
        return str(chat.send_message("zab"))


@pytest.mark.parametrize("prefill", [None, [4, 16]])
def test_the_reply_is_numpys(tmp_path, prefill):
    result = Form().compile(chat=write_gguf(tmp_path / "v.gguf"), prefill=prefill, verify="none")
    assert reply(result.files["output.litertlm"], tmp_path) == expected_reply()


@pytest.fixture(scope="module")
def model():
    return Form().compile(prefill="any", verify="none").model


@pytest.mark.parametrize(
    "write",
    [
        write_folder,
        lambda folder: write_gguf(folder / "v.gguf", "llama"),
        lambda folder: write_gguf(folder / "v.gguf", template="{{ bos_token }}" + TEMPLATE),
    ],
)
def test_every_source_gives_the_same_prompt(tmp_path, model, write):
    data = bundle(model, open_vocabulary(write(tmp_path)), CONTEXT, only_cpu=True)
    assert reply(data, tmp_path) == expected_reply()


def test_tokens_that_pad_the_list_are_not_the_unknown_one(tmp_path):
    from sentencepiece import SentencePieceProcessor

    vocabulary = open_vocabulary(write_gguf(tmp_path / "v.gguf", "llama", last_type=2))
    processor = SentencePieceProcessor(model_proto=vocabulary.tokenizer)
    assert processor.encode("zab?") == [TOKENS.index(each) for each in ("z", "ab", "<unk>")]


def test_what_holds_no_usable_tokenizer_is_refused(tmp_path):
    with pytest.raises(BadInput, match="holds no tokenizer"):
        open_vocabulary(tmp_path)
    with pytest.raises(Unsupported, match="cannot rebuild"):
        open_vocabulary(write_gguf(tmp_path / "v.gguf", pre="unheard-of"))
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "v.gguf").read_bytes()[:500])
    with pytest.raises(BadInput, match="ends inside its header"):
        open_vocabulary(tmp_path / "cut.gguf")
