"""How the frontend turns text into an embedder's ids, under the checkpoint's less usual settings."""

import json
from types import SimpleNamespace

import pytest
from transformers import BertTokenizer

from tests.support.tiny_encoders import word_piece
from tests.support.tiny_models import CORPUS, EOS_ID, VOCAB_SIZE, write_tokenizer
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError, StartupError
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.core import retrieval
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.text.loading import load_text

LONG = " ".join(CORPUS * 30)
ACCOUNT = SimpleNamespace(priority=lambda asked: asked, to_proto=executor_pb2.Tenant)
CALL = SimpleNamespace(request_id="", traceparent="", account=ACCOUNT, cache_scope=str.encode)


def model_of(folder, capability=pb.CAPABILITY_EMBED, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    settings = FrontendSettings(model=str(folder))
    model = ServedModel(settings, [], lambda: None)
    model._text = load_text(settings)
    info = {"context_length": 50, "vocab_size": VOCAB_SIZE, "hidden_size": 8, "capabilities": [capability]}
    model.pool.welcome = executor_pb2.Welcome(model=info)
    return model


def work_for(model, *texts, **fields):
    return retrieval.embedding(
        pb.EmbedRequest(inputs=[{"text": text} for text in texts], **fields), model, CALL
    )


def ids_of(work):
    return [list(each.ids) for each in work.inputs]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizers_own_limit_and_side_are_kept(side, tmp_path):
    theirs = word_piece()
    theirs.save_pretrained(tmp_path)
    theirs.truncation_side, theirs.model_max_length = side, 21
    model = model_of(tmp_path, tokenizer_config={"truncation_side": side, "model_max_length": 21})
    texts = [LONG, " " * 3000 + CORPUS[0] + " " * 3000, *("fox " * count + "dog" for count in (17, 18, 19))]
    assert ids_of(work_for(model, *texts, truncate=True)) == theirs(texts, truncation=True).input_ids
    pairs = retrieval.reranking(
        pb.RerankRequest(query=CORPUS[1], documents=texts, truncate=True), model, CALL
    )
    expected = theirs([CORPUS[1]] * len(texts), texts, truncation=True)
    assert ids_of(pairs) == expected.input_ids
    assert list(pairs.second_segments) == [types.index(1) for types in expected.token_type_ids]


@pytest.mark.parametrize("lower_case", [False, True])
def test_a_vocab_txt_stands_for_a_tokenizer_json(lower_case, tmp_path):
    vocabulary = word_piece().get_vocab()
    (tmp_path / "vocab.txt").write_text("\n".join([*sorted(vocabulary, key=vocabulary.get), "[MASK]"]))
    model = model_of(tmp_path, tokenizer_config={"do_lower_case": lower_case})
    texts = ["The Föx sleeps, 日本.", "[MASK] foxes", ""]
    assert ids_of(work_for(model, *texts)) == BertTokenizer.from_pretrained(tmp_path)(texts).input_ids


def test_a_plain_decoder_embeds_an_empty_text_and_keeps_its_whole_context(tmp_path):
    write_tokenizer(tmp_path)
    config = {"eos_token": "<|im_end|>", "model_max_length": 5}
    model = model_of(tmp_path, pb.CAPABILITY_GENERATE, tokenizer_config=config)
    empty, long = ids_of(work_for(model, "", LONG, truncate=True))
    assert empty == [EOS_ID] and len(long) == 50


def test_a_saved_truncate_dim_is_the_default(tmp_path):
    write_tokenizer(tmp_path)
    model = model_of(tmp_path, config_sentence_transformers={"truncate_dim": 4})
    assert [work_for(model, "a", dimensions=asked).dimensions for asked in (0, 6)] == [4, 6]


def test_text_for_a_model_that_takes_chats_is_refused(tmp_path):
    write_tokenizer(tmp_path)
    model = model_of(tmp_path, sentence_bert_config={"modality_config": {"text": {}, "message": {}}})
    with pytest.raises(RequestError, match="chat template"):
        work_for(model, "a")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"sentence_bert_config": {"max_seq_length": -1}}, "sentence_bert_config.json: max_seq_length"),
        ({"config_sentence_transformers": {"prompts": ["query"]}}, "prompts"),
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "has no prompt 'query'"),
    ],
)
def test_damaged_settings_stop_the_start(files, cause, tmp_path):
    write_tokenizer(tmp_path)
    with pytest.raises(StartupError, match=cause):
        model_of(tmp_path, **files)
