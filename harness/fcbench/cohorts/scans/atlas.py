"""A dataset's atlas: the names, codes, coordinates and networks of its regions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Regions
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError
from fcbench.formatting import suggest_closest_name
from fcbench.readers.files import IMAGE_SUFFIXES
from fcbench.readers.named_atlases import AAL116, ATLAS_NAMES, NON_REGION_LABELS, fetch_atlas
from fcbench.readers.region_tables import find_label_table, read_region_table
from fcbench.readers.scan import Names
from fcbench.readers.tables import parse_number, parse_numbers, unify_variants
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.people import WHOLE_BRAIN

_SCHAEFER_NETWORK = re.compile(r"(?:7|17)Networks_[LR]H_([A-Za-z]+)_")


@dataclass(frozen=True, eq=False)
class Atlas:
    names: Names
    codes: Names | None
    """Each region's value in the label image."""
    coordinates: FloatArray | None
    networks: tuple[Names, ...]
    """The networks that each region belongs to."""
    order: tuple[int, ...]
    """The rows sorted by index or code, which is the order of unnamed data columns."""
    non_regions: frozenset[str] = frozenset()
    """The names of labels such as white matter, which only `regions` can select."""

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Build an atlas from a table in the form that `read_region_table` returns."""
        cells = table["network"] if "network" in table else table["name"].map(_parse_network)
        networks = [list(filter(None, map(str.strip, cell.split("+")))) for cell in cells]
        variants = sorted({network for names in networks for network in names})
        unified = dict(zip(variants, unify_variants(variants), strict=True))
        index = table.get("index", table.get("code"))
        return cls(
            names=tuple(table["name"]),
            codes=tuple(table["code"]) if "code" in table else None,
            coordinates=table[[*"xyz"]].apply(parse_numbers).to_numpy() if "x" in table else None,
            networks=tuple(tuple(dict.fromkeys(unified[n] for n in names)) for names in networks),
            order=tuple(range(len(table))) if index is None else _compute_row_order(index),
        )

    def fit_column_count(self, column_count: int) -> Self:
        """Drop the background (code 0) or the non-regions, if that leaves `column_count` rows."""
        rows = range(len(self.names))
        foreground_rows = [row for row in rows if not self.codes or self.codes[row] != "0"]
        region_rows = [row for row in rows if self.names[row] not in self.non_regions]
        for selected in (foreground_rows, region_rows):
            if len(selected) == column_count < len(rows):
                return replace(
                    self,
                    names=tuple(self.names[row] for row in selected),
                    codes=self.codes and tuple(self.codes[row] for row in selected),
                    coordinates=None if self.coordinates is None else self.coordinates[selected],
                    networks=tuple(self.networks[row] for row in selected),
                    order=tuple(selected.index(row) for row in self.order if row in selected),
                )
        return self

    def select_regions(self, rows: Sequence[int]) -> Regions:
        members = defaultdict(list)
        for index, row in enumerate(rows):
            for network in self.networks[row]:
                members[network].append(index)
        return Regions(
            names=tuple(self.names[row] for row in rows),
            coordinates=None if self.coordinates is None else self.coordinates[list(rows)],
            networks={name: np.array(indices) for name, indices in sorted(members.items())},
        )


def load_atlas(spec: DatasetSpec) -> Atlas | None:
    """Load the atlas that `atlas` and `atlas_image` specify, or return None if both are unset."""
    name, image = spec.atlas, spec.atlas_image
    if name is None or name.casefold().endswith(IMAGE_SUFFIXES):
        image = image or (Path(name) if name else None)
        return _read_image_atlas(image, find_label_table(image)) if image else None
    if name in ATLAS_NAMES and name != AAL116:
        atlas = _read_image_atlas(*fetch_atlas(name, spec.cache_directory))
        is_non_region = re.compile(NON_REGION_LABELS.get(name, "")).fullmatch
        return replace(atlas, non_regions=frozenset(filter(is_non_region, atlas.names)))
    atlas = read_atlas(name)
    return _add_image_coordinates(atlas, image) if image and atlas.coordinates is None else atlas


def read_atlas(name_or_path: str) -> Atlas:
    """Read a region table, or the bundled one if `name_or_path` is `aal116`."""
    if name_or_path == AAL116:
        aal = Atlas.from_table(read_region_table(Path(__file__).with_name("aal116.csv")))
        # The six networks together form the cerebrum.
        networks = tuple(names and (*names, WHOLE_BRAIN) for names in aal.networks)
        return replace(aal, networks=networks)
    if not (path := Path(name_or_path)).is_file():
        hint = "" if path.suffix else f" {suggest_closest_name(path.name, ATLAS_NAMES)}"
        raise InputError(f"`atlas`: {path} is neither a file nor the name of an atlas.{hint}")
    return Atlas.from_table(read_region_table(path))


def _read_image_atlas(path: Path, table_path: Path | None) -> Atlas:
    """Read the regions that occur in an image. Its table may list more, as FreeSurfer's does."""
    from fcbench.readers.nifti import read_atlas_image

    image = read_atlas_image(path)
    codes = list(map(str, image.codes))
    if table_path and not image.names:
        source = f"{table_path}, the label table of {path.name},"
        table = _select_label_rows(read_region_table(table_path), codes, source)
    else:
        names = [image.names.get(code) or str(code) for code in image.codes.tolist()]
        table = pd.DataFrame({"code": codes, "name": names}, dtype=object)
    atlas = Atlas.from_table(table)
    return replace(atlas, coordinates=image.coordinates) if atlas.coordinates is None else atlas


