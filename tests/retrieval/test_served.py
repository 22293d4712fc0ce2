"""Embed and Rerank from text, through both services and every door, against sentence-transformers."""

import asyncio
import contextlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForSequenceClassification
from typer.testing import CliRunner

import tokenloom
from tests.support.forked import ForkedService
from tests.support.processes import free_port, wait_until
from tests.support.tiny_encoders import CONTEXT, write_embedder, write_encoder
from tests.support.tiny_models import CORPUS
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_cli.main import app

SHORT = ["The quick fox.", "", "  ", "wärme 日本 sun?", "a weaver, [SEP] </s> the loom"]
LONG = " ".join(CORPUS * 40)
PROMPTS = {"query": "the quick: ", "document": "warm sun: "}
LIMIT = 40


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One frontend before two embedders and two rerankers."""
    root = tmp_path_factory.mktemp("retrieval")
    modules = [Pooling(64, "mean", include_prompt=False), Dense(64, 96)]
    prompts = {"prompts": PROMPTS, "default_prompt_name": "document"}
    theirs = {
        "encoder": write_embedder(root / "encoder", "bert", modules, LIMIT, **prompts),
        "decoder": write_embedder(
            root / "decoder", "qwen3", [Pooling(64, "lasttoken")], LIMIT, True, prompts=PROMPTS
        ),
    }
    # Where the library's older releases, and so most checkpoints, have these.
    (root / "decoder/sentence_bert_config.json").write_text(
        json.dumps({"max_seq_length": LIMIT, "do_lower_case": True})
    )
    for family in "bert", "xlm-roberta":
        write_encoder(root / family, family, AutoModelForSequenceClassification, num_labels=1)
        theirs[family] = CrossEncoder(
            str(root / family), max_length=CONTEXT, activation_fn=torch.nn.Identity()
        )
    names, http_port = {key: str(root / key) for key in theirs}, free_port()
    with contextlib.ExitStack() as stack:
        flags = ["--kv-pages", 64, "--max-batch-tokens", 32]
        executors = {key: stack.enter_context(ForkedService("executor", names[key], *flags)) for key in names}
        flags = [
            word for key, each in executors.items() for word in ("--executor", f"{names[key]}={each.address}")
        ]
        frontend = stack.enter_context(
            ForkedService("frontend", names["bert"], *flags, "--http-port", http_port)
        )
        for service in *executors.values(), frontend:
            service.wait_ready()
        client = stack.enter_context(tokenloom.Client(frontend.address))
        wait_until(lambda: len(client.list_models()) == len(names))
        url = f"http://127.0.0.1:{http_port}"
        yield SimpleNamespace(client=client, names=names, theirs=theirs, address=frontend.address, url=url)


def embed(served, key, inputs, **options):
    return np.array(served.client.embed(inputs, model=served.names[key], **options).vectors)


def logits(served, key, query, documents, **options):
    results = served.client.rerank(query, documents, model=served.names[key], **options).results
    return [result.logit for result in sorted(results, key=lambda result: result.index)]


def refusal(call, *arguments, **options):
    with pytest.raises(tokenloom.TokenloomError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.parametrize(("key", "tolerance"), [("encoder", 1e-5), ("decoder", 2e-3)])
@pytest.mark.parametrize(("prompt_name", "dimensions"), [(None, None), ("query", 10)])
def test_embed_gives_sentence_transformers_vectors(served, key, tolerance, prompt_name, dimensions):
    """A decoder's keys and values are float16."""
    texts = [*SHORT, LONG, "x" * 5000 + " fox"]
    ours = embed(served, key, texts, truncate=True, prompt_name=prompt_name, dimensions=dimensions)
    theirs = served.theirs[key].encode(texts, prompt_name, truncate_dim=dimensions, normalize_embeddings=True)
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("key", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("query", ["the lazy dog", "", "fox " * 45, "fox " * 20])
def test_rerank_gives_cross_encoders_logits_and_cuts_pairs_alike(served, key, query):
    documents = [*SHORT[::3], *CORPUS, LONG, *("sun " * count for count in (29, 31, 44, 45, 46))]
    theirs = served.theirs[key].predict([(query, document) for document in documents])
    np.testing.assert_allclose(
        logits(served, key, query, documents, truncate=True), theirs, atol=1e-4, rtol=0
    )


def test_results_come_best_first_with_ties_to_the_lower_index(served):
    documents, model = [*CORPUS, "", *CORPUS], served.names["bert"]
    ranking = served.client.rerank("fox", documents, model=model)
    order = [(-result.logit, result.index) for result in ranking.results]
    assert order == sorted(order) and len(order) == 5 and len({logit for logit, _ in order}) == 3
    assert all(each.score == pytest.approx(1 / (1 + math.exp(-each.logit))) for each in ranking.results)
    pairs = served.theirs["bert"].tokenizer(["fox"] * 5, documents).input_ids
    assert ranking.usage.prompt_tokens == sum(map(len, pairs)) and ranking.fingerprint
    for top_n in 2, 9:
        assert (
            served.client.rerank("fox", documents, model=model, top_n=top_n).results
            == ranking.results[:top_n]
        )


@pytest.mark.parametrize(("key", "separator"), [("bert", "[SEP]"), ("xlm-roberta", "</s>")])
def test_a_separator_that_a_document_spells_stays_text(served, key, separator):
    plain, spelled = (
        served.client.rerank("fox", [text], model=served.names[key]).usage.prompt_tokens
        for text in ("", separator)
    )
    assert spelled - plain > 2


def test_every_door_gives_the_same_answers(served):
    model, embedder = served.names["bert"], served.names["encoder"]
    expected = [(each.index, each.score) for each in served.client.rerank("fox", SHORT, model=model).results]
    vectors = embed(served, "encoder", [LONG], truncate=True, prompt_name="query")

    async def ask():
        async with tokenloom.AsyncClient(served.address) as client:
            return await client.rerank("fox", iter(SHORT), model=model)

    assert [(each.index, each.score) for each in asyncio.run(ask()).results] == expected

    body = {"model": model, "query": "fox", "documents": SHORT}
    results = httpx.post(f"{served.url}/v1/rerank", json=body).json()["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == expected
    assert httpx.post(f"{served.url}/v1/rerank", json=body | {"cache_salt": "s"}).status_code == 400
    body = {"model": embedder, "input": LONG, "truncate": True, "prompt_name": "query"}
    [entry] = httpx.post(f"{served.url}/v1/embeddings", json=body).json()["data"]
    assert np.array_equal(np.float32(entry["embedding"]), vectors[0])

    def run(command, *words, **options):
        return CliRunner().invoke(app, [command, "--address", served.address, *words], **options)

    piped = run("rerank", "--model", model, "--json", "fox", input="\r\n".join(SHORT))
    assert [(each["index"], each["score"]) for each in json.loads(piped.output)] == expected
    table = run("rerank", "--model", model, "--top-n", "1", "fox", *SHORT).output
    assert table.splitlines()[-1].split()[:2] == [str(expected[0][0]), f"{expected[0][1]:.4f}"]
    printed = run("embed", "--model", embedder, "--truncate", "--prompt-name", "query", LONG).output
    assert json.loads(printed) == vectors[0].tolist()
    assert run("rerank", "--model", model, "fox", input="").exit_code == 2


def test_a_model_lists_what_it_can_do_and_says_so_when_asked_for_more(served):
    client, encoder, reranker = served.client, served.names["encoder"], served.names["bert"]
    listed = {model.name: (list(model.capabilities), model.context_length) for model in client.list_models()}
    assert listed[encoder] == ([pb.CAPABILITY_EMBED], LIMIT)
    assert listed[reranker] == ([pb.CAPABILITY_RERANK], CONTEXT)
    for error, ability in [
        (refusal(client.generate, "a", model=encoder), "can only embed"),
        (refusal(client.generate, [{"role": "user", "content": "a"}], model=reranker), "can only rerank"),
        (refusal(client.score, "a", ["b"], model=encoder), "can only embed"),
        (refusal(client.session, model=encoder), "can only embed"),
        (refusal(client.rerank, "a", ["b"], model=encoder), "can only embed"),
        (refusal(client.embed, ["a"], model=reranker), "can only rerank"),
        (refusal(embed, served, "decoder", ["a"], pooling="first"), "POOLING_FIRST"),
    ]:
        assert error.reason == "UNSUPPORTED" and ability in error.message
    assert all(executor.ready for executor in client.stats())
    tokenized = httpx.post(f"{served.url}/tokenize", json={"model": encoder, "prompt": "a"})
    assert tokenized.json()["max_model_len"] == LIMIT


def test_a_long_document_is_cut_where_coheres_clients_expect_it(served):
    def post(path, **fields):
        body = {"model": served.names["bert"], "query": "fox", "documents": [LONG]}
        return httpx.post(served.url + path, json=body | fields).json()

    cut = post("/v1/rerank", truncate=True)["results"]
    assert post("/v2/rerank")["results"] == post("/rerank", max_tokens_per_doc=CONTEXT)["results"] == cut
    for answer in post("/v1/rerank"), post("/v2/rerank", truncate=False), post("/rerank", truncation=True):
        assert "set truncate" in answer["error"]["message"]
    assert f"{CONTEXT} tokens" in post("/v2/rerank", max_tokens_per_doc=CONTEXT - 1)["error"]["message"]


def test_a_lone_encoder_names_itself_and_has_metrics_with_no_pages(served):
    model, ports = served.names["encoder"], (free_port(), free_port())
    [executor] = (each.address for each in served.client.stats() if each.model == model)
    flags = "--executor", executor, "--http-port", ports[0], "--metrics-port", ports[1]
    with ForkedService("frontend", model, *flags) as frontend:
        frontend.wait_ready()
        door, metrics = (f"http://127.0.0.1:{port}" for port in ports)
        assert httpx.post(f"{door}/v1/embeddings", json={"input": "a"}).json()["model"] == model
        assert "vllm:kv_cache_usage_perc 0.0" in httpx.get(f"{door}/metrics").text
        assert "tokenloom_executor_waiting{" in httpx.get(f"{metrics}/metrics").text


@pytest.mark.parametrize(
    ("call", "reason", "field"),
    [
        (lambda served: embed(served, "encoder", ["a", LONG]), "CONTEXT_OVERFLOW", "inputs[1]"),
        (
            lambda served: embed(served, "decoder", ["a", "a", [5] * (LIMIT + 1)]),
            "CONTEXT_OVERFLOW",
            "inputs[2]",
        ),
        (lambda served: embed(served, "encoder", ["a"], dimensions=97), "BAD_FIELD", "dimensions"),
        (lambda served: embed(served, "encoder", ["a"], prompt_name="other"), "BAD_FIELD", "prompt_name"),
        (lambda served: embed(served, "encoder", [[5]], prompt_name="query"), "BAD_FIELD", "inputs[0]"),
        (
            lambda served: logits(served, "bert", "fox " * 40, ["a", "sun " * 22]),
            "CONTEXT_OVERFLOW",
            "documents[1]",
        ),
        (lambda served: logits(served, "bert", LONG, ["a"]), "CONTEXT_OVERFLOW", "query"),
        (lambda served: logits(served, "bert", "a", []), "BAD_FIELD", "documents"),
        (lambda served: logits(served, "bert", "a", ["b"] * 2049), "BAD_FIELD", "documents"),
    ],
)
def test_bad_input_is_named(served, call, reason, field):
    error = refusal(call, served)
    assert (error.reason, error.metadata["field"]) == (reason, field)


def test_inputs_at_the_limits_pass(served):
    assert embed(served, "encoder", [[5] * LIMIT], dimensions=96).shape == (1, 96)
    assert len(logits(served, "bert", "fox " * 40, ["sun " * 21])) == 1


@pytest.mark.parametrize("key", ["bert", "xlm-roberta"])
def test_tokenize_and_detokenize_match_the_tokenizer(served, key):
    tokenizer, model = served.theirs[key].tokenizer, served.names[key]
    for text in [*SHORT, LONG * 20]:
        assert served.client.tokenize(text, model=model) == tokenizer(text).input_ids
    ids = tokenizer("the foxes jump, and sleep.").input_ids
    assert served.client.detokenize(ids, model=model) == "the foxes jump, and sleep."


@pytest.mark.large
def test_a_rerank_outlives_its_executor_with_the_same_bits(served):
    model, documents = served.names["bert"], [f"{LONG[n:]} fox" for n in range(2000)]
    expected = served.client.rerank("dog", documents, model=model, truncate=True).results
    flags = ["--max-batch-tokens", 1]
    with (
        ForkedService("executor", model, *flags) as doomed,
        ForkedService("frontend", model, "--executor", doomed.wait_ready().address) as frontend,
        tokenloom.Client(frontend.wait_ready().address, max_retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        answer = pool.submit(client.rerank, "dog", documents, truncate=True)
        wait_until(lambda: frontend.stats().steps)
        doomed.process.kill()
        doomed.process.wait()
        with ForkedService("executor", model, port=doomed.port):
            assert answer.result().results == expected
        assert "resubmitting" in frontend.log
