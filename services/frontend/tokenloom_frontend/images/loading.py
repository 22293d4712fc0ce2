"""Chooses a model's image processor."""

from typing import Any

import structlog
from pydantic import ValidationError

from tokenloom_common.failures import StartupError
from tokenloom_common.image_files import processor_settings
from tokenloom_common.model_files import ModelFiles
from tokenloom_frontend.images.processors import (
    Gemma3Processor,
    Idefics3Processor,
    ImageProcessor,
    QwenProcessor,
)

# By config.json's `model_type`.
PROCESSORS: dict[str, type[ImageProcessor]] = {
    "gemma3": Gemma3Processor,
    "idefics3": Idefics3Processor,
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
    "qwen3_vl": QwenProcessor,
}


def load_processor(files: ModelFiles, largest: int | None) -> ImageProcessor | None:
    """None for a model that reads only text, or whose settings can't be used. `largest` is --image-size."""
    config = files.read_json("config.json") or {}
    kind = PROCESSORS.get(str(config.get("model_type")))
    try:
        if kind is None or (settings := processor_settings(files)) is None:
            return None
        return kind.model_validate({"config": config, "processor": _set_values(settings), "largest": largest})
    except StartupError as error:
        cause = str(error)
    except ValidationError as errors:
        first = errors.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'][1:]))} {first['msg'].replace('Input should', 'must')}"
    structlog.get_logger().warning(
        "serving only text, since images can't be prepared", model=files.name, cause=cause
    )
    return None


def _set_values(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
