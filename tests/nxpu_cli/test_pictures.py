import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.compiler.request import request_from
from lowering.graph.ir import Tensor
from lowering.quantize.observing.pictures import with_pictures

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
KERNEL = """
@group(0) @binding(0) var<storage, read> src: array<f32>;
@group(0) @binding(1) var<storage, read_write> dst: array<f32>;
@compute @workgroup_size(48) fn main(@builtin(global_invocation_id) id: vec3u) {
    dst[id.x] = abs(src[id.x]);
}
"""


def samples(folder, shape, dtype="float32", **flags):
    settings = request_from({"precision": "int8", "calibration": folder, **flags}).options.precision
    (found,) = with_pictures({}, settings.pictures, {"x": Tensor(shape, dtype)}).values()
    return [np.asarray(each) for each in found]


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ((1, 6, 8, 3), {}, PIXELS),
        ((3, 6, 8), {}, PIXELS.transpose(2, 0, 1)),
        ((6, 8, 3), {"picture_layout": "bgr-last"}, PIXELS[..., ::-1]),
        ((6, 6, 3), {}, PIXELS[:, 1:7]),
        ((6, 8, 4), {}, np.dstack([PIXELS, np.full((6, 8), 255)])),
        (
            (144,),
            {"picture_size": (8, 6), "picture_layout": "rgb-first"},
            PIXELS.transpose(2, 0, 1),
        ),
        ((6, 8), {}, PIXELS @ [0.299, 0.587, 0.114]),
        ((6, 8, 3), {"picture_mean": (1, 2, 3), "picture_std": 0.5}, (PIXELS - [1.0, 2, 3]) * 2),
    ],
)
def test_a_picture_becomes_the_input(tmp_path, shape, flags, expected):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (found,) = samples(tmp_path, shape, picture_scale=1, **flags)
    np.testing.assert_allclose(found, expected.reshape(shape), atol=0.51)


def test_pictures_as_cameras_and_computers_leave_them(tmp_path):
    (tmp_path / "cats").mkdir()
    grey, turned = PIXELS[..., 0], Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "cats" / "TURNED.PNG", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("P").save(tmp_path / "palette.gif")
    for name in ("._deep.png", "Thumbs.db"):
        (tmp_path / name).write_text("not a picture")
    np.testing.assert_array_equal(samples(tmp_path, (6, 8), "uint8"), [grey] * 3)


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ((6, 8, 3), {"picture_scale": None}, "need --picture-scale"),
        ((144,), {}, "does not tell the size"),
        ((144,), {"picture_size": (8, 6)}, "where a picture's channels go"),
        ((6, 8, 3), {"picture_size": (6, 8)}, "6x8, with 1, 3 or 4 channels, do not fit"),
        ((6, 8, 3), {"picture_layout": "rgb-first"}, "does not fit"),
        ((6, 8, 3), {"picture_mean": (1, 2)}, "has 2 numbers"),
        ((6, 8, 3), {"picture_std": 0}, "only the mean may be 0"),
        ((6, 8, 3), {}, "cannot read the picture .*a.png"),
    ],
)
def test_what_cannot_be_known_or_read_is_named(tmp_path, shape, flags, message):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:80])
    with pytest.raises(BadInput, match=message):
        samples(tmp_path, shape, **{"picture_scale": 1} | flags)


def test_the_command_calibrates_on_a_folder(work):
    (work.folder / "photos").mkdir()
    for number in range(3):
        Image.fromarray(np.roll(PIXELS, number, 0)).save(work.folder / f"photos/{number}.png")
    flags = "--dispatch 3 --shape src=6,8,3 --precision int8 --calibration photos --depfile d"
    work.compile(
        KERNEL, f"{flags} --picture-scale 2/255 --picture-mean 1 --calibration-method minmax"
    )
    assert work.model().inputs["src"]["quantization"][0] == pytest.approx(2 / 255, rel=0.03)
    assert b"photos/2.png" in work.read("d")
