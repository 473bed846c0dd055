"""`ViewUnion`, with which a scikit-learn pipeline passes several views to a predictor."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.pipeline import FeatureUnion
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.parallel import Parallel, delayed

from fcbench_services.classification.views import FeatureBlock, Views


class ViewUnion(FeatureUnion):
    """A `FeatureUnion` that keeps its transformers' outputs separate, as a predictor's views.

    Parameters
    ----------
    transformer_list : list of (str, transformer)
        A name and a transformer for each view. Each returns a table of shape
        (n_subjects, n_features).
    n_jobs, transformer_weights, verbose, verbose_feature_names_out
        As in `FeatureUnion`.

    Attributes
    ----------
    named_transformers : Bunch
        The transformers, by name.
    """

    def fit_transform(self, X: Any, y: ArrayLike | None = None, **params: Any) -> Views:
        """Fit each transformer, and transform the training subjects.

        Parameters
        ----------
        X : the subjects, as the transformers take them
        y : array-like of shape (n_subjects,), optional
        **params
            Metadata for the transformers, as in `FeatureUnion`.

        Returns
        -------
        Views
            One table for each transformer.
        """
        # Fitting a union of no transformers validates the names and `transformer_weights`.
        dropped = [(name, "drop") for name, _ in self.transformer_list]
        FeatureUnion(dropped, transformer_weights=self.transformer_weights).fit(X)
        views, fitted = self._apply_transformers("fit_transform", (X, y), params)
        transformers = dict(self.transformer_list) | fitted
        self.transformer_list: list[tuple[str, Any]] = list(transformers.items())
        return views

    def transform(self, X: Any, **params: Any) -> Views:
        """Transform the subjects with each transformer.

        Parameters
        ----------
        X : the subjects, as the transformers take them
        **params
            Metadata for the transformers, as in `FeatureUnion`.

        Returns
        -------
        Views
            One table for each transformer.
        """
        return self._apply_transformers("transform", (X,), params)[0]

    def _apply_transformers(
        self, method: str, args: tuple[Any, ...], params: dict[str, Any]
    ) -> tuple[Views, dict[str, Any]]:
        """Call `method` on a separate union for each view. Return the outputs and transformers."""
        if is_routed := get_config()["enable_metadata_routing"]:
            process_routing(self, method, **params)  # It rejects metadata that no view requests.
        jobs = []
        for name, transformer in self.transformer_list:
            if transformer == "drop":
                continue
            weights = {name: (self.transformer_weights or {}).get(name)}
            union = FeatureUnion(
                [(name, transformer)], transformer_weights=weights, verbose=self.verbose
            )
            keys = union.get_metadata_routing().consumes(method, params) if is_routed else params
            jobs.append(delayed(_call_union)(union, method, args, {k: params[k] for k in keys}))
        results = Parallel(n_jobs=self.n_jobs)(jobs)
        return Views(FeatureBlock(table) for table, _ in results), dict(item for _, item in results)


def _call_union(
    union: FeatureUnion, method: str, args: tuple[Any, ...], params: dict[str, Any]
) -> tuple[Any, tuple[str, Any]]:
    """Return the output and the named transformer, which a worker process fits as a copy."""
    return getattr(union, method)(*args, **params), union.transformer_list[0]
