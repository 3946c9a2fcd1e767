from tests.fuzz.manifests import prepare, trial


def test_a_damaged_manifest_is_a_model_or_a_message(tmp_path):
    prepare(tmp_path)
    assert {trial(tmp_path, seed) for seed in range(40)} == {"model", "message"}
