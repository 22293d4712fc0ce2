"""Adds a request's images to its work, once the rest of the request has been checked."""

import math
from collections.abc import Sequence
from functools import partial

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.workers import Workers
from tokenloom_frontend.images.files import ImageFile, read_images
from tokenloom_frontend.images.preparing import ImagePreparer
from tokenloom_frontend.text.chat.placeholders import refuse_images

Work = executor_pb2.Generation | executor_pb2.Scoring

_FIELD = "prompt.chat"
# One for the process, so that its memory is bounded however many models and doors there are.
_preparer = ImagePreparer()


async def attach_images(
    chat: inference_pb2.Chat, work: Work, model: ServedModel, call: Call, workers: Workers
) -> list[bytes]:
    """Fills in `work.crops`, and returns the link's messages that must go before the work."""
    processor = model.text.image_processor
    if processor is None or model.text.feature_id not in work.prompt:
        return []
    files = await workers.read(chat, _list_crops, work, model)
    # The call keeps the pixels to its end, for another executor may have to take it over.
    call.holding.grow(sum(3 * crop.height * crop.width for crop in work.crops))
    crops, messages = iter(work.crops), []
    for file in files:
        prepare = partial(_preparer.prepare, file, processor, work.cache_scope)
        for prepared in await workers.run_on_image(math.prod(file.size), prepare):
            next(crops).digest = prepared.digest
            messages += prepared.messages
    return messages


def routing_ids(work: Work) -> Sequence[int]:
    """The prompt as a router should see it. Its own ids are the same for every image."""
    if not work.crops:
        return work.prompt
    ids = list(work.prompt)
    for crop in work.crops:
        ids[crop.slot] = hash(crop.digest)
    return ids


def _list_crops(chat: inference_pb2.Chat, work: Work, model: ServedModel) -> list[ImageFile]:
    processor, ids, end = model.text.image_processor, list(work.prompt), 0
    assert processor is not None
    if not model.welcome.reads_images:
        refuse_images(chat, _FIELD, "the model is served without its vision tower, so it reads only text")
    files = read_images(chat, _FIELD)
    for layout in (processor.layout(file.size) for file in files):
        width, height = layout.crop_size
        for _ in range(layout.crops):
            slot = ids.index(model.text.feature_id, end)
            work.crops.add(slot=slot, tokens=layout.crop_tokens, height=height, width=width)
            end = slot + layout.crop_tokens
    return files
