"""The example's kernels on a small random checkpoint, driven by hand, against NumPy."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")

from examples.smollm.by_hand import Decoder  # noqa: E402
from examples.smollm.network import Network  # noqa: E402
from lowering.emit import read  # noqa: E402

WIDTH, WORDS, TOKENS = 128, 40, [3, 17, 39, 0, 8]
ROWS = {"attn_q": WIDTH, "attn_k": 64, "attn_v": 64, "attn_output": WIDTH}
ROWS |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), WIDTH)


def write_checkpoint(path, kind):
    random, file, weights = np.random.default_rng(0), gguf.GGUFWriter(path, "llama"), {}
    file.add_block_count(1)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(WIDTH)
    file.add_head_count(2)
    file.add_head_count_kv(1)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_rope_freq_base(100.0)
    for name, rows in {"token_embd": WORDS, **{f"blk.0.{k}": n for k, n in ROWS.items()}}.items():
        blocks = gguf.quantize(random.normal(0, 0.1, (rows, WIDTH)).astype("f4"), kind)
        file.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        weights[name.removeprefix("blk.0.")] = gguf.dequantize(blocks, kind).astype(float)
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        file.add_tensor(f"{name}.weight", np.full(WIDTH, 0.9, "f4"))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return weights


def last_logits(w):
    def norm(x):
        return 0.9 * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5)

    x = w["token_embd"][TOKENS]
    q, k, v = (norm(x) @ w[f"attn_{part}"].T for part in "qkv")
    turns = np.exp(1j * np.outer(range(len(TOKENS)), 100.0 ** (-np.arange(32) / 32)))
    query = (q[-1].view(complex).reshape(2, 32) * turns[-1]).view(float)
    shares = np.exp(query @ (k.view(complex) * turns).view(float).T / 8)
    x = x[-1] + w["attn_output"] @ (shares / shares.sum(1, keepdims=True) @ v).ravel()
    gate, up = w["ffn_gate"] @ norm(x), w["ffn_up"] @ norm(x)
    return w["token_embd"] @ norm(x + w["ffn_down"] @ (gate / (1 + np.exp(-gate)) * up))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_prompt_gives_numpys_logits(tmp_path, kind):
    weights = write_checkpoint(tmp_path / "w.gguf", gguf.GGMLQuantizationType[kind])
    Network(tmp_path / "w.gguf", 32).compile(prefill="any", verify="none").write(tmp_path)
    graphs = read((tmp_path / "output.tflite").read_bytes()).signatures.values()
    assert not any(op.kind == "RIGHT_SHIFT" for graph in graphs for op in graph.ops)  # no unpacking
    decoder = Decoder(tmp_path / "output.tflite")
    decoder.run("prefill", TOKENS[:3])
    decoder.run("decode", TOKENS[3:4])
    found = decoder.run("decode", TOKENS[4:]).ravel()
    np.testing.assert_allclose(found, last_logits(weights), atol=1e-4)
