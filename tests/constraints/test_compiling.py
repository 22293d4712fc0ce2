"""Grammars are compiled fairly, only while someone waits, and apart from each other's failures."""

import json
import threading

import psutil

from tests.support import text_models as tm
from tokenloom_common import executor_pb2
from tokenloom_executor.constraints.ahead import masks_ahead
from tokenloom_executor.constraints.grammars import Grammars


def submit(text, grammars, tenant, regex):
    grammar = tm.prepare(text, constraint={"regex": regex}).grammar
    return grammars.compile(executor_pb2.Generation(grammar=grammar, tenant={"name": tenant}, ending_ids=[2]))


def test_costly_grammars_hold_up_no_other_tenant_and_stop_with_their_callers(text):
    others, grammars = set(psutil.Process().children()), Grammars(tm.hello_of(text))
    costly = [submit(text, grammars, "a", "b?" * (100_000 + more)) for more in range(16)]
    assert submit(text, grammars, "b", "small").result()
    assert not any(future.done() for future in costly)
    trials = set(psutil.Process().children()) - others
    assert all(future.cancel() for future in reversed(costly))
    assert submit(text, grammars, "a", "next").result()
    # Those that were left running would still be, or would have left their refusal in the cache.
    assert len(psutil.wait_procs(trials, timeout=0.5)[1]) <= 1
    again = submit(text, grammars, "a", "b?" * 100_000)
    assert submit(text, grammars, "a", "next").result() and again.cancel()


def test_a_grammar_goes_on_compiling_for_those_who_still_wait(text):
    grammars = Grammars(tm.hello_of(text))
    first, second = (submit(text, grammars, tenant, "shared") for tenant in "ab")
    assert first.cancel() and tm.can_write(text, second.result(), "shared")


def test_an_answer_that_meets_the_engines_limit_fails_no_other():
    text = tm.smol()
    string = {"type": "string", "maxLength": 1000, "pattern": r"^(?:\S+\s+){0,99}\S+$"}
    task = tm.prepare(text, constraint={"json_schema": json.dumps({"anyOf": [string, {"type": "null"}]})})
    grammars = Grammars(tm.hello_of(text))
    failing, running = (tm.compile_task(grammars, task, [2]) for _ in range(2))
    running.advance(*tm.encode(text, "n"))
    failing.advance(*tm.encode(text, '"'))
    assert "too many expressions" in tm.refusal("BAD_CONSTRAINT", failing.allowed)
    assert tm.can_write(text, running, "ull")
    assert tm.can_write(text, tm.compile_task(grammars, task, [2]), "null")
    # As when the token was only a draft.
    failing.rollback(1)
    assert tm.can_write(text, failing, "null")


def test_masks_are_computed_while_the_pass_runs():
    class Waiting:
        prepared = threading.Event()

        def prepare(self):
            self.prepared.set()

    with masks_ahead([Waiting()]):
        assert Waiting.prepared.wait(30)
