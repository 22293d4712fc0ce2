"""Pictures as people save them, and the pixels that each family makes of them."""

import io
import json
import random
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image, ImageFile, ImageOps
from structlog.testing import capture_logs

from tests.support.vision_models import chat, picture, saved
from tokenloom_common.failures import RequestError
from tokenloom_common.model_files import ModelFiles
from tokenloom_frontend.images import files, limits, preparing
from tokenloom_frontend.images.loading import load_processor
from tokenloom_frontend.text.chat.placeholders import image_layouts

PHOTO = picture(40, 24)
RED, WHITE = (255, 0, 0), (255, 255, 255)


def decoded(data):
    file = files.ImageFile.read(data, "part")
    image = file.decode()
    assert (image.mode, image.size) == ("RGB", file.size)
    return np.asarray(image).astype(int)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    if mode == "P":
        image.putpalette([*RED, 0, 0, 255])
    return image


def png_header(width, height):
    """A whole file, but for its pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def processor_for(folder, config, settings, largest=None, name="preprocessor_config.json"):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / name).write_text(json.dumps(settings))
    return load_processor(ModelFiles(str(folder)), largest)


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("pixels were decoded"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_every_exif_orientation_is_set_upright(format):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(PHOTO, format, exif=exif)
        assert np.array_equal(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert decoded(data).shape[0] == (40 if 5 <= orientation <= 8 else 24)


def test_damaged_exif_is_ignored():
    assert decoded(saved(PHOTO, "JPEG", exif=b"Exif\0\0nonsense")).shape == (24, 40, 3)


def _animation(format):
    later = [Image.new("RGB", (32, 16), "green")]
    return saved(
        halves("RGB", RED, WHITE), format, save_all=True, append_images=later, lossless=True, quality=100
    )


@pytest.mark.parametrize(
    ("data", "left", "right"),
    [
        pytest.param(saved(halves("RGBA", (*RED, 128), (0, 9, 0, 0))), (255, 127, 127), WHITE, id="alpha"),
        pytest.param(
            saved(halves("RGBA", (*RED, 255), 0), "WEBP", lossless=True), RED, WHITE, id="webp alpha"
        ),
        pytest.param(saved(halves("LA", (60, 255), (60, 0))), 60, WHITE, id="grey alpha"),
        pytest.param(
            saved(halves("RGB", RED, (1, 2, 3)), transparency=(1, 2, 3)), RED, WHITE, id="colour key"
        ),
        pytest.param(saved(halves("P", 0, 1)), RED, (0, 0, 255), id="palette"),
        pytest.param(
            saved(halves("P", 0, 1), transparency=b"\x80\0"), (255, 127, 127), WHITE, id="palette alpha"
        ),
        pytest.param(saved(halves("P", 0, 1), "GIF", transparency=1), RED, WHITE, id="gif"),
        pytest.param(saved(halves("L", 60, 200), "JPEG", progressive=True), 60, 200, id="grey"),
        pytest.param(saved(halves("1", 0, 1)), 0, WHITE, id="one bit"),
        pytest.param(saved(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 255)), "JPEG"), RED, 0, id="cmyk"),
        pytest.param(saved(halves("I;16", 60 * 257, 65535)), 60, WHITE, id="16 bits"),
        pytest.param(saved(halves("I;16", 60 * 257, 5), transparency=5), 60, WHITE, id="16 bits, keyed"),
        *(
            pytest.param(_animation(each), RED, WHITE, id=f"{each} frames")
            for each in ("GIF", "PNG", "WEBP", "MPO")
        ),
    ],
)
def test_a_picture_is_seen_as_a_viewer_shows_it(data, left, right):
    pixels = decoded(data)
    assert abs(pixels[:, :8] - left).max() <= 2 and abs(pixels[:, -8:] - right).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_is_a_bad_field(format):
    whole, rng, refused = saved(PHOTO, format), random.Random(0), 0
    for cut in (0, 5, 20, len(whole) * 3 // 4):
        with pytest.raises(RequestError, match=r"^part ") as caught:
            decoded(whole[:cut])
        assert (caught.value.reason, caught.value.metadata["field"]) == ("BAD_FIELD", "part")
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 200))] ^= 1 << rng.randrange(5)
        try:
            decoded(bytes(data))
        except RequestError as error:
            refused += error.reason == "BAD_FIELD"
    assert refused


@pytest.mark.parametrize(
    "data", [saved(PHOTO, "BMP"), saved(PHOTO, "TIFF"), b"%!PS-Adobe-3.0", b"/etc/hosts"]
)
def test_other_formats_are_refused(data):
    with pytest.raises(RequestError, match="isn't a PNG, JPEG, WebP or GIF"):
        decoded(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8193, 6144), (65_536, 1), (12_000, 12_000), (2**31 - 1, 2**31 - 1)])
def test_too_many_pixels_are_refused_from_the_header(size, no_decoding):
    assert files.ImageFile.read(png_header(8192, 6144), "part").size == (8192, 6144)
    with pytest.raises(RequestError, match="limits are 50331648 pixels and 65535 a side"):
        files.ImageFile.read(png_header(*size), "part")


def test_a_requests_limits_are_checked_from_the_headers(tmp_path, no_decoding):
    processor = processor_for(tmp_path, {"model_type": "qwen3_vl"}, {"max_pixels": 1 << 24})
    small, large = png_header(64, 64), png_header(4096, 4096)
    assert len(image_layouts(chat([small] * 64).chat, processor, "chat", 256)) == 64
    for parts, limit, reason, words in [
        ([small] * 65, None, "BAD_FIELD", "65 images, and the limit is 64"),
        ([small] * 64, 255, "CONTEXT_OVERFLOW", "images of 256 tokens"),
        ([large] * 3, None, "BAD_FIELD", "the limit is 40000000"),
    ]:
        with pytest.raises(RequestError, match=words) as caught:
            image_layouts(chat(parts).chat, processor, "chat", limit)
        assert caught.value.reason == reason


def test_the_docs_state_the_limits():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    stated = re.findall(r"\| ([\d,]+) \|$", page.partition("## Images")[2].partition("##")[0], re.M)
    assert stated == [f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")]


def test_idefics3s_tiles_are_those_of_transformers(tmp_path):
    rng = random.Random(0)
    sizes = [
        (1, 1),
        (300, 2),
        (2, 300),
        (64, 64),
        *((rng.randint(5, 300), rng.randint(5, 300)) for _ in range(12)),
    ]
    for changes in ({}, {"size": {"longest_edge": 40}}, {"do_image_splitting": False}):
        settings = {"size": {"longest_edge": 150}, "max_image_size": {"longest_edge": 48}} | changes
        theirs = transformers.Idefics3ImageProcessorPil(**settings, do_rescale=False, do_normalize=False)
        ours = processor_for(
            tmp_path, {"model_type": "idefics3", "vision_config": {"patch_size": 8}}, settings
        )
        for image in (picture(*size) for size in sizes if "size" not in changes or min(size) > 7):
            expected = theirs([[image]], return_tensors="np")["pixel_values"][0].transpose(0, 2, 3, 1)
            assert np.array_equal(np.stack(ours.cut(image)), expected)
            assert ours.layout(image.size).text.count("<image>") == 9 * len(expected)


def test_qwens_sizes_are_those_of_transformers(tmp_path):
    rng, settings = random.Random(0), {"size": {"shortest_edge": 65_536, "longest_edge": 1 << 24}}
    theirs = transformers.Qwen2VLImageProcessorPil(**settings, patch_size=16)
    nested = {"image_processor": theirs.to_dict()}
    ours = processor_for(tmp_path, {"model_type": "qwen3_5"}, nested, name="processor_config.json")
    for width, height in [
        (1, 1),
        *((int(2 ** rng.uniform(6, 13)), int(2 ** rng.uniform(6, 13))) for _ in range(500)),
    ]:
        assert 4 * ours.layout((width, height)).crop_tokens == theirs.get_number_of_image_patches(
            height, width, {}
        )
    # transformers refuses a strip like this one.
    assert ours.layout((60_000, 1)).crop_size[1] == 32


def test_image_size_bounds_the_longer_side(tmp_path):
    qwen = processor_for(tmp_path, {"model_type": "qwen3_vl"}, {}, largest=330)
    assert [qwen.layout(size).crop_size for size in [(1000, 500), (96, 128)]] == [(320, 160), (96, 128)]
    tiled = processor_for(tmp_path, {"model_type": "idefics3"}, {}, largest=728)
    assert tiled.layout((100, 100)).crops == 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"size": {"longest_edge": 0}}, "size.longest_edge must be greater than 0"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_bad_processor_is_named_and_leaves_the_model_to_text(settings, cause, tmp_path):
    with capture_logs() as lines:
        assert processor_for(tmp_path, {"model_type": "idefics3"}, settings) is None
    assert cause in lines[0]["cause"]


def test_recent_images_are_remembered_within_a_scope_and_a_size(tmp_path, monkeypatch):
    processor = processor_for(tmp_path, {"model_type": "gemma3"}, {})
    monkeypatch.setattr(preparing, "_REMEMBERED_BYTES", 2.5 * 224 * 224 * 3)
    preparer = preparing.ImagePreparer()

    def prepare(seed, scope=b"", **options):
        return preparer.prepare(
            files.ImageFile.read(saved(picture(9, 9, seed), **options), "part"), processor, scope
        )

    first = prepare(0)
    assert prepare(0) is first and prepare(0, b"other") is not first
    # Its digest is of the pixels, however they were saved.
    assert prepare(0, compress_level=0) == first != prepare(1)
    assert prepare(0) is not first
