"""A sequence of tokens whose KV lives on the server."""

import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from tokenloom._errors import TokenloomError
from tokenloom._naming import naming
from tokenloom.sessions._lane import Lane, kv_pages
from tokenloom.sessions._opening import opens
from tokenloom.sessions._stream import Reply
from tokenloom.v1 import common_pb2, session_pb2

# In `tokens`, for those of a snapshot, which has their KV and not their ids.
UNKNOWN = -1
# How many passes `generate` keeps on the server. Two may be on the device, and the rest cover a round trip.
PASSES_AHEAD = 4
# Passes cost every hop less when sent together. A stop wastes them, so bursts grow with the output.
MAX_BURST = 16


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None


def _draw(sampling: SamplingOptions, index: int) -> dict[str, Any]:
    return {"sample": sampling, "draw_index": index}


class AsyncContext:
    """Has a queue of its own, so contexts run side by side. One task at a time may use it.

    A call that doesn't wait reports its failure through the next one that does. The context stays usable:
    it keeps its tokens, and computes again whatever was lost.
    """

    def __init__(self, lane: Lane, adapter: common_pb2.Adapter | None) -> None:
        self._lane = lane
        self._adapter = adapter
        self._tokens: list[int] = []
        # The next draw's index, so that a seeded context gives Generate's tokens.
        self.draws = 0
        # The last of the passes that `generate` has sent ahead.
        self._surplus: Reply | None = None

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    def __len__(self) -> int:
        return len(self._tokens)

    async def fill(self, tokens: Iterable[int]) -> None:
        """Appends tokens, without waiting. The last few go with the next pass that has an output."""
        await self._append(tokens)
        if len(self) - self._lane.stored > self._lane.page_size:
            await self._store(len(self) - 1)

    async def step(self, **sampling: Unpack[SamplingOptions]) -> session_pb2.SampledToken:
        """Samples the next token, and appends it."""
        return await self._accept(await self.ask(_draw(sampling, self.draws)))

    async def generate(
        self, max_tokens: int, stop_ids: Collection[int] = (), **sampling: Unpack[SamplingOptions]
    ) -> AsyncGenerator[session_pb2.SampledToken, None]:
        """Steps with no round trip between tokens, up to and including the first of `stop_ids`."""
        if max_tokens < 1:
            return
        start, first_draw = len(self), self.draws
        replies = deque([await self.ask(_draw(sampling, first_draw))])
        for done in range(max_tokens):
            ahead = PASSES_AHEAD + min(done // 4, MAX_BURST) if len(replies) < PASSES_AHEAD else 0
            for index in range(done + len(replies), min(done + ahead, max_tokens)):
                outputs = [_draw(sampling, first_draw + index)]
                replies.append(
                    await self._send([{"last_sampled": True}], start + index - 1, 1, outputs=outputs)
                )
            sample = await self._accept(replies.popleft())
            self._lane.stored = len(self) - 1
            # The caller may never come back for the rest.
            self._surplus = surplus = replies[-1] if replies else None
            yield sample
            if sample.token_id in stop_ids:
                return
            if self._surplus is not surplus:
                raise RuntimeError("the context was used while `generate` was running on it")
            self._surplus = None

    async def distribution(
        self, top_k: int = 32, *, temperature: float = 1.0, token_ids: Iterable[int] = ()
    ) -> dict[int, float]:
        """The log-probabilities of the best next tokens, best first, and of `token_ids`."""
        spec = {"top_k": top_k, "temperature": temperature, "token_ids": token_ids}
        [output] = await self.wait(await self.ask({"distribution": spec}))
        found = output.distribution
        return dict(zip(found.token_ids, found.logprobs, strict=True))

    async def ask(self, *outputs: Mapping[str, Any]) -> Reply:
        """Sends a pass for these Outputs of the last token. To share a step, ask all, then `wait`."""
        if not self._tokens:
            raise ValueError("the context has no token to go on from")
        await self._store(len(self) - self._lane.session.model.max_batch_tokens)
        start = min(self._lane.stored, len(self) - 1)
        row = len(self) - start - 1
        return await self._run(start, len(self), outputs=[{**each, "row": row} for each in outputs])

    async def forward(
        self,
        tokens: Sequence[int],
        outputs: Iterable[Mapping[str, Any]] = (),
        *,
        positions: Iterable[int] = (),
        mask: Iterable[Iterable[int]] = (),
    ) -> Sequence[session_pb2.OutputResult]:
        """Appends tokens and runs them as the rows of one pass. If it fails, they aren't appended."""
        if not tokens:
            raise ValueError("a pass needs at least one token")
        start = len(self)
        await self._store(start)
        await self._append(tokens)
        try:
            rows = [{"runs": runs} for runs in mask]
            return await self.wait(
                await self._run(start, len(self), outputs=outputs, positions=positions, mask=rows)
            )
        except BaseException:
            await self.roll_back(len(self) - start)
            raise

    async def wait(self, reply: Reply) -> Sequence[session_pb2.OutputResult]:
        return (await self._lane.wait(reply)).outputs

    async def roll_back(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        if not 0 <= count <= len(self):
            raise ValueError(f"can't roll back {count} of {len(self)} tokens")
        await self._drop_surplus()
        del self._tokens[len(self) - count :]
        await self._lane.shrink(len(self))

    async def keep(self, start: int, slots: Iterable[int], *, position_shift: int = 0) -> None:
        """Of the tokens from `start` on, keeps only those at `slots`, with the KV that they have."""
        lane, slots = self._lane, list(slots)
        if not 0 <= start <= len(self) or not all(0 <= slot < len(self) for slot in slots):
            raise ValueError(f"the context has only {len(self)} tokens")
        await self._drop_surplus()
        kept = [self._tokens[slot] for slot in slots]
        # The newest token usually has no KV yet, and can get it in its new place.
        if slots and slots[-1] == len(self) - 1 >= lane.stored:
            slots.pop()
        if slots:
            await self._store(max(start, max(slots) + 1))
            pages = await lane.covering(max(lane.stored, start + len(slots)))
            copy = {
                "source_pages": pages,
                "source_slots": slots,
                "target_pages": pages,
                "target_start": start,
            }
            await lane.send(start, copy_slots={**copy, "position_shift": position_shift})
        lane.stored = start + len(slots) if slots else min(lane.stored, start)
        self._tokens[start:] = kept
        await self.roll_back(0)

    @opens
    async def fork(self) -> "AsyncContext":
        """A second context with the same tokens, which shares their pages until either side writes."""
        await self._store(len(self) - 1)
        child = AsyncContext(await self._lane.fork(), self._adapter)
        child._tokens, child.draws = self.tokens, self.draws
        return child

    async def export(self, name: str, ttl_seconds: int = 0) -> session_pb2.Snapshot:
        """Publishes the KV as a snapshot, for `Session.context(snapshot=name)` in the tenant's sessions."""
        # Running the last token, even again, cuts off any slots that were rolled back.
        await self.ask()
        request = {
            "name": name,
            "resources": kv_pages(await self._lane.covering(len(self))),
            "ttl_seconds": ttl_seconds,
        }
        reply = await self._lane.send(len(self), export_snapshot=request)
        return (await self._lane.wait(reply)).snapshot

    async def aclose(self) -> None:
        """Frees its pages."""
        await self._lane.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _restore(self, name: str) -> None:
        await self._lane.restore(name)
        self._tokens = [UNKNOWN] * self._lane.stored

    async def _append(self, tokens: Iterable[int]) -> None:
        if isinstance(tokens, str | bytes):
            raise TypeError("a context takes token ids: `Client.tokenize` makes them")
        await self._drop_surplus()
        with naming("tokens"):
            self._tokens += common_pb2.TokenIds(ids=tokens).ids

    async def _drop_surplus(self) -> None:
        """Nobody asked for those passes, so their failure is no error."""
        if (surplus := self._surplus) is not None:
            self._surplus = None
            with contextlib.suppress(TokenloomError):
                await self._lane.wait(surplus)

    async def _accept(self, reply: Reply) -> session_pb2.SampledToken:
        sample = (await self.wait(reply))[0].sample
        self._tokens.append(sample.token_id)
        self.draws += 1
        return sample

    async def _store(self, end: int) -> None:
        await self._drop_surplus()
        while (start := self._lane.stored) < end:
            await self._run(start, min(end, start + self._lane.session.model.max_batch_tokens))

    async def _run(self, start: int, end: int, **fields: Any) -> Reply:
        tokens = self._tokens[start:end]
        if UNKNOWN in tokens:
            raise ValueError("a snapshot has no token ids to run: fill at least one token after it")
        reply = await self._send([{"tokens": {"ids": tokens}}], start, end - start, **fields)
        self._lane.stored = end
        return reply

    async def _send(self, inputs: list[dict[str, Any]], start: int, rows: int, **fields: Any) -> Reply:
        lane, end = self._lane, start + rows
        fields |= {"kv_pages": await lane.covering(end), "last_page_len": (end - 1) % lane.page_size + 1}
        return await lane.send(start, forward={"inputs": inputs, "adapter": self._adapter, **fields})
