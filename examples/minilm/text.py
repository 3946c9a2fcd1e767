"""Sentences as the network's input."""

import numpy as np
from tokenizers import Tokenizer

from examples.common.program import Arrays
from examples.minilm.network import LENGTH


def network_input(tokenizer: Tokenizer, sentence: str) -> Arrays:
    """`tokens` and `mask`, cut or padded to the network's length."""
    encoding = tokenizer.encode(sentence)
    ids = encoding.ids[: min(sum(encoding.attention_mask), LENGTH)]
    tokens = np.pad(np.int32(ids), (0, LENGTH - len(ids)))
    return {"tokens": tokens, "mask": np.float32(np.arange(LENGTH) < len(ids))}
