import pytest

from sidecar.api.protocol import entrance, homes, memory, relay, sessions, trials


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Sets how long a silent server is waited for. It starts long, so that a busy machine is no outage."""

    def set_to(seconds):
        for module in (entrance, homes, memory, relay, sessions, trials):
            monkeypatch.setattr(module, "PATIENCE_SECONDS", seconds)

    set_to(60)
    return set_to
