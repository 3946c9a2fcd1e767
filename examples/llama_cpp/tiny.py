"""Writes a Llama with SmolLM2-135M's widths, few layers and words, and random Q4_0 weights."""

import itertools
import string
from pathlib import Path

import gguf
import numpy as np

WIDTH, HEADS, KV_HEADS, DEPTH, HIDDEN, WORDS, CONTEXT = 576, 9, 3, 64, 1536, 1024, 256
START, END, FIRST_BYTE = 1, 2, 3
Q4_0 = gguf.GGMLQuantizationType.Q4_0


def add_tokenizer(file: gguf.GGUFWriter) -> None:
    """llama.cpp wants the bytes and three marks. The other words are runs of letters."""
    kinds = gguf.TokenType
    marks = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    words = marks | {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    runs = (itertools.product(string.ascii_lowercase, repeat=n) for n in (1, 2, 3))
    for letters in itertools.islice(itertools.chain(*runs), WORDS - len(words)):
        words["".join(letters)] = kinds.NORMAL
    file.add_tokenizer_model("llama")
    file.add_token_list(list(words))
    file.add_token_types(list(words.values()))
    file.add_token_scores([0.0] * WORDS)
    file.add_bos_token_id(START)
    file.add_eos_token_id(END)
    file.add_add_space_prefix(False)


def write(path: Path, layers: int) -> None:
    random = np.random.default_rng(0)
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(layers)
    file.add_context_length(CONTEXT)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(HIDDEN)
    file.add_head_count(HEADS)
    file.add_head_count_kv(KV_HEADS)
    file.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(file)

    def matrix(name: str, rows: int, width: int, gain: float = 1) -> None:
        values = random.normal(0, gain * width**-0.5, (rows, width)).astype("f4")
        if name == "output":
            values[: FIRST_BYTE + 256] = 0  # so that a reply is letters, and never ends
        file.add_tensor(f"{name}.weight", gguf.quantize(values, Q4_0), raw_dtype=Q4_0)

    def norm(name: str) -> None:
        file.add_tensor(f"{name}.weight", random.normal(1, 0.1, WIDTH).astype("f4"))

    matrix("token_embd", WORDS, WIDTH, gain=WIDTH**0.5)
    for n in range(layers):
        norm(f"blk.{n}.attn_norm")
        # Sharp attention, so that a wrong position or cache row changes the reply.
        matrix(f"blk.{n}.attn_q", HEADS * DEPTH, WIDTH, gain=2)
        matrix(f"blk.{n}.attn_k", KV_HEADS * DEPTH, WIDTH)
        matrix(f"blk.{n}.attn_v", KV_HEADS * DEPTH, WIDTH)
        matrix(f"blk.{n}.attn_output", WIDTH, HEADS * DEPTH)
        norm(f"blk.{n}.ffn_norm")
        matrix(f"blk.{n}.ffn_gate", HIDDEN, WIDTH)
        matrix(f"blk.{n}.ffn_up", HIDDEN, WIDTH)
        matrix(f"blk.{n}.ffn_down", WIDTH, HIDDEN)
    norm("output_norm")
    matrix("output", WORDS, WIDTH)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
