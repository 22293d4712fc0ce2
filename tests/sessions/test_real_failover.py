"""The Python client's sessions on real processes, through a killed executor and a pool that is taken away."""

import contextlib
from functools import partial

import pytest

import tokenloom
from tests.support.calls import request
from tests.support.families import write_family
from tests.support.forked import ForkedService
from tests.support.lora import write_adapter
from tests.support.processes import Service, wait_until
from tests.support.valkey_server import ValkeyServer

PAGES = 24
large = pytest.mark.large


class Stack(contextlib.ExitStack):
    def start(self, model, flags, service):
        flags = [*flags, "--kv-pages", PAGES, "--session-share", 0.9, "--threads", 1]
        self._new_executor = lambda **port: self.enter_context(service("executor", model, *flags, **port))
        self.executor = self._new_executor()
        link = ["--executor", self.executor.address, "--failover-seconds", 200]
        self.frontend = self.enter_context(ForkedService("frontend", model, *link)).wait_ready()
        self.client = self.enter_context(tokenloom.Client(self.frontend.address, timeout=230))

    def restart(self):
        """The caller doesn't wait for the new one."""
        self.executor.process.kill()
        self.executor.process.wait()
        self.executor = self._new_executor(port=self.executor.port)

    def take_the_pool(self):
        wait_until(lambda: self.frontend.stats().ready and self.frontend.stats().held_pages == 0, 200)
        self.frontend.inference.Generate(request([5] * (PAGES * 16 - 8), 2))


def converse(client, rotary, adapter, in_flight=lambda: None, at_rest=lambda: None):
    """Every sample, with its log-probability. The last two arguments disturb it."""
    with client.session() as session, session.context(range(3, 60), adapter=adapter) as context:
        samples = list(context.generate(20, seed=1))
        branch = context.fork()
        branch.roll_back(9)
        samples += branch.generate(5, seed=2)
        if rotary:
            context.keep(4, range(24, len(context)), position_shift=-20)
            slot = len(context)
            tree = {"positions": [slot, slot], "mask": [[slot + 1], [slot, 1, 1]]}
            samples += context.forward([7, 8], [{"row": 1, "distribution": {"top_k": 3}}], **tree)
        for index, sample in enumerate(context.generate(12, seed=1)):
            samples.append(sample)
            if index == 4:
                in_flight()
        at_rest()
        return [*samples, *branch.generate(5, seed=2), *context.generate(5, seed=1)]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", []),
        pytest.param("gemma3_text", [], marks=large),
        pytest.param("deepseek_v3", [], marks=large),
        pytest.param("qwen3_5_text", [], marks=large),
        pytest.param("llama", ["--tensor-parallel", 2], marks=large),
    ],
    ids=["llama", "window", "latent", "recurrent", "parallel"],
)
def test_a_session_gives_the_same_bits_when_it_is_replayed_or_parked(tmp_path, family, flags):
    model = write_family(tmp_path / "model", family, max_position_embeddings=512)
    write_adapter(model, tmp_path / "adapters" / "tuned")
    rotary, service = family != "qwen3_5_text", Service if flags else ForkedService
    # Adapters aren't sharded.
    adapter = None if "--tensor-parallel" in flags else "tuned"
    adapter_flags = ["--adapter-dir", tmp_path / "adapters"] if adapter else []
    with ValkeyServer(tmp_path) as store, Stack() as stack:
        flags = [*flags, *store.flags, *adapter_flags, "--session-park-seconds", 0.1]
        stack.start(model, flags, service)
        client, replays = stack.client, lambda: stack.frontend.log.count("replaying a session")
        talk = partial(converse, client, rotary, adapter)
        expected = talk()
        assert talk(stack.take_the_pool, stack.take_the_pool) == expected and replays() == 0

        def lose_the_parked_pages():
            stack.take_the_pool()
            client.clear_prefix_cache()
            store.client.flushall()

        assert talk(stack.restart, lose_the_parked_pages) == expected and replays() == 2

        def go_on_from_the_snapshot():
            with client.session() as session, session.context([9], snapshot="system") as context:
                return list(context.generate(5, seed=3))

        with client.session() as session, session.context(range(3, 60)) as context:
            context.export("system")
        expected = go_on_from_the_snapshot()
        stack.restart()
        wait_until(lambda: "ready" in stack.executor.log and stack.frontend.stats().ready, 200)
        assert go_on_from_the_snapshot() == expected and stack.frontend.stats().computed_tokens == 5
        assert "Traceback" not in stack.frontend.log + stack.executor.log
