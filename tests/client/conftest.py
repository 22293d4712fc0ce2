import asyncio
import inspect

import pytest

import tokenloom
from tests.support.fake_service import FakeService


class Blocking:
    """An AsyncClient or AsyncStream with the blocking one's interface, so that each test runs on both."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, {"close": "aclose"}.get(name, name))
        if not callable(member):
            return member

        async def call(*args, **kwargs):
            result = member(*args, **kwargs)
            result = await result if inspect.isawaitable(result) else result
            return Blocking(result, self._runner) if isinstance(result, tokenloom.AsyncStream) else result

        return lambda *args, **kwargs: self._runner.run(call(*args, **kwargs))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["sync", "async"])
def connect(request):
    clients = []
    with asyncio.Runner() as runner:

        def connect(*args, **kwargs):
            if request.param == "sync":
                clients.append(tokenloom.Client(*args, **kwargs))
            else:
                clients.append(Blocking(tokenloom.AsyncClient(*args, **kwargs), runner))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()


@pytest.fixture
def fake():
    with FakeService() as service:
        yield service


@pytest.fixture
def client(connect, fake):
    return connect(fake.address, timeout=60)
