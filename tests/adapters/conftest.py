import pytest

from tests.support.direct_model import DirectModel
from tests.support.lora import write_adapter
from tokenloom.v1.common_pb2 import Adapter
from tokenloom_executor.adapters.store import AdapterStore


class Shelf:
    """A model and a store over an empty adapter directory."""

    def __init__(self, model, folder, megabytes=1):
        folder.mkdir()
        self.model, self.folder, self.direct = model, folder, DirectModel(model)
        self.store = AdapterStore(str(folder), megabytes, self.direct.model)

    def write(self, name, **config):
        return write_adapter(self.model, self.folder / name, **config)

    def ask(self, name, **noise):
        return self.store.acquire(Adapter(name=name, **noise))

    def lease(self, name, **noise):
        return self.ask(name, **noise).result(60)

    def logprobs(self, lease):
        return self.direct.logprobs(store=self.store, slot=lease.slot)


@pytest.fixture
def shelf_for(tmp_path):
    shelves = []

    def make(model):
        shelves.append(Shelf(model, tmp_path / "adapters"))
        return shelves[-1]

    yield make
    for shelf in shelves:
        shelf.store.close()


@pytest.fixture
def shelf(shelf_for, tiny_model):
    return shelf_for(tiny_model)
