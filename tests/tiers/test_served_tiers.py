"""Real processes and real kernels. A restored prefix must give the bits of a cold run."""

import contextlib
import random

import pytest

from tests.support.calls import SECONDS, refusal, scrape, tier_stats, total
from tests.support.families import write_family
from tests.support.forked import ForkedService, forked_stack
from tests.support.host_cuda.executor import cuda_stack
from tests.support.lora import write_adapter
from tests.support.processes import free_port, stack, wait_until
from tests.support.served_logprobs import generate
from tests.support.tiny_models import VOCAB_SIZE
from tests.support.valkey_server import ValkeyServer
from tests.support.vision_models import FAMILIES, chat, picture, saved, write_vision_model
from tokenloom.v1 import admin_pb2
from tokenloom.v1.inference_pb2 import GenerateRequest

TEXT = random.Random(0).choices(range(3, VOCAB_SIZE), k=600)
PROMPT = TEXT[:150]
SMALL = ["--kv-pages", 12, "--threads", 1, "--kv-store-timeout-seconds", 30]
CLEAR = admin_pb2.ClearPrefixCacheRequest()


def evict(service):
    for start in (200, 400):
        generate(service, TEXT[start : start + 180], max_tokens=2)


def assert_restores_from_host_memory_then_the_folder(start, folder):
    with start("--kv-host-megabytes", 16, "--kv-store", folder) as first:
        cold = generate(first, PROMPT)
        evict(first)
        from_host = generate(first, PROMPT)
        assert first.stats().restored_tokens and not tier_stats(first)["store"].hits
    with start("--kv-store", folder) as second:
        from_folder = generate(second, PROMPT)
        assert second.stats().restored_tokens == 144
    assert [each.usage.cached_tokens for each in (cold, from_host, from_folder)] == [0, 144, 144]
    assert cold.choices == from_host.choices == from_folder.choices


@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v3", "qwen3_5_text"])
def test_windows_latents_and_recurrent_states(family, tmp_path):
    model = write_family(tmp_path / "model", family, max_position_embeddings=512)
    assert_restores_from_host_memory_then_the_folder(
        lambda *flags: forked_stack(model, *SMALL, *flags), tmp_path / "kv"
    )


@pytest.mark.parametrize(
    "family", [FAMILIES[0], *(pytest.param(each, marks=pytest.mark.large) for each in FAMILIES[1:])]
)
def test_a_prefix_with_a_picture_is_restored_for_that_picture_alone(family, tmp_path):
    model = write_vision_model(tmp_path / "model", family)
    first, other = (
        GenerateRequest(
            prompt=chat([saved(picture(64, 64, seed)), " the lazy dog" * 12]),
            sampling={"seed": 1},
            stopping={"max_tokens": 8, "ignore_eos": True},
            logprobs=5,
        )
        for seed in (5, 6)
    )
    flags = [
        "--kv-pages",
        64,
        "--threads",
        1,
        "--kv-store",
        tmp_path / "kv",
        "--kv-store-timeout-seconds",
        30,
    ]
    with forked_stack(model, *flags) as service:
        cold = service.inference.Generate(first, timeout=SECONDS)
    with forked_stack(model, *flags) as service:
        stranger, warm = (service.inference.Generate(each, timeout=SECONDS) for each in (other, first))
    assert stranger.usage.cached_tokens <= 16 < cold.usage.prompt_tokens - 17 < warm.usage.cached_tokens
    assert warm.choices == cold.choices != stranger.choices


@pytest.mark.large
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_on_two_ranks(family, tmp_path):
    model = write_family(tmp_path / "model", family, max_position_embeddings=512)
    assert_restores_from_host_memory_then_the_folder(
        lambda *flags: stack(model, *SMALL, "--tensor-parallel", 2, *flags), tmp_path / "kv"
    )


@pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, marks=pytest.mark.large), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_on_the_cuda_kernels(tiny_model, on_gpu, tmp_path):
    assert_restores_from_host_memory_then_the_folder(
        lambda *flags: cuda_stack(tiny_model, on_gpu, *SMALL, "--reproducible", *flags), tmp_path
    )


def test_a_killed_executors_pages_serve_another_through_valkey_until_they_are_cleared(tiny_model, tmp_path):
    adapters = write_adapter(tiny_model, tmp_path / "adapters" / "tuned").parent
    tuned, metrics_port, port = {"adapter": {"name": "tuned"}}, free_port(), free_port()
    with contextlib.ExitStack() as scope:
        valkey = scope.enter_context(ValkeyServer(tmp_path, "secret", tls=True))

        def executor():
            flags = [*SMALL, *valkey.flags, "--adapter-dir", adapters]
            return scope.enter_context(ForkedService("executor", tiny_model, *flags, port=port)).wait_ready()

        first = executor()
        flags = ["--executor", first.address, "--metrics-port", metrics_port]
        service = scope.enter_context(ForkedService("frontend", tiny_model, *flags)).wait_ready()
        cold = generate(service, PROMPT)
        wait_until(lambda: valkey.client.dbsize() == 10)
        first.process.kill()
        first.process.wait()
        second = executor()
        wait_until(lambda: service.stats().ready and service.health() == "SERVING")

        strangers = [generate(service, PROMPT, **fields) for fields in (tuned, {"cache_salt": "other"})]
        warm = generate(service, PROMPT)
        assert [each.usage.cached_tokens for each in (*strangers, warm)] == [0, 0, 144]
        assert warm.choices == cold.choices != strangers[0].choices
        samples = scrape(metrics_port)
        assert total(samples, "executor_restored_tokens_total") == 144
        assert total(samples, "executor_tier_hits_total", tier="store") == 9
        assert total(samples, "executor_tier_written_bytes_total", tier="host")
        assert not total(samples, "executor_tier_errors_total")

        service.admin.ClearPrefixCache(CLEAR, timeout=SECONDS)
        assert not valkey.client.dbsize()
        assert generate(service, PROMPT).usage.cached_tokens == 0

        valkey.kill()
        assert generate(service, PROMPT, cache_salt="unreachable").choices == cold.choices
        assert refusal(service.admin.ClearPrefixCache, CLEAR)[0] == ("UNAVAILABLE", "NOT_READY")
        assert total(scrape(metrics_port), "executor_tier_errors_total", tier="store")
        assert second.log.count("the KV store failed") == 1 and "secret" not in second.log


def test_a_bad_store_is_refused_before_the_model_is_looked_for():
    with ForkedService("executor", "/no/such/model", "--kv-store", "valkey://127.0.0.1:port") as executor:
        executor.process.wait()
        assert executor.process.poll() == 1 and "--kv-store isn't a URL" in executor.log
