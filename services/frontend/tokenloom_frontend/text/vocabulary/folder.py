"""A vocabulary from the files of a Hugging Face model."""

from typing import Any

import tokenizers
from tokenizers import normalizers

from tokenloom_common.model_files import ModelFiles
from tokenloom_frontend.text.vocabulary.hugging_face import HuggingFaceTokenizer
from tokenloom_frontend.text.vocabulary.tiktoken_ranks import is_rank_file, llama3_encoding
from tokenloom_frontend.text.vocabulary.tokenizer import Vocabulary

_TOKEN_FLAGS = ("lstrip", "rstrip", "normalized", "single_word")


def folder_vocabulary(files: ModelFiles, lower_case: bool = False) -> Vocabulary:
    config = _tokenizer_config(files)
    if (description := files.read_text("tokenizer.json")) is None:
        description = _word_pieces(files)
    if description is not None:
        try:
            inner = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the library raises no narrower class
            raise ValueError(f"tokenizer.json is damaged: {error}") from error
        del description
        if lower_case:
            inner.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
            )
        tokenizer = HuggingFaceTokenizer(inner, _add_tokens(inner, config), configured_vocab_size(files))
        return configured(Vocabulary(tokenizer), files)
    for name in ("tokenizer.model", "original/tokenizer.model"):
        if (path := files.find(name)) and is_rank_file(path):
            return configured(llama3_encoding(path), files)
    raise ValueError("it has no tokenizer.json and no Llama 3 tokenizer.model: name another with --tokenizer")


def _word_pieces(files: ModelFiles) -> str | None:
    """The tokenizer.json that an older BERT's vocab.txt stands for."""
    if (path := files.find("vocab.txt")) is None:
        return None
    config = files.read_json("tokenizer_config.json") or {}
    try:
        made = tokenizers.BertWordPieceTokenizer(
            str(path),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"vocab.txt isn't a WordPiece vocabulary: {error}") from error
    return str(made.to_str())


def configured(vocabulary: Vocabulary, files: ModelFiles) -> Vocabulary:
    """Adds the named tokens and the templates of a folder, which come before the vocabulary's own."""
    config = _tokenizer_config(files)
    named = _named_tokens(config)
    eos_ids = vocabulary.eos_ids
    if eos := named.get("eos_token"):
        ids = vocabulary.tokenizer.encode(vocabulary.tokenizer.spellings.split(eos), "eos_token")
        if len(ids) == 1:
            eos_ids = ids + eos_ids
    templates = folder_templates(files) or vocabulary.templates
    named = vocabulary.named_tokens | named
    return Vocabulary(vocabulary.tokenizer, eos_ids, named, templates, config.get("response_template"))


def folder_templates(files: ModelFiles) -> dict[str, str]:
    if (default := files.read_text("chat_template.jinja")) is not None:
        tool_use = files.read_text("additional_chat_templates/tool_use.jinja")
        return {"default": default} | ({"tool_use": tool_use} if tool_use else {})
    found = _tokenizer_config(files).get("chat_template")
    match found or (files.read_json("chat_template.json") or {}).get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case list(entries) if all(isinstance(e, dict) and e.keys() >= {"name", "template"} for e in entries):
            return {str(entry["name"]): str(entry["template"]) for entry in entries}
    raise ValueError("chat_template must be a string, or a list of names and templates")


def configured_vocab_size(files: ModelFiles) -> int | None:
    config = files.read_json("config.json") or {}
    nested = config.get("text_config")
    size = (nested if isinstance(nested, dict) and "vocab_size" in nested else config).get("vocab_size")
    return size if isinstance(size, int) else None


def configured_eos_ids(files: ModelFiles) -> list[int]:
    """Those of generation_config.json, or else of config.json."""
    config = files.read_json("config.json") or {}
    for source in (files.read_json("generation_config.json"), config, config.get("text_config")):
        if source and (value := source.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if any(type(token_id) is not int for token_id in ids):
                raise ValueError(f"eos_token_id must be an id or a list of ids, not {value!r}")
            return [token_id for token_id in ids if token_id >= 0]
    return []


def _tokenizer_config(files: ModelFiles) -> dict[str, Any]:
    config = files.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" in config:
        return config
    return (files.read_json("special_tokens_map.json") or {}) | {k: v for k, v in config.items() if v}


def _add_tokens(inner: tokenizers.Tokenizer, config: dict[str, Any]) -> set[str]:
    """Adds those that only the config lists, as transformers does. Returns all that it calls special."""
    special = set(_named_tokens(config).values())
    try:
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = config.get(key) or []
            for token in listed.values() if isinstance(listed, dict) else listed:
                special.add(token["content"] if isinstance(token, dict) else token)
        known = {token.content for token in inner.get_added_tokens_decoder().values()}
        entries = {int(key): entry for key, entry in (config.get("added_tokens_decoder") or {}).items()}
        for token_id, entry in sorted(entries.items()):
            content = entry["content"]
            if entry.get("special"):
                special.add(content)
            if content not in known:
                flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
                inner.add_tokens([tokenizers.AddedToken(content, **flags)])
                known.add(content)
                if inner.token_to_id(content) != token_id:
                    raise ValueError(f"{content} can't have the id {token_id} beside tokenizer.json's")
        # One that has no id would get a new one, which the model has never seen.
        inner.add_special_tokens([name for name in special - known if inner.token_to_id(name) is not None])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the added tokens of tokenizer_config.json are damaged: {error}") from error
    return special


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    values = {key: v.get("content") if isinstance(v, dict) else v for key, v in config.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}
