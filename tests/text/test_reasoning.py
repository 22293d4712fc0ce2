import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import text_models as tm
from tests.support.tiny_models import CHAT_TEMPLATE
from tokenloom_common.reasoning import Phase, ReasoningState, ReasoningTags

TAGS = ["<think>", "</think>"]
TEMPLATE = CHAT_TEMPLATE + (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opens %}<think>\n{% endif %}"
)


@pytest.fixture(
    scope="module", params=[{}, {"added": TAGS}, {"special": TAGS}], ids=["spelled", "added", "special"]
)
def thinker(request, tmp_path_factory):
    return tm.load(tm.write_byte_level(tmp_path_factory.mktemp("thinker"), TEMPLATE, **request.param))


def run(text, output, chat=None, **request):
    whole = tm.join(tm.stream(tm.prepare(text, chat, **request), tm.encode(text, output)))
    return whole.reasoning, whole.text


def test_a_think_section_goes_to_reasoning(thinker):
    assert run(thinker, "\n<think>\n1 < 2 é\n</think>\n\n Yes") == ("\n1 < 2 é\n", " Yes")
    assert run(thinker, "<think>never done </thi") == ("never done </thi", "")
    assert run(thinker, " <thin ice") == ("", " <thin ice")


def test_the_prompt_can_open_the_reasoning(thinker):
    assert run(thinker, "so</think>Yes", {"template_args_json": '{"opens": true}'}) == ("so", "Yes")
    assert run(thinker, "so</think>Yes", prompt={"text": "Q <think>\n"}) == ("so", "Yes")


def test_a_continued_message_can_be_inside_its_reasoning(with_template):
    def continuing(content):
        return {"messages": [{"role": "assistant", "content": content}], "continue_last_message": True}

    text = with_template(TEMPLATE)
    assert run(text, "so</think>Yes", continuing("<think>Well, ")) == ("so", "Yes")
    assert run(text, "<think>", continuing("The tag is ")) == ("", "<think>")


def test_a_tag_in_the_question_opens_nothing(thinker):
    assert run(thinker, "A tag.", {"messages": [{"role": "user", "content": "What is <think>"}]}) == (
        "",
        "A tag.",
    )


def test_stop_strings_count_only_in_the_answer(thinker):
    output = "<think>The Answer is 4</think>Four. Answer: 4"
    assert run(thinker, output, stopping={"strings": ["Answer"]}) == ("The Answer is 4", "Four. ")


def test_the_executor_hears_of_reasoning_only_when_it_can_come(thinker):
    def reasoning(variables):
        return tm.prepare(thinker, {"template_args_json": variables}, constraint={"regex": "a"}).reasoning

    assert reasoning('{"enable_thinking": false}') is None
    assert reasoning('{"opens": true}').open
    assert not reasoning("").open
    assert [thinker.decode(ids, True) for ids in (reasoning("").start_ids, reasoning("").end_ids)] == TAGS
    assert tm.prepare(tm.smol(), constraint={"regex": "a"}).reasoning is None


@given(st.lists(st.sampled_from([*TAGS, "<", "</", "think>", "\n", " " * 5, "a"]), max_size=8).map("".join))
def test_every_split_gives_the_same_reasoning(output):
    def parse(chunks):
        tags, state, parts = ReasoningTags(*TAGS, skips_spaces=True), ReasoningState(Phase.UNDECIDED), []
        for chunk in chunks:
            state, *settled = tags.advance(state, chunk)
            parts.append(settled)
        return ["".join(side) for side in zip(*parts, state.flush(), strict=True)]

    whole = parse([output])
    assert parse(output) == whole
    assert all(parse([output[:at], output[at:]]) == whole for at in range(len(output)))
