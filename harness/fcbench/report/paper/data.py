"""The Data paragraph of the Methods: the subjects, and the preparation of their scans."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath

from fcbench.cohorts.cohort import Preparation
from fcbench.cohorts.loading import locate_in_atlases
from fcbench.cohorts.scans.denoising import (
    MIN_SEGMENT_LENGTH,
    SCRUBBING_DVARS_THRESHOLD,
    SCRUBBING_FD_THRESHOLD,
)
from fcbench.cohorts.scans.runs import RAW_SCALE
from fcbench.cohorts.spec import Denoising
from fcbench.formatting import DENOISE, format_truncated_list, join_words
from fcbench.readers.named_atlases import ATLAS_NAMES
from fcbench.report.dataset import DatasetReport, Spec, get_atlas_specs
from fcbench.report.networks import expand_network_names
from fcbench.report.paper.references import NILEARN, References
from fcbench.results.results import filter_rows
from fcbench.statistics.descriptive import ALL_SUBGROUP
from fcbench_services.domain.people import WHOLE_BRAIN

MAX_NAME_COUNT = 8
MAX_SITE_COUNT = 25
# The values of a filter with fewer subjects per value could identify them.
MIN_SUBJECTS_PER_VALUE = 5
BOUNDS = {"min": "at least", "above": "above", "max": "at most", "below": "below"}
EXCLUSION_TERMS = {
    "no file": "no scan",
    "neither positive nor negative": "in neither class",
    "not among `classes`": "in none of the classes",
    "dead regions": "constant regions",
}
"""A paper's words for those in the kinds of exclusion."""
DI_MARTINO = (
    "Di Martino A et al. (2014). The autism brain imaging data exchange: towards a large-scale "
    "evaluation of the intrinsic brain architecture in autism. Molecular Psychiatry 19, 659-667."
)
CRADDOCK = (
    "Craddock C et al. (2013). The Neuro Bureau Preprocessing Initiative: open sharing of "
    "preprocessed neuroimaging data and derivatives. Frontiers in Neuroinformatics "
    "(Neuroinformatics 2013)."
)

_DRIFT = "cosine drift terms"
_MOTION = "the 6 motion parameters with their derivatives and the squares of both"
_TISSUE = "the mean white-matter and CSF signals"
_WHITE_MATTER = "the mean white-matter signal"
REGRESSORS = {
    "simple": [_MOTION, _TISSUE, _DRIFT],
    "scrubbing": [_MOTION, f"{_TISSUE} with the same expansions", _DRIFT],
    "compcor": [_MOTION, "{n_compcor} anatomical CompCor components", _DRIFT],
    "ica_aroma": ["ICA-AROMA’s noise components", _TISSUE, _DRIFT],
    "none": [],
}
"""By denoising strategy, the nuisance regressors."""


