"""What each feature costs or gains, against the same server without it."""

import json
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import grpc
import peft

from benchmarks.cpu.rounds import LARGE, SMALL, header, load, medians, random_prompts, row
from benchmarks.sessions import beams, decoding
from tests.support.processes import stack
from tests.support.tiny_models import load_reference
from tokenloom_common import executor_pb2, executor_pb2_grpc

QUIET = ["--device", "cpu", "--log-level", "warning"]
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
# Long enough that no answer ends before its tokens run out.
PEOPLE = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
    "minItems": 30,
}
PASSAGE = (
    "The mill stands where the river narrows, and its wheel has turned for two hundred years. Wool comes "
    "down from the hill farms in spring, and is washed, carded and spun before the first frost. The "
    "weavers work on the top floor, where the light is best, and each loom gives about twelve yards of "
    "cloth a day. Most of it goes by barge to the coast, though the finest lengths are kept for the "
    "autumn fair. In dry summers the wheel slows, the looms fall quiet, and everyone is sent out to mend "
    "the roof and clear the weir. The owner's daughter keeps the accounts, and says that the mill has "
    "never once failed to pay its wages."
)
MISSPELT = re.sub(r"\b(narr|hundr|bef|twel|fin|sum|wash)\w", r"\1", PASSAGE)
REWRITE = [{"role": "user", "content": f"Correct the spelling mistakes in this text:\n\n{MISSPELT}"}]
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
EXPLAIN = [{"role": "user", "content": "Explain how a hash table works, and when to use one."}]


def _compare(label, rounds, without, with_it, *more):
    _ratio(label, *medians(rounds, without, with_it), *(cell() for cell in more))


def _ratio(label, before, after, *more):
    row(label, f"{before:.1f}", f"{after:.1f}", f"{after / before:.2f}", *more)


def _serve16(service, overrides, number):
    return load(service, random_prompts(16, 64, number), 128, overrides).output_tokens_per_second


def constraints(rounds):
    header("serve16, tokens a second", "Without", "With", "Ratio")
    schemas = [{"constraint": {"json_schema": json.dumps(PEOPLE)}}] * 16
    with stack(SMALL, *QUIET) as service:
        load(service, random_prompts(1, 8, -1), 4, schemas[:1])
        _compare(
            "A JSON Schema", rounds, partial(_serve16, service, None), partial(_serve16, service, schemas)
        )


def adapters(rounds):
    header("serve16, tokens a second", "Without", "With", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for number in range(8):
            config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
            peft.get_peft_model(load_reference(SMALL), config).save_pretrained(Path(folder) / f"lora{number}")
        mixed = [{"adapter": {"name": f"lora{stream % 8}"}} for stream in range(16)]
        with stack(SMALL, *QUIET, "--adapter-dir", folder) as service:
            load(service, random_prompts(16, 8, -1), 2, mixed)
            label = "Eight rank-8 adapters on every projection"
            _compare(label, rounds, partial(_serve16, service, None), partial(_serve16, service, mixed))


def speculation(rounds):
    header("One stream, tokens a second after the first", "Without", "With", "Ratio", "Drafts accepted")
    sampled = {"sampling": {"temperature": 1, "seed": 1}}
    suites = {
        (SMALL, "ngram"): [("a rewrite", REWRITE, {}), ("a sampled story", STORY, sampled)],
        (LARGE, "ngram"): [("a rewrite", REWRITE, {})],
        (LARGE, SMALL): [("a rewrite", REWRITE, {}), ("an explanation", EXPLAIN, {})],
    }
    for (model, drafter), tasks in suites.items():
        with stack(model, *QUIET) as plain, stack(model, *QUIET, "--speculate", drafter) as speculating:
            for task, chat, overrides in tasks:
                outputs = set()

                def rate(service, _, chat=chat, overrides=overrides, outputs=outputs):
                    (trace,) = load(service, [chat], 128, [overrides]).traces
                    outputs.add(tuple(trace.token_ids))
                    return 127 / (trace.arrivals[-1] - trace.arrivals[0])

                label = f"{_size(model)} with {_size(drafter)}: {task}"
                accepted = partial(_acceptance, speculating, _draft_counts(speculating))
                _compare(label, rounds, partial(rate, plain), partial(rate, speculating), accepted)
                assert len(outputs) == 1, "speculation changed the output"


def _size(model):
    return model.removeprefix("HuggingFaceTB/SmolLM2-").removesuffix("-Instruct")


def _draft_counts(service):
    with grpc.insecure_channel(service.stats().address) as channel:
        stats = executor_pb2_grpc.ExecutorServiceStub(channel).GetStats(executor_pb2.GetStatsRequest())
    return stats.drafted_tokens, stats.accepted_tokens


def _acceptance(service, before):
    drafted, accepted = (now - then for now, then in zip(_draft_counts(service), before, strict=True))
    return f"{accepted / drafted:.0%} of {drafted}" if drafted else "none drafted"


def sessions(rounds):
    header("Sessions, tokens a second", "Generate or transformers", "Session", "Ratio")
    for model in (SMALL, LARGE):
        with stack(model, *QUIET) as service:
            found = decoding(service.address, rounds=3 * rounds)
            assert found["same_tokens"]
            rates = found["tokens_per_second"]
            for way in ("pipelined", "round_trip"):
                _ratio(f"{_size(model)}, {way.replace('_', ' ')}", rates["generate"], rates[way])
            if model == SMALL:
                found = beams(service.address, model, length=32, rounds=rounds)
                assert found["same_beams"]
                _ratio("135M, four beams", *(32 / found["seconds"][by] for by in ("transformers", "session")))


def footprint(files):
    header(
        "Weights", "File, MB", "Seconds to start", "Executor's peak, MB: at start", "Under load", "Frontend's"
    )
    for file in files:
        with stack(file, *QUIET, "--kv-pages", 16):
            pass  # so that the kernels are compiled, and the file is hashed
        start = time.perf_counter()
        with stack(file, *QUIET, "--kv-pages", 96) as service:
            seconds, loaded = time.perf_counter() - start, service.peak_memory()["executor"]
            load(service, random_prompts(16, 32, 0), 4)
            peaks = service.peak_memory()
        sizes = file.stat().st_size, loaded, peaks["executor"], peaks["frontend"]
        size, *megabytes = (f"{each / 1e6:.0f}" for each in sizes)
        row(file.stem, size, f"{seconds:.1f}", *megabytes)


SUITES = {suite.__name__: suite for suite in (constraints, adapters, speculation, sessions)}
