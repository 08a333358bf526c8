"""Tables for a terminal, in which users' text stays text."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from continual_jax.text import printable


def print_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*(Column(_plain(header), overflow="fold") for header in headers))
    for row in rows:
        table.add_row(*map(_plain, row))
    Console().print(table)


def _plain(cell: Any) -> Text:
    """Neither Rich's markup nor a terminal's control codes take effect."""
    return Text(printable(str(cell)))
