"""Escaped HTML for the page: text with code spans, tables' rows, and the inline scripts."""

import base64
import hashlib
import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any

from markupsafe import Markup, escape

from fcbench.report.blocks import CODE_PATTERN, LookupBlock, TableBlock
from fcbench.report.columns import Cell

MAX_DISPLAYED_ROWS = 500
MAX_EMBEDDED_ROWS = 5000
"""Sorting and filtering cover this many rows. A lookup bounds its own size."""


class MarkupFormatter:
    """Escapes text and marks backticks as code, except within `user_names`."""

    def __init__(self, user_names: Iterable[str]) -> None:
        names = sorted((name for name in user_names if "`" in name), key=len, reverse=True)
        self._name_pattern = "|".join(map(re.escape, names))
        self._format_cell = cache(self._format_uncached_cell)

    def format_text(self, text: str) -> Markup:
        if "`" not in text:
            return escape(text)
        parts = re.split(f"({self._name_pattern})", text) if self._name_pattern else [text]
        parts[::2] = map(_mark_code, parts[::2])
        return Markup().join(parts)

    def format_table(self, table: TableBlock) -> tuple[list[list[Markup]], dict[str, Any]]:
        """Return the rows that are displayed without scripts, and the data for report.js."""
        is_lookup = isinstance(table, LookupBlock)
        rows = table.rows if is_lookup else table.rows[:MAX_EMBEDDED_ROWS]
        static_count = 0 if is_lookup else MAX_DISPLAYED_ROWS
        # Most cells recur, so each distinct one is embedded once, and columns hold indices.
        indices: dict[Cell, int] = {}
        columns = [
            [indices.setdefault(cell, len(indices)) for cell in column]
            for column in zip(*rows[static_count:], strict=True)
        ]
        data: dict[str, Any] = {
            "cells": list(map(self._format_cell, indices)),
            "columns": columns,
            "pageLength": -1 if is_lookup else MAX_DISPLAYED_ROWS,
        }
        if selectors := table.selectors:
            option_indices = {key: index for index, key in enumerate(selectors.options)}
            keys = (table.frame[name].iloc[: len(rows)] for name in selectors.key_columns)
            data |= {
                "options": list(selectors.options.values()),
                "keys": [column.map(option_indices).tolist() for column in keys],
                "isSymmetric": selectors.is_symmetric,
                "emptyText": selectors.empty_text,
            }
        return [list(map(self._format_cell, row)) for row in rows[:static_count]], data

    def _format_uncached_cell(self, cell: Cell) -> Markup:
        text = self.format_text(cell.text)
        if cell.is_bold:
            text = Markup("<b>{}</b>").format(text)
        return Markup("{} <small>{}</small>").format(text, cell.detail) if cell.detail else text


def _mark_code(text: str) -> Markup:
    parts: list[str] = CODE_PATTERN.split(text)
    parts[1::2] = [Markup("<code>{}</code>").format(part) for part in parts[1::2]]
    return Markup().join(parts)


def load_scripts() -> dict[str, Markup]:
    """Return the inline scripts by their hashes, which the content security policy lists."""
    directory = files("fcbench.report") / "templates"
    licence, library, script = (
        (directory / name).read_text("utf-8")
        for name in ("datatables/License.txt", "datatables/dataTables.min.js", "report.js")
    )
    return {
        base64.b64encode(hashlib.sha256(source.encode()).digest()).decode(): Markup(source)
        for source in (f"/* {licence} */\n{library}", script)
    }
