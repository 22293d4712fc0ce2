"""The keys that cached pages are found by."""

from array import array
from hashlib import sha256

from tokenloom_kernels.layout import PAGE_SIZE


class PrefixKeys:
    """A page's key covers its own tokens and the key before it, and the chain starts from the scope."""

    def __init__(self, chain: list[bytes]) -> None:
        self._chain = chain

    @classmethod
    def start(cls, scope: bytes, adapter_digest: bytes) -> "PrefixKeys":
        return cls([sha256(sha256(scope).digest() + adapter_digest).digest()])

    def fork(self) -> "PrefixKeys":
        return PrefixKeys(self._chain.copy())

    def page(self, tokens: "array[int]", index: int) -> bytes:
        """The key of a full page. `tokens` may only grow from one call to the next."""
        chain = self._chain
        for start in range((len(chain) - 1) * PAGE_SIZE, (index + 1) * PAGE_SIZE, PAGE_SIZE):
            chain.append(sha256(chain[-1] + b"P" + tokens[start : start + PAGE_SIZE].tobytes()).digest())
        return chain[index + 1]

    def end(self, tokens: "array[int]", length: int) -> bytes:
        """The key of a prompt's last page, full or not, when its last hidden state is kept with it."""
        index = (length - 1) // PAGE_SIZE
        before = self.page(tokens, index - 1)
        return sha256(before + b"E" + tokens[index * PAGE_SIZE : length].tobytes()).digest()
