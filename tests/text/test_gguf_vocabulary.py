import io
import json

import gguf
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from tests.support import text_models as tm
from tests.support.tiny_models import CORPUS
from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles

SAMPLE = "<|im_start|>It's 2024:   the fox\n\n  é😀<|im_end|> a+=b"
# Runs of spaces tie, as in Llama 2. The last piece spans two words.
SCORED = {
    "▁": -9,
    "a": -9,
    "b": -9,
    "▁▁": -1,
    "▁▁▁": -1,
    "▁▁▁▁": -1,
    "▁a": -3,
    "ab": -2,
    "aa": -2,
    "b▁a": -2.5,
}
SCORED_SAMPLE = "aaab      a b ab</s> a<u>é<|end|>  b"
# From llama-tokenize, on the files that these tests write.
LLAMA_CPP_IDS = {
    "smollm": "216 1 1589 506 216 34 32 34 36 42 256 260 16438 8866 26411 10813 242 218 2 253 32657 82",
    "llama-bpe": "1 216 1 1589 506 216 34 32 34 36 42 256 260 16438 1116 216 26411 10813 242 218 2 "
    "253 32657 82",
    "qwen2": "216 1 1589 506 216 34 32 34 36 42 256 260 16438 1116 216 26411 10813 242 218 2 253 32657 82",
    "tekken": "1 216 1 1589 506 216 34 32 34 36 42 256 260 16438 1116 216 26411 10813 242 218 2 253 32657 82",
    "default": "216 1 1589 23 99 216 34 32 34 36 42 256 260 16438 8866 26411 10813 242 218 2 253 32657 82",
    "llama": "1 262 270 269 267 265 263 262 264 262 269 2 265 263 4 262 201 175 3 266 264",
    "Phi-3": "1 262 270 269 267 265 263 262 264 262 269 2 268 4 262 201 175 3 262 264",
}


def write_gguf(path, name="test", **fields):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    for field, value in fields.items():
        getattr(writer, f"add_{field}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_smol(path, pre):
    files = ModelFiles(tm.SMOL)
    model = json.loads(files.read_text("tokenizer.json"))["model"]
    return write_gguf(
        path,
        tokenizer_model="gpt2",
        tokenizer_pre=pre,
        token_list=sorted(model["vocab"], key=model["vocab"].get),
        token_types=[3] * 17 + [1] * (len(model["vocab"]) - 17),
        token_merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]],
        bos_token_id=1,
        eos_token_id=2,
        chat_template=files.read_json("tokenizer_config.json")["chat_template"],
    )


def write_scored(path, name="test", **changes):
    fields = {
        "tokenizer_model": "llama",
        "token_list": [
            "<unk>",
            "<s>",
            "</s>",
            "<|end|>",
            "<u>",
            "<|endoftext|>",
            *(f"<0x{b:02X}>" for b in range(256)),
            *SCORED,
        ],
        "token_types": [2, 3, 3, 3, 4, 3] + [6] * 256 + [1] * len(SCORED),
        "token_scores": [0.0] * 262 + [float(score) for score in SCORED.values()],
    }
    return write_gguf(path, name, **fields | changes)


@pytest.mark.parametrize("pre", ["smollm", "llama-bpe", "qwen2", "tekken", "default"])
def test_a_byte_level_vocabulary_gives_the_ids_of_llama_cpp(tmp_path, pre):
    text = tm.load(write_smol(tmp_path / "model.gguf", pre))
    assert tm.encode(text, f" {SAMPLE}") == list(map(int, LLAMA_CPP_IDS[pre].split()))
    if pre == "smollm":
        messages = [{"role": "user", "content": SAMPLE}]
        assert tm.encode_chat(text, messages) == tm.encode_chat(tm.smol(), messages)
        assert (text.pieces, text.special_ids, text.eos_ids) == (
            tm.smol().pieces,
            tm.smol().special_ids,
            [2, 0],
        )


