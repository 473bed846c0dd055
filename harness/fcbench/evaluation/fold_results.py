"""Fold results, and the SQLite file that stores them by key."""

import hashlib
import io
import json
import math
import sqlite3
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fcbench.tasks.predictions import Predictions
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.attributions import Attribution, Description, Level
from fcbench_services.domain.diagnostics import StageTiming
from fcbench_services.domain.layout import ConnectivityLayout

MAX_STORED_WEIGHT = 2.0**15
"""Weights are stored as 16-bit floats, scaled so that this is the largest magnitude."""
ATTRIBUTION_CACHE_SIZE = 128


@dataclass
class Timings:
    """CPU seconds by stage, and event counts by name."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    events: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_parts(cls, parts: Iterable[StageTiming | Timings]) -> Self:
        total = cls()
        for part in parts:
            seconds = {part.stage: part.seconds} if isinstance(part, StageTiming) else part.seconds
            for stage, duration in seconds.items():
                total.seconds[stage] += duration
            if part.events:
                total.events.update(part.events)
        return total


@dataclass(frozen=True, eq=False)
class FoldResult:
    """The result of one configuration on one outer split."""

    predictions: Predictions
    """Permutations × test subjects, each from the candidate that its inner folds chose."""
    chosen_index: int
    """This field and the following ones are for the first permutation."""
    tuning_scores: FloatArray
    candidate_predictions: Predictions
    """Candidates × test subjects."""
    preparation_timings: Timings
    """The work that all splits share."""
    split_timings: Timings
    attributions: Mapping[str, Attribution] = field(default_factory=dict)
    """By atlas."""
    inner_scores: FloatArray | None = None
    """The chosen candidate's `score` for the inner folds' concatenated test sets."""


class Failure(NamedTuple):
    """The reason why a configuration could not be scored. It is never stored."""

    reason: str


class FoldStore:
    """A key-value store whose writes are atomic, even if the process is killed.

    An entry that fails its checksum counts as missing, so it is computed again. An attribution is
    a separate entry under the hash of its content, since a sweep's configurations often share one.
    """

    def __init__(self, file: Path | str) -> None:
        self._database = sqlite3.connect(file)
        # With an exclusive lock, WAL needs no shared memory, which network file systems lack.
        self._database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
            "PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, content BLOB);"
        )
        self._valid_attribution_keys: set[str] = set()
        self._get_attribution = lru_cache(ATTRIBUTION_CACHE_SIZE)(self._read_attribution)

    def close(self) -> None:
        self._database.close()
        self._get_attribution.cache_clear()

    def __contains__(self, key: str) -> bool:
        if (content := self._read_content(key)) is None:
            return False
        attributions = json.loads(content[: content.index(b"\n")]).get("attributions", {})
        return all(map(self._has_attribution, attributions.values()))

    def put_fold_results(self, results: Mapping[str, FoldResult]) -> None:
        """Store `results` by key, in one transaction."""
        attributions = {a for result in results.values() for a in result.attributions.values()}
        with self._database:
            hashes = {a: self._put_attribution(a) for a in attributions}
            for key, result in results.items():
                header = {
                    "chosen": result.chosen_index,
                    "timings": [vars(result.preparation_timings), vars(result.split_timings)],
                    "attributions": {atlas: hashes[a] for atlas, a in result.attributions.items()},
                }
                inner_scores = np.empty(0) if result.inner_scores is None else result.inner_scores
                predictions = *result.predictions, *result.candidate_predictions
                arrays = [*predictions, result.tuning_scores, inner_scores]
                self._write_entry(key, _encode_entry(header, arrays))

    def get_fold_result(self, key: str) -> FoldResult:
        header, arrays = self._read_entry(key)
        preparation_timings, split_timings = (
            Timings(defaultdict(float, timings["seconds"]), Counter(timings["events"]))
            for timings in header["timings"]
        )
        return FoldResult(
            predictions=Predictions(*arrays[:3]),
            chosen_index=header["chosen"],
            tuning_scores=arrays[6],
            candidate_predictions=Predictions(*arrays[3:6]),
            preparation_timings=preparation_timings,
            split_timings=split_timings,
            attributions={
                atlas: self._get_attribution(digest)
                for atlas, digest in header["attributions"].items()
            },
            inner_scores=arrays[7] if arrays[7].size else None,
        )

    def put_arrays(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        with self._database:
            self._write_entry(key, _encode_entry({"names": list(arrays)}, list(arrays.values())))

    def get_arrays(self, key: str) -> dict[str, np.ndarray]:
        header, arrays = self._read_entry(key)
        return dict(zip(header["names"], arrays, strict=True))

    def put_description(self, key: str, description: Description) -> None:
        header = {"names": description.names, "class_means": list(description.class_means)}
        with self._database:
            arrays = [description.features, *description.class_means.values()]
            self._write_entry(key, _encode_entry(header, arrays))

    def get_description(self, key: str) -> Description:
        header, (features, *means) = self._read_entry(key)
        class_means = dict(zip(map(tuple, header["class_means"]), means, strict=True))
        return Description(header["names"], features, class_means)

    def _has_attribution(self, key: str) -> bool:
        if key not in self._valid_attribution_keys and key in self:
            self._valid_attribution_keys.add(key)
        return key in self._valid_attribution_keys

    def _put_attribution(self, attribution: Attribution) -> str:
        weights = attribution.weights
        unit = float(np.abs(weights).max(initial=0)) / MAX_STORED_WEIGHT or 1
        is_source = np.bincount(attribution.sources, minlength=len(weights)) > 0
        header: dict[str, Any] = {"level": attribution.level, "unit": unit, "size": len(is_source)}
        header |= {"signed": attribution.signed, "in_networks": attribution.in_networks}
        # An entry without `layouts` indexes one symmetric matrix.
        if any(layout.directed or layout.bands for layout in attribution.layouts):
            header["layouts"] = list(map(astuple, attribution.layouts))
        masks = [np.packbits(mask) for mask in (is_source, weights != 0)]
        content = _encode_entry(header, [*masks, (weights[weights != 0] / unit).astype("<f2")])
        if (key := hashlib.sha256(content).hexdigest()[:32]) not in self:
            self._write_entry(key, content)
        return key

    def _read_attribution(self, key: str) -> Attribution:
        header, (*masks, values) = self._read_entry(key)
        is_source, has_weight = (np.unpackbits(m, count=header["size"]).view(bool) for m in masks)
        weights = np.zeros(header["size"])
        weights[has_weight] = header["unit"] * values.astype(float)
        level, sources = Level(header["level"]), np.flatnonzero(is_source)
        layouts = tuple(
            ConnectivityLayout(region_count, directed, tuple(bands))
            for region_count, directed, bands in header.get("layouts", ())
        )
        return Attribution(
            level, sources, weights, header["signed"], header["in_networks"], layouts
        )

    def _write_entry(self, key: str, content: bytes) -> None:
        row = key, content + _compute_checksum(key, content)
        self._database.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", row)

    def _read_entry(self, key: str) -> tuple[dict[str, Any], list[np.ndarray]]:
        if (content := self._read_content(key)) is None:
            raise sqlite3.DatabaseError("an entry changed while it was in use")
        stream = io.BytesIO(content)
        header = json.loads(stream.readline())
        return header, [
            np.ndarray(shape, dtype, stream.read(np.dtype(dtype).itemsize * math.prod(shape)))
            for dtype, shape in header["layout"]
        ]

    def _read_content(self, key: str) -> bytes | None:
        # The cast handles corruption of the value's type.
        query = "SELECT CAST(content AS BLOB) FROM entries WHERE key = ?"
        [stored] = self._database.execute(query, [key]).fetchone() or [None]
        if stored is None or stored[-4:] != _compute_checksum(key, content := stored[:-4]):
            return None
        return bytes(content)


def _encode_entry(header: dict[str, Any], arrays: Sequence[np.ndarray]) -> bytes:
    layout = [(array.dtype.str, array.shape) for array in arrays]
    line = json.dumps(header | {"layout": layout}).encode() + b"\n"
    return b"".join([line, *(array.tobytes() for array in arrays)])


def _compute_checksum(key: str, content: bytes) -> bytes:
    """Hash `content` with `key`, since a corrupt index can lead to another key's entry."""
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)
