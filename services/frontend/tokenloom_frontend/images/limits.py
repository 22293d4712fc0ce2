"""The most that one request's images may bring. docs/limits.md lists these."""

MAX_IMAGES = 64
# Of one file, as its header states them. This is a 50-megapixel photograph.
MAX_IMAGE_PIXELS = 8192 * 6144
MAX_IMAGE_SIDE = 65_535
# Of all its images, once they are scaled and cut for the model.
MAX_SCALED_PIXELS = 40_000_000
