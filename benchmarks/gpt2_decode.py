"""The time for one token: the recorded GPT-2 against the same decoder converted by TensorFlow.

python benchmarks/gpt2_decode.py [FOLDER]

FOLDER (default build/gpt2) holds both models; one that is missing is built. They run in the same
interpreter on one thread, through the same Python loop, and must give the same tokens.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "gpt2"))

from checkpoint import CONTEXT, MODEL, generate, load_checkpoint, load_tokenizer  # noqa: E402
from run import build  # noqa: E402
from tflite_gpt2 import TfliteDecoder  # noqa: E402

PROMPT, TOKENS, ROUNDS = "In 1969, the first astronauts to land on the Moon", 32, 7


def convert(path):
    """The decoder as one would write it for TFLite: static caches, updated in place, and a mask."""
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

    checkpoint = load_checkpoint(MODEL)
    weights = {name: tf.constant(array) for name, array in checkpoint.weights.items()}
    heads, channels = checkpoint.heads, checkpoint.width // checkpoint.heads

    def norm(name, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        scaled = (x - mean) * tf.math.rsqrt(variance + checkpoint.epsilon)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name, x):
        return tf.matmul(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def decode(token, position, **caches):
        x = tf.gather(weights["wte.weight"], token)
        x += tf.gather(weights["wpe.weight"][:CONTEXT], position)
        mask = tf.where(tf.range(CONTEXT) <= position, 0.0, -1e30)
        start = tf.pad(position, [[1, 1]])
        for layer in range(checkpoint.layers):
            name = f"h.{layer}"
            qkv = dense(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
            q, k, v = tf.split(tf.reshape(qkv, [3 * heads, 1, channels]), 3)
            for key, new in ((f"keys{layer}", k), (f"values{layer}", v)):
                caches[key] = dynamic_update_slice(caches[key], new, start)
            scores = tf.matmul(q, caches[f"keys{layer}"], transpose_b=True) * channels**-0.5
            mixed = tf.matmul(tf.nn.softmax(scores + mask), caches[f"values{layer}"])
            x += dense(f"{name}.attn.c_proj", tf.reshape(mixed, [1, -1]))
            wide = dense(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x))
            x += dense(f"{name}.mlp.c_proj", tf.nn.gelu(wide, approximate=True))
        logits = tf.matmul(norm("ln_f", x), weights["wte.weight"], transpose_b=True)
        return {"logits": logits, **caches}

    inputs = {name: tf.TensorSpec([1], tf.int32, name) for name in ("token", "position")}
    for name in (f"{kind}{n}" for n in range(checkpoint.layers) for kind in ("keys", "values")):
        inputs[name] = tf.TensorSpec([heads, CONTEXT, channels], tf.float32, name)
    function = tf.function(decode).get_concrete_function(**inputs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    path.write_bytes(converter.convert())


class SideBySide:
    """Gives each token to every decoder, taking turns to go first, and notes their CPU time."""

    def __init__(self, decoders):
        self.decoders = decoders
        self.seconds = {name: [] for name in decoders}

    def __call__(self, token, position):
        choices = set()
        for name in sorted(self.decoders, reverse=bool(position % 2)):
            start = time.process_time()
            logits = self.decoders[name](token, position)
            self.seconds[name].append(time.process_time() - start)
            choices.add(int(logits.argmax()))
        if len(choices) > 1:
            raise SystemExit("the models give different tokens")
        return logits


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/gpt2")
    paths = {"nxpu": folder / "gpt2.tflite", "TensorFlow": folder / "tensorflow.tflite"}
    if not paths["nxpu"].exists():
        build(folder, MODEL)
    if not paths["TensorFlow"].exists():
        convert(paths["TensorFlow"])
    prompt = load_tokenizer(MODEL).encode(PROMPT).ids
    race = SideBySide({name: TfliteDecoder(path) for name, path in paths.items()})
    for _ in range(ROUNDS):
        generate(race, prompt, TOKENS)
    seconds = race.seconds
    for name, path in paths.items():
        best, median = 1e3 * min(seconds[name]), 1e3 * statistics.median(seconds[name])
        size = path.stat().st_size / 1e6
        print(f"{name:10} median {median:.1f} ms a token, best {best:.1f} ms, {size:.0f} MB")
    ratios = [ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"nxpu / TensorFlow, token by token: {middle:.3f} (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
