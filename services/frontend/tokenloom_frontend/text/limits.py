"""The most that one request may bring. docs/limits.md lists these."""

from tokenloom_common.failures import bad_field

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_STOP_STRINGS = 256
MAX_STOP_STRING_CHARS = 4096
MAX_GRAMMAR_BYTES = 1_000_000
MAX_UNCUT_BYTES = 2_000_000
MAX_SPELLED_TOKENS = 250_000
MAX_JSON_DEPTH = 100
# CPU time of the rendering thread, so that a busy machine fails no request.
MAX_TEMPLATE_SECONDS = 2.0
# Of a schema or GBNF into llguidance's terms.
MAX_CONVERSION_SECONDS = 2.0
MAX_TEMPLATE_CHARS = 64_000_000


def check_count(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise bad_field(field, f"has {count} {unit}, and the limit is {limit}")