def _select_label_rows(table: pd.DataFrame, codes: list[str], source: str) -> pd.DataFrame:
    if "code" not in table:
        table = table.assign(code=codes if len(table) == len(codes) else "")
    rows = table.drop_duplicates("code").set_index("code", drop=False)
    if missing_codes := [code for code in codes if code not in rows.index]:
        raise InputError(
            f"`atlas`: {source} has no row for the label {missing_codes[0]}. Add a row for each "
            "label, with `index` and `name`."
        )
    return rows.loc[codes].drop(columns="index", errors="ignore")


def _add_image_coordinates(atlas: Atlas, path: Path) -> Atlas:
    """Add the coordinates of an image's labels, matched to the rows by code or else by order."""
    from fcbench.readers.nifti import read_atlas_image

    image = read_atlas_image(path)
    if image.coordinates is None:
        return atlas
    coordinates_by_code = dict(zip(map(str, image.codes), image.coordinates, strict=True))
    if atlas.codes and coordinates_by_code.keys() <= set(atlas.codes):
        coordinates = [coordinates_by_code.get(code, np.full(3, np.nan)) for code in atlas.codes]
        return replace(atlas, coordinates=np.array(coordinates))
    if len(coordinates_by_code) == len(atlas.names):
        return replace(atlas, coordinates=image.coordinates[np.argsort(atlas.order)])
    return atlas


def _parse_network(region_name: str) -> str:
    """Extract the network from a Schaefer region name, such as `7Networks_LH_Vis_1`."""
    return match[1] if (match := _SCHAEFER_NETWORK.match(region_name)) else ""


def _compute_row_order(cells: pd.Series) -> tuple[int, ...]:
    """Sort rows by number. Keep the file's order if numbers repeat, as per hemisphere."""
    values = [value for value in map(parse_number, cells) if value is not None]
    if values and len(invalid := cells[cells.map(parse_number).isna()]):
        raise InputError(
            f"{invalid.index[0]}: {cells.name} is {invalid.iloc[0]!r}, but a number in other rows. "
            "Correct it, or delete the row if it is not a region."
        )
    is_unique = len(set(values)) == len(cells)
    return tuple(np.argsort(values).tolist() if is_unique else range(len(cells)))
