"""Decodes with the compiled model. Its inputs are named as the WebGPU program's buffers are."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


class TfliteDecoder:
    def __init__(self, path: Path, threads: int = 1):
        interpreter = Interpreter(model_path=str(path), num_threads=threads)
        self.run = interpreter.get_signature_runner()
        ports = self.run.get_input_details().items()
        self.inputs = {name: np.zeros(port["shape"], port["dtype"]) for name, port in ports}

    def __call__(self, token: int, position: int) -> np.ndarray:
        self.inputs["token"].fill(token)
        self.inputs["position"].fill(position)
        outputs = self.run(**self.inputs)
        logits = outputs.pop("logits")
        self.inputs.update(outputs)  # the caches come back under the names they went in by
        return logits.reshape(-1)
