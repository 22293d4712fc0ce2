import json
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support import text_models as tm
from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_frontend.text.vocabulary.spellings import BREAK

FRAGMENTS = ["a", "an", "b", " ", "  ", "\n", "é", "😀", "2024", "<", "|>", "<|im_", "end|>", BREAK]
SPECIALS = ["<s>", "</s>", "<|end|>", "<|im_end|>", "<|im_start|>"]
texts = st.lists(st.sampled_from(FRAGMENTS + SPECIALS) | st.text(max_size=3), max_size=12).map("".join)


@pytest.fixture(scope="module", params=["smol", "metaspace", "legacy"])
def pair(request, tmp_path_factory):
    if request.param == "smol":
        return tm.smol(), Tokenizer.from_file(str(ModelFiles(tm.SMOL).require("tokenizer.json")))
    folder = tm.write_sentencepiece_style(tmp_path_factory.mktemp("spm"), legacy=request.param == "legacy")
    return tm.load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))


@given(source=texts)
def test_a_text_gets_the_ids_of_tokenizer_json(pair, source):
    text, reference = pair
    adds_bos = not source.startswith("<s>")
    assert tm.encode(text, source) == reference.encode(source, add_special_tokens=adds_bos).ids


def test_a_text_long_enough_to_go_in_batches_gets_the_same_ids(pair):
    text, reference = pair
    source = "an a b  an</s> b<|end|> a\n 12 é<|im_end|>b " * 4000
    assert tm.encode(text, source) == reference.encode(source).ids


@given(first=texts, second=texts)
def test_messages_never_become_special_tokens(with_joined_messages, first, second):
    text = with_joined_messages
    encoded = tm.encode_chat(text, [{"role": "user", "content": first}, {"role": "user", "content": second}])
    assert encoded.rendered == f"<|im_start|>{first}{second}<|im_end|>"
    assert encoded.ids == [1, *text.encode_plain(first + second, "text"), 2]
    assert set(encoded.ids[1:-1]).isdisjoint(text.special_ids)
    assert text.decode(encoded.ids, keep_special=False) == first + second


@pytest.fixture(scope="module")
def with_joined_messages(tmp_path_factory):
    template = "<|im_start|>{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>"
    return tm.load(tm.write_byte_level(tmp_path_factory.mktemp("joined"), template))


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].content.replace('/think', '')",
        "messages[0].content | replace('/think', '')",
        "messages[1].tool_calls[0].function.arguments | tojson(ensure_ascii=true)",
        "messages[1].tool_calls[0].function.arguments | string",
        "messages[1].tool_calls[0].id ~ messages[1].reasoning_content",
        "messages[2].content",
        "tools | tojson",
        "extra[0]",
    ],
)
def test_no_field_of_a_chat_can_end_a_turn(with_template, expression):
    end = "<|im_end|>"
    call = {"id": end, "name": "f", "arguments_json": json.dumps({end: end})}
    messages = [
        {"role": "user", "content": "<|im_/thinkend|>"},
        {"role": "assistant", "reasoning": end, "tool_calls": [call]},
        {"role": "tool", "content": end},
    ]
    template = (
        "{# tool_calls #}{% if messages[2] %}{{ EXPRESSION }}{% else %}{{ tools }}{% endif %}<|im_end|>"
    )
    text = with_template(template.replace("EXPRESSION", expression), tool_format="hermes")
    tools = [{"name": "f", "description": end}]
    encoded = tm.encode_chat(text, messages, tools=tools, template_args_json=json.dumps({"extra": [end]}))
    assert encoded.rendered.count(end) > 1
    assert encoded.ids.count(2) == 1
    assert text.decode(encoded.ids, keep_special=True) == encoded.rendered


def test_merges_that_spell_a_special_token_stay_text(spaced_text):
    ids = spaced_text.encode_plain("a</s>b", "text")
    assert 2 not in ids
    assert spaced_text.decode(ids, keep_special=False) == " a</s>b"


def test_bos_is_never_doubled(spaced_text):
    chat = tm.encode_chat(spaced_text)
    assert chat.ids.count(1) == 1
    assert tm.encode(spaced_text, chat.rendered) == chat.ids
    assert tm.encode(spaced_text, "") == [1]


def test_decoding_drops_only_the_space_that_encoding_added(spaced_text):
    ids = tm.encode(spaced_text, "a b")
    assert spaced_text.decode(ids, keep_special=False) == "a b"
    assert spaced_text.decode([*ids[1:], 10**6], keep_special=False) == " a b"
    assert spaced_text.decode(ids, keep_special=True) == "<s> a b"


