import pytest
from structlog.testing import capture_logs

import tokenloom
from tests.support.tiny_models import load_reference
from tokenloom_executor import engine


@pytest.fixture(autouse=True)
def logs(monkeypatch):
    """Sessions turn their own bugs into failed requests, which a test might take for an expected failure."""
    monkeypatch.setattr(engine, "RETRY_PAUSES", (0, 0, 0))
    with capture_logs() as entries:
        yield entries
    for entry in entries:
        if entry["event"] == "a session's request failed":
            raise entry["exc_info"]


@pytest.fixture
def client(tiny_stack):
    with tokenloom.Client(tiny_stack.address, timeout=120) as client:
        yield client


@pytest.fixture
def session(client):
    with client.session() as session:
        yield session


@pytest.fixture(scope="package")
def reference(tiny_model):
    return load_reference(tiny_model)
