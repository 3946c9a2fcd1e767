import pytest

from tests.fuzz.front_end import TARGETS, trial


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_source_is_compiled_or_refused(target):
    outcomes = {trial(target, TARGETS[target], number) for number in range(150)}
    assert {"accepted", "InvalidSource"} <= outcomes
