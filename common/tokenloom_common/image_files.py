"""The files that say how a checkpoint's images are prepared. Both services read them."""

from typing import Any

from tokenloom_common.model_files import ModelFiles


def processor_settings(files: ModelFiles) -> dict[str, Any] | None:
    """None for a checkpoint that has no image processor. transformers 5 saves it inside the processor's."""
    nested = (files.read_json("processor_config.json") or {}).get("image_processor")
    return nested if isinstance(nested, dict) else files.read_json("preprocessor_config.json")
