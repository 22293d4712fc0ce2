import pytest
from typer.testing import CliRunner

from tests.support.fake_service import FakeService
from tokenloom_cli.main import app


@pytest.fixture
def fake():
    with FakeService() as service:
        yield service


@pytest.fixture
def run():
    """Runs a command in this process against the given service."""

    def run(command, service, *flags, **options):
        line = [command, "--address", getattr(service, "address", service), *map(str, flags)]
        return CliRunner().invoke(app, line, catch_exceptions=False, **options)

    return run
