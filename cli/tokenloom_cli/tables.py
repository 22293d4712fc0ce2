"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenloom_cli.remote import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(_plain(name), justify="right" if column else "left")
    for row in rows:
        table.add_row(*map(_plain, row))
    # As wide as the table needs: a figure cut short would mislead.
    Console(width=10_000).print(table)


def _plain(cell: object) -> Text:
    """Names come from users, and rich would read brackets in them as markup."""
    return Text(printable(str(cell)).replace("\n", " "))
