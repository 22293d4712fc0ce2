"""How many real schemas are accepted, and whether what is then written fits them.

    python -m benchmarks.text.schemas pydantic
    python -m benchmarks.text.schemas zod FOLDER      # one where `npm install zod` has run
    python -m benchmarks.text.schemas bench FOLDER    # the data folder of JSONSchemaBench

Each accepted schema gets random walks through its masks, which the jsonschema package then validates.
"""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import random
import re
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import structlog
from pydantic import Field

from tests.support import text_models as tm
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.constraints.grammars import grammars_for
from tokenloom_frontend.text.grammars.lark import packed

SCHEMAS_OF_EACH_SET, WALKS = 16, 3
ZOD = """
z.string().min(1).max(9); z.email(); z.uuid(); z.url(); z.iso.datetime(); z.iso.date(); z.iso.time();
z.iso.duration(); z.ipv4(); z.ipv6(); z.cidrv4(); z.hostname(); z.base64(); z.nanoid(); z.e164(); z.emoji();
z.string().startsWith("a").endsWith("z"); z.int().positive(); z.number().multipleOf(0.5); z.enum(["a", "b"]);
z.literal([1, "a"]); z.string().nullable().default("a").describe("A"); z.array(z.boolean()).nonempty();
z.tuple([z.string(), z.int()]); z.tuple([z.string()], z.int()); z.record(z.string(), z.int());
z.record(z.enum(["a", "b"]), z.int()); z.partialRecord(z.enum(["a", "b"]), z.int());
z.record(z.uuid(), z.boolean()); z.union([z.string(), z.int()]); z.looseObject({a: z.int().optional()});
z.discriminatedUnion("k", [z.object({k: z.literal("a")}), z.object({k: z.literal("b"), n: z.int()})]);
z.intersection(z.int().min(1), z.int().max(5)); z.object({a: z.never().optional()}).readonly(); z.json();
z.templateLiteral(["id-", z.int()])"""


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, deprecated=True, examples=[9])


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = Field([], max_length=1)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Point(NamedTuple):
    x: int
    y: float


PYDANTIC = [
    *(Cat, Dog, Cat | Dog, Annotated[Cat | Dog, Field(discriminator="kind")], Colour, Point, Any, int | None),
    *(
        bytes,
        decimal.Decimal,
        Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2, gt=0)],
        complex,
    ),
    *(
        fractions.Fraction,
        datetime.datetime,
        datetime.date,
        datetime.time,
        datetime.timedelta,
        Path,
        re.Pattern,
    ),
    *(uuid.UUID, pydantic.UUID4, pydantic.HttpUrl, pydantic.SecretStr, pydantic.Base64Str, pydantic.ByteSize),
    *(
        ipaddress.IPv6Address,
        ipaddress.IPv4Network,
        pydantic.IPvAnyAddress,
        pydantic.Json[int],
        tuple[int, str],
    ),
    *(tuple[int, ...], set[int], frozenset[Colour], dict[str, int], dict[Colour, int], dict[uuid.UUID, bool]),
    dict[Annotated[str, Field(pattern="^k[0-9]$")], int],
    Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)],
]


def pydantic_schemas():
    return {str(kind)[:70]: pydantic.TypeAdapter(kind).json_schema() for kind in PYDANTIC}


def zod_schemas(folder):
    sources = [source.strip() for source in ZOD.split(";")]
    schemas = f"[{','.join(sources)}].map(each => z.toJSONSchema(each))"
    script = f"const z = require('zod'); console.log(JSON.stringify({schemas}))"
    return dict(
        zip(sources, json.loads(subprocess.check_output(["node", "-e", script], cwd=folder)), strict=True)
    )


def bench_schemas(folder):
    sets = [sorted(each.glob("*.json")) for each in sorted(Path(folder).iterdir())]
    paths = [path for each in sets for path in random.Random(0).sample(each, SCHEMAS_OF_EACH_SET)]
    return {f"{path.parent.name}/{path.name}": json.loads(path.read_text()) for path in paths}


def misfits(text, start, schema):
    validator = jsonschema.validators.validator_for(schema)(schema)
    chance, closers = random.Random(0), tm.byte_ids(text, b'"}]')
    for _ in range(WALKS):
        if ids := tm.wander(start.fork(), [2], chance, closers, max_tokens=300):
            try:
                yield from (
                    error.message[:120] for error in validator.iter_errors(json.loads(text.decode(ids, True)))
                )
            except re.error:  # the pattern has syntax that Python lacks
                return


def main():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    schemas = {"pydantic": pydantic_schemas, "zod": zod_schemas, "bench": bench_schemas}[sys.argv[1]](
        *sys.argv[2:]
    )
    with tempfile.TemporaryDirectory() as folder:
        text = tm.load(tm.write_byte_level(Path(folder)))
    grammars, accepted, by_llguidance, wrong = grammars_for(tm.hello_of(text)), 0, 0, 0
    for name, schema in schemas.items():
        source = json.dumps(schema)
        alone = grammars.compile(
            executor_pb2.Generation(grammar=packed(f"start: %json {source}"), ending_ids=[2])
        )
        by_llguidance += alone.exception() is None
        try:
            start = tm.compile_task(grammars, tm.prepare(text, constraint={"json_schema": source}), [2])
            accepted += 1
            if misfit := next(misfits(text, start, schema), None):
                wrong += 1
                print(f"{name}: wrote a value that doesn't fit: {misfit}")
        except RequestError as error:
            print(
                f"{name}: {error.message[:220]}{'' if alone.exception() else ' (llguidance alone takes it)'}"
            )
    print(f"accepted {accepted} of {len(schemas)}, llguidance alone {by_llguidance}; {wrong} wrote a misfit")


if __name__ == "__main__":
    main()
