import pytest

from lowering.runtimes.interpreter import Session


@pytest.fixture
def fed(monkeypatch):
    """The inputs of each run of a model, in order."""
    runs, run = [], Session.run

    def recording(session, feeds, signature):
        runs.append(feeds)
        return run(session, feeds, signature)

    monkeypatch.setattr(Session, "run", recording)
    return runs
