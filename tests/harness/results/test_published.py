import pytest

from fcbench import InputError
from fcbench.report.dataset import build_dataset_reports
from fcbench.report.sections.published import build_published_section
from fcbench.results.published import (
    build_published_table,
    compare_with_published,
    describe_published,
)
from fcbench.results.results import Results, filter_rows
from fcbench.study.study import load_study
from tests.harness.report.synthetic import build_results

PUBLICATION = {"citation": "Author (2020)", "subjects": "80 adults", "folds": 10, "repeats": 2}


def test_published_table_pairs_scores_with_valid_estimates():
    results = build_results({"graph": {"network": ["DMN", "SEN"]}}, datasets=["a", "b"])
    entries = [
        {"method": "graph", "params": {"network": "SEN"}, "scores": {"accuracy": 0.741, "r": 0.5}},
        {"method": "graph", "scores": {"auc": 0.9, "f1": 0.8}},
        *({"method": method, "scores": {"auc": 0.7}} for method in ("broken", "absent")),
    ]
    results.manifest.study |= {
        "datasets": [{"name": "a"}, {"name": "b"}],
        "published": [PUBLICATION | {"dataset": "b", "results": entries}],
    }
    table, summary = build_published_table(results), filter_rows(results.summary, dataset="b")
    assert table["dataset"].tolist() == ["b"] * 5
    accuracy = filter_rows(summary, params='{"network": "SEN"}')["accuracy"].item()
    corrected = filter_rows(results["sweeps"], dataset="b")["corrected"].item()
    assert table["estimate"][:3].tolist() == [accuracy, corrected, summary["f1"].mean()]
    assert table["basis"][2:].tolist() == ["the mean of 2 settings", "failed", "not in this study"]

    results = Results(results.manifest, {**results.tables, "published": table})
    text = " ".join(describe_published(results, "b"))
    assert f"graph (network SEN) is 74.1%, and ours was {accuracy:.1%}" in text
    assert "It used 10 folds (here 5)." in text
    assert "repeats" not in text
    first, second = (list(build_published_section(r)) for r in build_dataset_reports(results))
    assert not first
    assert second[0].figure.axes[0].lines[-1].get_xdata().tolist() == [0.741]


def test_published_protocol_has_each_datasets_fold_count(evaluate_study):
    datasets = [
        {
            "name": f"d{count}",
            "simulate": {"n_people": 24, "n_regions": 6, "n_sites": count, "seed": count},
        }
        for count in (2, 3)
    ]
    published = [PUBLICATION | {"results": [{"method": "cpm", "scores": {"auc": 0.7}}]}]
    results = evaluate_study(
        ["cpm"], datasets=datasets, published=published, cv={"scheme": "leave-site-out"}
    )
    for count in (2, 3):
        [comparison] = compare_with_published(results, f"d{count}")
        assert ("folds", "10", f"{count} (leave-site-out)") in comparison.protocol


@pytest.mark.parametrize(
    ("scores", "message"),
    [({"accuracy": 76.1}, "from 0 to 1"), ({"acuracy": 0.7}, "Did you mean 'accuracy'")],
)
def test_study_rejects_invalid_published_score(scores, message):
    published = [PUBLICATION | {"results": [{"method": "pearson", "scores": scores}]}]
    study = {"datasets": [{"name": "a", "simulate": {}}], "methods": ["pearson"]}
    with pytest.raises(InputError, match=rf"published\[0\].results\[0\].scores: .*{message}"):
        load_study(study | {"published": published})
