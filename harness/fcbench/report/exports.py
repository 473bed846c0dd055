"""Export of the report's blocks as SVG, PDF, CSV and LaTeX files."""

import base64
import re
from collections.abc import Collection
from typing import NamedTuple

from fcbench.report.blocks import Block, FigureBlock, LookupBlock, NoteBlock, TableBlock
from fcbench.report.latex import to_latex
from fcbench.report.style import render_figure
from fcbench.results.files import FileSet, to_csv

MAX_STEM_LENGTH = 70


class ExportedBlock(NamedTuple):
    """What the page displays of a block: a table, an image, or only the caption."""

    caption: str
    path: str = ""
    """Relative to the page. It has no suffix if the block has several files."""
    table: TableBlock | None = None
    image_uri: str = ""
    width_inches: float = 0


def export_block(
    files: FileSet, formats: Collection[str], prefix: str, block: Block
) -> ExportedBlock:
    """Stage the files of `block`, with a figure in each of `formats`, and release the figure."""
    if isinstance(block, NoteBlock):
        return ExportedBlock(block.caption)
    if isinstance(block, LookupBlock):
        return ExportedBlock(block.caption, table=block)
    # These characters are valid on any file system.
    words = re.findall(r"[^\W_]+", f"{prefix}-{block.name}".casefold())
    stem = "-".join(words)[-MAX_STEM_LENGTH:].lstrip("-")
    if isinstance(block, FigureBlock):
        images = {name: render_figure(block.figure, name) for name in sorted({*formats, "svg"})}
        uri = f"data:image/svg+xml;base64,{base64.b64encode(images['svg']).decode()}"
        path = files.add_with_unique_stem(f"figures/{stem}", {n: images[n] for n in formats})
        return ExportedBlock(block.caption, path, None, uri, block.figure.get_figwidth())
    contents = {"csv": to_csv(block.frame)}
    if isinstance(block, TableBlock):
        contents["tex"] = to_latex(block).encode()
        path = files.add_with_unique_stem(f"tables/{stem}", contents)
        return ExportedBlock(block.caption, path, block)
    path = files.add_with_unique_stem(f"tables/{stem}", contents)
    return ExportedBlock(block.caption, f"{path}.csv")
