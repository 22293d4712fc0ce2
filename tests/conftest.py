import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.processes import stack
from tests.support.tiny_models import write_model

# A script's background job ignores Ctrl-C, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_stack(tiny_model):
    with stack(tiny_model, "--kv-pages", 256) as service:
        yield service


@pytest.fixture(scope="session")
def smol_stack():
    with stack("HuggingFaceTB/SmolLM2-135M-Instruct", "--kv-pages", 256) as service:
        yield service
