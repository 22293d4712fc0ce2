"""What the cache's tiers gain and cost. Every suite checks that they change no answer."""

import contextlib
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.cpu.features import QUIET
from benchmarks.cpu.rounds import SMALL, header, load, medians, random_prompts, row
from tests.support.calls import SECONDS, all_stats, request, tier_stats
from tests.support.processes import Service, stack, wait_until
from tests.support.valkey_server import ValkeyServer

PREFIX, QUESTION, ANSWER = 4000, 16, 32
# Room for one prefix and a few turns.
PAGES = 260
FLAGS = [*QUIET, "--kv-pages", PAGES]
# It is kept, so that a second run needn't compute the chats' documents.
DOCUMENTS = Path("build/bench/kv")


@contextlib.contextmanager
def _stores():
    """An empty folder, and the flags of each kind of store."""
    with tempfile.TemporaryDirectory() as folder, ValkeyServer(Path(folder)) as valkey:
        yield Path(folder), {"a folder": ["--kv-store", folder], "Valkey": valkey.flags}


def _ask(service, prompt, tokens=1):
    """The seconds to its first token, and its answer."""
    report = load(service, [prompt], tokens, cached=True)
    (trace,) = report.traces
    return trace.arrivals[0] - trace.start, list(trace.token_ids)


def restores(rounds):
    header("Seconds to the first token, from", "Computed", "Restored", "Ratio")
    # Each takes the pool from the one before.
    prompts = random_prompts(max(2, rounds), PREFIX + QUESTION, 0)

    def compare(label, service, tier, computed):
        before = service.stats().restored_tokens
        restored = [_ask(service, prompt) for prompt in prompts]
        assert [answer for _, answer in restored] == [answer for _, answer in computed]
        # The pool may still have the first few pages.
        assert service.stats().restored_tokens - before > 0.95 * PREFIX * len(prompts)
        assert {name for name, counts in tier_stats(service).items() if counts.hits} == {tier}
        cold, warm = (statistics.median(seconds for seconds, _ in runs) for runs in (computed, restored))
        row(label, f"{cold:.2f}", f"{warm:.3f}", f"{cold / warm:.0f}")

    with _stores() as (folder, stores):
        for name, flags in stores.items():
            with stack(SMALL, *FLAGS, *flags, "--kv-host-megabytes", 128 * len(prompts)) as writer:
                computed = [_ask(writer, prompt) for prompt in prompts]
                if name == "a folder":
                    compare("host memory", writer, "host", computed)
            with stack(SMALL, *FLAGS, *flags) as reader:
                compare(name, reader, "store", computed)
            if name == "a folder":
                _drop_from_page_cache(folder)
                with stack(SMALL, *FLAGS, *flags) as reader:
                    compare("a folder, not in the page cache", reader, "store", computed)


def _drop_from_page_cache(folder):
    os.sync()
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def misses(rounds):
    header("No hits, tokens in and out a second", "No store", "A folder", "Ratio", "Valkey", "Ratio")
    with _stores() as (_, stores), contextlib.ExitStack() as scope:
        services = [scope.enter_context(stack(SMALL, *FLAGS, *flags)) for flags in ([], *stores.values())]

        def rate(service, streams, length, tokens, number):
            report = load(service, random_prompts(streams, length, number), tokens)
            return streams * (length + tokens) / report.seconds

        for service in services:
            rate(service, 4, 64, 4, -1)
        # A prompt's pages are written after its step. With no more steps, the next system would pay for that.
        shapes = {"1 stream, 512 in and 8 out": (1, 512, 8), "16 streams, 32 in and 32 out": (16, 32, 32)}
        # Short runs and many rounds, since the difference is smaller than the machine's drift.
        for label, shape in shapes.items():
            runs = [[rate(each, *shape, number) for each in services] for number in range(3 * rounds)]
            cells = [f"{statistics.median(run[0] for run in runs):.0f}"]
            for index in (1, 2):
                cells.append(f"{statistics.median(run[index] for run in runs):.0f}")
                cells.append(f"{statistics.median(run[index] / run[0] for run in runs):.3f}")
            row(label, *cells)
        for service in services[1:]:
            counts = tier_stats(service)["store"]
            assert counts.written_bytes and not (counts.hits or counts.errors or counts.dropped_writes)


def chats(rounds):
    """Ten chats, each as long as the pool, take turns. So without tiers every turn is computed whole."""
    header("Ten chats, output tokens a second", "No tiers", "Host memory and a folder", "Ratio")
    histories, seed = random_prompts(10, PREFIX, 1), time.time_ns()
    with stack(SMALL, *FLAGS, "--kv-host-megabytes", 1024, "--kv-store", DOCUMENTS) as tiered:
        for history in histories:
            _ask(tiered, history)
        seconds = 0
        for turn in range(2):
            questions = random_prompts(len(histories), QUESTION, seed + turn)
            prompts = [history + question for history, question in zip(histories, questions, strict=True)]
            report = load(tiered, prompts, ANSWER, cached=True)
            answers, seconds = [list(trace.token_ids) for trace in report.traces], seconds + report.seconds
            histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    with stack(SMALL, *FLAGS) as plain:
        # All turns cost it the same, so a few stand for the rest.
        report = load(plain, prompts[:rounds], ANSWER, cached=True)
        assert [list(trace.token_ids) for trace in report.traces] == answers[:rounds]
    without, with_tiers = report.output_tokens / report.seconds, 2 * len(histories) * ANSWER / seconds
    row(
        "A document of 4,000 tokens each",
        f"{without:.1f}",
        f"{with_tiers:.1f}",
        f"{with_tiers / without:.1f}",
    )


def failover(rounds):
    header("A killed executor, seconds of silence", "No store", "Valkey", "Ratio")
    answers = {}

    def silence(flags, number):
        [prompt] = random_prompts(1, PREFIX, number)
        message = request(prompt, 96, stopping={"ignore_eos": True})
        with contextlib.ExitStack() as scope:
            executors = [scope.enter_context(Service("executor", SMALL, *FLAGS, *flags)) for _ in range(2)]
            addresses = ",".join(executor.wait_ready().address for executor in executors)
            frontend = scope.enter_context(Service("frontend", SMALL, "--executor", addresses)).wait_ready()
            wait_until(lambda: sum(stats.ready for stats in all_stats(frontend)) == 2)
            arrivals, tokens, killed = [], [], False
            for response in frontend.inference.GenerateStream(message, timeout=SECONDS):
                arrivals.append(time.perf_counter())
                tokens += [token for choice in response.choices for token in choice.token_ids]
                if len(tokens) >= 48 and not killed:
                    [busy] = [stats.address for stats in all_stats(frontend) if stats.running]
                    next(executor for executor in executors if executor.address == busy).process.kill()
                    arrivals, killed = [time.perf_counter()], True
        assert answers.setdefault(number, tokens) == tokens
        return max(later - earlier for earlier, later in pairwise(arrivals))

    with _stores() as (_, stores):
        without, shared = medians(rounds, partial(silence, []), partial(silence, stores["Valkey"]))
    row(
        "A stream of 4,000 tokens in and 48 out", f"{without:.2f}", f"{shared:.2f}", f"{without / shared:.0f}"
    )


SUITES = {f"tier_{suite.__name__}": suite for suite in (restores, misses, chats, failover)}
