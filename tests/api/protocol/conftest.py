import pytest


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Sets how long a silent server is waited for. It starts long, so that a busy machine is no outage."""

    def set_to(seconds):
        monkeypatch.setattr("sidecar.api.protocol.patience.SECONDS", seconds)

    set_to(60)
    return set_to
