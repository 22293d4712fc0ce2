"""What an embedder's or a reranker's files say about its inputs. sentence-transformers defines them."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError

from tokenloom_common.model_files import ModelFiles

Saved = TypeVar("Saved", bound=BaseModel)


@dataclass(frozen=True)
class RetrievalSettings:
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    # The most tokens of an input, where that is less than the model could take.
    max_tokens: int | None = None
    # The tokenizer's own limit, which stands for `max_tokens` in a model that can't generate.
    tokenizer_limit: int | None = None
    cuts_start: bool = False
    default_dimensions: int = 0
    # Its makers render every input with the chat template.
    wants_chats: bool = False


class _ModelFile(BaseModel):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _TransformerFile(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None


def read_retrieval_settings(files: ModelFiles) -> RetrievalSettings:
    """Raises ValueError."""
    model = _read(files, "config_sentence_transformers.json", _ModelFile)
    transformer = _read(files, "sentence_bert_config.json", _TransformerFile)
    tokenizer = files.read_json("tokenizer_config.json") or {}
    prompts = {name: text or "" for name, text in (model.prompts or {}).items()}
    if (default := model.default_prompt_name) and default not in prompts:
        raise ValueError(f"config_sentence_transformers.json has no prompt {default!r}, its default")
    # A tokenizer with no limit has a huge one, which may be written as a float.
    limit = tokenizer.get("model_max_length")
    limit = int(limit) if isinstance(limit, int | float) and 1 <= limit < 1 << 32 else None
    return RetrievalSettings(
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        lower_case=transformer.do_lower_case,
        # Newer releases of the library keep it with the tokenizer.
        max_tokens=transformer.max_seq_length or (limit if files.find("modules.json") else None),
        tokenizer_limit=limit,
        cuts_start=tokenizer.get("truncation_side") == "left",
        default_dimensions=model.truncate_dim or 0,
        wants_chats="message" in (transformer.modality_config or {}),
    )


def _read(files: ModelFiles, name: str, kind: type[Saved]) -> Saved:
    try:
        return kind.model_validate(files.read_json(name) or {})
    except ValidationError as errors:
        error = errors.errors()[0]
        raise ValueError(f"{name}: {'.'.join(map(str, error['loc']))}: {error['msg']}") from None
