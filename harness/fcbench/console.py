"""Terminal output. Markup and control characters in users' text are not interpreted."""

from collections.abc import Iterable, Sequence
from typing import Any, override

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fcbench.formatting import replace_control_characters


class PlainConsole(Console):
    """A console that prints strings literally."""

    def __init__(self, *, stderr: bool = False, quiet: bool = False) -> None:
        super().__init__(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)
        if not (stderr or self.is_terminal):
            self.width = max(self.width, 120)

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(replace_control_characters(text), **options)


def sanitize_text(text: object, style: str = "") -> Text:
    return Text(replace_control_characters(str(text)).replace("\n", " "), style)


def build_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(title=sanitize_text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    table.min_width = len(title)  # Otherwise a narrow table wraps its title.
    for name in header:
        table.add_column(sanitize_text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    return table
