"""A runner with no model, and an engine driven by hand.

A row's state is a hash of every token up to it, chained through each group's block table, so a wrong block,
a stale slot or a misplaced token changes the output. A slot also holds the hash before it, from which a
window starts. Steps only run when they are collected, as late as a GPU might.
"""

import zlib
from collections import defaultdict, deque

import numpy as np

from tokenloom_common import executor_pb2
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.recurrent import RecurrentSpec
from tokenloom_executor.cache.specs import AttentionSpec, CacheLayout, WindowSpec
from tokenloom_executor.engine import Engine
from tokenloom_executor.intake import Intake
from tokenloom_executor.link import FrontendLink
from tokenloom_executor.running.interface import ModelFacts, Runner
from tokenloom_executor.scheduling.plan import Limits, StepOutput
from tokenloom_kernels.layout import PAGE_SIZE, SAMPLE_RESULT, SAMPLE_SETTINGS

VOCAB_SIZE = 50


def mix(*values):
    return zlib.crc32(repr(values).encode())


def toy_token(state, position, history):
    return mix(state, position, sum(history)) % VOCAB_SIZE


def expected_output(prompt, count, ending_ids=(), penalized=False):
    tokens, state = list(prompt), 0
    for token in prompt:
        state = mix(state, token)
    for position in range(count):
        tokens.append(toy_token(state, position, tokens if penalized else []))
        state = mix(state, tokens[-1])
        if tokens[-1] in ending_ids:
            break
    return tokens[len(prompt) :]


def toy_layout(windows=(None,)):
    """A group of one layer for each window."""
    specs = tuple(WindowSpec(1, 1, window) if window else AttentionSpec(1, 1) for window in windows)
    return CacheLayout(specs, tuple((layer,) for layer in range(len(specs))))


def pass_rows(plan):
    """For a model of one group."""
    return plan.passes[::4]


