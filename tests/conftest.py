import pytest


@pytest.fixture
def work(tmp_path):
    """A folder in which to run `nxpu`."""
    from tests.support.command import Workspace

    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def chromium():
    """The browser's path."""
    from grammar.diagnostics import BadInput
    from nxpu_cli.capture.browser import find_browser

    try:
        return find_browser(None)
    except BadInput:
        pytest.skip("there is no Chromium on PATH")
