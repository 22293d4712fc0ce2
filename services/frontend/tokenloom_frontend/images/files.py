"""Reads image files: first the header alone, and later the pixels."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.images.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_IMAGES

# No other decoder of Pillow's ever sees a caller's bytes.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# By EXIF orientation: what sets the picture upright. Those from 5 up swap its sides.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIMITS = f"the limits are {MAX_IMAGE_PIXELS} pixels and {MAX_IMAGE_SIDE} a side"

# Pillow's remarks on callers' files don't belong in the service's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(frozen=True)
class ImageFile:
    """One whose header is within the limits. `size` is its width and height when it is upright."""

    name: str
    data: bytes = field(repr=False)
    size: tuple[int, int]
    orientation: int

    @classmethod
    def read(cls, data: bytes, name: str) -> "ImageFile":
        """Decodes no pixel. `name` is the field that errors name."""
        with _opened(data, name) as image:
            width, height = image.size
            if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
                raise bad_field(name, f"is an image of {width} by {height} pixels, and {_LIMITS}")
            orientation = _orientation(image)
        return cls(name, data, (height, width) if orientation >= 5 else (width, height), orientation)

    def decode(self) -> Image.Image:
        """As a viewer shows it: upright, in RGB, on white. Of an animation, the first frame."""
        with _opened(self.data, self.name) as stored:
            stored.load()
            image = _on_white(_in_eight_bits(stored) if stored.mode == "I;16" else stored)
        del stored
        return image.transpose(_UPRIGHT[self.orientation]) if self.orientation in _UPRIGHT else image


def image_parts(chat: inference_pb2.Chat, name: str) -> Iterator[tuple[str, inference_pb2.ContentPart]]:
    """Each with its field's name."""
    for number, message in enumerate(chat.messages):
        for index, part in enumerate(message.parts):
            if part.HasField("image"):
                yield f"{name}.messages[{number}].parts[{index}]", part


def read_images(chat: inference_pb2.Chat, name: str) -> list[ImageFile]:
    parts = list(image_parts(chat, name))
    if len(parts) > MAX_IMAGES:
        raise bad_field(name, f"has {len(parts)} images, and the limit is {MAX_IMAGES}")
    return [ImageFile.read(part.image, at) for at, part in parts]


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise bad_field(name, "isn't a PNG, JPEG, WebP or GIF file, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise bad_field(name, f"is too large an image: {_LIMITS}") from None
    except Exception as error:  # decoders raise many classes for a damaged file
        raise bad_field(name, f"is a damaged image: {str(error)[:200]}") from None


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture whose EXIF is damaged as it is stored."""
    with contextlib.suppress(Exception):
        # The base class's method, since PNG's own decodes every pixel to look for EXIF after them.
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow's conversion would clip all but the darkest values to white."""
    values = np.asarray(grey)
    narrow = (values >> 8).astype(np.uint8)
    if (transparent := grey.info.get("transparency")) is not None:
        narrow[values == transparent] = 255
    return Image.fromarray(narrow)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    front = image if image.mode == "RGBA" else image.convert("RGBA")
    result = Image.new("RGB", image.size, "white")
    result.paste(front, mask=front)
    return result
