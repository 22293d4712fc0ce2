"""The executor's side, through its engine: families, pooling modules, classifiers and scheduling."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from tests.support.cpu_kernels import REFERENCE, cpu
from tests.support.host_cuda import host_kernels
from tests.support.tiny_encoders import CONTEXT, write_embedder, write_encoder
from tests.support.tiny_models import CORPUS, VOCAB_SIZE
from tests.support.toy_runner import Rig
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor import engine
from tokenloom_executor.assembly import load_runner

_RNG = random.Random(0)
# With RoBERTa's padding token inside one, since its positions skip that.
INPUTS = [[_RNG.randrange(4, VOCAB_SIZE) for _ in range(n)] for n in (CONTEXT, 1, 17, 33, 2)] + [[5, 1, 9, 7]]
FAMILIES = ["bert", "xlm-roberta", "modernbert"]


def rig_for(folder, kernels=None, **settings):
    settings = ExecutorSettings(model=str(folder), **{"max_batch_tokens": 40, "kv_pages": 32} | settings)
    return Rig(load_runner(settings, kernels or cpu()), token_count=VOCAB_SIZE)


def send(rig, inputs, **fields):
    rig.send(
        embeddings=[{"id": (number := rig.new_id()), "inputs": [{"ids": ids} for ids in inputs], **fields}]
    )
    return number


def vectors_of(answer):
    assert answer.HasField("embed"), answer
    return torch.tensor([vector.values for vector in answer.embed.embeddings])


def embed(rig, inputs=INPUTS, **fields):
    number = send(rig, inputs, **fields)
    rig.settle()
    rig.assert_at_rest()
    return vectors_of(rig.answers[number])


@torch.no_grad()
def states(model, inputs=INPUTS):
    return [model.base_model(torch.tensor([ids])).last_hidden_state[0].float() for ids in inputs]


def means(model):
    return torch.stack([each.mean(0) for each in states(model)])


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    write_encoder(folder := tmp_path_factory.mktemp("bert"), "bert")
    return folder


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in [*FAMILIES, "roberta"]),
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "num_attention_heads": 8}),
        ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "local_attention": 7}),
    ],
)
def test_a_family_matches_transformers_under_each_pooling(family, config, tmp_path):
    expected = states(write_encoder(tmp_path, family, AutoModelForMaskedLM, **config))
    for rig in rig_for(tmp_path), rig_for(tmp_path, REFERENCE):
        assert_close(embed(rig), torch.stack([each.mean(0) for each in expected]))
        for pooling, row in (pb.POOLING_FIRST, 0), (pb.POOLING_LAST, -1):
            assert_close(embed(rig, pooling=pooling), torch.stack([each[row] for each in expected]))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_cuda_is_as_close_as_transformers_in_the_same_type(family, tmp_path):
    model = write_encoder(tmp_path, family)
    exact, narrow = means(model), means(model.bfloat16())
    rig = rig_for(tmp_path, host_kernels(reproducible=True))
    together = embed(rig)
    assert (together - exact).abs().max() <= 2 * (narrow - exact).abs().max()
    assert torch.equal(embed(rig, INPUTS[2:3])[0], together[2])


def test_older_spellings_of_configs_and_tensors_load(tmp_path):
    thetas = {"global_rope_theta": 500.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
    expected = means(write_encoder(tmp_path / "modern", "modernbert", **thetas))
    edit_json(tmp_path / "modern/config.json", rope_parameters=None, layer_types=None, **thetas)
    assert_close(embed(rig_for(tmp_path / "modern")), expected)

    expected = means(write_encoder(tmp_path, "bert"))
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in tensors.items()
    }
    save_file(tensors | {"embeddings.position_ids": torch.arange(CONTEXT)[None]}, path)
    assert_close(embed(rig_for(tmp_path)), expected)


def test_quantized_weights_stay_close(bert):
    exact, rounded = (embed(rig_for(bert, REFERENCE, quantize=format)) for format in ("none", "q8_0"))
    assert 0.999 < torch.cosine_similarity(exact, rounded).min() < 1


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {"num_labels": 1}) for family in [*FAMILIES, "qwen3"]),
        ("bert", {"num_labels": 2}),
        ("modernbert", {"num_labels": 1, "classifier_pooling": "mean", "classifier_bias": True}),
    ],
)
def test_a_classifier_gives_transformers_logit(family, config, tmp_path):
    model, expected = write_encoder(tmp_path, family, AutoModelForSequenceClassification, **config), []
    inputs = [*INPUTS, [8, 9, 0]]
    for ids in inputs:
        types = (
            {"token_type_ids": (torch.arange(len(ids))[None] >= len(ids) // 2).long()}
            if family == "bert"
            else {}
        )
        logits = model(torch.tensor([ids]), **types).logits[0].detach()
        expected.append(logits if len(logits) == 1 else logits.softmax(0)[1:].logit())
    rig = rig_for(tmp_path, REFERENCE if family == "qwen3" else None)
    assert rig.runner.facts.capabilities == (pb.CAPABILITY_RERANK,)
    assert_close(
        embed(rig, inputs, rerank=True, second_segments=[len(ids) // 2 for ids in inputs]),
        torch.stack(expected),
    )
    refused = send(rig, inputs)
    rig.settle()
    assert rig.answers[refused].failure.reason == "UNSUPPORTED"


PIPELINES = {
    "first": lambda: [Pooling(64, "cls"), Dense(64, 24), Normalize()],
    "joined": lambda: [Pooling(64, ["weightedmean", "max", "lasttoken", "mean_sqrt_len_tokens"])],
    "dense": lambda: [
        Pooling(64, "mean"),
        Dense(64, 80, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        Normalize(),
        Dense(80, 80, activation_function=None, use_residual=True),
        LayerNorm(80),
    ],
}


@pytest.mark.parametrize(
    ("family", "pipeline"), [*(("bert", name) for name in PIPELINES), ("qwen3", "joined"), ("qwen3", "dense")]
)
def test_the_modules_give_sentence_transformers_vector(family, pipeline, tmp_path):
    theirs = write_embedder(tmp_path, family, PIPELINES[pipeline]())
    texts = [*CORPUS, "", "fox"]
    inputs = theirs.tokenizer(texts, truncation=True).input_ids
    # A decoder takes these in several chunks, and the second time from its cache where it can.
    rig = rig_for(tmp_path, REFERENCE, max_batch_tokens=7)
    for _ in range(2):
        ours = embed(rig, inputs, normalize=pipeline == "first")
        assert_close(ours, theirs.encode(texts, convert_to_tensor=True))
    assert rig.runner.facts.pooler.size == theirs.get_embedding_dimension()
    # Saved with no output layer, a decoder can't generate either.
    assert rig.runner.facts.capabilities == (pb.CAPABILITY_EMBED,)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(family, tmp_path):
    write_encoder(tmp_path, family)
    rig = rig_for(tmp_path)
    alone = torch.cat([embed(rig, [ids]) for ids in INPUTS])
    assert torch.equal(embed(rig), alone)
    assert torch.equal(embed(rig_for(tmp_path, cpu(1), max_batch_tokens=500), INPUTS[::-1]).flip(0), alone)


def test_inputs_run_whole_and_only_a_steps_last_overruns_its_budget(bert):
    rig, steps = rig_for(bert), []
    submit = rig.runner.submit
    rig.runner.submit = lambda plan: (steps.append(plan.passes[::3]), submit(plan))
    embed(rig, INPUTS * 5)
    assert sorted(rows for step in steps for rows in step) == sorted(map(len, INPUTS * 5))
    assert all(sum(step[:-1]) < 40 for step in steps) and any(len(step) > 2 for step in steps)
    assert rig.cache.total == 0


def test_neither_a_large_call_nor_a_stream_of_small_ones_holds_another_up(bert):
    rig = rig_for(bert)
    bulk = send(rig, [INPUTS[3]] * 500)
    rig.turn(3)
    query = send(rig, [INPUTS[4]])
    rig.turn(12)
    assert query in rig.answers and bulk not in rig.answers
    rig.send(abort_ids=[bulk])
    long = send(rig, [INPUTS[0]], tenant={"name": "z"})
    for _ in range(3):
        for tenant in "ab":
            send(rig, [INPUTS[4]], tenant={"name": tenant})
        rig.turn()
    assert long in rig.answers
    rig.settle()
    rig.assert_at_rest()


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_step_that_lacks_memory_is_run_again(bert, overlaps, monkeypatch):
    monkeypatch.setattr(engine, "RETRY_PAUSES", [0])
    rig = rig_for(bert)
    expected, collect, calls = embed(rig), rig.runner.collect, iter(range(1000))

    def failing():
        if next(calls) == 1:
            raise MemoryError
        return collect()

    rig.runner.collect, rig.runner.overlaps = failing, overlaps
    assert torch.equal(embed(rig), expected)


def test_an_input_that_overflows_fails_only_its_own_request(tmp_path):
    write_encoder(tmp_path, "bert")
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][3] = 3e38
    save_file(tensors, path)
    rig = rig_for(tmp_path)
    expected, bad, good = embed(rig, INPUTS[2:3]), send(rig, [[5, 3, 5]]), send(rig, INPUTS[2:3])
    rig.settle()
    assert rig.answers[bad].failure.reason == "MODEL_FAILED"
    assert torch.equal(vectors_of(rig.answers[good]), expected)


@pytest.mark.parametrize(
    ("file", "changes", "settings", "cause"),
    [
        ("config.json", {"is_decoder": True}, {}, "is_decoder isn't supported"),
        ("config.json", {"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ("config.json", {"num_attention_heads": 5}, {}, "doesn't divide"),
        ("config.json", {}, {"speculate": "ngram"}, "--speculate is for decoders"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, {}, "'median' isn't supported"),
        ("2_Dense/config.json", {"in_features": 32}, {}, "in_features is 32"),
        ("2_Dense/config.json", {"out_features": 32}, {}, "has shape"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, {}, "'system' isn't supported"),
    ],
)
def test_what_would_come_out_wrong_stops_the_start(file, changes, settings, cause, tmp_path):
    write_embedder(tmp_path, "bert", PIPELINES["first"]())
    edit_json(tmp_path / file, **changes)
    with pytest.raises(StartupError, match=cause):
        rig_for(tmp_path, REFERENCE, **settings)


def test_a_module_outside_the_folder_and_a_classifier_of_many_labels_are_refused(tmp_path):
    write_encoder(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(StartupError, match="3 labels"):
        rig_for(tmp_path)
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "../other"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match="must name a folder beside it"):
        rig_for(tmp_path)
