import pandas as pd

from fcbench.report.blocks import TableBlock
from fcbench.report.columns import TextColumn
from fcbench.report.latex import to_latex
from fcbench.report.style import wrap_distinct_labels
from tests.harness.report.synthetic import build_results


def test_configuration_label_lists_parameters():
    record = build_results({"m": {}}).manifest.configurations[0]
    params = '{"kernel": "rbf", "order": [2, 3], "step": 8, "window": 50}'
    swept = record.model_copy(update={"params": params, "swept": ["window", "step"]})
    assert record.label == "m"
    assert swept.label == "m (kernel rbf, order [2, 3], step 8, window 50)"


def test_latex_escapes_every_special_character():
    frame = pd.DataFrame({"name": ["a_b% $x$ & #{}", "[1]\n\n\\input ~^<>"]})
    latex = to_latex(TableBlock("names", "50% off", frame, [TextColumn("Name", "name")]))
    assert r"\caption{50\% off}" in latex
    assert r"a\_b\% \$x\$ \& \#\{\} \\" in latex
    assert r"{[}1] \textbackslash{}input \textasciitilde{}\textasciicircum{}\textless{}" in latex


def test_configuration_label_omits_shared_parameters():
    sweeps = {"m": {"penalty": [0.5], "window": [30, 50]}, "alone": {"penalty": [0.5]}}
    assert [c.label for c in build_results(sweeps, only=[]).manifest.configurations] == [
        *("m (window 30)", "m (window 50)", "alone (penalty 0.5)", "broken")
    ]


def test_wrap_distinct_labels_truncates_only_if_unambiguous():
    names = [f"m ({'a_long_parameter 0.95, ' * 4}window {window})" for window in (30, 50)]
    assert [name.replace("\n", " ") for name in wrap_distinct_labels(names)] == names
    assert wrap_distinct_labels([names[0], "other"])[0].endswith("…")


def test_latex_formats_backticks_as_code():
    frame = pd.DataFrame({"reason": ["outside `where`: BDI ≥ 20"]})
    latex = to_latex(TableBlock("names", "", frame, [TextColumn("Reason", "reason")]))
    assert r"outside \texttt{where}: BDI $\geq$ 20" in latex


def test_latex_sets_greek_letters_in_math_mode():
    frame = pd.DataFrame({"name": ["λ 0.1"]})
    latex = to_latex(TableBlock("names", "χ", frame, [TextColumn("τ", "name")]))
    assert all(f"$\\{name}$" in latex for name in ("lambda", "chi", "tau"))
