"""Joins the link's crops with their pixels."""

from collections import deque
from collections.abc import Sequence

from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.jobs.images import PlacedCrop, PromptImages
from tokenloom_executor.scheduling.plan import Crop, TowerShape
from tokenloom_executor.scheduling.scheduler import Scheduler


def take_images(
    crops: Sequence[executor_pb2.ImageCrop], chunks: deque[bytes], scheduler: Scheduler
) -> PromptImages:
    """Takes their pixels from `chunks` even if it then raises, since those that follow are others'."""
    placed = []
    for crop in crops:
        pixels, missing = [], 3 * crop.height * crop.width
        while missing > 0:
            pixels.append(chunks.popleft())
            missing -= len(pixels[-1])
        slots = range(crop.slot, crop.slot + crop.tokens)
        placed.append(PlacedCrop(slots, crop.digest, Crop(crop.height, crop.width, pixels)))
    tower = scheduler.limits.tower
    if tower is None or scheduler.features is None:
        raise RequestError("UNSUPPORTED", "the executor has no vision tower, so it reads only text")
    for crop in crops:
        _check_fit(crop, tower)
    return PromptImages(placed, tower, scheduler.features)


def _check_fit(crop: executor_pb2.ImageCrop, tower: TowerShape) -> None:
    """The handshake lets a frontend serve fine-tunes, and doesn't compare their settings for images."""
    rows, columns = crop.height // tower.token_side, crop.width // tower.token_side
    if crop.tokens != rows * columns or (
        tower.fixed_tokens and not rows**2 == columns**2 == tower.fixed_tokens
    ):
        raise RequestError(
            "UNSUPPORTED",
            f"the frontend makes {crop.tokens} tokens of {crop.width} by {crop.height} pixels, and the "
            "executor's vision tower doesn't: their models' settings for images differ",
        )
