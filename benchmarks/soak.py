"""Tenants' traffic through lost executors, a lost store, reloads and a rollout, against a calm run."""

import argparse
import collections
import contextlib
import itertools
import random
import re
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import soak_traffic
from tests.support.calls import all_stats, bearer, refusal
from tests.support.processes import Service, wait_until
from tests.support.tiny_models import write_model
from tests.support.valkey_server import ValkeyServer
from tokenloom.v1 import inference_pb2

CONCURRENCY = 16
# A lighter load, which leaves an executor the time to start.
ROLLOUT_CONCURRENCY, ROLLOUT_PAUSE_SECONDS = 6, 0.1
FAULTS = ["kill with the store", "freeze", "kill", "kill the store", "kill both", "freeze the store"]
# Longer than a read's deadline.
STORE_FREEZE_SECONDS = 3
# So few pages that sequences are preempted.
EXECUTOR_FLAGS = [
    "--kv-pages",
    96,
    "--max-batch-tokens",
    160,
    "--threads",
    1,
    "--drain-seconds",
    soak_traffic.HANG_SECONDS,
    "--session-park-seconds",
    soak_traffic.PAUSE_SECONDS / 7,
]
# So little memory that it evicts.
STORE_OPTIONS = ["--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru"]
FRONTEND_FLAGS = [
    *("--executor-timeout-seconds", 2),
    *("--failover-seconds", soak_traffic.HANG_SECONDS),
    *("--max-resubmissions", 10),
    *("--slow-reader-seconds", soak_traffic.SLOW_READER_SECONDS),
]
# Resident memory may grow by this much after the first quarter of a run, which fills buffers and caches.
MAX_GROWTH_MB = 24


