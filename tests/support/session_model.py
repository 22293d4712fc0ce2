"""session.proto as plain values: one request at a time, and nothing shared, so a fork is a copy."""

from collections import defaultdict

from tests.support.session_rig import EMBEDDING, PAGE, toy_draw, toy_row
from tokenloom_kernels.layout import PAGE_SIZE

EMPTY = {PAGE: (None,) * PAGE_SIZE, EMBEDDING: None}


class Refused(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise Refused(reason)


class ModelSession:
    def __init__(self, tenant, snapshots):
        self.tenant, self.snapshots = tenant, snapshots
        self.held = {PAGE: {}, EMBEDDING: {}}
        self.sampled = defaultdict(tuple)
        self.halted, self.failed = set(), set()

    def apply(self, request, verdict=None):
        """The reason for its failure, or its results. `verdict` is a failure that the contract allows."""
        kind = request.WhichOneof("command")
        before = {key: dict(table) for key, table in self.held.items()}, self.sampled.copy()
        try:
            require(kind == "resume_queue" or request.queue not in self.halted, "QUEUE_HALTED")
            require(self.failed.isdisjoint(request.after), "QUEUE_HALTED")
            require(verdict is None, verdict)
            return getattr(self, kind)(getattr(request, kind), request.queue) or []
        except Refused as refusal:
            self.held, self.sampled = before
            self.halted.add(request.queue)
            self.failed.add(request.id)
            return refusal.args[0]

    def get(self, kind, handles):
        require(set(handles) <= set(self.held[kind]), "HANDLE")
        return [self.held[kind][handle] for handle in handles]

    def add(self, kind, handles, values):
        require(self.held[kind].keys().isdisjoint(handles), "HANDLE")
        self.held[kind].update(zip(handles, values, strict=False))

    def slots(self, handles):
        return [slot for page in self.get(PAGE, handles) for slot in page]

    def store(self, handles, slots):
        for index, handle in enumerate(handles):
            self.held[PAGE][handle] = tuple(slots[index * PAGE_SIZE :][:PAGE_SIZE])

    def resume_queue(self, _, queue):
        self.halted.discard(queue)

    def allocate(self, request, _):
        self.add(request.kind, request.handles, [EMPTY[request.kind]] * len(request.handles))

    def free(self, request, _):
        self.get(request.kind, request.handles)
        for handle in request.handles:
            del self.held[request.kind][handle]

    def fork(self, request, _):
        self.add(request.source.kind, request.handles, self.get(request.source.kind, request.source.handles))

    def export_snapshot(self, request, _):
        values = self.get(request.resources.kind, request.resources.handles)
        require((self.tenant, request.name) not in self.snapshots, "SNAPSHOT")
        self.snapshots[self.tenant, request.name] = request.resources.kind, values

    def import_snapshot(self, request, _):
        require((self.tenant, request.name) in self.snapshots, "SNAPSHOT")
        kind, values = self.snapshots[self.tenant, request.name]
        self.add(kind, range(request.first_handle, request.first_handle + len(values)), values)

    def drop_snapshot(self, request, _):
        require(self.snapshots.pop((self.tenant, request.name), None), "SNAPSHOT")

    def write_embeddings(self, request, _):
        self.get(EMBEDDING, request.handles)
        for handle, vector in zip(request.handles, request.vectors, strict=True):
            self.held[EMBEDDING][handle] = int(vector.values[0])

    def read_embeddings(self, request, _):
        require(None not in (values := self.get(EMBEDDING, request.handles)), "UNWRITTEN")
        return values

    def copy_slots(self, request, _):
        source, target = self.slots(request.source_pages), self.slots(request.target_pages)
        for index, slot in enumerate(request.source_slots, request.target_start):
            require(source[slot], "UNWRITTEN")
            target[index] = source[slot][0], source[slot][1] + request.position_shift
        self.store(request.target_pages, target)

    def forward(self, request, queue):
        values = []
        for entry in request.inputs:
            if entry.HasField("embedding"):
                values += self.get(EMBEDDING, [entry.embedding])
            else:
                values += entry.tokens.ids or self.sampled[queue][-1:] or [None]
            require(None not in values, "UNWRITTEN")
        slots, states = self.slots(request.kv_pages), []
        room = len(slots)
        slots = slots[: room - PAGE_SIZE + request.last_page_len - len(values)]
        require(None not in slots, "UNWRITTEN")
        for row, value in enumerate(values):
            position = request.positions[row] if request.positions else len(slots)
            slot, state = toy_row(value, position, slots, request.mask[row].runs if request.mask else ())
            slots.append(slot)
            states.append(state)
        self.store(request.kv_pages, slots + [None] * room)

        self.get(EMBEDDING, [output.embedding for output in request.outputs if output.HasField("embedding")])
        results = []
        for output in request.outputs:
            state = states[output.row]
            if output.HasField("embedding"):
                self.held[EMBEDDING][output.embedding] = state
                results.append(None)
                continue
            require(state >= 0, "MODEL_FAILED")
            if output.HasField("sample"):
                index = output.draw_index if output.HasField("draw_index") else len(self.sampled[queue])
                self.sampled[queue] += (toy_draw(state, index),)
            results.append(self.sampled[queue][-1] if output.HasField("sample") else state)
        return results


def results_of(response):
    """A response, in the form that `apply` returns."""
    if response.HasField("failure"):
        return response.failure.reason
    results = [vector.values[0] for vector in response.embeddings]
    for output in response.outputs:
        sampled = output.sample.token_id if output.HasField("sample") else None
        results.append(output.distribution.logprobs[0] if output.HasField("distribution") else sampled)
    return results
