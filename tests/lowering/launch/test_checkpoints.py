import json

import numpy as np
import pytest

from grammar.diagnostics import BadInput
from lowering.launch.files.arrays import open_arrays

save_file = pytest.importorskip("safetensors.numpy").save_file

ARRAYS = {"a.weight": np.arange(6.0).reshape(2, 3), "b": np.float32([7, 8])}
HOMES = {"a.weight": "model-1.safetensors", "b": "model-2.safetensors"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def checkpoint(tmp_path):
    for name, file in HOMES.items():
        save_file({name: ARRAYS[name]}, tmp_path / file)
    return tmp_path


@pytest.mark.parametrize(("has_index", "given"), [(True, "."), (True, INDEX), (False, ".")])
def test_shards_read_as_one_file(checkpoint, has_index, given):
    if has_index:
        (checkpoint / INDEX).write_text(json.dumps({"weight_map": HOMES}), "utf-8-sig")
        save_file({"b": np.zeros(2)}, checkpoint / "consolidated.safetensors")
    found = {name: each.values() for name, each in open_arrays(checkpoint / given).items()}
    np.testing.assert_equal(found, ARRAYS)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"weight_map": {"b": "model-3.safetensors"}}, "cannot read .*model-3"),
        ({"weight_map": {"b": "model-1.safetensors"}}, "has `b`, but it does not"),
        ({"weight_map": {"b": "../model-2.safetensors"}}, "not a file beside it"),
        ({"weight_map": ["b"]}, 'no "weight_map"'),
    ],
)
def test_a_wrong_index_is_refused_with_the_cause(checkpoint, contents, message):
    (checkpoint / INDEX).write_text(json.dumps(contents))
    with pytest.raises(BadInput, match=message):
        open_arrays(checkpoint)