class ToyRunner(Runner):
    facts = ModelFacts()

    def __init__(
        self, pages=64, rows=32, draws=16, overlaps=True, list_space=1 << 20, windows=(None,), recurrent=None
    ):
        """`recurrent` is the number of states, and how many pages each is worth."""
        layout = toy_layout(windows)
        context = layout.longest_sequence(pages, 4 * pages * PAGE_SIZE)
        self.limits = Limits(
            layout,
            pages,
            0,
            context,
            VOCAB_SIZE,
            1,
            rows,
            draws,
            list_space,
            recurrent and RecurrentSpec(*recurrent),
        )
        self.overlaps = overlaps
        # For each of submit, sample and collect: what its next calls raise, None for no error.
        self.faults = defaultdict(deque)
        self.plans = []
        self._steps = deque()
        self._cache, self._states, self._drawn = {}, {}, []
        self._recurrent = {recurrent[0]: 0} if recurrent else {}

    def submit(self, plan):
        self._maybe_fail("submit")
        assert len(self._steps) < 2
        assert len(plan.tokens) <= self.limits.rows
        assert len(plan.lists) <= self.limits.list_space
        self.plans.append(plan)
        self._steps.append([plan, None])

    def sample(self, draws):
        self._maybe_fail("sample")
        assert len(draws.states) <= self.limits.draws
        assert len(draws.lists) <= self.limits.list_space
        self._steps[-1][1] = draws

    def collect(self):
        self._maybe_fail("collect")
        plan, draws = self._steps.popleft()
        self._forward(plan)
        results = np.zeros(len(draws.states), SAMPLE_RESULT)
        records = np.frombuffer(draws.settings, SAMPLE_SETTINGS)
        self._drawn = [
            toy_token(self._states[state], position, draws.lists[r["history_start"] :][: r["history_count"]])
            for state, position, r in zip(draws.states, draws.positions, records, strict=True)
        ]
        results["token"] = self._drawn
        reads = [
            np.array([sum(self._states[r.first + i] for i in range(r.count))], float) for r in plan.reads
        ]
        return StepOutput(results, self._drawn, reads)

    def recover(self, error):
        # A lost step may have written anything to its slots.
        for plan, _ in self._steps:
            for _, slot, _, pages in self._rows(plan):
                self._cache[pages[slot // PAGE_SIZE], slot % PAGE_SIZE] = "damaged", "damaged"
            self._recurrent |= dict.fromkeys(plan.state_targets, "damaged")
        self._steps.clear()
        self._drawn = []
        if isinstance(error, SystemError):
            raise error
        return isinstance(error, MemoryError)

    def _maybe_fail(self, method):
        if self.faults[method] and (error := self.faults[method].popleft()):
            raise error

    def _rows(self, plan):
        """Each row once for each group."""
        row = 0
        specs = self.limits.layout.specs
        for count, first, _, *starts in np.reshape(plan.passes, (-1, 3 + len(specs))).tolist():
            for slot in range(first, first + count):
                for spec, start in zip(specs, starts, strict=True):
                    yield row, slot, spec, plan.lists[start : start + slot // PAGE_SIZE + 1]
                row += 1

    def _forward(self, plan):
        for edit in plan.edits:
            assert not set(edit.targets) & set(edit.sources)
            for target, source in zip(edit.targets, edit.sources, strict=True):
                for offset in range(PAGE_SIZE):
                    self._cache[target, offset] = self._cache.get((source, offset))
        written, states, tokens = set(), defaultdict(set), {}
        for row, slot, spec, pages in self._rows(plan):
            seen = range(max(0, slot + 1 - getattr(spec, "window", slot + 1)), slot + 1)
            *earlier, own = [(pages[each // PAGE_SIZE], each % PAGE_SIZE) for each in seen]
            assert own not in written and max(block for block, _ in [*earlier, own]) < self.limits.blocks
            written.add(own)
            token = tokens[row] = self._drawn[plan.awaited[row]] if row in plan.awaited else plan.tokens[row]
            stored = [self._cache.get(place) or (None, None) for place in earlier]
            state = stored[0][1] if seen[0] else 0
            for each, _ in stored:
                state = mix(state, each)
            self._cache[own] = token, state
            states[row].add(mix(state, token))
        if self.limits.recurrent:
            self._check_recurrence(plan, tokens, states)
        for row, by_group in states.items():
            self._states[self.limits.first_row_state + row] = sum(by_group)
        for target, source in plan.saves.items():
            self._states[target] = self._states[source]

    def _check_recurrence(self, plan, tokens, states):
        """The recurrent state must come to the same hash as the pages."""
        run_recurrence(plan, self._recurrent, self.limits, lambda row, state: mix(state, tokens[row]), states)


def run_recurrence(plan, memory, limits, advance, expected):
    assert len(plan.state_sources) == len(plan.state_targets) == len(plan.tokens)
    first, read, written = 0, set(), set()
    for count in plan.passes[:: 3 + limits.layout.groups]:
        source, targets = plan.state_sources[first], plan.state_targets[first : first + count]
        # Passes run side by side.
        assert source not in written and not {*targets} & (read | written)
        assert max(targets) < limits.recurrent.states
        read.add(source)
        written.update(targets)
        state = memory[source]
        for row, target in enumerate(targets, first):
            state = memory[target] = advance(row, state)
            assert {state} == expected[row]
        first += count


class Rig:
    """Plays the frontend to an engine that turns only when told to."""

    def __init__(self, runner=None, policy="throughput", token_count=VOCAB_SIZE, **settings):
        self.runner = runner or ToyRunner()
        self.engine = Engine(self.runner, policy)
        self.scheduler, self.cache = self.engine.scheduler, self.engine.scheduler.cache
        self.pool = self.cache.pool
        self.intake = Intake(self.engine, ExecutorSettings(model="toy", **settings))
        self.link = FrontendLink(executor_pb2.Hello(token_count=token_count))
        self.link.send = lambda response: self._receive(response.step)
        self.intake.links.add(self.link)
        self.tokens, self.scores = defaultdict(list), defaultdict(list)
        self.cached, self.endings, self.answers = {}, {}, {}
        self._last_id = 0

    def new_id(self):
        self._last_id += 1
        return self._last_id

    def send(self, **fields):
        self.intake.receive(self.link, executor_pb2.LinkRequest(**fields))

    def generate(self, prompt, max_tokens, n=1, credit=1 << 30, output=(), **fields):
        """Returns the sequence's id, or a list of them if there are several."""
        sequences = [{"id": self.new_id(), "choice": i, "credit": credit, "output": output} for i in range(n)]
        self.send(
            generations=[{"prompt": prompt, "max_tokens": max_tokens, "sequences": sequences, **fields}]
        )
        return [sequence["id"] for sequence in sequences] if n > 1 else sequences[0]["id"]

    def turn(self, count=1):
        for _ in range(count):
            self.engine.turn()

    def settle(self):
        for _ in range(100_000):
            if not self.engine.turn():
                return
        raise AssertionError("the engine never came to rest")

    def run(self, *arguments, **keywords):
        """Generates to the end, and returns the id."""
        sequence = self.generate(*arguments, **keywords)
        self.settle()
        return sequence

    def assert_at_rest(self):
        assert not (self.scheduler.running or self.scheduler.waiting or self.scheduler.in_flight)
        assert not (self.link.work or self.cache.pending_keys)
        assert self.pool.available == self.pool.total
        assert not self.cache.states or self.cache.states.available == self.cache.states.total

    def _receive(self, step):
        self.cached.update(zip(step.started_ids, step.cached_tokens, strict=True))
        for sequence, token in zip(step.sequence_ids, step.token_ids, strict=True):
            assert sequence not in self.endings
            self.tokens[sequence].append(token)
        for scores in step.scores:
            self.scores[step.sequence_ids[scores.entry]].append(scores)
        ids, endings = [*step.finished_ids, *step.failed_ids], [*step.finish_reasons, *step.failures]
        for sequence, ending in zip(ids, endings, strict=True):
            assert sequence not in self.endings
            self.endings[sequence] = ending
        for answer in step.answers:
            assert answer.id not in self.answers
            self.answers[answer.id] = answer
