"""scikit-learn's neighbour classes and functions, with its parameters and meanings, on nearkin's search."""

from sklearn.neighbors import (
    VALID_METRICS,
    VALID_METRICS_SPARSE,
    KernelDensity,
    NearestCentroid,
    NeighborhoodComponentsAnalysis,
    sort_graph_by_row_values,
)

from nearkin.neighbors._imputer import KNNImputer
from nearkin.neighbors._supervised import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)
from nearkin.neighbors._trees import BallTree, KDTree
from nearkin.neighbors._unsupervised import (
    KNeighborsTransformer,
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)

__all__ = [
    "VALID_METRICS",
    "VALID_METRICS_SPARSE",
    "BallTree",
    "KDTree",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "KernelDensity",
    "LocalOutlierFactor",
    "NearestCentroid",
    "NearestNeighbors",
    "NeighborhoodComponentsAnalysis",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "kneighbors_graph",
    "radius_neighbors_graph",
    "sort_graph_by_row_values",
]