def merge_sentences(sentences: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Yield each sentence once, with the atlases or datasets on which it holds if not on all."""
    sentences = {name: list(texts) for name, texts in sentences.items()}
    for sentence, names in locate_in_atlases(sentences):
        yield f"{sentence[:-1]} (on {join_scope(names)} only)." if names else sentence


def join_scope(names: Collection[str]) -> str:
    """Join the names of the atlases, datasets or methods to which a sentence applies."""
    return join_words(names) if len(names) <= MAX_NAME_COUNT else format_truncated_list(names)


def add_articles(covariates: Iterable[str]) -> list[str]:
    """Put `the` before the measures of data quality, such as `number of runs`."""
    return [f"the {name}" if name.startswith("number of ") else name for name in covariates]


def describe_data(report: DatasetReport, references: References) -> Iterator[str]:
    dataset, specs = report.dataset, report.specs or [{}] * len(report.conclusions.samples)
    samples = zip(report.conclusions.samples.items(), specs, strict=True)
    for index, ((sample, subjects), spec) in enumerate(samples):
        kind = "simulated " * (spec.get("simulate") is not None)
        name = spec.get("name", dataset.name)
        title = f"{kind}{f'{sample} set' if sample else 'dataset'} {name * (name != kind.strip())}"
        yield f"The {title.strip()} comprised {subjects}."
        if isinstance(column := spec.get("label"), str):
            yield f"Their classes came from the variable {column}."
        atlases = get_atlas_specs(spec).items()
        yield from merge_sentences({name: _describe_source(s, references) for name, s in atlases})
        yield from _describe_selection(report, spec)
        # Under cross-dataset validation, the count is that of the test set.
        yield from _describe_sessions(spec, dataset.session_count * (spec is specs[-1]))
        if isinstance(spec.get("positive"), dict):
            yield f"The classes were defined as {join_words(dataset.task.class_names)}."
        for label in ("", *dataset.denoising_labels):
            yield from merge_sentences(
                {
                    name: _describe_scan_set(
                        scans, label, dataset.get_preparation(name, label, index), references
                    )
                    for name, scans in atlases
                }
            )
    yield from _describe_exclusions(report)
    if len(sites := report.sites) > 1 and set(sites) != {spec.get("name") for spec in specs}:
        subject = "The two sets" if len(specs) > 1 else "Subjects"
        names = f" ({join_words(sites)})" if len(sites) <= MAX_SITE_COUNT else ""
        yield f"{subject} came from {len(sites)} sites{names}."
    elif len(sites) == 1:
        yield f"All subjects came from the site {sites[0]}."
    yield _describe_scans(report, references)
    yield from merge_sentences({a: _describe_regions(report, a) for a in report.atlas_specs})
    censored_count, frame_count = dataset.censored_frames or (0, 0)
    if censored_count:
        yield f"In all, {censored_count:,} of {frame_count:,} frames were censored."
    yield from _describe_confounds(report)
    if report.has_groups:
        yield (
            f"The scans formed {report['subjects']['group'].nunique():,} groups, such as those of "
            "one subject or family, and no group was in both a training set and its test set."
        )
    if any(finding.kind == "copies" for finding in dataset.findings):
        yield "Duplicate scans were detected from their similarity, without the target."


def _describe_source(spec: Spec, references: References) -> Iterator[str]:
    if (simulation := spec.get("simulate")) is not None:
        yield (
            "Its time series were white noise with injected effects: a static correlation of "
            f"{simulation['static_effect']:g} on some edges, and a fluctuating one of amplitude "
            f"{simulation['dynamic_effect']:g} on others (seed {simulation['seed']})."
        )
    if abide := spec.get("abide"):
        filtering, regression = (
            "without" if step.startswith("no") else "with" for step in abide["strategy"].split("_")
        )
        yield references.cite(
            f"The data were those of ABIDE I, as preprocessed with {abide['pipeline'].upper()} by "
            f"the Preprocessed Connectomes Project, {filtering} band-pass filtering and "
            f"{regression} global signal regression",
            DI_MARTINO,
            CRADDOCK,
        )


def _describe_selection(report: DatasetReport, spec: Spec) -> Iterator[str]:
    identifiers = {str(name).casefold() for name in ("id", spec.get("id"), spec.get("group"))}
    excluded_counts = report.exclusions.set_index("reason")["people"]

    def format_values(column: str, values: Sequence[str], subject_count: int) -> str:
        """List the `values`, unless the `subject_count` who have them could be identified."""
        is_rare = subject_count < MIN_SUBJECTS_PER_VALUE * len(values)
        is_private = is_rare or column.casefold() in identifiers
        return "among those listed for the study" if is_private else join_words(values, "or")

    def format_condition(column: str, rule: Spec | Sequence[str]) -> str:
        if not isinstance(rule, Mapping):
            return f"{column} was {format_values(column, rule, report.dataset.n_people)}"
        parts = [
            f"{word} {rule[key]:g}" for key, word in BOUNDS.items() if rule.get(key) is not None
        ]
        if values := rule.get("not"):
            # A bound may have excluded most of the subjects who were counted for this column.
            count = 0 if parts else excluded_counts.get(f"outside `where`: {column}", 0)
            parts.append(f"not {format_values(column, values, count)}")
        return f"{column} was {join_words(parts)}"

    if rules := spec.get("where"):
        conditions = ", and ".join(format_condition(*rule) for rule in rules.items())
        yield f"Subjects were included if {conditions}."


def _describe_sessions(spec: Spec, session_count: int) -> Iterator[str]:
    if isinstance(session := spec.get("session"), Mapping):
        baseline, follow_up = session["change"]
        yield (
            f"Prediction used the change from session {baseline} to session {follow_up}. Features "
            "were extracted from each session separately, with one fit on both sessions of the "
            "training subjects, and the first session’s were subtracted from the second’s before "
            "any adjustment, selection or scaling."
        )
    elif session:
        yield f"Prediction used the scans of session {session}."
    elif session_count > 1:
        yield "Each subject’s sessions were pooled as runs, and so were never split between folds."


def _describe_exclusions(report: DatasetReport) -> Iterator[str]:
    """Describe the exclusions of subjects who met the `where` criteria, and of regions."""
    rows = (row for row in report.exclusions.itertuples() if "`where`" not in row.reason)
    reasons = "; ".join(f"{row.reason} (n = {row.people:,})" for row in rows)
    for term, replacement in EXCLUSION_TERMS.items():
        reasons = reasons.replace(term, replacement)
    if reasons:
        yield f"Subjects were excluded for these reasons: {reasons}."
    if any(finding.kind == "dropped-regions" for finding in report.dataset.findings):
        yield "Regions with target-associated signal loss were dropped before any split."


def _describe_regions(report: DatasetReport, atlas: str) -> Iterator[str]:
    """State which regions `regions` selected, and which networks the methods were limited to."""
    if selectors := report.atlas_specs[atlas].get("regions"):
        positions = [text for text in selectors if text[:1].isdigit()]
        prefixes = [f"“{text}”" for text in selectors if text not in positions]
        criteria = [f"in columns {join_words(positions)}"] * bool(positions)
        criteria += [f"whose names begin with {join_words(prefixes, 'or')}"] * bool(prefixes)
        names, examples = list(report.get_regions(atlas)["name"]), ""
        if not all(name.isdigit() for name in names):
            is_short = len(names) <= MAX_NAME_COUNT
            examples = f" ({join_words(names) if is_short else f'{names[0]} to {names[-1]}'})"
        yield f"These were the regions {' or '.join(criteria)}{examples}."
    dataset, sizes = report.dataset, dict[str, int]()
    if dataset.network_sizes:
        sizes = {WHOLE_BRAIN: dataset.region_counts[atlas]} | dataset.network_sizes.get(atlas, {})
    networks = []
    for name, full_name in expand_network_names(report.network_names).items():
        details = [full_name] * (full_name != name)
        details += [f"{sizes[name]} regions"] if name in sizes else []
        if details and (name in sizes or not sizes):
            networks.append(f"{name} ({', '.join(details)})")
    if networks:
        yield f"The methods used the network{'s' * (len(networks) > 1)} {join_words(networks)}."


def _describe_scan_set(
    spec: Spec, label: str, preparation: Preparation | None, references: References
) -> Iterator[str]:
    """Describe the dataset's own preparation, or the methods' value `label` of `denoise`."""
    if preparation and label:
        options = Denoising.model_validate(spec.get(DENOISE, {})).override(label).model_dump()
        for sentence in _describe_denoising(options, preparation, references):
            yield f"With `{DENOISE}` set to {label}, {sentence[0].lower()}{sentence[1:]}"
    elif preparation:
        yield from _describe_preparation(spec, preparation, references)


def _describe_preparation(
    spec: Spec, preparation: Preparation, references: References
) -> Iterator[str]:
    if spec.get("images"):
        yield "Each region’s signal was extracted from the images."
    if dropped_count := spec.get("drop_frames"):
        yield f"The first {dropped_count} frames of each run were dropped."
    if spec.get("images") or preparation.strategies:
        yield from _describe_denoising(spec["denoise"], preparation, references)
    if frame_count := spec.get("frames"):
        yield f"Runs were truncated to {frame_count} frames, and shorter ones were excluded."
    if spec.get("outliers"):
        yield "Frames that preprocessing had marked as outliers were censored."
    if preparation.non_regions:
        labels = join_scope(preparation.non_regions)
        yield f"The atlas’s labels that are not grey matter were excluded ({labels})."
    if is_raw := spec.get("values") == RAW_SCALE or spec.get("directed"):
        direction = "directed, from row to column" if spec.get("directed") else "undirected"
        yield f"The matrices were analysed on their original scale, as {direction}."
    if (fraction := spec.get("max_dead_regions")) is not None and spec.get("simulate") is None:
        state = "missing" if is_raw else "constant"
        yield f"Runs were excluded if more than {100 * fraction:g}% of their regions were {state}."


def _describe_denoising(
    options: Spec, preparation: Preparation, references: References
) -> Iterator[str]:
    """Describe `denoise`. Its default strategy depends on each file."""
    strategies = [options["strategy"]] if options["strategy"] else preparation.strategies
    cutoffs = {"high-pass": options["high_pass"], "low-pass": options["low_pass"]}
    if filters := [f"{kind} filtered at {hertz:g} Hz" for kind, hertz in cutoffs.items() if hertz]:
        yield references.cite(
            f"Signals and regressors were {join_words(filters)} by nilearn", NILEARN
        )
    extras = ["the global signal"] * options["global_signal"]
    extras += ["a linear trend"] * options["detrend"]
    for strategy in strategies:
        subject = "In some runs, nuisance" if len(strategies) > 1 else "Nuisance"
        if regressors := [name.format(**options) for name in (*REGRESSORS[strategy], *extras)]:
            if preparation.lacks_csf:
                regressors = [name.replace(_TISSUE, _WHITE_MATTER) for name in regressors]
            yield (
                f"{subject} regression with nilearn{references.format_numbers(NILEARN)} removed "
                f"{'; '.join(regressors[:-1])}{'; and ' * (len(regressors) > 1)}{regressors[-1]}."
            )
        else:
            yield f"{subject} regression was not applied to the signals."
    if "scrubbing" in strategies:
        yield (
            "Frames were censored if their framewise displacement exceeded "
            f"{options['fd_threshold'] or SCRUBBING_FD_THRESHOLD:g} mm or their standardised DVARS "
            f"{SCRUBBING_DVARS_THRESHOLD:g}, as were remaining segments of fewer than "
            f"{MIN_SEGMENT_LENGTH} frames."
        )
    elif threshold := options["fd_threshold"]:
        yield f"Frames were censored if their framewise displacement exceeded {threshold:g} mm."


def _format_atlas(label: str, spec: Spec, references: References) -> str:
    """Name the atlas. `label` is its key under `atlases`, by which the other paragraphs know it."""
    name = spec["atlas"] if spec.get("atlas") in ATLAS_NAMES else None
    if name := name or (spec.get("abide") or {}).get("atlas"):
        return references.cite_atlas(name) + f" ({label})" * bool(label)
    if label:
        return f"the {label} atlas"
    file = spec.get("atlas") or spec.get("atlas_image")
    return f"the atlas in the file {PurePath(file).name}" if file else ""


def _describe_scans(report: DatasetReport, references: References) -> str:
    dataset, parcellations = report.dataset, []
    for name, size in dataset.region_counts.items():
        atlas = _format_atlas(name, report.atlas_specs.get(name, {}), references)
        parcellations.append(f"{size} regions of {atlas}" if atlas else f"{size} regions")
    inputs = "precomputed connectivity matrices" if report.has_matrices else "time series"
    details = [f"{_format_range(dataset.frames)} frames per run"] if dataset.frames else []
    if dataset.repetition_times:
        details += [f"a repetition time of {_format_range(dataset.repetition_times)} s"]
    timing = f", with {join_words(details)}" if details else ""
    return f"The analysis used the {inputs} of {join_words(parcellations)}{timing}."


def _describe_confounds(report: DatasetReport) -> Iterator[str]:
    rows = filter_rows(report["demographics"], subgroup=ALL_SUBGROUP)
    by_variable = rows.dropna(subset="mean").groupby("variable")
    ranges = by_variable.agg({"minimum": "min", "maximum": "max"})
    if names := [
        f"{name} ({_format_range(ranges.loc[name].tolist())})" if name in ranges.index else name
        for name in report.dataset.confounds
    ]:
        yield f"The confound{'s were' if len(names) > 1 else ' was'} {join_words(names)}."


def _format_range(values: Sequence[float]) -> str:
    limits = (f"{v:,.0f}" if abs(v) >= 100 else f"{v:.3g}" for v in (min(values), max(values)))
    return " to ".join(dict.fromkeys(limits))
