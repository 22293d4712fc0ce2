"""Small vocabularies for tests of text, and ways to run a frontend's text side without a server."""

import base64
import functools
import json

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.tiny_models import CHAT_TEMPLATE, write_tokenizer
from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.text.loading import load_text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP, LENGTH = inference_pb2.FINISH_REASON_STOP, inference_pb2.FINISH_REASON_LENGTH
TOOL_CALLS = inference_pb2.FINISH_REASON_TOOL_CALLS
QUESTION = [{"role": "user", "content": "Hi"}]


def load(model, **settings):
    return load_text(FrontendSettings(model=str(model), **settings))


@functools.cache
def smol():
    return load(SMOL)


def write_byte_level(folder, template=CHAT_TEMPLATE, added=(), special=()):
    """The tiny models' tokenizer, with more tokens after its own."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def write_sentencepiece_style(folder, legacy=False):
    """As Llama 2's: a BOS, a space in front, and bytes to fall back on. Merges can even spell </s>."""
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁"), ("▁a", "n"), ("<", "/"), ("s", ">"), ("</", "s>")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abn</s>"]
    tokens = dict.fromkeys([*tokens, *map("".join, merges)])
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<|end|>", rstrip=True, special=True)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_ranks(path, text):
    lines = [
        f"{base64.b64encode(piece).decode()} {token_id}\n"
        for token_id, piece in enumerate(text.pieces)
        if token_id not in text.special_ids
    ]
    path.write_text("".join(lines))


def write_tiktoken(folder, text):
    """Describes a byte-level TextModel's vocabulary, and returns the value for --tokenizer."""
    write_ranks(folder / "ranks.tiktoken", text)
    specials = {text.pieces[token_id].decode(): token_id for token_id in text.special_ids}
    description = {"ranks": "ranks.tiktoken", "pattern": "gpt2", "special_tokens": specials}
    (folder / "encoding.json").write_text(json.dumps(description))
    return f"tiktoken:{folder / 'encoding.json'}"


def encode(text, source):
    return text.encode(inference_pb2.Prompt(text=source), "prompt").ids


def encode_chat(text, messages=QUESTION, **chat):
    return text.encode(inference_pb2.Prompt(chat={"messages": messages, **chat}), "prompt")


def prepare(text, chat=None, **request):
    request.setdefault("prompt", {"chat": {"messages": QUESTION, **(chat or {})}})
    return text.prepare(inference_pb2.GenerateRequest(**request), 100_000)


def byte_ids(text, data):
    return [text.pieces.index(bytes([byte])) for byte in data]


def stream(task, ids, reason=STOP, every=1):
    """One delta for `every` so many tokens that were taken, and a last one."""
    assembler, deltas = task.assembler(), []
    for count, token_id in enumerate(ids, 1):
        stopped = assembler.push(token_id)
        if count % every == 0:
            deltas.append(inference_pb2.Choice())
            assembler.take(deltas[-1])
        if stopped:
            reason = STOP
            break
    deltas.append(inference_pb2.Choice())
    assembler.finish(deltas[-1], reason)
    return deltas


def join(deltas):
    whole = inference_pb2.Choice()
    for delta in deltas:
        whole.text += delta.text
        whole.reasoning += delta.reasoning
        whole.stop_string += delta.stop_string
        whole.finish_reason = delta.finish_reason
        for call in delta.tool_calls:
            if call.index == len(whole.tool_calls):
                assert call.id and call.name
                whole.tool_calls.append(call)
            else:
                assert not call.id and not call.name
                whole.tool_calls[call.index].arguments_json += call.arguments_json
    return whole


def refusal(reason, call, *arguments, **keywords):
    """The message with which the call is refused."""
    with pytest.raises(RequestError) as caught:
        call(*arguments, **keywords)
    assert caught.value.reason == reason, caught.value
    return caught.value.message


def hello_of(text):
    return executor_pb2.Hello(
        token_count=len(text.pieces), token_pieces=text.pieces, special_token_ids=text.special_ids
    )


def compile_task(grammars, task, ending_ids):
    generation = executor_pb2.Generation(
        grammar=task.grammar, reasoning=task.reasoning, ending_ids=ending_ids
    )
    return grammars.compile(generation).result()


def allowed_ids(constraint):
    return np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")).tolist()


def can_write(text, start, answer):
    constraint = start.fork()
    for token_id in encode(text, answer):
        if not constraint.allows(token_id):
            return False
        constraint.advance(token_id)
    return constraint.allows(2)


def wander(constraint, ending_ids, chance, favourites=(), max_tokens=3000):
    """A model that writes anything that it may, and the favourites often. None if it never ends."""
    ids = []
    while not constraint.complete:
        allowed = allowed_ids(constraint)
        liked = [token_id for token_id in (*favourites, *ending_ids) if constraint.allows(token_id)]
        token_id = chance.choice(liked if liked and chance.random() < 0.4 else allowed)
        if token_id in ending_ids:
            break
        constraint.advance(token_id)
        ids.append(token_id)
        if len(ids) == max_tokens:
            return None
    return ids
