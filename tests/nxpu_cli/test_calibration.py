import tracemalloc

import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.compiler.calibration import open_samples
from tests.support.networks import one
from tests.support.quantized import normal

VALUES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


def save_in_folder(path, x):
    path.mkdir()
    np.save(path / "x.npy", x)
    (path / "notes.txt").write_text("not an array")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_in_folder])
@pytest.mark.parametrize(
    "array", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f8"), VALUES[:, 0, 0]]
)
def test_every_layout_reads_back_as_often_as_asked(tmp_path, save, array):
    save(tmp_path / "samples.npz", x=array)
    (samples,) = open_samples(tmp_path / "samples.npz").values()
    assert samples.shape == array.shape
    for _ in range(2):
        np.testing.assert_array_equal(list(samples), array)


def cut_short(path):
    np.save(path, VALUES)
    path.write_bytes(path.read_bytes()[:-5])


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("missing.npz", lambda path: None, "missing.npz"),
        ("text.npz", lambda path: path.write_text("1, 2, 3"), "not an .npz file"),
        ("text.npy", lambda path: path.write_text("1, 2, 3, 4, 5"), "damaged"),
        ("short.npy", cut_short, "ends before its data does"),
        ("objects.npz", lambda path: np.savez(path, x=np.array([{}])), "object values"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, make, message):
    make(tmp_path / name)
    with pytest.raises(BadInput, match=message):
        [list(samples) for samples in open_samples(tmp_path / name).values()]


@pytest.mark.parametrize("method", ["auto", "percentile"])
def test_peak_memory_does_not_grow_with_the_number_of_samples(tmp_path, method):
    net = one("ABS", draw=normal(100, 200))

    def peak(count):
        np.savez(tmp_path / "samples.npz", **net.samples(count))
        tracemalloc.start()
        try:
            net.quantized(
                calibration=open_samples(tmp_path / "samples.npz"), count=1, method=method
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(20)
    assert peak(100) < 1.2 * few
