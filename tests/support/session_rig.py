"""Sessions on an engine that is driven by hand, and a runner with no model that follows every plan record."""

from itertools import chain, cycle, repeat

import numpy as np

from tests.support.toy_runner import VOCAB_SIZE, Rig, ToyRunner, run_recurrence
from tokenloom.v1 import session_pb2
from tokenloom_executor.scheduling import plan as records
from tokenloom_kernels.layout import NO_TOKEN, PAGE_SIZE, SAMPLE_RESULT

PAGE, EMBEDDING = session_pb2.RESOURCE_KIND_KV_PAGE, session_pb2.RESOURCE_KIND_EMBEDDING
GREEDY = {"temperature": 0}
# The toy model's output isn't finite for a row whose input is this token.
BAD_TOKEN = VOCAB_SIZE - 1


def pages(*handles):
    return {"kind": PAGE, "handles": handles}


def embeddings(*handles):
    return {"kind": EMBEDDING, "handles": handles}


def forward(tokens, end=None, kv_pages=None, sample=GREEDY, **fields):
    """A pass that ends at slot `end` of pages 0, 1, ..., and samples its last row. None is last_sampled."""
    inputs = [{"last_sampled": True}] if tokens is None else [{"tokens": {"ids": tokens}}]
    rows = 1 if tokens is None else len(tokens)
    end = end or rows
    return {
        "inputs": inputs,
        "kv_pages": range(-(-end // PAGE_SIZE)) if kv_pages is None else kv_pages,
        "last_page_len": 0 if kv_pages == [] else (end - 1) % PAGE_SIZE + 1,
        "outputs": [] if sample is None else [{"row": rows - 1, "sample": sample}],
        **fields,
    }


def visible(runs):
    return list(chain.from_iterable(repeat(seen, run) for run, seen in zip(runs, cycle([True, False]))))


def toy_row(value, position, earlier, runs=()):
    """The slot that a row leaves, and its hidden state. Both depend on all that it attends to."""
    seen = [slot for slot, shown in zip(earlier, visible(runs) or repeat(True), strict=False) if shown]
    content = hash((value, position, *seen))
    return (content, position), -1 if value == BAD_TOKEN else 100 + content % 65521


def toy_draw(state, position):
    return NO_TOKEN if state < 0 else hash((state, position)) % BAD_TOKEN


def toy_generate(prompt, count):
    slots, tokens = [], list(prompt)
    while len(tokens) < len(prompt) + count:
        slot, state = toy_row(tokens[len(slots)], len(slots), slots)
        slots.append(slot)
        if len(slots) == len(tokens):
            tokens.append(toy_draw(state, len(tokens) - len(prompt)))
    return tokens[len(prompt) :]


class SessionRunner(ToyRunner):
    """Steps run as late as they can. Slots and states that nobody may read are absent."""

    def __init__(self, *arguments, states=16, **keywords):
        super().__init__(*arguments, **keywords)
        self.limits = records.Limits(**{**vars(self.limits), "spare_states": states})
        self.stray_reads = []

    def wipe(self, page):
        for offset in range(PAGE_SIZE):
            self._cache.pop(page * PAGE_SIZE + offset, None)

    def collect(self):
        self._maybe_fail("collect")
        plan, draws = self._steps.popleft()
        self._forward(plan)
        states = [self._read(self._states, state) for state in draws.states]
        self._drawn = list(map(toy_draw, states, draws.positions))
        results = np.zeros(len(states), SAMPLE_RESULT)
        results["token"], results["top_ids"][:, 0], results["top_logprobs"][:, 0] = self._drawn, 7, states
        return records.StepOutput(results, self._drawn, [self._answer(read) for read in plan.reads])

    def recover(self, error):
        for plan, _ in self._steps:
            for edit in plan.edits:
                for target in edit.targets:
                    if isinstance(edit, records.CopyBlocks):
                        self.wipe(target)
                    else:
                        (self._cache if isinstance(edit, records.CopySlots) else self._states).pop(
                            target, None
                        )
            for row, slot, _, listed in self._rows(plan):
                if row not in plan.replayed:
                    self._cache.pop(listed[-1] * PAGE_SIZE + slot % PAGE_SIZE, None)
            for target in plan.state_targets:
                self._recurrent.pop(target, None)
            for target in plan.saves:
                self._states.pop(target, None)
        self._steps.clear()
        self._drawn = []
        return isinstance(error, MemoryError)

    def _read(self, table, index, default=0):
        if index not in table:
            self.stray_reads.append(index)
        return table.get(index, default)

    def _answer(self, read):
        states = np.array([[self._read(self._states, state)] for state in read.states], np.float32)
        if isinstance(read, records.ReadStates):
            return states
        # Each lists one id, whose "log-probability" is the state.
        return np.where(states < 0, np.nan, states).ravel().view(np.int32)

    def _edit(self, edit):
        if isinstance(edit, records.WriteStates):
            self._states.update(zip(edit.targets, edit.values[:, 0].astype(int).tolist(), strict=True))
        elif isinstance(edit, records.CopySlots):
            slots = [self._read(self._cache, source, (0, 0)) for source in edit.sources]
            for target, (content, position) in zip(edit.targets, slots, strict=True):
                self._cache[target] = content, position + edit.shift
        else:
            assert not set(edit.targets) & set(edit.sources)
            for target, source in zip(edit.targets, edit.sources, strict=True):
                self.wipe(target)
                for offset in range(PAGE_SIZE):
                    if slot := self._cache.get(source * PAGE_SIZE + offset):
                        self._cache[target * PAGE_SIZE + offset] = slot

    def _forward(self, plan):
        for edit in plan.edits:
            self._edit(edit)
        values, histories = {}, {}
        for row, slot, spec, listed in self._rows(plan):
            seen = range(max(0, slot + 1 - getattr(spec, "window", slot + 1)), slot + 1)
            *earlier, own = (listed[each // PAGE_SIZE] * PAGE_SIZE + each % PAGE_SIZE for each in seen)
            value = max(0, self._drawn[plan.awaited[row]]) if row in plan.awaited else plan.tokens[row]
            if row in plan.input_states:
                value = self._read(self._states, plan.input_states[row])
            start, count = plan.masks.get(row, (0, 0))
            context = [self._read(self._cache, place) for place in earlier]
            # The group with no window comes first, and gives the result. The others must hold the same slots.
            if not hasattr(spec, "window"):
                whole = context
                result = toy_row(value, plan.positions.get(row, slot), whole, plan.lists[start:][:count])
            assert context == whole[seen[0] :] or self.stray_reads, "the groups disagree"
            if row not in plan.replayed:
                self._cache[own], self._states[self.limits.first_row_state + row] = result
            values[row], histories[row] = value, {(*whole, self._read(self._cache, own))}
        if self.limits.recurrent:
            # A recurrent state is a copy of all the slots so far.
            def advance(row, slots):
                return (*(slots or ()), toy_row(values[row], len(slots or ()), slots or ())[0])

            run_recurrence(plan, self._recurrent, self.limits, advance, histories)
        for target, source in plan.saves.items():
            self._states[target] = self._states[source]


class RigSession:
    def __init__(self, rig, tenant, **limits):
        self.rig, self.id, self.last_id = rig, rig.new_id(), 0
        # In the order in which they came.
        self.responses = {}
        self.ending = None
        rig.sessions[self.id] = self
        rig.send(new_sessions=[{"id": self.id, "name": f"s{self.id}", "tenant": {"name": tenant, **limits}}])

    def send(self, **fields):
        """Returns the request's id."""
        self.last_id += 1
        request = {"id": self.last_id, **fields}
        self.rig.send(session_requests=[{"session_id": self.id, "request": request}])
        return request["id"]

    def attempt(self, **fields):
        number = self.send(**fields)
        self.rig.settle()
        return self.responses[number]

    def call(self, **fields):
        response = self.attempt(**fields)
        assert not response.HasField("failure"), response.failure
        return response

    def sample(self, *arguments, **keywords):
        return self.call(forward=forward(*arguments, **keywords)).outputs[0].sample.token_id

    def refusal(self, **fields):
        """The failure, after which the queue is resumed."""
        response = self.attempt(**fields)
        assert response.HasField("failure")
        self.call(queue=fields.get("queue", 0), resume_queue={})
        return response.failure

    def reasons(self, *numbers):
        return [self.responses[number].failure.reason for number in numbers]

    def close(self):
        self.rig.send(abort_ids=[self.id])


class SessionRig(Rig):
    def __init__(self, runner=None, **keywords):
        super().__init__(runner or SessionRunner(), **keywords)
        self.sessions = {}
        self.registry = self.intake.sessions
        self.shared = self.registry.shared
        if isinstance(self.runner, SessionRunner):
            take = self.pool.take
            # A page that is handed out while a step still needs it then shows as a stray read.
            self.pool.take = lambda: (page := take(), self.runner.wipe(page))[0]

    def settle(self):
        super().settle()
        while not self.engine._inbox.empty():
            super().settle()

    def open(self, tenant="", **limits):
        return RigSession(self, tenant, **limits)

    def assert_at_rest(self):
        super().assert_at_rest()
        states = self.shared.embeddings.manager
        assert (self.cache.pinned, states.pinned, states.available) == (0, 0, states.total)
        assert not (self.shared.small_rows or self.registry.pending)
        assert not getattr(self.runner, "stray_reads", None)

    def _receive(self, step):
        super()._receive(step)
        for entry in step.session_responses:
            self.sessions[entry.session_id].responses[entry.response.id] = entry.response
        for entry in step.session_ends:
            self.sessions[entry.session_id].ending = entry.failure
