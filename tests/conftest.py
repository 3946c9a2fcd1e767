import pytest


@pytest.fixture
def work(tmp_path):
    """A folder in which to run `nxpu`."""
    from tests.support.command import Workspace

    return Workspace(tmp_path)
