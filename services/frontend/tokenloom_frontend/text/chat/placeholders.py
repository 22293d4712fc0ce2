"""Images in a chat's text.

On its way to the template, a message's content is one string with the model's placeholder token for each
image. Users' text has been escaped by then, so it can't spell that token.
"""

from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.images.files import image_parts, read_images
from tokenloom_frontend.images.limits import MAX_SCALED_PIXELS
from tokenloom_frontend.images.processors import ImageLayout, ImageProcessor
from tokenloom_frontend.text.chat.messages import Message


def refuse_images(chat: inference_pb2.Chat, field: str, reason: str = "the model reads only text") -> None:
    for at, _ in image_parts(chat, field):
        raise RequestError("UNSUPPORTED", f"{at} is an image, and {reason}", field=at)


def image_layouts(
    chat: inference_pb2.Chat, processor: ImageProcessor, field: str, token_limit: int | None
) -> list[ImageLayout]:
    """From the files' headers alone."""
    layouts = [processor.layout(file.size) for file in read_images(chat, field)]
    tokens = sum(layout.crops * layout.crop_tokens for layout in layouts)
    if token_limit is not None and tokens > token_limit:
        problem = f"{field} has images of {tokens} tokens, and the limit is {token_limit}"
        raise RequestError("CONTEXT_OVERFLOW", problem, field=field, limit=token_limit)
    if (pixels := sum(layout.pixels for layout in layouts)) > MAX_SCALED_PIXELS:
        problem = (
            f"has images of {pixels} pixels as the model takes them, and the limit is {MAX_SCALED_PIXELS}"
        )
        raise bad_field(field, problem)
    return layouts


def texts_around_images(message: inference_pb2.ChatMessage) -> list[str]:
    """One more than it has images."""
    runs = [[message.content]]
    for part in message.parts:
        if part.HasField("image"):
            runs.append([])
        else:
            runs[-1].append(part.text)
    return ["".join(run) for run in runs]


def with_parts(message: Message, placeholder: str, always: bool) -> Message:
    """Gives a message with images the list of parts that templates expect. Some expect it `always`."""
    content = message["content"]
    if not isinstance(content, str) or not (always or placeholder in content):
        return message
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(content.split(placeholder)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def expanded(rendered: str, layouts: list[ImageLayout], placeholder: str, field: str) -> str:
    first, *rest = rendered.split(placeholder)
    if len(rest) != len(layouts):
        problem = (
            f"the chat template writes {len(rest)} of the chat's {len(layouts)} images: "
            "most take them only in a user's message"
        )
        raise RequestError("TEMPLATE", problem, field=field)
    return first + "".join(layout.text + text for layout, text in zip(layouts, rest, strict=True))
