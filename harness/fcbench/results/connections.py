"""Per-atlas summaries of the `connections` and `edge_tests` tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from fcbench.formatting import format_atlas_suffix
from fcbench.statistics.samples import ConfigurationKey
from fcbench.tasks.estimates import ALPHA
from fcbench.tasks.task import Task

TOP_CONNECTION_COUNT = 20


@dataclass(frozen=True, eq=False)
class ConnectionRanking:
    """One configuration's rows of the `connections` table, on one atlas."""

    key: ConfigurationKey
    configuration: str
    atlas: str
    rows: pd.DataFrame
    task: Task

    @property
    def label(self) -> str:
        """The configuration's label, with the atlas unless the label includes it."""
        names_atlas = f"atlas {self.atlas}" in self.configuration
        return self.configuration + ("" if names_atlas else format_atlas_suffix(self.atlas))

    @property
    def has_edges(self) -> bool:
        """Whether the rows are edges, and not regions."""
        return bool(self.rows["region_b"].notna().all())

    @property
    def directions(self) -> tuple[str, ...]:
        """The meanings of a positive and a negative sign. Empty for unsigned weights."""
        return self.task.directions if self.rows["sign"].notna().all() else ()

    @cached_property
    def top_rows(self) -> pd.DataFrame:
        """The top rows, except those tied with an omitted row, since their order is arbitrary."""
        ranked = self.rows.sort_values("rank")
        top, omitted = ranked.iloc[:TOP_CONNECTION_COUNT], ranked.iloc[TOP_CONNECTION_COUNT:]
        return top[~np.isclose(top["weight"], omitted["weight"].max())]


class EdgeTestSummary(NamedTuple):
    atlas: str
    subject_count: int
    test_count: int
    significant_count: int
    """After FDR correction."""
    positive_count: int
    negative_count: int
    largest_component_size: int
    p_nbs: float

    @classmethod
    def from_rows(cls, atlas: str, rows: pd.DataFrame) -> Self:
        effects = rows["effect"][rows["p_fdr"] < ALPHA]
        return cls(
            atlas=atlas,
            subject_count=rows["n"].max(),
            test_count=rows["p_value"].count(),
            significant_count=len(effects),
            positive_count=(effects > 0).sum(),
            negative_count=(effects < 0).sum(),
            largest_component_size=(rows["component"] == 1).sum(),
            p_nbs=rows["p_nbs"].min(),
        )


def is_directed_edge(rows: pd.DataFrame) -> pd.Series:
    """Return the mask of the edges from `region_a` to `region_b`. Older results have none."""
    return rows["directed"].eq(True).fillna(False).astype(bool)


def get_band_names(rows: pd.DataFrame) -> pd.Series:
    """Return each row's band, which is empty for a matrix without bands."""
    return rows["band"].astype("str").fillna("")


def format_region_name(name: str) -> str:
    """Return `region 12` for a region that has only a number."""
    return f"region {name}" if name.isdigit() else name


def format_edge_names(rows: pd.DataFrame) -> list[str]:
    """Name each edge, as `A–B`, `A → B` or `A–B in the low band`."""
    first_names, second_names = (map(format_region_name, rows[f"name_{side}"]) for side in "ab")
    cells = first_names, is_directed_edge(rows), second_names, get_band_names(rows)
    return [
        f"{first}{' → ' if is_directed else '–'}{second}{format_band_suffix(band)}"
        for first, is_directed, second, band in zip(*cells, strict=True)
    ]


def format_band_suffix(band: str) -> str:
    return f" in the {band} band" if band else ""


def group_by_atlas(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each atlas's name and rows. A dataset's single atlas has an empty name."""
    yield from rows.groupby(rows["atlas"].astype("str").fillna(""), sort=False)
