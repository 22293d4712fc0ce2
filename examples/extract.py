"""An extraction service: reads one order a line, in prose, and writes each as a line of JSON.

    echo "Maria Lopez ordered 3 lamps, to be sent to Madrid." | python examples/extract.py

Needs pydantic. The schema is enforced while the model writes, so a finished answer always parses.
A line that fails gets {"error": ...} in its place, and the rest go on.
"""

import argparse
import asyncio
import json
import sys

from pydantic import BaseModel, ConfigDict, Field

import tokenloom

CONCURRENCY = 16


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")

    customer: str = Field(max_length=60)
    item: str = Field(max_length=60)
    quantity: int = Field(ge=1, le=9999)
    city: str = Field(max_length=60)


# The model never sees the schema, so the prompt shows what is wanted. The server caches this prefix.
INSTRUCTIONS = [
    {"role": "system", "content": "Extract the order from the message, as JSON."},
    {"role": "user", "content": "Ann Wu in Lima would like 2 kettles."},
    {
        "role": "assistant",
        "content": '{"customer": "Ann Wu", "item": "kettles", "quantity": 2, "city": "Lima"}',
    },
]


async def extract(client: tokenloom.AsyncClient, message: str) -> str:
    chat = [*INSTRUCTIONS, {"role": "user", "content": message}]
    try:
        [choice] = (await client.generate(chat, json_schema=Order, temperature=0)).choices
    except tokenloom.TokenloomError as error:
        return json.dumps({"error": str(error)})
    if choice.finish_reason is not tokenloom.FinishReason.STOP:
        return json.dumps({"error": "the message left no room for the whole answer"})
    return Order.model_validate_json(choice.text).model_dump_json()


async def serve(address: str) -> None:
    """Requests run side by side, so that the server can batch them, and are answered in order."""
    pending: asyncio.Queue[asyncio.Task[str] | None] = asyncio.Queue(CONCURRENCY)

    async def write() -> None:
        while task := await pending.get():
            print(await task, flush=True)

    async with tokenloom.AsyncClient(address) as client, asyncio.TaskGroup() as group:
        group.create_task(write())
        while line := await asyncio.to_thread(sys.stdin.readline):
            if line.strip():
                await pending.put(group.create_task(extract(client, line.strip())))
        await pending.put(None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Turns orders on standard input into JSON Lines.")
    parser.add_argument("--address", default="127.0.0.1:50051")
    asyncio.run(serve(parser.parse_args().address))
