"""Tables for the terminal, and JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import typer
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenloom_cli.remote import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


def print_json(messages: Iterable[Message]) -> None:
    style = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    print(json.dumps([MessageToDict(each, descriptor_pool=None, **style) for each in messages], indent=2))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], justify: Literal["left", "right"] = "right"
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(_plain(name), justify=justify if column else "left")
    for row in rows:
        table.add_row(*map(_plain, row))
    # As wide as the table needs: a figure cut short would mislead.
    Console(width=10_000).print(table)


def _plain(cell: object) -> Text:
    """Names come from users, and rich would read brackets in them as markup."""
    return Text(printable(str(cell)).replace("\n", " "))
