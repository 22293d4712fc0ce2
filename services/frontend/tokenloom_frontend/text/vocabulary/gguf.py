"""A vocabulary from a GGUF file's metadata, which gives the ids that llama.cpp gives."""

from collections.abc import Iterable
from typing import Any, TypeVar

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tokenloom_frontend.text.vocabulary import patterns
from tokenloom_frontend.text.vocabulary.hugging_face import HuggingFaceTokenizer
from tokenloom_frontend.text.vocabulary.scored_pieces import ScoredTokenizer
from tokenloom_frontend.text.vocabulary.tokenizer import Tokenizer, Vocabulary

_T = TypeVar("_T")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# A file names one end token, so llama.cpp knows the others by their spelling.
_EOS_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|eot|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<turn|>", "<|tool_response>", "[e~["),
}
# In a vocabulary that has one of these, <|end|> ends only a part of a turn.
_ENDS_OF_PARTED_TURNS = {"<|return|>", "<|flush|>"}
_ENDING_NAMES = ("eos", "eot", "eom")
_NAMED_IDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# For each value of tokenizer.ggml.pre, the regexes that cut text into words, one after the other.
_CUTS = {
    "default": [r"[\p{P}$+<=>^~|]+", patterns.GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
    **{name: [patterns.GPT2] for name in ("gpt-2", "phi-2", "mpt", "olmo")},
    **{name: [r"\p{N}", patterns.GPT2] for name in ("smollm", "starcoder", "refact", "command-r")},
    **{
        name: [patterns.LLAMA3]
        for name in (
            "llama-bpe",
            "llama3",
            "llama-v3",
            "falcon3",
            "smaug-bpe",
            "dbrx",
            "lfm2",
            "glm4",
            "chatglm-bpe",
        )
    },
    **{name: [patterns.QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
    "qwen35": [patterns.QWEN35],
    "kimi-k2": [patterns.KIMI_K2],
    "tekken": [patterns.TEKKEN],
    **{name: [patterns.O200K] for name in ("gpt-4o", "llama4", "minimax-m2")},
    "deepseek-coder": patterns.DEEPSEEK_CODER,
    "deepseek-llm": patterns.DEEPSEEK_LLM,
    "deepseek-v3": patterns.DEEPSEEK_V3,
    "falcon": patterns.FALCON,
}
# These take a word that is a token without merging up to it, and add a BOS unless told not to.
_LIKE_TIKTOKEN = ("llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "lfm2")


def gguf_vocabulary(metadata: dict[str, Any]) -> Vocabulary:
    tokens = _list(metadata, "tokens", str)
    special_ids, added_ids = {}, {}
    for token_id, (token, kind) in enumerate(_typed_tokens(metadata)):
        if kind in (_UNKNOWN, _CONTROL) or _ends_turns(token, kind):
            special_ids[token] = token_id
        elif kind == _USER_DEFINED and token:
            added_ids[token] = token_id

    model, pre = metadata.get("tokenizer.ggml.model"), str(metadata.get("tokenizer.ggml.pre", "default"))
    tokenizer: Tokenizer
    if model == "gpt2":
        tokenizer = _byte_level(tokens, _list(metadata, "merges", str), pre, special_ids, added_ids)
    elif model == "gemma4":
        tokenizer = _by_characters(tokens, _list(metadata, "merges", str), special_ids, added_ids)
    elif model == "llama":
        tokenizer = _sentencepiece(metadata, tokens, special_ids, added_ids)
    else:
        raise ValueError(
            f"tokenizer.ggml.model is {model!r}, and only 'gpt2', 'llama' and 'gemma4' are supported"
        )

    ids = {"bos": 1, "eos": 2} if model == "llama" else {}
    ids |= _token_ids(metadata, [*_NAMED_IDS.values(), *_ENDING_NAMES])
    ids = {name: token_id for name, token_id in ids.items() if token_id < len(tokens)}
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", model == "llama" or pre in _LIKE_TIKTOKEN)
    if "bos" in ids and (adds_bos or model == "gemma4"):
        tokenizer.leading_ids = [ids["bos"]]
    if "eos" in ids and metadata.get("tokenizer.ggml.add_eos_token"):
        tokenizer.trailing_ids = [ids["eos"]]
    eos_ids = [ids["eos"]] if "eos" in ids else []
    eos_ids += gguf_eos_ids(metadata)
    named = {variable: tokens[ids[name]] for variable, name in _NAMED_IDS.items() if name in ids}
    return Vocabulary(tokenizer, eos_ids, named, gguf_templates(metadata))


def gguf_eos_ids(metadata: dict[str, Any]) -> list[int]:
    """Needs nothing else of the vocabulary, so they hold beside another tokenizer too."""
    ids = list(_token_ids(metadata, _ENDING_NAMES).values())
    if "tokenizer.ggml.tokens" not in metadata:
        return ids
    spelled = {
        token: i for i, (token, kind) in enumerate(_typed_tokens(metadata)) if _ends_turns(token, kind)
    }
    part_end = spelled.get("<|end|>") if _ENDS_OF_PARTED_TURNS & spelled.keys() else None
    return [token_id for token_id in (*ids, *spelled.values()) if token_id != part_end]


def _typed_tokens(metadata: dict[str, Any]) -> Iterable[tuple[str, int]]:
    tokens = _list(metadata, "tokens", str)
    return zip(tokens, _list(metadata, "token_type", int, len(tokens), _NORMAL), strict=True)


def _ends_turns(token: str, kind: int) -> bool:
    # In Qwen's vocabulary, </s> is only HTML.
    return token in _EOS_SPELLINGS and (kind, token) != (_NORMAL, "</s>")


def _token_ids(metadata: dict[str, Any], names: Iterable[str]) -> dict[str, int]:
    values = {name: metadata.get(f"tokenizer.ggml.{name}_token_id") for name in names}
    return {name: value for name, value in values.items() if isinstance(value, int) and value >= 0}


def gguf_templates(metadata: dict[str, Any]) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: str(metadata[key]) for name, key in keys.items() if key in metadata}


def _byte_level(
    tokens: list[str], merges: list[str], pre: str, special_ids: dict[str, int], added_ids: dict[str, int]
) -> Tokenizer:
    if pre not in _CUTS:
        raise ValueError(f"tokenizer.ggml.pre is {pre!r}, which isn't supported: name one with --tokenizer")
    inner = _merging(tokens, merges, ignore_merges=pre in (*_LIKE_TIKTOKEN, "glm4"))
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in _CUTS[pre]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return _with_added(inner, special_ids, added_ids)


def _by_characters(
    tokens: list[str], merges: list[str], special_ids: dict[str, int], added_ids: dict[str, int]
) -> Tokenizer:
    """Gemma 4's: SentencePiece's pieces, with ranked merges."""
    inner = _merging(tokens, merges, byte_fallback=True)
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated")
    inner.decoder = decoders.ByteFallback()
    return _with_added(inner, special_ids, added_ids)


def _merging(tokens: list[str], merges: list[str], **options: Any) -> tokenizers.Tokenizer:
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    pairs = [(merge[:at], merge[at + 1 :]) for merge in merges if (at := merge.find(" ", 1)) > 0]
    try:
        return tokenizers.Tokenizer(models.BPE(ids, pairs, **options))
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"tokenizer.ggml.merges doesn't fit the tokens: {error}") from error


def _with_added(
    inner: tokenizers.Tokenizer, special_ids: dict[str, int], added_ids: dict[str, int]
) -> Tokenizer:
    inner.add_special_tokens(list(special_ids))
    inner.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added_ids])
    return HuggingFaceTokenizer(inner)


def _sentencepiece(
    metadata: dict[str, Any], tokens: list[str], special_ids: dict[str, int], added_ids: dict[str, int]
) -> Tokenizer:
    # GGUF has no field for tokens that strip whitespace, so llama.cpp goes by the model's name.
    stripping: dict[str, int] = {}
    if "phi3" in str(metadata.get("general.name", "")).lower().replace("phi-3", "phi3"):
        stripping = special_ids | added_ids
    stripping_ids = {i for token, i in stripping.items() if token not in ("<unk>", "<s>", "<|endoftext|>")}
    scores = _list(metadata, "scores", float, len(tokens), 0.0)
    adds_space = bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
    return ScoredTokenizer(tokens, scores, special_ids, added_ids, adds_space, stripping_ids)


def _list(
    metadata: dict[str, Any], name: str, kind: type[_T], length: int = 0, default: _T | None = None
) -> list[_T]:
    key = f"tokenizer.ggml.{name}"
    values = metadata.get(key, None if default is None else [default] * length)
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
        raise ValueError(f"{key} is missing, or isn't a list of {kind.__name__}")
    if length and len(values) != length:
        raise ValueError(f"{key} has {len(values)} entries for {length} tokens")
    return values
