"""Puts FOLDER/float.tflite through Google's ai-edge-quantizer, with its own recipe for a precision.

    python benchmarks/quantizer_peer.py FOLDER PRECISION MODEL

It pins its own LiteRT, so it runs in an environment of its own and imports nothing of nxpu.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

RECIPES = {
    "int8": recipe.static_wi8_ai8,
    "int16x8": recipe.static_wi8_ai16,
    "int4-weights": recipe.dynamic_wi4b32_afp32,
}


def main(folder: str, precision: str, model: str) -> None:
    source, calibration = str(Path(folder, "float.tflite")), None
    tool = quantizer.Quantizer(source, RECIPES[precision]())
    if tool.need_calibration:
        arrays = dict(np.load(Path(folder, "calibration.npz")))
        samples = [
            dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)
        ]
        (signature,) = Interpreter(source).get_signature_list()
        calibration = tool.calibrate({signature: samples}, num_threads=1)
    tool.quantize(calibration).export_model(model, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
