import itertools
import json
import threading

import pytest
from scipy import stats

from tests.support.fake_service import delta
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_cli.bench.load import poisson_gaps, run_load
from tokenloom_cli.bench.prompts import read_prompts
from tokenloom_cli.bench.report import Trace, summarize
from tokenloom_common.failures import RequestError

ANSWER = [delta(""), delta("ab"), delta("c", pb.FINISH_REASON_LENGTH, last=True)]
LINES = '"a\u2028b"\n{"prompt": [1, 2], "id": 7}\n\n{"messages": [{"role": "user", "content": "é"}]}\n'


@pytest.fixture
def served(fake):
    fake.script["Generate"] = pb.GenerateResponse(model="fake")
    model = pb.Model(name="fake", vocab_size=100, context_length=128)
    fake.script["ListModels"] = pb.ListModelsResponse(models=[model])
    fake.script["GenerateStream"] = ANSWER
    return fake


def test_figures_follow_from_the_traces():
    traces = [Trace(10, [10 + i / 1000, 11 + i / 1000 + i / 100], [1, 2, 3], 5) for i in range(1, 101)]
    report = summarize([*traces, Trace(0, [99], [1], reason="OVERLOADED")], seconds=4, cpu_seconds=0)
    assert (report.completed, report.failures) == (100, {"OVERLOADED": 1})
    assert (report.output_tokens_per_second, report.prompt_tokens_per_second) == (75, 125)
    assert (report.ttft_ms.p50, report.ttft_ms.p99) == pytest.approx((50, 99))
    assert (report.gap_ms.p50, report.gap_ms.p99) == pytest.approx((1500, 1990))


def test_arrivals_are_exponential():
    gaps = list(itertools.islice(poisson_gaps(4, seed=0), 2000))
    assert stats.kstest(gaps, stats.expon(scale=0.25).cdf).pvalue > 0.01


@pytest.mark.parametrize(("load", "together"), [({"concurrency": 3}, 3), ({"rate": 1000}, 6)])
def test_a_concurrency_bounds_the_open_calls_and_a_rate_does_not(fake, load, together):
    meeting = threading.Barrier(together, timeout=30)
    done, opened_after = [], []

    def answer(_):
        opened_after.append(len(done))
        meeting.wait()
        return ANSWER

    fake.script["GenerateStream"] = answer
    overrides = [pb.GenerateRequest(request_id=str(i)) for i in range(6)]
    report = run_load(
        fake.address, [[i] for i in range(6)], 3, overrides=overrides, on_done=done.append, **load
    )
    assert opened_after.count(0) == together
    assert (report.completed, report.output_tokens, report.prompt_tokens) == (6, 18, 18)
    assert [len(trace.arrivals) for trace in report.traces] == [2] * 6
    assert all(request.request_id == str(request.prompt.tokens.ids[0]) for request in fake.requests)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "p.jsonl").write_text(LINES, encoding=encoding, newline=newline)
    chat = {"messages": [{"role": "user", "content": "é"}]}
    assert read_prompts(path) == [
        pb.Prompt(text="a\u2028b"),
        pb.Prompt(tokens={"ids": [1, 2]}),
        pb.Prompt(chat=chat),
    ]


@pytest.mark.parametrize("line", ["{", '{"question": "x"}', "7", "[-1]", '[{"role": "user"}, 3]'])
def test_a_bad_prompt_is_refused_by_its_line(run, served, tmp_path, line):
    (path := tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    result = run("bench", served, "--prompts", path)
    assert (result.exit_code, served.requests) == (2, [])
    assert "line 2" in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--rate nan",
        "--concurrency 0",
        "--concurrency 1 --rate 1",
        "--shared-prefix 65",
        "--plot x.txt",
        "--requests 3 --concurrency 4",
    ],
)
def test_bad_flags_are_refused_before_any_request(run, served, flags):
    result = run("bench", served, *flags.split())
    assert (result.exit_code, served.requests) == (2, [])
    assert flags.split()[0] in result.stderr


def test_a_short_file_still_fills_every_stream(run, served, tmp_path):
    meeting = threading.Barrier(5, timeout=30)

    def answer(_):
        meeting.wait()
        return ANSWER

    served.script["GenerateStream"] = answer
    (path := tmp_path / "p.jsonl").write_text('"one"\n"two"\n')
    result = run("bench", served, "--prompts", path, "--concurrency", 5, "--json", "-")
    assert json.loads(result.stdout)[0]["completed"] == 10
    assert len({(sent.prompt.text, sent.cache_salt) for sent in served.requests[-10:]}) == 10


def test_answers_that_the_context_would_cut_short_are_refused(run, served):
    assert run("bench", served, "--concurrency", 1, "--output-tokens", 64).exit_code == 0
    result = run("bench", served, "--concurrency", 1, "--output-tokens", 65)
    assert result.exit_code == 2
    assert "context of 128" in result.stderr


def test_failed_requests_are_counted_and_fail_the_command(run, served):
    served.script["GenerateStream"] = RequestError("OVERLOADED", "full")
    result = run("bench", served, "--rate", 1000, "--requests", 4, "--json", "-")
    assert result.exit_code == 1
    assert json.loads(result.stdout)[0]["failures"] == {"OVERLOADED": 4}
    assert "4 failed with OVERLOADED, such as: full" in result.stderr


def test_a_sweep_of_a_real_stack_shares_prefixes_within_a_load_only(run, tiny_stack, tmp_path):
    flags = ["--concurrency", "2,1", "--requests", 4, "--prompt-tokens", 40, "--shared-prefix", 32]
    outputs = ["--output-tokens", 5, "--json", tmp_path / "r.json", "--plot", tmp_path / "r.png"]
    result = run("bench", tiny_stack, *flags, *outputs)
    assert [line.split()[:3] for line in result.stdout.splitlines()[2:]] == [["2", "4", "0"], ["1", "4", "0"]]
    alone = json.loads((tmp_path / "r.json").read_text())[1]
    assert (alone["prompt_tokens"], alone["output_tokens"], alone["cached_tokens"]) == (160, 20, 3 * 32)
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
