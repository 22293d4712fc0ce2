"""Decodes, scales and cuts images, and remembers the latest, since a chat sends its own with every turn."""

import threading
from collections import OrderedDict
from hashlib import sha256
from typing import NamedTuple

from PIL import Image

from tokenloom_common import executor_pb2
from tokenloom_frontend.images.files import ImageFile
from tokenloom_frontend.images.processors import ImageProcessor

_REMEMBERED_BYTES = 96 << 20
# A link writes this much at a time, between which the event loop serves the streams.
_CHUNK_BYTES = 1 << 20


class PreparedCrop(NamedTuple):
    digest: bytes
    # Its pixels, as LinkRequests that are serialized already: the event loop only passes them on.
    messages: list[bytes]


class ImagePreparer:
    """For worker threads."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[ImageProcessor, bytes, bytes], list[PreparedCrop]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def prepare(self, file: ImageFile, processor: ImageProcessor, scope: bytes) -> list[PreparedCrop]:
        """`scope` keeps one tenant from telling by the time taken what another has sent."""
        key = processor, scope, sha256(file.data).digest()
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
                return self._recent[key]
        crops = [_prepared(crop) for crop in processor.cut(file.decode())]
        with self._lock:
            if self._recent.setdefault(key, crops) is crops:
                self._bytes += _size(crops)
            while self._bytes > _REMEMBERED_BYTES:
                self._bytes -= _size(self._recent.popitem(last=False)[1])
        return crops


def _prepared(crop: Image.Image) -> PreparedCrop:
    pixels, digest = crop.tobytes(), sha256(b"%d %d " % crop.size)
    digest.update(pixels)
    chunks = (pixels[start : start + _CHUNK_BYTES] for start in range(0, len(pixels), _CHUNK_BYTES))
    messages = [executor_pb2.LinkRequest(pixels=[chunk]).SerializeToString() for chunk in chunks]
    return PreparedCrop(digest.digest(), messages)


def _size(crops: list[PreparedCrop]) -> int:
    return sum(len(message) for crop in crops for message in crop.messages)
