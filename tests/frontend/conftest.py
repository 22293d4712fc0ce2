import pytest

from tests.support.processes import free_port, wait_until
from tests.support.scripted_executor import ScriptedExecutor, frontend


@pytest.fixture(scope="session")
def _pair(tiny_model):
    metrics_port = free_port()
    flags = ["--metrics-port", metrics_port, "--max-requests", 24]
    with ScriptedExecutor(hidden_size=2048) as executor, frontend(tiny_model, [executor], *flags) as service:
        service.metrics_port = metrics_port
        yield executor, service.wait_ready()


@pytest.fixture
def executor(_pair):
    return _pair[0]


@pytest.fixture
def service(_pair):
    """A real frontend, before a scripted executor. No test may leave work or a traceback behind."""
    executor, service = _pair
    wait_until(lambda: service.stats().ready)
    yield service
    wait_until(lambda: not executor.running and not executor.sessions)
    executor.scripts.clear()
    executor.answering = True
    assert "Traceback" not in service.log
