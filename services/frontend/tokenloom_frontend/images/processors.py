"""How each family scales and cuts an image, and what it writes in the prompt for it."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Literal, NamedTuple

from PIL import Image
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

Positive = Annotated[int, Field(gt=0)]
# A width and a height.
Size = tuple[int, int]


class ImageLayout(NamedTuple):
    """What an image of some size becomes. All of its crops are alike."""

    text: str
    crops: int
    crop_size: Size
    crop_tokens: int

    @property
    def pixels(self) -> int:
        return self.crops * math.prod(self.crop_size)


def _setting(*path: str) -> AliasPath:
    return AliasPath("processor", *path)


class ImageProcessor(BaseModel, ABC):
    """Read from {"config": config.json, "processor": the image processor's settings, "largest": a side}."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    # What the chat template writes for an image, and the token that each of the tower's outputs replaces.
    placeholder: ClassVar[str]
    feature_token: ClassVar[str]

    largest: Positive | None
    do_resize: Literal[True] = Field(True, validation_alias=_setting("do_resize"))

    @abstractmethod
    def layout(self, size: Size) -> ImageLayout: ...

    @abstractmethod
    def cut(self, image: Image.Image) -> list[Image.Image]:
        """The crops that `layout` has promised."""


class Idefics3Processor(ImageProcessor):
    """Square tiles of the enlarged image, row by row, and then all of it in one tile."""

    placeholder = feature_token = "<image>"

    resample: Image.Resampling = Field(Image.Resampling.LANCZOS, validation_alias=_setting("resample"))
    splits: bool = Field(True, validation_alias=_setting("do_image_splitting"))
    longest: Positive = Field(1456, validation_alias=_setting("size", "longest_edge"))
    tile: Positive = Field(364, validation_alias=_setting("max_image_size", "longest_edge"))
    patch: Positive = Field(32, validation_alias=AliasPath("config", "vision_config", "patch_size"))
    merge: Positive = Field(2, validation_alias=AliasPath("config", "scale_factor"))

    def layout(self, size: Size) -> ImageLayout:
        columns, rows = self._grid(self._enlarged(size))
        tokens, edge = (self.tile // self.patch // self.merge) ** 2, "<fake_token_around_image>"
        features = self.feature_token * tokens
        text, crops = f"{edge}<global-img>{features}{edge}", 1
        if columns * rows > 1:
            lines = (
                "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{features}" for column in range(columns))
                for row in range(rows)
            )
            text, crops = "\n".join([*lines, "", text]), columns * rows + 1
        return ImageLayout(text, crops, (self.tile, self.tile), tokens)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        # Each scaling starts from the one before, as it did in training.
        image = image.resize(self._enlarged(image.size), self.resample)
        (columns, rows), tile = self._grid(image.size), self.tile
        image = image.resize((columns * tile, rows * tile), self.resample)
        if columns * rows == 1:
            return [image]
        corners = [(x * tile, y * tile) for y in range(rows) for x in range(columns)]
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners]
        return [*tiles, image.resize((tile, tile), self.resample)]

    def _enlarged(self, size: Size) -> Size:
        longest = min(self.longest, self.largest or self.longest, 4096)
        return _with_long_side(size, longest, multiple=2)

    def _grid(self, size: Size) -> Size:
        if not self.splits:
            return 1, 1
        width, height = _with_long_side(size, _round_up(max(size), self.tile), self.tile)
        return -(-width // self.tile), -(-height // self.tile)


class QwenProcessor(ImageProcessor):
    """One crop of nearly the image's own size and shape, in whole tokens."""

    placeholder = feature_token = "<|image_pad|>"

    resample: Image.Resampling = Field(Image.Resampling.BICUBIC, validation_alias=_setting("resample"))
    patch: Positive = Field(16, validation_alias=AliasPath("config", "vision_config", "patch_size"))
    merge: Positive = Field(2, validation_alias=AliasPath("config", "vision_config", "spatial_merge_size"))
    # In spite of their names, the edges are counts of pixels.
    fewest: Positive = Field(
        56 * 56, validation_alias=AliasChoices(_setting("min_pixels"), _setting("size", "shortest_edge"))
    )
    most: Positive = Field(
        28 * 28 * 1280,
        validation_alias=AliasChoices(_setting("max_pixels"), _setting("size", "longest_edge")),
    )

    def layout(self, size: Size) -> ImageLayout:
        side, pixels = self.patch * self.merge, math.prod(size)
        width, height = (round(each / side) for each in size)
        if width * height * side**2 > self.most:
            shrink = math.sqrt(pixels / self.most)
            width, height = (max(1, math.floor(each / shrink / side)) for each in size)
        elif width * height * side**2 < self.fewest:
            growth = math.sqrt(self.fewest / pixels)
            width, height = (math.ceil(each * growth / side) for each in size)
        if self.largest and max(width, height) * side > self.largest:
            width, height = _with_long_side((width, height), max(1, self.largest // side), multiple=1)
        tokens = width * height
        return ImageLayout(self.feature_token * tokens, 1, (width * side, height * side), tokens)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        return [image.resize(self.layout(image.size).crop_size, self.resample)]


class Gemma3Processor(ImageProcessor):
    """One square of a fixed size, whatever the image's shape."""

    placeholder, feature_token = "<start_of_image>", "<image_soft_token>"

    resample: Image.Resampling = Field(Image.Resampling.BILINEAR, validation_alias=_setting("resample"))
    side: Positive = Field(224, validation_alias=AliasPath("config", "vision_config", "image_size"))
    tokens: Positive = Field(256, validation_alias=AliasPath("config", "mm_tokens_per_image"))

    def layout(self, size: Size) -> ImageLayout:
        text = f"\n\n{self.placeholder}{self.feature_token * self.tokens}<end_of_image>\n\n"
        return ImageLayout(text, 1, (self.side, self.side), self.tokens)

    def cut(self, image: Image.Image) -> list[Image.Image]:
        return [image.resize((self.side, self.side), self.resample)]


def _with_long_side(size: Size, long: int, multiple: int) -> Size:
    """The short side keeps the shape, and is then rounded up to the multiple."""
    width, height = size
    ratio = width / height
    short = max(1, _round_up(int(long / ratio if width >= height else long * ratio), multiple))
    return (long, short) if width >= height else (short, long)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
