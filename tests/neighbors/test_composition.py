"""Used inside other estimators, `nearkin.neighbors` gives the same results as `sklearn.neighbors`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import neighbors as sklearn_neighbors
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from nearkin import neighbors as nearkin_neighbors

X, y = make_blobs([150, 40, 20], n_features=4, center_box=(-3, 3), random_state=0)
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")


def test_smote_matches_scikit_learn():
    over_sampling = pytest.importorskip("imblearn.over_sampling")
    resampled, labels = over_sampling.SMOTE(
        k_neighbors=nearkin_neighbors.NearestNeighbors(n_neighbors=6), random_state=0
    ).fit_resample(X, y)
    assert np.bincount(labels).tolist() == [150, 150, 150]
    assert_allclose(resampled, over_sampling.SMOTE(k_neighbors=5, random_state=0).fit_resample(X, y)[0])


@pytest.mark.parametrize(
    "embedding",
    [
        pytest.param(
            TSNE(perplexity=5, metric="precomputed", init="random", max_iter=250, random_state=0),
            marks=pytest.mark.slow,
        ),
        Isomap(n_neighbors=15, metric="precomputed", eigen_solver="dense"),
    ],
    ids=["TSNE", "Isomap"],
)
def test_embeddings_match_scikit_learn(embedding):
    pipelines = (
        make_pipeline(library.KNeighborsTransformer(n_neighbors=16), embedding)
        for library in (nearkin_neighbors, sklearn_neighbors)
    )
    assert_allclose(*(pipeline.fit_transform(X) for pipeline in pipelines), atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.EfficiencyWarning")  # DBSCAN reorders any graph that it gets.
@pytest.mark.parametrize(
    "transformer",
    [nearkin_neighbors.KNeighborsTransformer(n_neighbors=100), nearkin_neighbors.RadiusNeighborsTransformer()],
)
def test_dbscan_on_a_precomputed_graph_matches_scikit_learn(transformer):
    labels = make_pipeline(transformer, DBSCAN(eps=1, metric="precomputed")).fit_predict(X)
    assert len(set(labels)) > 1
    assert labels.tolist() == DBSCAN(eps=1).fit_predict(X).tolist()


def test_grid_search_matches_scikit_learn():
    grid = {"n_neighbors": [1, 4, 9], "weights": ["uniform", "distance"], "leaf_size": [30]}
    searches = (
        GridSearchCV(library.KNeighborsClassifier(), grid, cv=3).fit(X, y)
        for library in (nearkin_neighbors, sklearn_neighbors)
    )
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in searches))
