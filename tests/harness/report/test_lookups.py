"""The rows behind the lookup of regions, and the tables of mispredicted subjects."""

import numpy as np
import pandas as pd
import pytest

from fcbench.report.dataset import build_dataset_reports
from fcbench.report.sections import regions
from fcbench.report.sections.predictions import build_errors_section, build_misclassified_section
from fcbench.results.results import Results
from fcbench.tasks.regression import RegressionTask
from tests.harness.report.synthetic import build_results

METHOD = "fourier-2d2pca"
WEIGHT_COLUMN = f"Unsigned weight in {METHOD}"


def build_block(section, results, **tables):
    [report] = build_dataset_reports(Results(results.manifest, {**results.tables, **tables}))
    [block] = section(report)
    return block


@pytest.fixture(scope="module")
def results():
    return build_results({METHOD: {}, "pearson": {}, "confounds-only": {}}, repeats=4)


def test_region_lookup_joins_test_and_weight_of_every_edge(results):
    rows = build_block(regions.build_regions_section, results).frame
    rows = rows.sort_values(["region_a", "region_b"], ignore_index=True)
    names = ["region_a", "region_b", "effect", "statistic", "p_fdr"]
    pd.testing.assert_frame_equal(rows[names], results["edge_tests"][names], check_dtype=False)
    np.testing.assert_array_equal(rows[WEIGHT_COLUMN], results["weights"]["weight"][0])
    assert rows["name_b"].tolist() == [f"site{number - 1}" for number in rows["region_b"]]


def test_region_lookup_has_both_directions_of_directed_weights(results):
    weights = results["weights"].assign(weight=[np.arange(132.0)], directed=True)
    block = build_block(regions.build_regions_section, results, weights=weights)
    rows = block.frame.set_index(["region_a", "region_b"]).loc[[(1, 2), (2, 1)]]
    assert [column.header for column in block.columns[:2]] == ["From", "To"]
    assert not block.selectors.is_symmetric
    assert rows[f"Unsigned directed weight in {METHOD}"].tolist() == [0, 11]
    assert rows["statistic"].tolist() == [results["edge_tests"]["statistic"][0]] * 2


def test_region_lookup_over_size_limit_keeps_top_edges_of_each_region(results, monkeypatch):
    monkeypatch.setattr(regions, "MAX_CELL_COUNT", 24 * 6)
    tables = {"edge_tests": results["edge_tests"][:0]}
    block = build_block(regions.build_regions_section, results, **tables)
    matrix = np.zeros((12, 12))
    matrix[np.triu_indices(12, 1)] = results["weights"]["weight"][0]
    top_partners = np.argsort(-(matrix + matrix.T))[:, :2] + 1
    expected = {frozenset((a, b)) for a, row in enumerate(top_partners, 1) for b in row}
    assert set(map(frozenset, block.frame[["region_a", "region_b"]].to_numpy())) == expected
    assert "top 2 of either region" in block.caption


def test_misclassified_section_lists_subjects_wrong_in_most_repeats(results):
    best, other = results.rank_imaging("cohort")["method"]
    error_counts = {(best, "7"): 3, (best, "8"): 4, (best, "9"): 2, (other, "7"): 4}
    error_counts |= {(other, "10"): 4, ("confounds-only", "8"): 4}
    rows = results.predictions
    counts = [error_counts.get(key, 0) for key in zip(rows["method"], rows["id"], strict=True)]
    rows = rows.assign(predicted=rows["label"] ^ (rows["repeat"] < counts))
    block = build_block(build_misclassified_section, results, predictions=rows)
    controls, patients = results.manifest.tasks["cohort"].class_titles
    assert [[cell.text for cell in cells] for cells in block.rows] == [
        ["8", controls, patients, "4", "4", "0"],
        ["7", patients, controls, "3", "4", "1"],
    ]
    correct = rows.assign(predicted=rows["label"])
    note = build_block(build_misclassified_section, results, predictions=correct)
    assert note.caption == f"{best} misclassifies no subject in most repeats."


def test_errors_section_ranks_subjects_by_mean_absolute_error():
    results = build_results({"pearson": {}}, only=["summary", "predictions"])
    results.manifest.datasets[0].task = RegressionTask(name="age")
    numbers, signs = results.predictions["id"].astype(int), 2 * results.predictions["repeat"] - 1
    predictions = results.predictions.assign(target=numbers, predicted=numbers + signs * numbers)
    tables = {"predictions": predictions, "summary": results.summary.rename(columns={"auc": "r"})}
    rows = build_block(build_errors_section, results, **tables).frame
    assert (
        rows["absolute_error"].tolist() == rows["id"].astype(int).tolist() == [*range(59, 39, -1)]
    )