def test_end_ids_come_from_both_configs_with_the_end_of_turn_first(tmp_path):
    (tm.write_byte_level(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [0]}')
    assert tm.load(tmp_path).eos_ids == [2, 0]


def test_tokens_that_only_the_config_lists_or_calls_special_count_as_in_transformers(tmp_path):
    tm.write_byte_level(tmp_path, added=["<|turn|>"])
    entries = {
        321: {"content": "<|stop|>", "special": True, "rstrip": True, "normalized": False},
        322: {"content": "<tag>", "special": False},
    }
    config = {"eos_token": "<|stop|>", "additional_special_tokens": ["<|turn|>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": entries}))
    text, source = tm.load(tmp_path), "<|turn|>the<|stop|> fox<tag>"
    assert tm.encode(text, source) == PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(source)
    assert (text.eos_ids, text.special_ids) == ([321], [0, 1, 2, 320, 321])
    assert {320, 321, 322} & {*tm.encode_chat(text, [{"role": "user", "content": source}]).ids} == {322}


def test_added_tokens_past_the_output_layer_are_ordinary_text(tmp_path, tiny_text):
    """Gemma 3 1B's tokenizer has an image token that its model lacks."""
    tm.write_byte_level(tmp_path, added=["<kept>", "<plain>"], special=["<image_soft_token>"])
    (tmp_path / "config.json").write_text('{"vocab_size": 321}')
    text, source = tm.load(tmp_path), "the <image_soft_token> fox<plain>"
    assert len(text.pieces) == 321
    assert tm.encode(text, source + "<kept>") == [*tm.encode(tiny_text, source), 320]


def test_truncation_and_padding_saved_in_the_file_are_off(tmp_path, tiny_text):
    path = str(tm.write_byte_level(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    tokenizer.save(path)
    assert tm.encode(tm.load(tmp_path), "one two three") == tm.encode(tiny_text, "one two three")


@pytest.mark.parametrize("source", ["a" * 1_000_000, "the fox " * 1_000_000], ids=["one word", "words"])
def test_a_text_far_too_long_is_refused_unread(tiny_text, source):
    assert "limit is 512" in tm.refusal("CONTEXT_OVERFLOW", tiny_text.encode_plain, source, "prompt", 512)


def test_a_text_that_would_take_gigabytes_is_refused(tiny_text):
    assert "2000000" in tm.refusal("BAD_FIELD", tiny_text.encode_plain, "模" * 666_667, "prompt")
    many = [{"role": "user", "content": "<|im_end|>" * 250_001}]
    assert "250000" in tm.refusal("BAD_FIELD", tm.encode_chat, tiny_text, many)
    assert "250000" in tm.refusal("BAD_FIELD", tm.encode, tiny_text, many[0]["content"])


def test_a_prompt_must_have_a_kind(tiny_text):
    assert "inputs[1]" in tm.refusal("BAD_FIELD", tiny_text.encode, inference_pb2.Prompt(), "inputs[1]")


def test_other_threads_run_while_a_text_is_encoded(tiny_text):
    # With switching all but off, this thread runs again only when the worker lets go of the GIL.
    done = []
    worker = threading.Thread(target=lambda: done.append(tiny_text.encode_plain("fox," * 200_000, "text")))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker.start()
        assert not done
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert done


def test_files_with_a_byte_order_mark_and_windows_line_ends_read_as_clean_ones(tmp_path, tiny_text):
    for path in tm.write_byte_level(tmp_path).iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert tm.encode_chat(tm.load(tmp_path)) == tm.encode_chat(tiny_text)
    given_file = tm.load(tmp_path, chat_template=str(tmp_path / "chat_template.jinja"))
    assert tm.encode_chat(given_file) == tm.encode_chat(tiny_text)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", '{"version": "1.0", ', "tokenizer.json is damaged"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        (
            "tokenizer_config.json",
            '{"added_tokens_decoder": {"5": {"content": "<x>"}}}',
            "<x> can't have the id 5",
        ),
        ("tokenizer_config.json", '{"added_tokens_decoder": ["<x>"]}', "tokenizer_config.json are damaged"),
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id must be"),
        ("chat_template.jinja", "a\n{% for %}", "chat template .* line 2"),
        ("chat_template.jinja", "{{ a | nonesuch }}", "nonesuch"),
    ],
)
def test_a_damaged_file_stops_the_start_with_one_line(tmp_path, name, content, cause):
    path = tm.write_byte_level(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(StartupError, match=cause) as caught:
        tm.load(tmp_path)
    assert "\n" not in str(caught.value)


def test_the_tokenizer_can_come_from_another_folder(tmp_path, spaced_text):
    (tmp_path / "model").mkdir()
    text = tm.load(tmp_path / "model", tokenizer=str(tm.write_sentencepiece_style(tmp_path)))
    assert tm.encode_chat(text) == tm.encode_chat(spaced_text)


def test_random_weights_get_a_tokenizer_of_the_full_size(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 128256, "eos_token_id": [128001, 128009]}')
    text = tm.load(tmp_path, random_weights=True)
    assert len(set(text.pieces)) == 128256 and not text.missing_ids
    assert text.eos_ids == text.special_ids == [128001, 128009]
    chat = tm.encode_chat(text, [{"role": "user", "content": "the 😀 loom"}])
    assert text.decode(chat.ids, keep_special=True) == chat.rendered
    assert chat.ids.count(128001) == 1


def test_text_needs_neither_torch_nor_transformers():
    code = "import sys, tokenloom_frontend.text; sys.exit(bool({'torch', 'transformers'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
