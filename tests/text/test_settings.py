"""What a checkpoint recommends, and messages in parts."""

import json

import pytest

from tests.support import text_models as tm
from tokenloom.v1.common_pb2 import Sampling


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"temperature": 0.5, "top_p": 0.9, "top_k": 20}, {"temperature": 0.5, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
        ({"top_k": -1, "min_p": "low", "repetition_penalty": 0, "temperature": None}, {}),
    ],
)
def test_unset_fields_take_what_the_checkpoint_recommends(tmp_path, config, expected):
    (tm.write_byte_level(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    text = tm.load(tmp_path)
    assert text.sampling(Sampling(top_p=0, model_defaults=True)) == Sampling(top_p=0, **expected)
    assert text.sampling(Sampling(seed=1)) == Sampling(seed=1)


def test_text_parts_are_joined_and_others_refused(tiny_text):
    def encode(*parts, **message):
        return tm.encode_chat(tiny_text, [{"role": "user", "parts": parts, **message}])

    assert encode({"text": "H"}, {"text": "i"}) == tm.encode_chat(tiny_text)
    assert "parts[1]" in tm.refusal("UNSUPPORTED", encode, {"text": "a"}, {"image": b"x"})
    assert "parts[0]" in tm.refusal("BAD_FIELD", encode, {})
    assert "content" in tm.refusal("BAD_FIELD", encode, {"text": "a"}, content="b")
