"""The keys that cached pages are found by."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from tokenloom_kernels.layout import PAGE_SIZE


class PrefixKeys:
    """A page's key covers its own tokens and the key before it, and the chain starts from the scope."""

    def __init__(self, chain: list[bytes], images: dict[int, bytes] | None = None) -> None:
        # `images` is by page: the places and digests of the images that start in it.
        self._chain, self._images = chain, images or {}

    @classmethod
    def start(
        cls, scope: bytes, adapter_digest: bytes, images: Iterable[tuple[int, bytes]] = ()
    ) -> "PrefixKeys":
        """`images` has the slot of each one's first token, and its digest: its ids say nothing of it."""
        by_page: dict[int, bytes] = {}
        for slot, digest in images:
            page, offset = divmod(slot, PAGE_SIZE)
            by_page[page] = by_page.get(page, b"") + b"I" + bytes([offset]) + sha256(digest).digest()
        return cls([sha256(sha256(scope).digest() + adapter_digest).digest()], by_page)

    def fork(self) -> "PrefixKeys":
        return PrefixKeys(self._chain.copy(), self._images)

    def page(self, tokens: "array[int]", index: int) -> bytes:
        """The key of a full page. `tokens` may only grow from one call to the next."""
        chain = self._chain
        for page in range(len(chain) - 1, index + 1):
            ids = tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE].tobytes()
            chain.append(sha256(chain[-1] + self._images.get(page, b"") + b"P" + ids).digest())
        return chain[index + 1]

    def end(self, tokens: "array[int]", length: int) -> bytes:
        """The key of a prompt's last page, full or not, when its last hidden state is kept with it."""
        index = (length - 1) // PAGE_SIZE
        before = self.page(tokens, index - 1) + self._images.get(index, b"")
        return sha256(before + b"E" + tokens[index * PAGE_SIZE : length].tobytes()).digest()
