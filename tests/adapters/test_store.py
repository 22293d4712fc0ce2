"""Names, leases and the memory cap."""

import os
import random
import shutil

import pytest
import torch

from tests.support.direct_model import expected_logprobs, gap
from tests.support.lora import load_adapted, write_adapter
from tests.support.toy_runner import ToyRunner
from tokenloom.v1.admin_pb2 import DeriveAdapterRequest
from tokenloom.v1.common_pb2 import Adapter
from tokenloom_common.failures import RequestError, StartupError
from tokenloom_executor.adapters import store
from tokenloom_executor.adapters.store import AdapterStore

# Two of these fit in the shelf's megabyte, and three don't.
LARGE = {"r": 48}


def reason_of(call, *arguments):
    with pytest.raises(RequestError) as caught:
        call(*arguments)
    return caught.value.reason


def test_a_name_never_reaches_outside_the_directory(shelf, tmp_path):
    outside = write_adapter(shelf.model, tmp_path / "outside")
    shutil.copytree(outside, shelf.folder / "a")
    for name in [
        "../outside",
        str(outside),
        "a/../../outside",
        "..\\outside",
        "..",
        ".",
        "",
        "a\0",
        "a" * 256,
    ]:
        assert reason_of(shelf.lease, name) == "BAD_FIELD"
        assert reason_of(shelf.store.derive, DeriveAdapterRequest(base=name, name="b")) == "BAD_FIELD"
        assert reason_of(shelf.store.derive, DeriveAdapterRequest(base="a", name=name)) == "BAD_FIELD"
    (shelf.folder / "away").symlink_to(outside)
    (shelf.folder / "current é").symlink_to("a")
    (shelf.folder / "empty").mkdir()
    assert [reason_of(shelf.lease, name) for name in ("away", "empty", "none")] == ["ADAPTER"] * 3
    assert shelf.store.names() == ["a", "current é"]
    assert shelf.lease("current é").digest == shelf.lease("a").digest


def test_without_a_directory_there_are_no_adapters(shelf, tmp_path):
    assert "--adapter-dir" in ToyRunner().lease(Adapter(name="a")).exception(60).message
    with pytest.raises(StartupError, match="isn't a folder"):
        AdapterStore(str(tmp_path / "none"), 1, shelf.direct.model)


def test_replaced_weights_load_beside_the_leased_old_ones(shelf):
    weights = shelf.write("a") / "adapter_model.safetensors"
    old, times = shelf.lease("a"), weights.stat()
    before = shelf.logprobs(old)
    assert shelf.lease("a").slot == old.slot
    shelf.write("a", seed=1)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    new = shelf.lease("a")
    assert new.digest != old.digest
    assert gap(shelf.logprobs(new), expected_logprobs(load_adapted(shelf.model, weights.parent))) < 1e-3
    assert torch.equal(shelf.logprobs(old), before)


def test_a_load_waits_for_room_while_loaded_adapters_are_served(shelf):
    for seed, name in enumerate("abc"):
        shelf.write(name, seed=seed, **LARGE)
    first, second, waiting = shelf.lease("a"), shelf.lease("b"), shelf.ask("c")
    again = shelf.lease("a")
    first.release()
    first.release()
    with pytest.raises(TimeoutError):
        waiting.result(0.3)
    again.release()
    assert waiting.result(60).slot == first.slot != second.slot


def test_a_wait_ends_when_it_is_cancelled_or_too_long(shelf, monkeypatch):
    shelf.write("a", **LARGE)
    shelf.write("small", r=1)
    held = [shelf.lease("a", noise_seed=seed) for seed in range(2)]
    assert shelf.ask("a").cancel()
    shelf.ask("small").result(30).release()
    monkeypatch.setattr(store, "WAIT_SECONDS", 0.05)
    assert reason_of(shelf.lease, "a") == "OVERLOADED"
    held[0].release()
    assert shelf.lease("a").slot != held[1].slot


def test_random_use_never_disturbs_a_leased_adapter_or_leaks_room(shelf, monkeypatch):
    monkeypatch.setattr(store, "WAIT_SECONDS", 0)
    names = [shelf.write(f"r{rank}", r=rank).name for rank in (1, 7, 20, 33)]
    draw, held, refusals = random.Random(0), [], 0

    def content(lease):
        offsets = shelf.store.table[lease.slot, :, 0].tolist()
        return shelf.store.memory[offsets[0] : offsets[-1]].clone()

    for _ in range(200):
        future = shelf.ask(draw.choice(names), noise_seed=draw.randrange(4), noise_scale=0.1)
        if not (draw.random() < 0.2 and future.cancel()):
            if error := future.exception(60):
                assert error.reason == "OVERLOADED"
                refusals += 1
            else:
                held.append((future.result(), content(future.result())))
        if held and draw.random() < 0.6:
            lease, expected = held.pop(draw.randrange(len(held)))
            assert torch.equal(content(lease), expected)
            lease.release()
    for lease, _ in held:
        lease.release()
    shelf.write("whole", r=122)
    assert refusals and shelf.lease("whole").slot
