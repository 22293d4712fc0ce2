"""Random commands from several sessions, beside Generate and through lost steps, against a plain model."""

import copy
import random
from collections import Counter

import pytest

from tests.support.session_commands import Commands
from tests.support.session_model import ModelSession, results_of
from tests.support.session_rig import BAD_TOKEN, SessionRig, SessionRunner, toy_generate
from tokenloom.v1.session_pb2 import OpenRequest

SEEDS = 18


class Client:
    """Sends commands without waiting. Unless it races, it orders those that touch the same handles."""

    def __init__(self, world):
        tenant = world.chance.choice(["x", "x", "y"])
        self.world, self.session = world, world.rig.open(tenant)
        self.model = ModelSession(tenant, world.snapshots)
        self.resync()

    def resync(self):
        self.commands, self.sent = Commands(self.world.chance, copy.deepcopy(self.model)), []

    def send(self):
        world, commands = self.world, self.commands
        queue = world.chance.choice([0, 0, 0, 1, 2])
        fields = {"queue": queue, "priority": world.chance.randrange(4), **commands.draw(queue)}
        reads, writes = commands.reads, commands.writes
        if not world.racing:
            fields["after"] = [
                request.id
                for request, read, written in self.sent
                if request.queue != queue and request.id not in self.session.responses
                if written & (reads | writes) or read & writes
            ]
        request = OpenRequest(id=self.session.send(**fields), **fields)
        commands.model.apply(request)
        self.sent.append((request, reads, writes))
        world.unchecked.append((self, request))
        # Nothing else orders one session's use of a snapshot against another's.
        while "snapshot" in request.WhichOneof("command") and request.id not in self.session.responses:
            world.rig.turn()


class World:
    def __init__(self, seed, tight, racing, recurrent):
        self.chance = chance = random.Random(seed)
        self.tight, self.racing = tight, racing
        windows = (None, 8, 8) if seed % 3 == 2 and not recurrent else (None,)
        shape = {
            "rows": chance.choice([24, 64]),
            "draws": chance.choice([2, 16]),
            "list_space": chance.choice([160, 9999]) * len(windows),
            "windows": windows,
            "recurrent": (4 if tight else 40, 2) if recurrent else None,
        }
        runner = SessionRunner(
            18 if tight else 200, overlaps=seed % 4 > 0, states=12 if tight else 200, **shape
        )
        self.rig = SessionRig(runner, session_share=0.7)
        self.snapshots, self.unchecked, self.generations, self.seen = {}, [], {}, Counter()
        self.clients = [Client(self) for _ in range(3)]

    def play_round(self):
        chance, rig = self.chance, self.rig
        failing = chance.random() < 0.2
        for _ in range(chance.randrange(40)):
            chance.choice(self.clients).send()
            if chance.random() < 0.1:
                prompt = chance.choices(range(BAD_TOKEN), k=chance.randint(1, 40))
                self.generations[rig.generate(prompt, 12)] = prompt
            if chance.random() < 0.05 and not any(rig.runner.faults.values()):
                error = ValueError() if failing else MemoryError()
                rig.runner.faults[chance.choice(["submit", "sample", "collect"])].append(error)
            rig.turn(chance.choice([0, 0, 1, 2]))
        if leaver := chance.random() < 0.15 and self.clients.pop(0):
            leaver.session.close()
        rig.settle()
        rig.runner.faults.clear()
        self.check(failing)
        for client in self.clients:
            client.resync()
        if leaver:
            self.clients.append(Client(self))

    def check(self, failing):
        # A failed step, or a shortage, may refuse what the model would allow. When pages are so short that
        # slots are overwritten in place, a failure also leaves those unwritten.
        excused = {"MODEL_FAILED"} if failing else set()
        excused |= {"OUT_OF_PAGES", "MODEL_FAILED", "UNWRITTEN"} if self.tight else set()
        excused |= {"UNSUPPORTED"} if self.rig.cache.states else set()
        for client, request in self.unchecked:
            if client not in self.clients and request.id not in client.session.responses:
                continue
            got = results_of(client.session.responses[request.id])
            reason = got if isinstance(got, str) else None
            self.seen[reason or request.WhichOneof("command")] += 1
            expected = client.model.apply(request, reason if reason in excused else None)
            assert self.racing or got == expected, request
        self.unchecked = []
        for client in self.clients:
            order = list(client.session.responses)
            for queue in range(3):
                places = [order.index(request.id) for request, _, _ in client.sent if request.queue == queue]
                assert places == sorted(places)
        pool = self.rig.cache
        assert pool.total - pool.available == pool.pinned <= self.rig.shared.max_pages
        assert not self.rig.runner.stray_reads

    def finish(self):
        rig = self.rig
        for client in self.clients:
            client.session.close()
        rig.shared.snapshots.expire(float("inf"))
        rig.settle()
        rig.assert_at_rest()
        for number, prompt in self.generations.items():
            tokens = rig.tokens[number]
            assert tokens == toy_generate(prompt, len(tokens))
            assert len(tokens) == 12 or rig.endings[number].reason == "MODEL_FAILED"


@pytest.mark.parametrize(
    ("racing", "recurrent"),
    [(False, False), (True, False), (False, True)],
    ids=["ordered", "racing", "recurrent"],
)
@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "tight"])
def test_sessions_follow_the_contract_with_no_leak_or_cross_talk(tight, racing, recurrent):
    seen = Counter()
    for seed in range(SEEDS // 3 if racing or recurrent else SEEDS):
        world = World(seed, tight, racing, recurrent)
        for _ in range(20):
            world.play_round()
        world.finish()
        seen += world.seen
    commands = {field.name for field in OpenRequest.DESCRIPTOR.oneofs_by_name["command"].fields} - {"start"}
    commands -= {"copy_slots"} if recurrent else set()
    assert set(seen) >= commands | {"HANDLE", "UNWRITTEN", "SNAPSHOT", "QUEUE_HALTED", "MODEL_FAILED"}
    assert ("OUT_OF_PAGES" in seen) == tight
    assert ("UNSUPPORTED" in seen) == recurrent
