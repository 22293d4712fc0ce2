"""The regexes with which byte-level tokenizers cut text into words."""

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
CL100K = LLAMA3.replace(_SPACES, rf"\s+$|{_SPACES}")
TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", rf"{_SIGNS}[\r\n/]*", _SPACES])
O200K = "|".join(
    [*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), r"\p{N}{1,3}", rf"{_SIGNS}[\r\n/]*", _SPACES]
)
# Kimi's keeps Chinese apart, and otherwise is O200K without its slashes.
KIMI_K2 = r"\p{Han}+|" + O200K.replace(r"\p{Lo}\p{M}]", r"\p{Lo}\p{M}&&[^\p{Han}]]").replace("/]*", "]*")

# These cut one after the other.
_CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
_WIDE_SIGNS = r"\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}"
# Letters that have a case, but for Georgian's everyday ones.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}]]"
DEEPSEEK_CODER = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"]
DEEPSEEK_LLM = [r"[\r\n]", rf"\s?{_CASED}+", rf"\s?[!-/:-~{_WIDE_SIGNS}]+", r"\s+\z", _CJK, r"\p{N}+"]
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
]
FALCON = [r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"]

# tiktoken gives an encoding's regex only together with its ranks, which it downloads.
NAMED_PATTERNS = {
    **dict.fromkeys(["gpt2", "r50k_base", "p50k_base", "p50k_edit"], GPT2),
    **dict.fromkeys(["o200k_base", "o200k_harmony"], O200K),
    "cl100k_base": CL100K,
    "llama3": LLAMA3,
}
