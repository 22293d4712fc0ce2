"""How the frontend turns text into an embedder's ids, under the checkpoint's less usual settings."""

import json
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer
from transformers import BertTokenizer

from tests.support.tiny_encoders import unigram, word_piece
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
    as_ids = pb.EmbedRequest(inputs=[{"tokens": {"ids": theirs(LONG).input_ids}}], truncate=True)
    assert ids_of(retrieval.embedding(as_ids, model, CALL)) == theirs([LONG], truncation=True).input_ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [21, 22])
@pytest.mark.parametrize("query", [CORPUS[1], "quick " * 300], ids=["short", "long"])
def test_the_longer_of_a_pair_is_cut_first(side, limit, query, tmp_path):
    """A text's start may have more tokens than another's, though the whole has fewer."""
    theirs = word_piece()
    theirs.save_pretrained(tmp_path)
    theirs.truncation_side, theirs.model_max_length = side, limit
    model = model_of(tmp_path, tokenizer_config={"truncation_side": side, "model_max_length": limit})
    texts = [LONG, "fox " * 17, *(word * count for word in ("a ", "quick    ") for count in (299, 300, 301))]
    pairs = retrieval.reranking(pb.RerankRequest(query=query, documents=texts, truncate=True), model, CALL)
    expected = theirs([query] * len(texts), texts, truncation=True)
    assert ids_of(pairs) == expected.input_ids
    assert list(pairs.second_segments) == [types.index(1) for types in expected.token_type_ids]


@pytest.mark.parametrize(("make", "end"), [(word_piece, "[SEP]"), (unigram, "</s>")])
def test_a_spelled_end_and_long_runs_of_few_tokens_are_read_as_the_tokenizer_does(make, end, tmp_path):
    make().save_pretrained(tmp_path)
    texts = [f"fox {end}", end, "fox" + " " * 70_000 + "dog", "fox " + "日" * 70_000 * (make is unigram)]
    assert ids_of(work_for(model_of(tmp_path), *texts)) == make()(texts).input_ids


def test_lower_case_spares_special_tokens_and_has_no_final_sigma(tmp_path):
    write_tokenizer(tmp_path)
    cased = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    model = model_of(tmp_path, sentence_bert_config={"do_lower_case": True})
    expected = [cased.encode(text).ids for text in ("the fox", "οδοσ")]
    assert ids_of(work_for(model, "The FOX", "ΟΔΟΣ")) == expected
    word_piece().save_pretrained(tmp_path)
    assert ids_of(work_for(model_of(tmp_path), "A [SEP] B")) == word_piece()(["a [SEP] b"]).input_ids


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
