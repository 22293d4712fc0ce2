"""Random session commands, most of which suit a model session's state."""

from itertools import groupby

from tests.support.session_rig import BAD_TOKEN, EMBEDDING, GREEDY, PAGE, embeddings
from tokenloom_kernels.layout import PAGE_SIZE

HANDLES = range(9)


class Commands:
    """`reads` and `writes` are the handles that the last command named, with their kinds."""

    def __init__(self, chance, model):
        self.chance, self.model = chance, model
        self.reads, self.writes = set(), set()

    def draw(self, queue):
        self.reads, self.writes, self._queue = set(), set(), queue
        if queue in self.model.halted and self.chance.random() < 0.8:
            return {"resume_queue": {}}
        weights = {"forward": 14, "allocate": 3, "free": 1, "fork": 2, "copy_slots": 3}
        weights |= dict.fromkeys(["write_embeddings", "read_embeddings", "import_snapshot"], 1)
        weights |= {"export_snapshot": 0.6, "drop_snapshot": 0.4}
        [name] = self.chance.choices(list(weights), list(weights.values()))
        return {name: getattr(self, name)()}

    def pick(self, kind, into, held=True, most=3, where=lambda _: True):
        table = self.model.held[kind]
        fitting = [h for h in HANDLES if (h in table) == held and where(table.get(h))]
        if not fitting or self.chance.random() < 0.02:
            fitting = list(HANDLES)
        handles = self.chance.sample(fitting, self.chance.randint(1, min(most, len(fitting))))
        into.update((kind, handle) for handle in handles)
        return handles

    def resources(self, into, held=True):
        kind = self.chance.choice([PAGE, PAGE, EMBEDDING])
        return {"kind": kind, "handles": self.pick(kind, into, held)}

    def allocate(self):
        return self.resources(self.writes, held=False)

    def free(self):
        return self.resources(self.writes)

    def fork(self):
        source = self.resources(self.reads)
        handles = self.pick(source["kind"], self.writes, held=False, most=len(source["handles"]))
        return {"source": {**source, "handles": source["handles"][: len(handles)]}, "handles": handles}

    def export_snapshot(self):
        return {"name": self.chance.choice("ab"), "resources": self.resources(self.reads)}

    def import_snapshot(self):
        self.writes = {(kind, handle) for kind in (PAGE, EMBEDDING) for handle in range(12)}
        return {"name": self.chance.choice("ab"), "first_handle": self.pick(PAGE, self.writes, False)[0]}

    def drop_snapshot(self):
        return {"name": self.chance.choice("ab")}

    def write_embeddings(self):
        handles = self.pick(EMBEDDING, self.writes)
        return {
            "handles": handles,
            "vectors": [{"values": [self.chance.randrange(100, 999)]} for _ in handles],
        }

    def read_embeddings(self):
        return embeddings(*self.pick(EMBEDDING, self.reads, where=bool))

    def copy_slots(self):
        chance, source = self.chance, self.pick(PAGE, self.reads, where=any)
        target = source if chance.random() < 0.5 else self.pick(PAGE, self.writes)
        self.writes.update((PAGE, handle) for handle in target)
        written = [index for index, slot in enumerate(self.slots(source)) if slot or chance.random() < 0.01]
        slots = chance.choices(written or [0], k=chance.randint(1, PAGE_SIZE))
        return {
            "source_pages": source,
            "source_slots": slots,
            "target_pages": target,
            "target_start": chance.choice([0, chance.randint(0, len(target) * PAGE_SIZE - len(slots))]),
            "position_shift": chance.randint(-3, 3),
        }

    def forward(self):
        chance, inputs, rows = self.chance, [], 0
        for _ in range(chance.choice([1, 1, 3])):
            if self.model.sampled[self._queue] and chance.random() < 0.4:
                inputs.append({"last_sampled": True})
            elif any(self.model.held[EMBEDDING].values()) and chance.random() < 0.2:
                inputs.append({"embedding": self.pick(EMBEDDING, self.reads, where=bool)[0]})
            else:
                ids = chance.choices(range(BAD_TOKEN), k=chance.choice([1, 2, 7]))
                inputs.append({"tokens": {"ids": [*ids[1:], BAD_TOKEN] if chance.random() < 0.03 else ids}})
            rows += len(inputs[-1].get("tokens", {"ids": [0]})["ids"])
        request, start = {"inputs": inputs, "outputs": self.outputs(rows)}, 0
        if chance.random() < 0.9:
            full = self.pick(PAGE, set(), where=all) if any(map(all, self.model.held[PAGE].values())) else []
            listed = list(
                dict.fromkeys(
                    [*full[: chance.randint(0, 2)], *self.pick(PAGE, set()), *self.pick(PAGE, set())]
                )
            )
            written = [*self.slots(listed), None].index(None)
            start = max(0, min(written - chance.choice([0, 0, 0, 0, 1, 9]), len(listed) * PAGE_SIZE - rows))
            start += chance.random() < 0.02
            if (count := -(-(start + rows) // PAGE_SIZE)) > len(listed):
                return self.forward()
            self.reads.update((PAGE, handle) for handle in listed[:count])
            self.writes.update((PAGE, handle) for handle in listed[start // PAGE_SIZE : count])
            request |= {"kv_pages": listed[:count], "last_page_len": (start + rows - 1) % PAGE_SIZE + 1}
        if chance.random() < 0.2:
            request["positions"] = chance.choices(range(60), k=rows)
        if chance.random() < 0.2:
            request["mask"] = [{"runs": self.runs(start + row)} for row in range(rows)]
        return request

    def outputs(self, rows):
        kinds = [{"sample": GREEDY}] * 3 + [
            {"sample": GREEDY, "draw_index": 5},
            {"distribution": {"top_k": 1}},
        ]
        kinds.append({"distribution": {"top_k": 0, "token_ids": [3]}})
        chosen = self.chance.choices(kinds, k=self.chance.choice([0, 1, 1, 1, 6]))
        if self.model.held[EMBEDDING] and self.chance.random() < 0.2:
            chosen += [{"embedding": handle} for handle in self.pick(EMBEDDING, self.writes)]
        return [{"row": self.chance.randrange(rows), **kind} for kind in chosen]

    def runs(self, slot):
        seen = [*(self.chance.random() < 0.7 for _ in range(slot)), True]
        runs = [0] * (not seen[0]) + [len(list(run)) for _, run in groupby(seen)]
        return runs if self.chance.random() < 0.8 else [0, 0, *runs, 0]

    def slots(self, handles):
        return [slot for handle in handles for slot in self.model.held[PAGE].get(handle, [None] * PAGE_SIZE)]
