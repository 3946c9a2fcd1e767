from tests.fuzz.traces import trial
from tests.support.traces import doubling_records


def test_a_damaged_trace_is_a_recording_or_a_message():
    outcomes = {trial(doubling_records(), seed) for seed in range(300)}
    assert outcomes == {"recording", "refused by the reader", "refused by inference"}
