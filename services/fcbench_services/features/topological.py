"""Graph indices of each window's strongest edges, averaged over windows."""

import random
import threading

import numpy as np

from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.attributions import FeatureSources, Level
from fcbench_services.domain.costs import Cost, Shape
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Trait
from fcbench_services.features.method import FeatureMethod, Prepared, average_over_runs
from fcbench_services.kernels.graphs import GraphStatistics, compute_betweenness
from fcbench_services.kernels.statistics import select_largest
from fcbench_services.stage import Phase, parameter, stage

GLOBAL_INDEX_COUNT, NODAL_INDEX_COUNT = 3, 4

igraph = LazyModule("igraph")
# igraph has one random generator for the whole process.
_generator_lock = threading.Lock()


@stage(
    "topological-index",
    Trait.EQUAL_LENGTH,
    Trait.TRACES,
    citation="Rubinov M, Sporns O (2010). Complex network measures of brain connectivity: uses and "
    "interpretations. NeuroImage 52, 1059-1069.",
    families=("graph",),
    prose="Each window’s most positive edges formed a binary graph with a density of {density}. "
    "The features were its transitivity, characteristic path length and global efficiency, "
    "and each region’s clustering, betweenness, within-module degree and participation, "
    "averaged over windows.",
)
class TopologicalIndex(FeatureMethod[FloatArray]):
    """Seven indices of each window's binary graph, averaged over the valid windows.

    A row holds transitivity, characteristic path length and global efficiency; then, for all
    regions in turn, clustering, betweenness, within-module degree z-score and participation.
    """

    takes = Kind.SEQUENCE

    density: float = parameter(
        "Fraction of edges that each window keeps, most positive first",
        default=0.2,
        above=0,
        at_most=1,
        phase=Phase.PREPARE,
    )
    seed: int = parameter("Seed of Louvain's modules", default=0, at_least=0, phase=Phase.PREPARE)

    def reduce(self, subject: Person) -> FloatArray:
        layout = subject.layout

        def average_indices(run: Run) -> FloatArray:
            windows = (run.values[index] for index in np.flatnonzero(run.valid))
            graphs = (select_strongest_edges(window, self.density) for window in windows)
            indices = [_compute_window_indices(edges, layout, self.seed) for edges in graphs]
            return np.asarray(np.mean(indices, axis=0))

        return average_over_runs(subject, average_indices)

    def get_feature_sources(self, subjects: Prepared[FloatArray]) -> FeatureSources:
        regions = np.arange((len(next(iter(subjects))) - GLOBAL_INDEX_COUNT) // NODAL_INDEX_COUNT)
        sources = np.concatenate([[-1] * GLOBAL_INDEX_COUNT, np.tile(regions, NODAL_INDEX_COUNT)])
        return FeatureSources(Level.REGIONS, sources)

    def estimate_cost(self, shape: Shape) -> Cost:
        link_count = self.density * shape.edges
        seconds = 2e-4 + 2e-6 * shape.regions + link_count * (7e-7 + 4e-9 * shape.regions)
        features = GLOBAL_INDEX_COUNT + NODAL_INDEX_COUNT * shape.regions
        graph_bytes = 12 * shape.regions**2 + 100 * link_count
        return Cost(
            prepare_seconds=shape.people * shape.windows * seconds,
            memory_bytes=16 * features * (shape.people + shape.windows) + graph_bytes,
            features=features,
        )


def select_strongest_edges(values: FloatArray, density: float) -> IntArray:
    """Select the rounded fraction `density` of edges, and at least 1. Ties go to the first."""
    return select_largest(values, max(1, int(density * len(values) + 0.5)))


def _compute_window_indices(edges: IntArray, layout: ConnectivityLayout, seed: int) -> FloatArray:
    rows, columns = (ends[edges] for ends in layout.edge_regions)
    adjacency = np.zeros(layout.matrix_shape, dtype=bool)
    adjacency[rows, columns] = adjacency[columns, rows] = True
    statistics = GraphStatistics.from_adjacency(adjacency)
    transitivity = 0 if np.isnan(statistics.transitivity) else statistics.transitivity
    global_indices = [transitivity, statistics.path_length, statistics.efficiency]
    module_roles = _compute_module_roles(adjacency, find_louvain_modules(adjacency, seed))
    nodal_indices = [statistics.local_clustering, compute_betweenness(adjacency), *module_roles]
    return np.concatenate([global_indices, *nodal_indices])


def find_louvain_modules(adjacency: BoolArray, seed: int) -> IntArray:
    """Return each node's module. The result depends only on the graph and `seed`."""
    layout = ConnectivityLayout(len(adjacency))
    edges = np.flatnonzero(layout.extract_edges(adjacency))
    rows, columns = (ends[edges] for ends in layout.edge_regions)
    graph = igraph.Graph(len(adjacency), zip(rows.tolist(), columns.tolist(), strict=True))
    with _generator_lock:
        igraph.set_random_number_generator(random.Random(int(seed)))
        try:
            return np.array(graph.community_multilevel().membership)
        finally:
            igraph.set_random_number_generator(random)


def _compute_module_roles(adjacency: BoolArray, modules: IntArray) -> tuple[FloatArray, FloatArray]:
    """Compute the within-module degree z-score and participation coefficient, or 0 if undefined."""
    sizes = np.bincount(modules)
    module_degrees = adjacency @ np.eye(len(sizes))[modules]
    within = module_degrees[np.arange(len(modules)), modules]
    centred = within - (np.bincount(modules, within) / sizes)[modules]
    std = np.sqrt(np.bincount(modules, centred**2) / sizes)[modules]
    squared_degrees = module_degrees.sum(axis=1) ** 2
    participation = (squared_degrees - (module_degrees**2).sum(axis=1)) / squared_degrees.clip(1)
    return centred / np.where(std > 0, std, 1), participation