@dataclass
class Report:
    problems: list = field(default_factory=list)
    counts: collections.Counter = field(default_factory=collections.Counter)
    # Resident megabytes after each round, by process.
    memory: dict = field(default_factory=lambda: collections.defaultdict(list))

    def note_memory(self, name, service):
        self.memory[name].append(psutil.Process(service.process.pid).memory_info().rss / 2**20)

    def check_memory(self):
        for name, sizes in self.memory.items():
            if (growth := sizes[-1] - sizes[len(sizes) // 4]) > MAX_GROWTH_MB:
                self.problems.append(f"the memory of {name} grew by {growth:.0f} MB")


class Cluster(contextlib.ExitStack):
    def start(self, model, service):
        self._model, self._service, self._reloads, self.started = model, service, 0, []
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.store = self.enter_context(ValkeyServer(folder, password="soak", options=STORE_OPTIONS))
        self._auth_file = folder / "auth.toml"
        self._auth_file.write_text(_auth_file(0))
        self.executors = [self._start_executor() for _ in range(2)]
        addresses = [f"--executor={executor.address}" for executor in self.executors]
        self.frontend = self.enter_context(
            service("frontend", model, *addresses, "--auth-file", self._auth_file, *FRONTEND_FLAGS)
        ).wait_ready()

    def stats(self):
        return all_stats(self.frontend, metadata=bearer("operator"))

    def settle(self):
        """Waits for both executors, and returns their stats once they hold nothing."""

        def idle():
            stats = self.stats()
            busy = any(s.running or s.waiting or s.held_pages or s.sessions or not s.ready for s in stats)
            return None if busy else stats

        self._wait_for_executors()
        try:
            return wait_until(idle)
        except AssertionError:
            raise AssertionError(f"an idle executor holds work or pages: {self.stats()}") from None

    def disturb(self, fault):
        """Strikes the store, the busier executor, or both."""
        if fault == "freeze the store":
            self.store.process.send_signal(signal.SIGSTOP)
            time.sleep(STORE_FREEZE_SECONDS)
            self.store.process.send_signal(signal.SIGCONT)
        elif fault.endswith("the store"):
            self.store.kill()
            if fault == "kill with the store":
                self._disturb_executors("kill")
            self.store.start()
        else:
            self._disturb_executors(fault)

    def _disturb_executors(self, fault):
        load = {stats.address: (len(stats.sessions), stats.running) for stats in self.stats()}
        victim = max(self.executors, key=lambda executor: load[executor.address])
        if fault == "freeze":
            victim.process.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda: not all(stats.ready for stats in self.stats()))
            finally:
                victim.process.send_signal(signal.SIGCONT)
            return
        for dead in list(self.executors) if fault == "kill both" else [victim]:
            dead.process.kill()
            dead.process.wait()
            self.executors[self.executors.index(dead)] = self._start_executor(dead.port)

    def reload(self):
        """A good file with other limits and one other token, and then a broken one, which changes nothing."""
        self._reloads += 1
        for content in (_auth_file(self._reloads), "[tenants"):
            self._auth_file.write_text(content)
            done = self.frontend.log.count("failures=")
            for service in (self.frontend, *self.executors):
                service.process.send_signal(signal.SIGHUP)
            wait_until(lambda done=done: self.frontend.log.count("failures=") > done)
        tokenize, asked = (
            self.frontend.inference.Tokenize,
            inference_pb2.TokenizeRequest(prompt={"text": "a"}),
        )
        tokenize(asked, metadata=bearer(f"spare-{self._reloads}"))
        assert refusal(tokenize, asked, metadata=bearer(f"spare-{self._reloads - 1}"))[0][1] == "BAD_TOKEN"

    def replace(self, index, model):
        """Drains an executor, and starts one of this model in its place."""
        self._model, old = model, self.executors[index]
        old.process.terminate()
        assert old.process.wait(soak_traffic.HANG_SECONDS) == 0, old.log
        self.executors[index] = self._start_executor(old.port)
        self._wait_for_executors()

    def _wait_for_executors(self):
        """A failure shows the log that has its cause."""
        for executor in self.executors:
            try:
                executor.wait_ready()
            except AssertionError:
                raise AssertionError(f"an executor didn't start: {executor.log}") from None
        try:
            wait_until(lambda: all(stats.ready for stats in self.stats()))
        except AssertionError:
            raise AssertionError(f"an executor isn't linked: {self.frontend.log[-4000:]}") from None

    def _start_executor(self, port=None):
        executor = self._service("executor", self._model, *EXECUTOR_FLAGS, *self.store.flags, port=port)
        self.started.append(self.enter_context(executor))
        return executor


def write_fine_tune(folder):
    """Other weights, and a config that differs as a trainer leaves it."""
    return write_model(folder, seed=1, use_cache=False, pad_token_id=0, unsloth_version="2026.1")


def _auth_file(version):
    tenants = "".join(f'{name} = ["{name}"]\n' for name in soak_traffic.TENANTS)
    return f"""
        admin = ["operator"]
        [tenants]
        {tenants}
        spare = ["spare-{version}"]
        [limits]
        search = {{ weight = {1 + version % 4} }}
        support = {{ weight = 0.5, tokens_per_minute = 100_000_000 }}
        trial = {{ max_requests = {2 + version % 2}, session_pages = 24 }}
    """


def soak(model, fine_tune, requests, faults, seed=0, progress=lambda line: None, service=Service):
    """One round of requests for each fault: all rounds undisturbed first, and then all with their faults.

    Last, the first round is sent over and over while `fine_tune` takes the place of `model`.
    """
    dice, report, expected = random.Random(seed), Report(), {}
    seeds = [dice.getrandbits(48) for _ in range(requests)]
    rounds = [seeds[start::faults] for start in range(faults)]
    with Cluster() as cluster, ThreadPoolExecutor(CONCURRENCY) as clients:
        cluster.start(model, service)
        cluster.settle()
        for number, batch in enumerate(rounds, 1):
            outcomes = clients.map(lambda seed: soak_traffic.send(cluster.frontend, seed, False), batch)
            expected.update(zip(batch, outcomes, strict=True))
            report.counts["preemptions, undisturbed"] = sum(stats.preemptions for stats in cluster.settle())
            # Later they are restarted, which would hide a leak.
            for index, executor in enumerate(cluster.executors, 1):
                report.note_memory(f"executor {index}", executor)
            progress(f"undisturbed round {number} of {faults}")
        for number, batch in enumerate(rounds):
            fault, strike_at = FAULTS[number % len(FAULTS)], dice.randrange(len(batch) // 2 + 1)
            calls = {clients.submit(soak_traffic.send, cluster.frontend, seed, True): seed for seed in batch}
            for done, call in enumerate(as_completed(calls)):
                if done == strike_at:
                    cluster.reload()
                    cluster.disturb(fault)
                _check(call, calls[call], [expected], report)
            cluster.settle()
            report.counts[f"faults: {fault}"] += 1
            report.note_memory("the frontend", cluster.frontend)
            progress(f"round {number + 1} of {faults}: {fault}, {len(report.problems)} problems so far")
        _check_rollout(cluster, fine_tune, rounds[0], expected, clients, report)
        progress(f"rollout: {len(report.problems)} problems")
        frontend_log = cluster.frontend.log
        log = frontend_log + "".join(executor.log for executor in cluster.started)
    report.counts["reloads"] = len(re.findall("failures=", frontend_log))
    report.counts["refused by a quota"] = len(re.findall("outcome='QUOTA'", log))
    report.counts["resubmissions"] = len(re.findall("resubmitting", log))
    report.counts["sessions replayed"] = len(re.findall("replaying a session", log))
    if "Traceback" in log:
        report.problems.append(log[log.index("Traceback") :][:2000])
    report.check_memory()
    return report


def _check_rollout(cluster, fine_tune, batch, old, clients, report):
    """No call may fail, and each must be wholly the old model's or wholly the new one's."""
    calls, done, places = {}, threading.Event(), threading.Semaphore(ROLLOUT_CONCURRENCY)

    def keep_sending():
        for seed in itertools.cycle(batch):
            places.acquire()
            if done.wait(ROLLOUT_PAUSE_SECONDS):
                return
            calls[call := clients.submit(soak_traffic.send, cluster.frontend, seed, True, False)] = seed
            call.add_done_callback(lambda _: places.release())

    sending = clients.submit(keep_sending)
    try:
        for index in range(len(cluster.executors)):
            enough = len(calls) + 3 * ROLLOUT_CONCURRENCY
            wait_until(lambda enough=enough: len(calls) >= enough, soak_traffic.HANG_SECONDS)
            cluster.replace(index, fine_tune)
    finally:
        done.set()
    sending.result()
    seeds = set(calls.values())
    outcomes = clients.map(lambda seed: soak_traffic.send(cluster.frontend, seed, False, False), seeds)
    new = dict(zip(seeds, outcomes, strict=True))
    for call, seed in calls.items():
        _check(call, seed, [old, new], report)
        if not call.exception() and (fingerprint := call.result().fingerprint):
            report.counts[
                f"rollout: by the {'new' if fingerprint == new[seed].fingerprint else 'old'} weights"
            ] += 1
    cluster.settle()


def _check(call, seed, runs, report):
    kind = soak_traffic.kind_of(seed)
    report.counts[f"requests: {kind}"] += 1
    try:
        outcome = call.result()
    except soak_traffic.Failed as error:
        report.problems.append(str(error))
        return
    report.counts["ended as SLOW_READER"] += outcome.cut == "SLOW_READER"
    if not any(outcome.agrees_with(expected[seed]) for expected in runs):
        report.problems.append(f"{kind} {seed} differs from its undisturbed run")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not 0 < options.faults <= options.requests:
        parser.error("--faults must be from 1 to --requests")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        model, fine_tune = write_model(Path(folder) / "old"), write_fine_tune(Path(folder) / "new")
        report = soak(
            model,
            fine_tune,
            options.requests,
            options.faults,
            options.seed,
            lambda line: print(line, flush=True),
        )
    for name, count in sorted(report.counts.items()):
        print(f"{name:28}{count:6}")
    for name, sizes in report.memory.items():
        print(f"{name:28}{sizes[len(sizes) // 4]:6.0f} MB after a quarter, {sizes[-1]:.0f} MB at the end")
    print(
        *report.problems, f"{len(report.problems)} problems in {time.monotonic() - started:.0f} s", sep="\n"
    )
    sys.exit(bool(report.problems))


if __name__ == "__main__":
    main()
