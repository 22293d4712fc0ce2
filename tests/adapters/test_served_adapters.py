"""Adapters through the real two-process stack."""

import runpy
import shutil

import pytest

from tests.support.calls import SECONDS, refusal
from tests.support.direct_model import PROMPT, TOLERANCE
from tests.support.lora import PATTERNS, load_adapted, write_adapter
from tests.support.processes import stack, wait_until
from tests.support.served_logprobs import generate, scored_request, served_gap
from tests.support.tiny_models import load_reference
from tests.support.tools import ROOT
from tokenloom.v1.admin_pb2 import DeriveAdapterRequest
from tokenloom.v1.inference_pb2 import ListModelsRequest

NOISY = {"name": "rs", "noise_seed": 5, "noise_scale": 0.01}
VARIANTS = [{"name": "rs"}, {"name": "patterns"}, None, NOISY]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_adapter(tiny_model, folder / "rs", r=16, lora_alpha=16, use_rslora=True)
    write_adapter(tiny_model, folder / "patterns", seed=1, **PATTERNS)
    return folder


@pytest.fixture(scope="module")
def service(tiny_model, folder):
    with stack(tiny_model, "--kv-pages", 256, "--adapter-dir", folder, "--adapter-megabytes", 1) as service:
        yield service


def together(service, messages):
    calls = [service.inference.Generate.future(message, timeout=SECONDS) for message in messages]
    return [call.result() for call in calls]


def test_each_adapter_matches_peft_and_has_cached_pages_of_its_own(service, tiny_model, folder):
    derived = DeriveAdapterRequest(base="rs", name="noisy", seeds=[5], weights=[0.01])
    service.admin.DeriveAdapter(derived, timeout=SECONDS)
    for adapter, name in zip(VARIANTS, ["rs", "patterns", None, "noisy"], strict=True):
        cold, warm = (generate(service, adapter=adapter, cache_salt="own") for _ in range(2))
        assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, len(PROMPT))
        assert warm.choices == cold.choices
        reference = load_adapted(tiny_model, folder / name) if name else load_reference(tiny_model)
        assert served_gap(cold, reference) < TOLERANCE
    (model,) = service.inference.ListModels(ListModelsRequest(), timeout=SECONDS).models
    assert {"noisy", "patterns", "rs"} <= set(model.adapters)


def test_pages_made_with_replaced_weights_are_not_reused(service, tiny_model, folder):
    write_adapter(tiny_model, folder / "changing", seed=2)
    generate(service, adapter={"name": "changing"})
    write_adapter(tiny_model, folder / "changing", seed=3)
    response = generate(service, adapter={"name": "changing"})
    assert response.usage.cached_tokens == 0
    assert served_gap(response, load_adapted(tiny_model, folder / "changing")) < TOLERANCE


def test_one_step_mixes_adapters_and_each_gets_the_bits_it_would_alone(service):
    alone = [generate(service, max_tokens=400, adapter=each, cache_salt="alone") for each in VARIANTS]
    before = service.stats().steps
    mixed = together(service, [scored_request(max_tokens=400, adapter=each) for each in VARIANTS])
    assert service.stats().steps - before < 2 * 400
    assert [response.choices for response in mixed] == [response.choices for response in alone]


def test_a_population_larger_than_the_cap_takes_turns(service):
    messages = [scored_request(adapter=NOISY | {"noise_seed": seed}) for seed in range(40)]
    first, second = together(service, messages), together(service, messages[::-1])
    assert [response.choices for response in first] == [response.choices for response in second[::-1]]
    assert len({response.choices[0].logprobs[0].logprob for response in first}) == 40


def test_cancelled_requests_give_their_adapters_back(service, tiny_model, folder):
    # So large that only one fits at a time.
    write_adapter(tiny_model, folder / "large", r=200)
    messages = [
        scored_request(max_tokens=400, n=8, adapter={"name": "large", "noise_seed": s}) for s in range(4)
    ]
    streams = [service.inference.GenerateStream(messages[0], timeout=SECONDS)]
    next(streams[0])
    streams += [service.inference.GenerateStream(message, timeout=SECONDS) for message in messages[1:]]
    for stream in streams[::-1]:
        stream.cancel()
    assert len(generate(service, adapter={"name": "large"}).choices[0].token_ids) == 12
    wait_until(lambda: service.stats().held_pages == 0)


def test_a_bad_adapter_fails_only_its_own_request(service, folder):
    shutil.copytree(folder / "rs", folder / "cut")
    (folder / "cut/adapter_model.safetensors").write_bytes(b"\x08")
    bystander = service.inference.Generate.future(scored_request(max_tokens=400), timeout=SECONDS)
    for name, expected in {
        "cut": ("FAILED_PRECONDITION", "BAD_ADAPTER"),
        "none": ("NOT_FOUND", "ADAPTER"),
        f"../{folder.name}/rs": ("INVALID_ARGUMENT", "BAD_FIELD"),
    }.items():
        assert refusal(service.inference.Generate, scored_request(adapter={"name": name}))[0] == expected
    taken = DeriveAdapterRequest(base="rs", name="patterns")
    assert refusal(service.admin.DeriveAdapter, taken)[0] == ("ALREADY_EXISTS", "ADAPTER")
    assert len(bystander.result().choices[0].token_ids) == 400


def test_the_tuning_example_raises_its_reward(service, tiny_model, folder, capsys):
    runpy.run_path(str(ROOT / "examples/tune_adapter.py"))["main"](
        service.address, str(tiny_model), str(folder)
    )
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(rewards) == 9
    assert rewards[-1] > rewards[0] + 1
