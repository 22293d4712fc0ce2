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
CL100K = LLAMA3.replace(_SPACES, rf"\s+$|{_SPACES}")
TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", rf"{_SIGNS}[\r\n/]*", _SPACES])
O200K = "|".join(
    [*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), r"\p{N}{1,3}", rf"{_SIGNS}[\r\n/]*", _SPACES]
)

# tiktoken gives an encoding's regex only together with its ranks, which it downloads.
NAMED_PATTERNS = {
    **dict.fromkeys(["gpt2", "r50k_base", "p50k_base", "p50k_edit"], GPT2),
    **dict.fromkeys(["o200k_base", "o200k_harmony"], O200K),
    "cl100k_base": CL100K,
    "llama3": LLAMA3,
}
