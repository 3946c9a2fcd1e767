"""Compiles MiniLM from its WGSL kernels, and ranks sentences by their likeness to the first."""

import numpy as np

from examples.common.command import build, load_weights, option_parser
from examples.common.runners import WebGpuRunner, require_agreement
from examples.gpt2.checkpoint import load_tokenizer
from examples.minilm import reference
from examples.minilm.network import HEADS, MODEL, minilm
from examples.minilm.text import network_input

SENTENCES = [
    "How do I make my phone's battery last longer?",
    "The bakery on the corner sells rye bread.",
    "Dimming the screen saves a lot of power on a mobile.",
    "A neural accelerator multiplies matrices with little energy.",
]


def main() -> None:
    parser = option_parser(__doc__, MODEL, "build/minilm.tflite")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    options = parser.parse_args()

    tokenizer, weights = load_tokenizer(options.model), load_weights(options.model)
    inputs = [network_input(tokenizer, sentence) for sentence in options.sentences]
    program = minilm(weights)
    encode = build(program, options.output)
    embeddings = np.stack([encode(**feeds) for feeds in inputs])

    likeness = embeddings @ embeddings[0]
    for index in np.argsort(-likeness):
        print(f"{likeness[index]:6.3f}  {options.sentences[index]}")
    if options.check:
        unpadded = [feeds["tokens"][feeds["mask"] > 0] for feeds in inputs]
        expected = [reference.embedding(weights, tokens, HEADS) for tokens in unpadded]
        require_agreement(embeddings, np.stack(expected), "NumPy")
        # One sentence only: without a GPU, these kernels take most of a minute for each.
        require_agreement(embeddings[0], WebGpuRunner(program)(**inputs[0]), "WebGPU")


if __name__ == "__main__":
    main()
