import asyncio
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import text_models as tm
from tokenloom_frontend.text.output.stop_strings import StopStrings


def run(text, ids, reason=tm.STOP, **stopping):
    return tm.stream(tm.prepare(text, prompt={"text": "a"}, stopping=stopping), ids, reason)


def test_a_character_split_over_tokens_arrives_whole(tiny_text):
    deltas = run(tiny_text, tm.byte_ids(tiny_text, "中😀".encode()))
    assert [delta.text for delta in deltas] == ["", "", "中", "", "", "", "😀", ""]


def test_leading_and_repeated_spaces_survive(spaced_text):
    assert tm.join(run(spaced_text, spaced_text.encode_plain("an     b", "text"))).text == " an     b"


def test_only_a_stray_byte_is_replaced(spaced_text):
    ids = tm.byte_ids(spaced_text, "中".encode() + b"\x80a\xe4")
    assert [delta.text for delta in run(spaced_text, ids)] == ["", "", "中", "\ufffd", "a", "", "\ufffd"]
    assert spaced_text.decode(ids, keep_special=False) == "中\ufffda\ufffd"


@given(st.lists(st.integers(0, 319), max_size=40))
def test_joined_deltas_equal_the_whole_text(tiny_text, ids):
    data = b"".join(tiny_text.pieces[token_id] for token_id in ids if token_id not in tiny_text.special_ids)
    assert tm.join(run(tiny_text, ids)).text == data.decode(errors="replace") == tiny_text.decode(ids, False)


def test_no_part_of_a_stop_string_is_sent():
    text = tm.smol()
    deltas = run(text, text.encode_plain(" brown fox jumps", "text"), strings=["own fox"])
    assert [delta.text for delta in deltas] == [" br", "", ""]
    assert (deltas[-1].finish_reason, deltas[-1].stop_string) == (tm.STOP, "own fox")

    cut_short = tm.join(run(text, text.encode_plain(" brown", "text"), tm.LENGTH, strings=["own fox"]))
    assert (cut_short.text, cut_short.finish_reason, cut_short.stop_string) == (" brown", tm.LENGTH, "")


def test_a_stop_string_within_min_tokens_never_counts(tiny_text):
    source = "a\n" + "b" * 20 + "\nc"
    whole = tm.join(run(tiny_text, tm.byte_ids(tiny_text, source.encode()), strings=["\n"], min_tokens=20))
    assert whole.text == source[:22]


@given(
    st.lists(st.text("ab]^", min_size=1, max_size=4), min_size=1, max_size=4),
    st.lists(st.text("ab]^c", max_size=4), max_size=12),
    st.integers(0, 4),
)
def test_stop_strings_match_a_plain_search_however_the_text_is_split(strings, chunks, early):
    stage, sent = StopStrings(sorted(set(strings))), ""
    for index, chunk in enumerate(chunks):
        sent += stage.feed(chunk, counts=index >= early)
        if stage.found:
            break
        held = "".join(chunks[: index + 1])[len(sent) :]
        assert any(string.startswith(held) and string != held for string in strings)
    whole = "".join(chunks)
    ends = range(len("".join(chunks[:early])) + 1, len(whole) + 1)
    longest_first = sorted(strings, key=len, reverse=True)
    stops = ((whole[: end - len(s)], s) for end in ends for s in longest_first if whole[:end].endswith(s))
    assert (sent + stage.flush(), stage.found) == next(stops, (whole, ""))


@given(
    st.sampled_from(["(aé)*", "[aé]*b[aéb]*", "a{2,3}(é[aéb]*)?", "(.{3})+"]),
    st.lists(st.text("aéb", min_size=1, max_size=3), min_size=1, max_size=3),
    st.lists(st.sampled_from(["a", "é", "b", "aé", "aab"]), max_size=8),
)
def test_a_stop_string_cuts_only_where_the_text_satisfies_the_constraint(
    joined_text, pattern, strings, chunks
):
    task = tm.prepare(joined_text, constraint={"regex": pattern}, stopping={"strings": strings})
    ids = [token_id for chunk in chunks for token_id in joined_text.encode_plain(chunk, "text")]
    whole = "".join(chunks)
    cuts = (
        (whole[:start], whole[start:end])
        for end in range(len(whole) + 1)
        for start in range(end)
        if whole[start:end] in strings and re.fullmatch(pattern, whole[:start])
    )
    expected = next(cuts, (whole, ""))
    for _ in range(2):
        choice = tm.join(tm.stream(task, ids))
        assert (choice.text, choice.stop_string) == expected


@pytest.fixture(scope="module")
def joined_text(tmp_path_factory):
    return tm.load(tm.write_byte_level(tmp_path_factory.mktemp("joined"), added=["aé", "aab"]))


def test_beside_a_stop_string_a_grammar_is_checked_as_on_the_executor(joined_text):
    def prepare(**constraint):
        task = tm.prepare(joined_text, constraint=constraint, stopping={"strings": ["b"]})
        asyncio.run(task.assembler().ready())
        return task

    task = prepare(lark='start: "a" (<|im_start|> | <[0]> | "b")*')
    assert tm.join(tm.stream(task, tm.encode(joined_text, "ab"))).text == "a"
    chain = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(30_000)) + 'r30000: "a"'
    assert "too costly" in tm.refusal("BAD_CONSTRAINT", prepare, lark=chain)
    assert "unclosed group" in tm.refusal("BAD_CONSTRAINT", prepare, regex="(a")


@pytest.mark.parametrize("strings", [[""], ["a"] * 257, ["a" * 4097]], ids=["empty", "many", "long"])
def test_bad_stop_strings_are_refused(tiny_text, strings):
    assert "stopping.strings" in tm.refusal("BAD_FIELD", tm.prepare, tiny_text, stopping={"strings": strings})


@pytest.mark.parametrize("begun", [1, 2, 3])
def test_a_character_that_the_prompt_begins_comes_whole(tiny_text, begun):
    ids = tm.byte_ids(tiny_text, "é😀!".encode())
    task = tm.prepare(tiny_text, prompt={"tokens": {"ids": ids[: 2 + begun]}})
    assert tm.join(tm.stream(task, ids[2 + begun :])).text == "😀!"
    assert tm.join(tm.stream(task, ids[-1:])).text == "!"
