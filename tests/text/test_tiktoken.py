import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken_ext import openai_public
from tokenizers import Tokenizer

from tests.support import text_models as tm
from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_frontend.text.vocabulary.patterns import NAMED_PATTERNS

GPT2 = "openai-community/gpt2"
FRAGMENTS = [
    "The",
    "the",
    "'S",
    "'ll",
    " ",
    "  ",
    "\n",
    "\r\n",
    "12345",
    "é",
    "中文",
    "😀",
    "!/",
    "<|endoftext|>",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    text = tm.load(GPT2, tokenizer=tm.write_tiktoken(tmp_path_factory.mktemp("ranks"), tm.load(GPT2)))
    return text, Tokenizer.from_file(str(ModelFiles(GPT2).require("tokenizer.json")))


@given(source=texts)
def test_ranks_from_gpt2_give_the_ids_of_its_tokenizer_json(gpt2, source):
    text, reference = gpt2
    ids = tm.encode(text, source)
    assert ids == reference.encode(source).ids
    assert tm.join(tm.stream(tm.prepare(text, prompt={"text": "a"}), ids)).text == reference.decode(ids)


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_a_named_pattern_cuts_as_tiktokens_own(monkeypatch, gpt2, name):
    ranks = {piece: token_id for token_id, piece in enumerate(gpt2[0].pieces[:50256])}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    ours, theirs = (
        tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        for pattern in (NAMED_PATTERNS[name], getattr(openai_public, name)()["pat_str"])
    )

    @given(texts)
    def check(source):
        assert ours.encode_ordinary(source) == theirs.encode_ordinary(source)

    check()


def test_a_named_encoding_comes_from_tiktokens_registry(monkeypatch, tmp_path):
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding(
        "", pat_str=r"(?s).", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 258}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", encoding)
    text = tm.load(tmp_path, tokenizer="tiktoken:cl100k_base")
    assert (tm.encode(text, "a<|endoftext|>"), text.eos_ids, text.missing_ids) == (
        [97, 258],
        [258],
        [256, 257],
    )
    with pytest.raises(StartupError, match=r"one of .*o200k_base"):
        tm.load(tmp_path, tokenizer="tiktoken:nonesuch")


@pytest.mark.parametrize("char", ["a", " ", "中"])
def test_one_character_half_a_million_times_is_refused(gpt2, char):
    text, _ = gpt2
    assert "100000" in tm.refusal("BAD_FIELD", tm.encode, text, char * 500_000)
    assert text.decode(tm.encode(text, char * 100_000), keep_special=False) == char * 100_000


def test_chats_use_the_models_template_and_files_may_come_from_windows(tmp_path, tiny_text):
    flag = tm.write_tiktoken(tm.write_byte_level(tmp_path), tiny_text)
    for name in ("encoding.json", "ranks.tiktoken"):
        (tmp_path / name).write_bytes(
            b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n")
        )
    text, messages = tm.load(tmp_path, tokenizer=flag), [{"role": "user", "content": "the fox<|im_end|>"}]
    assert tm.encode_chat(text, messages) == tm.encode_chat(tiny_text, messages)
    assert text.eos_ids[0] == 2


def test_a_llama3_rank_file_needs_no_flag(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 512}')
    tm.write_ranks(tmp_path / "tokenizer.model", tm.load(tmp_path, random_weights=True))
    text, count = tm.load(tmp_path), 511
    assert len(text.pieces) == count + 256
    assert tm.encode(text, "a<|eot_id|>") == [count, 97, count + 9]
    assert text.eos_ids == [count + 9, count + 8, count + 1]
    assert tm.encode_chat(text).rendered == (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ranks": "absent"}, "absent"),
        ({"ranks": "encoding.json"}, "line 1 of"),
        ({"ranks": "short"}, "no token for the byte"),
        ({"pattern": "("}, "arenthes"),
        ({"pattern": "gtp2"}, "neither an encoding's name"),
        ({"pattern": ".*"}, "pattern"),
        ({"pattern": r"[ -ÿ]+|\s+"}, "covers all text"),
        ({"patern": "gpt2"}, "must be an object of"),
        ({"special_tokens": {"<x>": 5}}, "id of its own"),
        ({"special_tokens": ["<x>"]}, "must map"),
    ],
)
def test_a_bad_description_stops_the_start_and_names_the_cause(tmp_path, tiny_text, change, cause):
    flag, path = tm.write_tiktoken(tmp_path, tiny_text), tmp_path / "encoding.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    (tmp_path / "short").write_text("YQ== 0\n")
    with pytest.raises(StartupError, match=f"encoding.json.*{cause}"):
        tm.load(tmp_path, tokenizer=flag)
