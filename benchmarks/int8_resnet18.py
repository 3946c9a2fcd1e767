"""ResNet-18 in full int8: nxpu's model against TensorFlow's, calibrated on the same photographs.

python -m benchmarks.int8_resnet18 [NXPU FLAG...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from skimage import data

from benchmarks import programs
from benchmarks.commands import save, with_nxpu, with_tensorflow
from benchmarks.inference import race
from benchmarks.measuring import Comparison, run
from examples.common.runners import TfliteRunner
from examples.resnet18.images import network_input
from lowering.runtimes.vela import run_vela

CALIBRATION = (data.astronaut, data.coffee, data.rocket, data.hubble_deep_field, data.camera)
HELD_OUT = (data.chelsea, data.immunohistochemistry, data.coins, data.brick, data.retina)
NPUS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
MODELS = ("nxpu", "tensorflow")


def crops(photos, count: int, seed: int) -> np.ndarray:
    """`count` random squares of each photograph."""
    random, samples = np.random.default_rng(seed), []
    for pixels in (photo() for photo in photos for _ in range(count)):
        side = random.integers(224, min(pixels.shape[:2]))
        top, left = (random.integers(extent - side + 1) for extent in pixels.shape[:2])
        samples.append(network_input(Image.fromarray(pixels[top : top + side, left : left + side])))
    return np.stack(samples)


class IntegerModel:
    def __init__(self, model: bytes):
        self.run = Interpreter(model_content=model).get_signature_runner()

    def feeds(self, image: np.ndarray) -> dict[str, np.ndarray]:
        scale, zero = self.run.get_input_details()["image"]["quantization"]
        return {"image": (np.rint(image / scale) + zero).clip(-128, 127).astype(np.int8)}

    def __call__(self, image: np.ndarray) -> np.ndarray:
        ((name, logits),) = self.run(**self.feeds(image)).items()
        scale, zero = self.run.get_output_details()[name]["quantization"]
        return (logits.astype(np.float64) - zero) * scale


def report_accuracy(title: str, exact: TfliteRunner, models: dict, images: np.ndarray) -> None:
    expected = np.concatenate([exact(image=image) for image in images])
    for name, model in models.items():
        actual = np.concatenate([model(image) for image in images])
        decibels = 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))
        same = np.sum(actual.argmax(1) == expected.argmax(1))
        print(f"{title}, {name}: {decibels:.2f} dB, the same class for {same} of {len(images)}")


def main() -> None:
    program = programs.resnet18()
    exact = TfliteRunner(program.compile(verify="load").model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = save(program, Path(scratch, "resnet18"))
        samples = folder / "calibration.npz"
        np.savez(samples, image=crops(CALIBRATION, 8, seed=0))
        run(with_nxpu(folder, "--precision", "int8", "--calibration", samples, *sys.argv[1:]))
        run(with_tensorflow(folder))
        files = {name: (folder / f"{name}.tflite").read_bytes() for name in MODELS}
        models = {name: IntegerModel(file) for name, file in files.items()}

        report_accuracy("other crops", exact, models, crops(CALIBRATION, 12, seed=1))
        report_accuracy("other photographs", exact, models, images := crops(HELD_OUT, 12, seed=2))
        feeds = {name: model.feeds(images[0]) for name, model in models.items()}
        print("inference", race(folder, feeds).describe("ms", 1e3))
    print("size", Comparison(*([len(file)] for file in files.values())).describe("MB", 1e-6))
    for npu in NPUS:
        ours, theirs = (run_vela(file, npu) for file in files.values())
        cycles = Comparison([ours.cycles], [theirs.cycles]).describe("million cycles", 1e-6)
        print(f"{npu}: {cycles}; CPU operators {ours.cpu_operators} / {theirs.cpu_operators}")
        for name, result in zip(MODELS, (ours, theirs), strict=True):
            if result.retry_flags:
                print(f"  for {name}'s model, Vela needed", *result.retry_flags)


if __name__ == "__main__":
    main()
