import pytest

from tests.support.http_door import copy_with_tools, open_door
from tests.support.processes import wait_until
from tests.support.scripted_executor import ScriptedExecutor


@pytest.fixture(scope="session")
def tool_model(tiny_model, tmp_path_factory):
    return copy_with_tools(tiny_model, tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="session")
def _door(tool_model):
    with ScriptedExecutor(context_length=1024) as executor, open_door(tool_model, [executor]) as door:
        executor.adapters = ["pirate"]
        door.service.wait_ready()
        yield door


@pytest.fixture
def door(_door):
    """No test may leave work or a traceback behind."""
    logged = len(_door.service.log)
    yield _door
    wait_until(lambda: not _door.executor.running)
    assert "Traceback" not in (log := _door.service.log[logged:]), log
