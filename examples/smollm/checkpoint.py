"""A Llama-shaped checkpoint from the hub, as a GGUF file that llama.cpp reads too."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors import deserialize

from examples.gpt2.checkpoint import model_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_json(model: str, name: str) -> dict:
    return json.loads(model_file(model, name).read_text(encoding="utf-8"))


def write_gguf(model: str, path: Path, kind: str = "Q4_0") -> None:
    config = read_json(model, "config.json")
    partial = path.with_suffix(".part")
    file = gguf.GGUFWriter(partial, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(file, model, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in sorted(deserialize(model_file(model, "model.safetensors").read_bytes())):
        values = as_floats(tensor)
        name = names.get_name(name, try_suffixes=[".weight"])
        if ".attn_q." in name or ".attn_k." in name:
            # The hub rotates element i of a head with i + 32, and GGUF rotates neighbours.
            values = values.reshape(-1, 2, 32, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        file.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    partial.replace(path)


def as_floats(tensor: dict) -> np.ndarray:
    if tensor["dtype"] == "BF16":
        values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(
            tensor["data"], {"F16": np.float16, "F32": np.float32}[tensor["dtype"]]
        )
    return values.astype(np.float32, copy=False).reshape(tensor["shape"])


def add_tokenizer(file: gguf.GGUFWriter, model: str, config: dict) -> None:
    tokenizer = read_json(model, "tokenizer.json")
    numbers, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(numbers, key=numbers.get))
    file.add_token_types([kinds[number in special] for number in range(len(numbers))])
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    file.add_bos_token_id(config["bos_token_id"])
    file.add_eos_token_id(config["eos_token_id"])
    file.add_add_bos_token(False)
    file.add_chat_template(read_json(model, "tokenizer_config.json")["chat_template"])