@pytest.mark.parametrize("name", ["llama", "Phi-3"])
def test_a_sentencepiece_vocabulary_gives_the_ids_of_llama_cpp(tmp_path, name):
    text = tm.load(write_scored(tmp_path / "model.gguf", name))
    assert tm.encode(text, SCORED_SAMPLE) == list(map(int, LLAMA_CPP_IDS[name].split()))
    assert text.eos_ids == [2, 3, 5]


def test_a_trained_vocabulary_gives_the_ids_of_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, "a    dog   in  the     sun"] * 3),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    path = write_gguf(
        tmp_path / "model.gguf",
        tokenizer_model="llama",
        token_list=[reference.id_to_piece(token_id) for token_id in range(380)],
        token_scores=[reference.get_score(token_id) for token_id in range(380)],
        token_types=[2, 3, 3] + [6] * 256 + [1] * 121,
    )
    text = tm.load(path)

    @given(st.lists(st.sampled_from([*CORPUS[0].split(), " ", " ", "   ", "\n", "é", "😀"]), max_size=20))
    def check(words):
        ids = tm.encode(text, source := "".join(words))
        assert ids == reference.encode(source, add_bos=True)
        assert text.decode(ids, keep_special=False) == source

    check()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer_model": "bert"}, "tokenizer.ggml.model is 'bert'"),
        ({"token_scores": [0.0]}, "scores has 1 entries"),
        ({"token_list": [1, 2]}, "tokens is missing, or isn't"),
        ({"tokenizer_model": "gpt2"}, "merges is missing"),
        ({"tokenizer_model": "gpt2", "token_merges": ["x y"]}, "merges doesn't fit"),
        ({"tokenizer_model": "gpt2", "token_merges": ["a b"], "tokenizer_pre": "new"}, "pre is 'new'"),
    ],
)
def test_a_vocabulary_that_cannot_be_served_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(StartupError, match=f"model.gguf.*{cause}"):
        tm.load(write_scored(tmp_path / "model.gguf", **changes))


def test_the_files_end_tokens_still_count_with_another_tokenizer(tmp_path, tiny_text):
    model = write_gguf(tmp_path / "model.gguf", eos_token_id=1, eot_token_id=7)
    flag = tm.write_tiktoken(tmp_path, tiny_text)
    assert tm.load(model, tokenizer=flag).eos_ids == [2, 0, 1, 7]
    # These it names only by their spelling.
    assert tm.load(write_scored(tmp_path / "other.gguf"), tokenizer=flag).eos_ids == [2, 0, 3, 5]


def test_where_turns_have_parts_the_end_of_a_part_ends_no_choice(tmp_path):
    tokens = ["a", "<|end|>", "<|call|>", "<|return|>"]
    fields = {"token_list": [*tokens, "aa"], "token_types": [1, 3, 3, 3, 1], "token_merges": ["a a"]}
    assert tm.load(write_gguf(tmp_path / "model.gguf", tokenizer_model="gpt2", **fields)).eos_ids == [2, 3]


def test_gemma_4s_vocabulary_merges_by_rank_over_characters(tmp_path):
    merges = ["▁ a", "a b", "▁ ▁"]
    text = tm.load(
        write_scored(tmp_path / "model.gguf", tokenizer_model="gemma4", token_merges=merges, bos_token_id=1)
    )
    assert [text.pieces[each] for each in tm.encode(text, "ab ab  é")] == [
        *(b"<s>", b"ab", b" a", b"b", b"  ", b"\xc3", b"\xa9")
    ]


def test_an_added_token_that_the_template_writes_stays_text_in_a_message(tmp_path):
    text = tm.load(write_scored(tmp_path / "model.gguf", chat_template="<u>{{ messages[0].content }}"))
    assert tm.encode_chat(text, [{"role": "user", "content": "a<u>"}]).ids.count(4) == 1
    assert tm.encode(text, "a<u>").count(4) == 1
