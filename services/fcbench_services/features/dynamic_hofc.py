"""Dynamic high-order connectivity: a network whose nodes are clusters of edges."""

import numpy as np
from scipy.sparse import csr_array

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.people import Kind, Person
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import Target
from fcbench_services.features.method import FeatureMethod, Prepared, average_run_features
from fcbench_services.kernels.edge_distances import Windows
from fcbench_services.kernels.statistics import compute_correlation, invert_scales
from fcbench_services.stage import Phase, parameter, stage

hierarchy = LazyModule("scipy.cluster.hierarchy")


@stage(
    "dynamic-hofc",
    Trait.LEARNS,
    version=2,
    citation="Chen X, Zhang H, Gao Y, Wee C-Y, Li G, Shen D (2016). High-order resting-state "
    "functional connectivity network for MCI classification. Human Brain Mapping 37, 3282-3296.",
    families=("dynamic",),
    prose="Edges were grouped into up to {n_clusters} clusters by Ward’s method, and the features "
    "were the weighted clustering coefficients of the correlations between the clusters’ "
    "sequences.",
)
class DynamicHighOrder(FeatureMethod[Windows]):
    """Weighted clustering coefficients of the correlations between Ward clusters of edges.

    Attributes
    ----------
    tree_ : ndarray of shape (n_edges - 1, 4)
        SciPy's linkage matrix of the edges.
    """

    takes = Kind.SEQUENCE

    n_clusters: int = parameter(
        "Clusters of edges, and so features; at most one per edge",
        default=300,
        at_least=3,
        phase=Phase.TRANSFORM,
    )

    def reduce(self, subject: Person) -> Windows:
        if subject.n_regions < 3:
            raise ValueError(f"dynamic-hofc needs at least 3 regions; got {subject.n_regions}")
        return [run.values if run.valid.all() else run.values[run.valid] for run in subject.runs]

    def _fit(self, train: Prepared[Windows], labels: Target | None) -> None:
        distances = train.compute_edge_distances()
        self.tree_ = hierarchy.linkage(np.sqrt(distances, out=distances), "ward")

    def clusters(self) -> IntArray:
        """Return each edge's cluster. Clusters are numbered in the order of their first edges."""
        cut = hierarchy.fcluster(self.tree_, self.n_clusters, "maxclust")
        _, first_edges, clusters = np.unique(cut, return_index=True, return_inverse=True)
        return first_edges.argsort().argsort()[clusters]

    def _transform(self, subjects: Prepared[Windows]) -> FloatArray:
        clusters = self.clusters()
        # Sums are equivalent to means, since correlation ignores scale.
        membership = csr_array((np.ones(len(clusters)), (clusters, np.arange(len(clusters)))))
        return average_run_features(
            subjects, lambda run: _compute_clustering(compute_correlation((membership @ run.T).T))
        )

    def estimate_cost(self, shape: Shape) -> Cost:
        pairs, nodes = shape.edges**2, min(self.n_clusters, shape.edges)
        values = shape.windows * shape.edges
        subject_seconds = shape.windows * pairs * SECONDS_PER_FLOP
        summed_count = min(shape.train, shape.people - shape.train) or shape.train
        network_seconds = nodes**3 * SECONDS_PER_FLOP + (4 * nodes**2 + values) * SECONDS_PER_VALUE
        return Cost(
            prepare_seconds=shape.people * subject_seconds,
            fit_seconds=summed_count * subject_seconds + 20 * pairs * SECONDS_PER_VALUE,
            apply_seconds=shape.people * (network_seconds + 5e-5),
            memory_bytes=8 * shape.people * values + 16 * pairs,
            features=nodes,
        )


def _compute_clustering(network: FloatArray) -> FloatArray:
    """Compute Onnela's coefficient: the mean geometric-mean weight of a node's triangles.

    Negative weights count as 0.
    """
    roots = np.cbrt(np.maximum(network, 0))
    np.fill_diagonal(roots, 0)
    degrees = np.count_nonzero(roots, axis=1).astype(np.float64)
    return np.asarray(np.vecdot(roots @ roots.T, roots) * invert_scales(degrees**2 - degrees))
