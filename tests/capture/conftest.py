import numpy as np
import pytest

from lowering.recording.inference.choices import Choices
from nxpu_cli.capture.recording import write_recording
from tests.support.webgpu_apps import N
from tests.support.webgpu_host import Host, open_device, recording


@pytest.fixture(scope="session")
def device():
    return open_device()


@pytest.fixture
def record(device, tmp_path):
    """Records `runs` runs of an app on random inputs, and gives the trace's path."""

    def record(app, runs=3):
        random = np.random.default_rng(7)
        with recording(tmp_path) as trace:
            run = app(Host(device))
            for turn in range(runs):
                run(random.normal(size=N).astype(np.float32), turn)
        return trace

    return record


@pytest.fixture
def capture(record, tmp_path):
    """Records an app into `tmp_path`/out, and gives what the user is told."""

    def capture(app, runs=3, **choices):
        said = write_recording(record(app, runs), tmp_path / "out", Choices(**choices))
        return "\n".join(f"{each.level}: {each.message}" for each in said)

    return capture
