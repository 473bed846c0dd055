"""The networks of an atlas: their full names, their regions, and the means between them."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fcbench.tasks.ratios import divide
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.layout import ConnectivityLayout

NO_NETWORK = "no network"
NETWORK_NAMES = {
    # AAL-116
    "ATT": "attention",
    "AUD": "auditory",
    "DMN": "default mode",
    "SEN": "sensorimotor",
    "SUB": "subcortical",
    "VIS": "visual",
    # Schaefer's 7 and 17 networks
    "Cont": "frontoparietal control",
    "Default": "default mode",
    "DorsAttn": "dorsal attention",
    "Limbic": "limbic",
    "SalVentAttn": "salience/ventral attention",
    "SomMot": "somatomotor",
    "TempPar": "temporoparietal",
    "Vis": "visual",
    "VisCent": "central visual",
    "VisPeri": "peripheral visual",
    # Common in users' tables
    "DAN": "dorsal attention",
    "FPN": "frontoparietal",
    "SMN": "sensorimotor",
    "VAN": "ventral attention",
}
# The 17 networks divide some of the 7, as in `SomMotA` and `SomMotB`.
SUBNETWORK_PATTERN = re.compile(r"(\w*[a-z])([ABC])")


def _expand_network_name(name: str) -> str:
    if (match := SUBNETWORK_PATTERN.fullmatch(name)) and match[1] in NETWORK_NAMES:
        return f"{NETWORK_NAMES[match[1]]} {match[2]}"
    return NETWORK_NAMES.get(name, name)


def expand_network_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to its full name, unless two would then be equal."""
    full_names = {name: _expand_network_name(name) for name in names}
    is_distinct = len(set(full_names.values())) == len(full_names)
    return full_names if is_distinct else {name: name for name in full_names}


def describe_networks(names: Iterable[str]) -> str:
    """Return a sentence that explains the abbreviations among `names`, with a leading space."""
    entries = [f"{n}, {full}" for n, full in expand_network_names(names).items() if full != n]
    return f" Networks: {'; '.join(entries)}." if entries else ""


def get_memberships(regions: pd.DataFrame) -> pd.DataFrame:
    """Return a regions × networks mask. A region may be in several networks."""
    mask = regions["network"].str.get_dummies("+").astype(bool).drop(columns="", errors="ignore")
    is_unassigned = ~mask.any(axis=1)
    return mask.assign(**{NO_NETWORK: is_unassigned}) if is_unassigned.any() else mask


def compute_network_means(
    regions: pd.DataFrame, edges: FloatArray, *, directed: bool = False
) -> pd.DataFrame:
    """Compute the networks × networks means of one matrix's `edges`, ignoring NaN."""
    memberships, layout = get_memberships(regions), ConnectivityLayout(len(regions), directed)
    indicators = memberships.to_numpy(float)
    totals, counts = (
        indicators.T @ layout.build_matrices(values) @ indicators
        for values in (np.nan_to_num(edges), 1.0 * ~np.isnan(edges))
    )
    return pd.DataFrame(divide(totals, counts), memberships.columns, memberships.columns)
