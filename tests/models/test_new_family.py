"""The family that docs/adding-a-family.md writes needs its one file and a line in the registry."""

import re

import pytest

from tests.support import tiny_models
from tests.support.cpu_kernels import cpu
from tests.support.direct_model import TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.lora import load_adapted, write_adapter
from tests.support.tools import ROOT
from tokenloom.v1.common_pb2 import Adapter
from tokenloom_executor.adapters.store import AdapterStore
from tokenloom_executor.models.registry import FAMILIES


@pytest.fixture
def folder(tmp_path, monkeypatch):
    page, names = (ROOT / "docs/adding-a-family.md").read_text(), {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    monkeypatch.setitem(FAMILIES, "seed_oss", names["SeedOss"])
    monkeypatch.setitem(tiny_models.SHAPES, "seed_oss", tiny_models.SHAPES["qwen2"])
    return tiny_models.write_model(tmp_path / "model", "seed_oss", head_dim=16)


def test_it_matches_transformers(folder):
    expected = expected_logprobs(tiny_models.load_reference(folder))
    assert gap(DirectModel(folder).logprobs(), expected) < 1e-3
    assert gap(DirectModel(folder, cpu()).logprobs(), expected) < TOLERANCE


def test_it_takes_adapters(folder, tmp_path):
    expected = expected_logprobs(load_adapted(folder, write_adapter(folder, tmp_path / "tuned")))
    direct = DirectModel(folder)
    store = AdapterStore(str(tmp_path), 1, direct.model)
    lease = store.acquire(Adapter(name="tuned")).result()
    assert gap(direct.logprobs(store=store, slot=lease.slot), expected) < 1e-3
