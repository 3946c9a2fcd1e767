from collections import Counter

from tests.fuzz.model_files import every_device, seed_models, trial


def test_damaged_models_are_listed_or_refused():
    seeds, devices = seed_models(), every_device()
    outcomes = Counter(trial(seeds, devices, number) for number in range(250))
    assert min(outcomes["listed"], outcomes["refused"]) > 40
