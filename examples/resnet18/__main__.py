"""Compiles ResNet-18 from its WGSL kernels, and classifies a photograph with the model."""

import json

import numpy as np
from PIL import Image

from examples.common.command import build, load_weights, option_parser
from examples.common.runners import WebGpuRunner, require_agreement
from examples.gpt2.checkpoint import model_file
from examples.resnet18 import reference
from examples.resnet18.images import network_input
from examples.resnet18.network import MODEL, resnet18

# timm's checkpoint has no class names. This model's configuration lists ImageNet's.
LABELS = "microsoft/resnet-50"


def sample_photo() -> Image.Image:
    from skimage import data

    return Image.fromarray(data.chelsea())


def main() -> None:
    parser = option_parser(__doc__, MODEL, "build/resnet18.tflite")
    parser.add_argument("photo", nargs="?", help="an image file (default: a cat)")
    parser.add_argument("--labels", default=LABELS, help="a model or folder with `id2label`")
    options = parser.parse_args()

    image = network_input(Image.open(options.photo) if options.photo else sample_photo())
    config = json.loads(model_file(options.labels, "config.json").read_text(encoding="utf-8"))
    weights = load_weights(options.model)
    program = resnet18(weights)
    logits = build(program, options.output)(image=image)

    odds = np.exp(logits[0] - logits.max())
    for label in np.argsort(-odds)[:5]:
        print(f"{odds[label] / odds.sum():6.1%}  {config['id2label'][str(label)]}")
    if options.check:
        require_agreement(logits, WebGpuRunner(program)(image=image), "WebGPU")
        require_agreement(logits, reference.logits(weights, image), "NumPy")


if __name__ == "__main__":
    main()
