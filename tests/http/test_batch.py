"""`tokenloom batch`, which shares the HTTP door's translation."""

import json
import subprocess

import pytest
from typer.testing import CliRunner

from tests.support.fake_service import FakeService, closed_port
from tests.support.http_door import NAME, QUESTION
from tests.support.processes import TOKENLOOM, wait_until
from tokenloom.v1 import common_pb2
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_cli.main import app
from tokenloom_common.failures import RequestError

ANSWER = pb.GenerateResponse(model="fake", choices=[{"text": "ok", "finish_reason": "FINISH_REASON_STOP"}])


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"é {custom_id}", "max_tokens": 3, "seed": 1}
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


class Files:
    def __init__(self, folder):
        self.requests, self.answers = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines, **options):
        self.requests.write_text("\n".join(lines), **{"encoding": "utf-8", **options})

    def arguments(self, address, *flags):
        return list(map(str, ["batch", self.requests, self.answers, "--address", address, *flags]))

    def run(self, address, *flags):
        return CliRunner().invoke(app, self.arguments(address, *flags), catch_exceptions=False)

    def read(self):
        return sorted(map(json.loads, self.answers.read_bytes().splitlines()), key=lambda each: each["line"])


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def fake():
    with FakeService() as service:
        service.script["Generate"] = ANSWER
        yield service


def test_each_line_gets_what_the_http_door_would_answer_at_low_priority(door, files):
    bodies = {
        "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 5, "seed": 2, "n": 2, "priority": -1},
        "/v1/completions": {
            "model": "pirate",
            "prompt": ["a b", "c"],
            "seed": 2,
            "echo": True,
            "logprobs": 1,
        },
        "/v1/embeddings": {"model": NAME, "input": ["a", "b c"]},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 5, "seed": 2},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
    }
    files.write(*(line(url, url, **body) for url, body in bodies.items()))
    seen = len(door.executor.generations)
    result = files.run(door.service.address)
    assert (result.exit_code, result.stderr) == (0, "5 of 5 lines answered, 1 with an error\n")
    assert {work.priority for work in door.executor.generations[seen:]} == {common_pb2.PRIORITY_LOW}
    for record, (url, body) in zip(files.read(), bodies.items(), strict=True):
        theirs = door.http.post(url, json=body)
        assert (record["custom_id"], record["response"]["status_code"]) == (url, theirs.status_code)
        for key in "choices", "data", "usage", "model", "error":
            assert record["response"]["body"].get(key) == theirs.json().get(key)


def test_a_rerank_comes_back_in_cohere_and_jinas_shape(fake, files):
    results = [{"index": 1, "score": 0.75}, {"index": 0, "score": 0.25}]
    fake.script["Rerank"] = pb.RerankResponse(results=results, usage={"prompt_tokens": 9})
    fake.script["ListModels"] = pb.ListModelsResponse(models=[{"name": "ranker"}])
    files.write(line("r", "/v1/rerank", query="q", documents=["a", {"text": "b"}], top_n=2))
    files.run(fake.address)
    [sent] = [each for each in fake.requests if isinstance(each, pb.RerankRequest)]
    body = files.read()[0]["response"]["body"]
    assert body["model"] == "ranker"
    assert (sent.query, sent.documents, sent.top_n, body["usage"]) == (
        "q",
        ["a", "b"],
        2,
        {"total_tokens": 9},
    )
    assert body["results"] == [
        {"index": 1, "relevance_score": 0.75, "document": {"text": "b"}},
        {"index": 0, "relevance_score": 0.25, "document": {"text": "a"}},
    ]


def test_a_data_url_becomes_an_images_bytes(fake, files):
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBO\nRw=="}}]
    files.write(line("i", "/v1/chat/completions", messages=[{"role": "user", "content": content}]))
    files.run(fake.address)
    assert fake.requests[-1].prompt.chat.messages[0].parts[0].image == b"\x89PNG"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_reads_the_same_however_it_was_saved(fake, files, encoding, newline):
    files.write(line("a\u2028b"), "", " ", line(7), "", encoding=encoding, newline=newline)
    files.run(fake.address, "--concurrency", 1)
    assert [(each["custom_id"], each["line"], each["error"]) for each in files.read()] == [
        ("a\u2028b", 1, None),
        (7, 4, None),
    ]
    assert [request.prompt.text for request in fake.requests[1:]] == ["é a\u2028b", "é 7"]


