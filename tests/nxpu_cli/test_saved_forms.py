"""Files as editors and shells save them give the model that clean ones give."""

import numpy as np
import pytest

from tests.support.command import assert_close, floats
from tests.support.kernels import MATMUL

A, B = floats(3, 5), floats(5, 4)
FILES = {
    "k.wgsl": f"// 行列の積\n{MATMUL.replace('sum', 'größe')}",
    "net.toml": 'weights = "w"\n[[step]]\n  kernel = "k.wgsl"  # né\n  params = { m = 3 }\n',
    "p.json": '{\n  "n": "0x4",\n  "k": "5u"\n}\n',
    "npu.toml": 'format = 1\nname = "npu"\nextends = "nnapi"\n',
}


def compiled(work, folder, save, weight):
    for name, text in FILES.items():
        work.write(f"{folder}/{name}", save(text))
    (work.folder / folder / "w").mkdir()
    np.save(work.folder / folder / "w/b.npy", weight)
    flags = ["--params", f"{folder}/p.json", "--device", f"{folder}/npu.toml", "-o", folder]
    work.nxpu(["compile", f"{folder}/net.toml", *flags, "--verify", "none"])
    return work.read(f"{folder}/output.tflite")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_kind_of_file(work, encoding):
    def on_windows(text):
        return text.replace("  ", "\t").replace("\n", "\r\n").encode(encoding)

    saved = compiled(work, "My Modèles", on_windows, np.asfortranarray(B, np.float64))
    assert saved == compiled(work, "clean", str.encode, B)
    assert_close(work.model("clean/output.tflite")(a=A)["c"], A @ B)
