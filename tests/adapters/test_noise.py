"""Perturbed adapters, and the update that DeriveAdapter writes."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from google.rpc import code_pb2
from safetensors.torch import load_file
from scipy import stats

from tests.support.direct_model import TOLERANCE, expected_logprobs, gap
from tests.support.lora import PATTERNS, load_adapted
from tokenloom.v1.admin_pb2 import DeriveAdapterRequest
from tokenloom_common.failures import RequestError
from tokenloom_executor.adapters.noise import noise


def derive(shelf, name, seeds, weights):
    shelf.store.derive(DeriveAdapterRequest(base="a", name=name, seeds=seeds, weights=weights))
    return shelf.folder / name


def flat(folder):
    return torch.cat(
        [tensor.flatten() for tensor in load_file(folder / "adapter_model.safetensors").values()]
    )


def test_noise_is_standard_normal_and_independent_across_seeds_names_and_elements():
    draws = [noise(seed, name, [100_000]) for seed, name in [(0, "a"), (1, "a"), (2**64 - 1, "a"), (0, "b")]]
    assert all(stats.kstest(draw, "norm").pvalue > 0.001 for draw in draws)
    correlations = torch.corrcoef(torch.stack([*draws, draws[0].roll(1)]))
    assert (correlations - torch.eye(5)).abs().max() < 0.015
    assert torch.equal(noise(0, "a", [3, 5]).flatten(), draws[0][:15])


@pytest.mark.parametrize("scale", [0.01, -0.01])
def test_a_perturbed_request_runs_what_derive_writes_and_peft_loads(scale, shelf):
    shelf.write("a", use_rslora=True, **PATTERNS)
    expected = expected_logprobs(load_adapted(shelf.model, derive(shelf, "b", [7], [scale])))
    assert gap(shelf.logprobs(shelf.lease("a", noise_seed=7, noise_scale=scale)), expected) < 1e-3
    assert gap(shelf.logprobs(shelf.lease("a")), expected) > TOLERANCE


def test_every_seed_and_scale_has_its_own_digest(shelf):
    shelf.write("a")
    variants = [{}, *({"noise_seed": seed, "noise_scale": scale} for seed in (0, 1) for scale in (0.1, -0.1))]
    assert len({shelf.lease("a", **variant).digest for variant in variants}) == len(variants)


def test_an_update_is_the_weighted_sum_and_leaves_the_base_alone(shelf):
    base = flat(shelf.write("a")).clone()
    first, second = (flat(derive(shelf, f"n{seed}", [seed], [1])) - base for seed in (3, 4))
    torch.testing.assert_close(flat(derive(shelf, "sum", [3, 4], [0.5, -2])), base + 0.5 * first - 2 * second)
    assert first.std() == pytest.approx(1, abs=0.03)
    assert torch.equal(flat(shelf.folder / "a"), base)


def test_repeating_an_update_is_harmless_but_no_adapter_is_overwritten(shelf):
    shelf.write("a")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: derive(shelf, "b", [1], [0.1]), range(4)))
    for name in "ab":
        with pytest.raises(RequestError) as caught:
            derive(shelf, name, [2], [0.1])
        assert (caught.value.code, caught.value.reason) == (code_pb2.ALREADY_EXISTS, "ADAPTER")
    assert sorted(path.name for path in shelf.folder.iterdir()) == ["a", "b"]


def test_a_write_that_fails_halfway_is_never_seen(shelf, monkeypatch):
    shelf.write("a")
    seen = []

    def fail_on_the_second_file(_):
        seen.append(shelf.store.names())
        if len(seen) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_the_second_file)
    with pytest.raises(RequestError, match="No space left"):
        derive(shelf, "b", [1], [0.1])
    assert seen == [["a"], ["a"]]
    assert [path.name for path in shelf.folder.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("seeds", "weights", "field"),
    [
        ([1, 2], [1], "weights"),
        ([1], [math.nan], "weights"),
        ([1], [3e38], "weights"),
        ([1] * 1025, [1] * 1025, "seeds"),
    ],
)
def test_a_bad_update_names_its_field(seeds, weights, field, shelf):
    shelf.write("a")
    with pytest.raises(RequestError) as caught:
        derive(shelf, "b", seeds, weights)
    assert (caught.value.reason, caught.value.metadata["field"]) == ("BAD_FIELD", field)


def test_noise_that_overflows_is_refused(shelf):
    shelf.write("a")
    with pytest.raises(RequestError, match="noise_scale is too large"):
        shelf.lease("a", noise_seed=1, noise_scale=3e38)
