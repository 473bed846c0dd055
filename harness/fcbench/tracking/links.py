"""The file `mlflow.json`, which tells `fcbench ui` where a result directory's runs are."""

import hashlib
import os
import re
import socket
import sys
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fcbench.atomic import write_atomically
from fcbench.results.directory import TRACKING_LINKS_FILE
from fcbench.study.settings import strip_credentials
from fcbench.tracking.messages import Destination

DEFAULT_PORT = 5001 if sys.platform == "darwin" else 5000
"""On macOS, AirPlay uses port 5000."""
RANKED_LABEL = "Ranked runs"
COMPARISON_LABEL = "Top runs compared"
REPORT_LABEL = "Report"
AUDIT_LABEL = "Audit (invalid estimates)"
MODEL_LABEL, MODELS_LABEL = "Model", "Models"
REPORT_PARAMETER = "report"
"""In a link to a local store, a prefix of the report's run ID, which no other store has."""
ORIGIN_LENGTH = 6


class TrackingLinks(BaseModel):
    """The location of a study's store and of its pages. The fields are the keys of the file."""

    database: Path | None = None
    """An SQLite store, relative to the result directory. Up to 0.2.0, only one inside it was."""
    absolute_database: Path | None = None
    """Set for a store outside the result directory, in case that directory alone is moved."""
    server: str | None = None
    """Any other store, without credentials."""
    origin: str | None = None
    """Distinguishes the study from others of its name in an outside store. Not in 0.2.0."""
    pages: dict[str, str]
    """Each page's URL fragment, by label."""
    superseded_datasets: list[tuple[str, str]] = []
    """The names and digests of the datasets that only superseded runs have."""

    @classmethod
    def from_destination(cls, destination: Destination, pages: dict[str, str]) -> Self:
        if not (database := destination.database):
            return cls(server=strip_credentials(destination.uri).rstrip("/"), pages=pages)
        return cls(
            database=Path(os.path.relpath(database, destination.result_directory)),
            absolute_database=database if destination.is_outside else None,
            pages=pages,
        )

    @classmethod
    def load(cls, result_directory: Path) -> Self | None:
        """Read the file, or return None if it is missing or invalid."""
        try:
            links = cls.model_validate_json((result_directory / TRACKING_LINKS_FILE).read_bytes())
        except OSError, ValueError:
            return None
        return links if links.database or links.server else None

    def save(self, result_directory: Path) -> None:
        content = self.model_dump_json(indent=2, exclude_defaults=True)
        write_atomically(result_directory / TRACKING_LINKS_FILE, content.encode())

    def includes(self, other: Self) -> bool:
        """Check that `other` has the same store, and no other page."""
        is_same_store = (self.database, self.server) == (other.database, other.server)
        return is_same_store and other.pages.items() <= self.pages.items()

    def list_database_candidates(self, result_directory: Path) -> list[Path]:
        """List where the SQLite store may be, if it or the result directory has moved."""
        if not self.database:
            return []
        candidates = [result_directory / self.database]
        if (original := self.absolute_database or self.database).is_absolute():
            suffixes = [original.relative_to(parent) for parent in original.parents]
            parents = result_directory.absolute().parents
            candidates += [original, *(parent / s for parent in parents for s in suffixes)]
        return [path.resolve() for path in candidates]

    def format_urls(self, port: int = DEFAULT_PORT) -> dict[str, str]:
        """Return the URLs by label; none for a store without a web UI, such as PostgreSQL."""
        base_url = self.server or f"http://127.0.0.1:{port}"
        if not base_url.startswith(("http://", "https://")):
            return {}
        # Every local store has the same address, and two can have a study of the same name.
        report = re.search(r"/runs/(\w{8})", self.pages.get(REPORT_LABEL, ""))
        suffix = f"&{REPORT_PARAMETER}={report[1]}" if report and self.database else ""
        return {
            label: f"{base_url}/#{page}{suffix * (label != REPORT_LABEL)}"
            for label, page in self.pages.items()
        }


def resolve_origin(result_directory: Path, is_store_outside: bool) -> str | None:
    """Return the directory's saved `origin`, or derive one when it first uses an outside store.

    A saved one follows a moved directory, and a derived one is equal for a recreated directory.
    """
    if links := TrackingLinks.load(result_directory):
        was_store_inside = links.database and (
            (result_directory / links.database).resolve().is_relative_to(result_directory)
        )
        # A study that 0.2.0 logged to an outside store keeps its runs.
        if links.origin or not was_store_inside:
            return links.origin
    location = os.fsencode(f"{socket.gethostname()}:{result_directory}")
    return hashlib.sha256(location).hexdigest()[:ORIGIN_LENGTH] if is_store_outside else None
