"""Two ranks over Gloo."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import faulty_executor
from tests.support.calls import SECONDS, request
from tests.support.direct_model import DirectModel, expected_logprobs, gap
from tests.support.families import HYBRIDS, write_family
from tests.support.processes import Service, free_port
from tests.support.tiny_models import load_reference, reference_logprobs
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.parallel import ranks
from tokenloom_executor.weights.sharding import Shard

PROMPTS = [list(range(100, 170)), [200, 201, 202]]
FLAGS = ["--tensor-parallel", 2, "--kv-pages", 64, "--max-batch-tokens", 48]


def assert_agrees_with_transformers(model, executor):
    with Service("frontend", model, "--executor", executor.address) as frontend:
        executor.wait_ready()
        generate = frontend.wait_ready().inference.Generate
        messages = [request(prompt, 12, stopping={"ignore_eos": True}, logprobs=0, n=2) for prompt in PROMPTS]
        calls = [generate.future(message, timeout=SECONDS) for message in messages]
        answers = [call.result().choices for call in calls]
        assert generate(messages[0], timeout=SECONDS).choices == answers[0]
    reference = load_reference(model)
    for prompt, choices in zip(PROMPTS, answers, strict=True):
        for choice in choices:
            expected = reference_logprobs(reference, prompt, choice.token_ids)[
                range(12), list(choice.token_ids)
            ]
            assert [token.logprob for token in choice.logprobs] == pytest.approx(expected.tolist(), abs=0.03)


def test_gpt2_on_two_ranks_survives_sighup_and_a_dead_rank_ends_the_group(tmp_path):
    model = "openai-community/gpt2"
    # The ranks meet in a temporary folder, whatever its name.
    (temporary := tmp_path / "two words #1").mkdir()
    with Service("executor", model, *FLAGS, env={"TMPDIR": str(temporary)}) as executor:
        (follower,) = psutil.Process(executor.wait_ready().process.pid).children()
        follower.send_signal(signal.SIGHUP)
        assert_agrees_with_transformers(model, executor)
        follower.kill()
        assert executor.process.wait(SECONDS) == 1


def test_grouped_heads_under_torchrun(tiny_model):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "tokenloom_cli"]
    with Service(
        "executor", tiny_model, *FLAGS, program=torchrun, env={"GLOO_SOCKET_IFNAME": "lo"}
    ) as executor:
        assert_agrees_with_transformers(tiny_model, executor)
        workers = psutil.Process(executor.process.pid).children()
        (leader,) = [worker for worker in workers if worker.environ()["RANK"] == "0"]
        leader.terminate()
        assert executor.process.wait(SECONDS) == 0, executor.log


def test_three_ranks_with_two_steps_in_flight_are_reproducible(tmp_path):
    """One layer is dense, and the other has six experts."""
    sizes = {"hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    model = write_family(tmp_path, "qwen3_moe", num_hidden_layers=2, mlp_only_layers=[], **sizes)
    flags = [*FLAGS, "--tensor-parallel", 3]
    with Service("executor", model, *flags, program=faulty_executor.PROGRAM) as executor:
        assert_agrees_with_transformers(model, executor)
        executor.process.terminate()
        assert executor.process.wait(SECONDS) == 0


def test_a_head_count_that_the_ranks_do_not_divide_is_refused_in_one_line(tiny_model):
    with Service("executor", tiny_model, "--tensor-parallel", 3) as executor:
        assert executor.process.wait(SECONDS) == 1
        assert executor.log.count("--tensor-parallel 3 doesn't divide the model's 4 attention heads") == 1
        assert "Traceback" not in executor.log


def test_experts_that_the_ranks_do_not_divide_are_refused(tmp_path):
    with pytest.raises(StartupError, match="--tensor-parallel 2 doesn't divide the model's 3 experts"):
        DirectModel(write_family(tmp_path, "mixtral", num_local_experts=3), shard=Shard(0, 2))


@pytest.mark.parametrize(("flag", "name"), [("adapter_dir", "--adapter-dir"), ("speculate", "draft model")])
def test_what_cannot_be_sharded_is_refused_by_name(flag, name):
    with pytest.raises(StartupError, match=name):
        ranks.lead(ExecutorSettings(model="any", tensor_parallel=2, **{flag: "some"}))


# Those on four ranks have two KV heads, so the ranks share them.
RANKS = dict.fromkeys(["qwen2", "gemma3_text", "deepseek_v3", "gemma4_text", "gpt_oss", *HYBRIDS], 2)
RANKS |= {"phi3": 4, "glm4_moe": 4}


@pytest.mark.parametrize(("family", "count"), RANKS.items())
def test_the_shards_of_joined_and_biased_matrices_add_up(tmp_path, family, count):
    write_family(tmp_path, family)
    meeting, parts = threading.Barrier(count, timeout=SECONDS), {}

    def run(rank):
        def add_up(tensor):
            parts[rank] = tensor.clone()
            meeting.wait()
            tensor.copy_(sum(parts[each] for each in range(count)))
            meeting.wait()

        return DirectModel(tmp_path, shard=Shard(rank, count, add_up)).logprobs()

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(run, range(count)))
    expected = expected_logprobs(load_reference(tmp_path))
    assert max(gap(result, expected) for result in results) < 0.03
