"""How a frontend and an executor tell whether they were given the same model, or fine-tunes of one.

Fine-tunes' configs differ in much that the frontend never reads, such as `transformers_version`, the padding
token or the spelling of RoPE's settings. So only the model's kind, size and vocabulary are compared.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer")
_EOS = "eos_token_id"


def digest_of_config(config: Mapping[str, Any]) -> bytes:
    inner = config.get("text_config")
    text = {**config, **inner} if isinstance(inner, dict) else config
    # An image-text checkpoint names its ending tokens at either level, or at both.
    return _digest({key: text.get(key) for key in _SHAPE_KEYS}, [config.get(_EOS), text.get(_EOS)])


def digest_of_gguf(metadata: Mapping[str, Any]) -> bytes:
    kind = metadata.get("general.architecture")
    shape = {
        "model_type": kind,
        "hidden_size": metadata.get(f"{kind}.embedding_length"),
        "num_hidden_layers": metadata.get(f"{kind}.block_count"),
        "vocabulary": hashlib.sha256(ascii(metadata.get("tokenizer.ggml.tokens")).encode()).hexdigest()[:16],
    }
    return _digest(shape, [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot")])


def difference(frontend: bytes, executor: bytes) -> str | None:
    """What keeps the two from working together. A key that only one config spells out is no obstacle."""
    theirs, ours = json.loads(frontend or "{}"), json.loads(executor or "{}")
    for key, value in ours.items():
        other = theirs.get(key, value)
        # Trainers cut a list of ending tokens down to one. A base model and its chat model often share none.
        if set(value).isdisjoint(other) if key == _EOS else value != other:
            return f"{key} is {value}, and the frontend's is {other}"
    return None


def _digest(shape: dict[str, Any], endings: list[Any]) -> bytes:
    listed = [each for entry in endings for each in (entry if isinstance(entry, list) else [entry])]
    facts = shape | {_EOS: sorted({each for each in listed if isinstance(each, int)})}
    return json.dumps({key: value for key, value in facts.items() if value}, default=str).encode()