def test_a_bad_line_gets_its_number_and_stops_nothing(fake, files):
    bad = {
        "{": (None, "isn't one JSON value"),
        "[1]": (None, "custom_id"),
        line("a"): (None, "is that of line 1"),
        '{"custom_id": "\udcff"}': (None, "UTF-8"),
        line("n", prompt="a", top_p=float("nan")): ("n", "NaN"),
        line("s", prompt="\udcff"): ("s", "UTF-8"),
        line("u", "/v1/images"): ("u", "url must be"),
        line("t", prompt="a", top_p="1"): ("t", "top_p must be"),
    }
    files.write(line("a"), *bad, line("z"), errors="surrogateescape")
    for _ in range(2):
        assert files.run(fake.address).stderr == "10 of 10 lines answered, 8 with an error\n"
        first, *errors, last = files.read()
        assert (first["error"], last["response"]["body"]["choices"][0]["text"]) == (None, "ok")
        for number, (record, (custom_id, words)) in enumerate(zip(errors, bad.values(), strict=True), 2):
            message = record["error"]["message"]
            assert (
                record["custom_id"] == custom_id
                and message.startswith(f"line {number}: ")
                and words in message
            )


def test_after_a_kill_every_id_is_answered_exactly_once(fake, files):
    files.write(*map(line, ids := [f"id{number}" for number in range(40)]))
    fake.script["Generate"] = lambda request: fake.HANG if request.prompt.text.endswith("7") else ANSWER
    with subprocess.Popen([*TOKENLOOM, *files.arguments(fake.address, "--concurrency", 3)]) as process:
        wait_until(lambda: files.answers.exists() and files.answers.read_bytes().count(b"\n") == 25, 120)
        assert "another batch is writing" in files.run(fake.address).stderr
        process.kill()
    files.answers.write_bytes(files.answers.read_bytes()[:-30])
    fake.script["Generate"] = ANSWER
    fake.requests.clear()
    assert files.run(fake.address).exit_code == 0
    assert [record["custom_id"] for record in files.read()] == ids
    assert len(fake.requests[1:]) == 40 - 24


def test_what_may_pass_is_tried_again(fake, files):
    outcomes = [RequestError("OVERLOADED", ""), RequestError("DRAINING", ""), ANSWER]
    outcomes += [RequestError("MODEL_FAILED", "no")] * 3 + [RequestError("ADAPTER", "gone")]
    fake.script["Generate"] = lambda _: outcomes.pop(0)
    files.write(*map(line, "abc"))
    assert files.run(fake.address, "--concurrency", 1).exit_code == 0
    assert ([each["response"]["status_code"] for each in files.read()], outcomes) == ([200, 500, 404], [])


@pytest.mark.parametrize("reason", ["NOT_READY", "BAD_TOKEN"])
def test_a_service_that_cannot_serve_leaves_the_lines_for_the_next_run(fake, files, reason):
    files.write(line("a"))
    fake.script["Generate"] = RequestError(reason, "not now")
    result = files.run(fake.address, "--retry-seconds", 0.05)
    assert (result.exit_code, files.read()) == (1, []) and "not now" in result.stderr
    with closed_port() as address:
        assert "no service answers" in files.run(address).stderr


def test_a_misspelt_model_stops_the_batch_once_an_executor_can_tell(fake, files):
    files.write(line("a"))
    fingerprints = [[], [], ["fp"]]
    fake.script["ListModels"] = lambda _: pb.ListModelsResponse(
        models=[{"name": "fake", "fingerprints": fingerprints.pop(0)}]
    )
    result = files.run(fake.address, "--model", "fkae")
    assert (result.exit_code, files.read(), fingerprints) == (1, [], []) and "only fake" in result.stderr


def test_an_output_that_is_not_this_inputs_is_left_alone(fake, files):
    files.write(line("a"))
    files.run(fake.address)
    files.write(line("a", prompt="changed"))
    for content, words in (files.answers.read_text(), "line 1 has changed"), ("my notes", "isn't a batch's"):
        files.answers.write_text(content)
        result = files.run(fake.address)
        assert (result.exit_code, files.answers.read_text()) == (1, content) and words in result.stderr
    files.answers = files.requests
    assert files.run(fake.address).exit_code == 2
