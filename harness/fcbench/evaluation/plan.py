"""Planning what runs on each dataset, and rejecting an invalid study before any work starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import numpy as np

from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.repeats import pair_sessions
from fcbench.cohorts.screening.checks import get_indefiniteness_reason
from fcbench.cohorts.spec import ALL_ATLASES
from fcbench.errors import InputError, prefix_errors
from fcbench.evaluation.evaluation import Evaluation
from fcbench.formatting import (
    format_truncated_list,
    join_words,
    list_atlas_names,
    parse_scans_key,
    suggest_closest_name,
)
from fcbench.splits.folds import (
    CrossValidation,
    Fold,
    build_outer_folds,
    exclude_unknown_sites,
    set_pairing,
)
from fcbench.splits.transfer import build_transfer_cohorts, build_transfer_fold
from fcbench.study.adaptation import get_scan_mismatch_reason, plan_imputation
from fcbench.study.atlas_matching import match_atlas_names, resolve_atlas_aliases
from fcbench.study.configurations import Configuration, build_configurations
from fcbench.study.labels import matches_label
from fcbench.study.model_spec import ViewSpec
from fcbench.study.pipeline import get_task_mismatch_reason
from fcbench.study.scan_lengths import adapt_to_scan_lengths
from fcbench.study.settings import ReliabilitySettings
from fcbench.study.study import Study
from fcbench_services.domain.people import WHOLE_BRAIN, Kind
from fcbench_services.domain.stages import Stages, Trait


@dataclass(frozen=True)
class DatasetPlan:
    evaluation: Evaluation
    skipped: dict[Configuration, str]
    """The configurations that do not apply to this dataset, with the reasons."""


def plan_datasets(cohorts: Sequence[Cohort], study: Study, stages: Stages) -> list[DatasetPlan]:
    """Plan the evaluation of each cohort, or of each training and test pair of cohorts."""
    cv, get_configurations = study.cv, cache(partial(build_configurations, study, stages))
    if cv.scheme == "cross-dataset":
        cohorts = build_transfer_cohorts(cohorts, cv)
    by_cohort = [get_configurations(cohort.task, tuple(cohort.atlases)) for cohort in cohorts]
    atlas_names = match_atlas_names(cohorts)
    by_cohort = [
        resolve_atlas_aliases(configurations, names, atlas_names)
        for configurations, names in zip(by_cohort, atlas_names, strict=True)
    ]
    _check_atlases(cohorts, list(chain.from_iterable(by_cohort)))
    plans = [
        plan_dataset(cohort, configurations, cv, stages)
        for cohort, configurations in zip(cohorts, by_cohort, strict=True)
    ]
    if not any(plan.evaluation.configurations for plan in plans):
        configuration, reason = next(iter(plans[0].skipped.items()))
        raise InputError(f"methods: none applies to these data. {configuration.method}: {reason}")
    if study.primary:
        _check_primary(study.primary, plans)
    if study.reliability:
        with prefix_errors("reliability"):
            _check_reliability(study.reliability, [plan.evaluation.cohort for plan in plans])
    return plans


def resolve_outer_folds(cohort: Cohort, cv: CrossValidation) -> list[Fold]:
    """Build the outer folds of any scheme, including the single fold of `cross-dataset`."""
    if cv.scheme == "cross-dataset":
        return [build_transfer_fold(cohort)]
    return build_outer_folds(cohort, cv)


def plan_dataset(
    cohort: Cohort, configurations: Sequence[Configuration], cv: CrossValidation, stages: Stages
) -> DatasetPlan:
    """Adapt `cohort` and the applicable `configurations` to each other, and build the folds."""
    cohort = exclude_unknown_sites(cohort, cv)
    skipped = {c: reason for c in configurations if (reason := _get_skip_reason(cohort, c, stages))}
    applicable = [configuration for configuration in configurations if configuration not in skipped]
    with prefix_errors(f"dataset {cohort.name!r}"):
        _check_networks(cohort, applicable)
        cohort, applicable = adapt_to_scan_lengths(cohort, applicable, stages)
    applicable = plan_imputation(cohort, applicable, stages)
    folds = resolve_outer_folds(cohort, cv)
    cohort = set_pairing(cohort, folds, cv)
    if any(_has_adjustment(view, stages) for c in applicable for view in c.views):
        cohort = replace(cohort, notes=(*cohort.notes, *_describe_unadjusted_sites(cohort, folds)))
    return DatasetPlan(Evaluation(cohort, applicable, folds, cv, with_attributions=True), skipped)


def _has_adjustment(view: ViewSpec, stages: Stages) -> bool:
    return any(Trait.READS_COVARIATES in stages[spec.name].traits for spec in view.steps)


def _describe_unadjusted_sites(cohort: Cohort, folds: Sequence[Fold]) -> Iterator[str]:
    names, sites = np.unique(cohort.sites, return_inverse=True)
    min_counts = np.min([np.bincount(sites[f.train], minlength=len(names)) for f in folds], axis=0)
    if len(rare_sites := names[min_counts < 2]):
        site_list = format_truncated_list(rare_sites)
        yield (
            f"Some folds train on fewer than two subjects from {site_list}. "
            "There, such a site is treated as the average site: confounds are adjusted for, but "
            "the site is not."
        )


def _get_skip_reason(cohort: Cohort, configuration: Configuration, stages: Stages) -> str | None:
    if reason := get_task_mismatch_reason(configuration.spec, cohort.task, stages):
        return reason
    for key in (key for key in configuration.spec.list_atlases() if key not in cohort.scans):
        atlas, denoising = parse_scans_key(key)
        if atlas not in cohort.scans:
            return f"the dataset has no atlas named {atlas}"
        return f"denoise {denoising} needs images, or time series with `confounds_files`"
    if reason := get_scan_mismatch_reason(cohort, configuration.spec, stages):
        return reason
    has_covariates = not cohort.confounds.empty or len(set(cohort.sites)) > 1
    for view in configuration.views:
        lacks_features = view.is_nonimaging and not cohort.nonimaging_features.size
        if lacks_features or (_has_adjustment(view, stages) and not has_covariates):
            return "the dataset has no `confounds` and no more than one `site`"
        if view.connectivity:
            scans = cohort.scans[view.atlas]
            if reason := get_indefiniteness_reason(scans, view.connectivity):
                return reason
            networks = _get_view_networks(view) & _get_cohort_networks(cohort)
            if missing := networks - scans.regions.networks.keys():
                return f"atlas {view.atlas} has no network named {min(missing)}"
    return None


def _check_primary(pair: tuple[str, str], plans: Sequence[DatasetPlan]) -> None:
    skipped = {c: reason for plan in plans for c, reason in plan.skipped.items()}
    configurations = [*(c for plan in plans for c in plan.evaluation.configurations), *skipped]
    sides = [[c for c in configurations if matches_label(n, c.method, c.params)] for n in pair]
    if not all(sides):
        name = pair[sides.index([])]
        valid_names = (c.label if "(" in name else c.method for c in configurations)
        hint = suggest_closest_name(name, valid_names)
        raise InputError(f"primary: `methods` has none named {name!r}. {hint}")
    first, second = map(set, sides)
    if common := next((c for c in sides[0] if c in second), None):
        raise InputError(
            f"primary: both sides include {common.label}. To compare two of a method's settings, "
            f'name them as in "{common.method} (PARAMETER VALUE)".'
        )
    by_dataset = [set(plan.evaluation.configurations) for plan in plans]
    if not any(applicable & first and applicable & second for applicable in by_dataset):
        reasons = (
            f"{name} is skipped, since {skipped[c]}. "
            for name, side in zip(pair, sides, strict=True)
            for c in side
            if c in skipped
        )
        raise InputError(
            f"primary: no dataset runs both {pair[0]} and {pair[1]}. {next(reasons, '')}Name two "
            "methods that apply."
        )


def _check_reliability(settings: ReliabilitySettings, cohorts: Sequence[Cohort]) -> None:
    """Read the compared sessions, and reject `settings` if they apply to no dataset."""
    if settings.between == "halves":
        if not any(scans.kind is Kind.SERIES for c in cohorts for scans in c.scans.values()):
            raise InputError(
                "`between: halves` needs time series, and the datasets hold matrices. With two "
                "sessions per subject, write `between: sessions`."
            )
        return
    pairs = [by_row for c in cohorts for by_row in pair_sessions(c, settings.sessions).values()]
    if any(pairs):
        return
    sessions = join_words(settings.sessions or ())
    requested = f"the sessions {sessions}" if sessions else "two sessions"
    hint = "Put {session} in the dataset's file pattern."
    if names := dict.fromkeys(name for cohort in cohorts for name in cohort.session_names):
        hint = f"The files' sessions are: {format_truncated_list(names)}."
    raise InputError(
        f"`between: sessions` needs subjects with usable scans of {requested}, and there are none. "
        f"{hint} To compare the halves of each scan, write `between: halves`."
    )


def _check_atlases(cohorts: Sequence[Cohort], configurations: Sequence[Configuration]) -> None:
    valid_names = dict.fromkeys(name for cohort in cohorts for name in cohort.atlases)
    for configuration in configurations:
        for name in list_atlas_names(configuration.spec.list_atlases()):
            if name not in valid_names:
                hint = "A method's `atlas` selects one of a dataset's `atlases`."
                if any(valid_names):
                    hint = suggest_closest_name(name, [*filter(None, valid_names), ALL_ATLASES])
                problem = f"no dataset has an atlas named {name!r}"
                raise InputError(f"methods: {configuration.method}: {problem}. {hint}")


def _check_networks(cohort: Cohort, configurations: Sequence[Configuration]) -> None:
    valid_names = _get_cohort_networks(cohort)
    views = (view for configuration in configurations for view in configuration.views)
    if unknown_names := set[str]().union(*map(_get_view_networks, views)) - valid_names:
        network = min(unknown_names)
        hint = "Give the dataset `atlas: aal116`, or an atlas table with a `network` column."
        if valid_names:
            hint = suggest_closest_name(network, [WHOLE_BRAIN, *sorted(valid_names)])
        raise InputError(f"network: its `atlas` has none named {network!r}. {hint}")


def _get_view_networks(view: ViewSpec) -> set[str]:
    values = (spec.get("network") for spec in view.stages)
    return {name for name in values if isinstance(name, str) and name != WHOLE_BRAIN}


def _get_cohort_networks(cohort: Cohort) -> set[str]:
    return {name for scans in cohort.scans.values() for name in scans.regions.networks}
