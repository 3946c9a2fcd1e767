"""Downloads SmolLM2, compiles its WebGPU kernels, and answers a prompt through LiteRT-LM."""

from itertools import islice, takewhile
from pathlib import Path

import litert_lm

from examples.common.command import option_parser
from examples.smollm.by_hand import Decoder
from examples.smollm.checkpoint import MODEL, write_gguf
from examples.smollm.network import Network

CONTEXT = 2048


def build(model: str, kind: str, folder: Path) -> Path:
    """The bundle. The GGUF file and the `.tflite` lie beside it, and are made only once."""
    folder = folder / f"{Path(model).name}-{kind}"
    weights, bundle = folder / "weights.gguf", folder / "output.litertlm"
    if not weights.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_gguf(model, weights, kind)
    if not bundle.exists():
        print(f"compiling {weights}", flush=True)
        Network(weights, CONTEXT).compile(precision="int8-weights", chat=weights).write(folder)
        print(f"wrote {bundle}: {bundle.stat().st_size / 1e6:.1f} MB", flush=True)
    return bundle


def main() -> None:
    parser = option_parser(__doc__, MODEL, "build/smollm", check="the .tflite driven by hand")
    parser.add_argument("prompt", nargs="?", default="What is a compiler?")
    parser.add_argument("--type", choices=["Q4_0", "Q8_0"], default="Q4_0")
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply")
    options = parser.parse_args()

    bundle = build(options.model, options.type, options.output)
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    greedy = litert_lm.SamplerConfig(top_k=1)
    with litert_lm.Engine(str(bundle)) as engine:
        with engine.create_conversation(
            sampler_config=greedy, max_output_tokens=options.tokens
        ) as chat:
            prompt = engine.tokenize(chat.render_message_to_string(options.prompt))
            print(reply := str(chat.send_message(options.prompt)))
        if options.check:
            tokens = islice(Decoder(bundle.with_suffix(".tflite")).greedy(prompt), options.tokens)
            tokens = list(takewhile(lambda token: [token] not in engine.eos_token_ids, tokens))
            if (expected := engine.detokenize(tokens)) != reply:
                raise SystemExit(f"driven by hand, the .tflite says {expected!r}")
            print(f"driven by hand, the .tflite gives the same {len(tokens)} tokens")


if __name__ == "__main__":
    main()
