"""Fitting a `ColumnModel` by gradient descent on its leave-one-out loss."""

from dataclasses import dataclass, replace

import numpy as np

from nearkin._methods.learned.metric.adam import Adam
from nearkin._search.metrics.distance import Distance
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.row_store import RowStore
from nearkin._store.unique_rows import TOTAL_WEIGHT
from nearkin._unsupervised.column_model import DONOR_COUNT, ColumnDonors, ColumnModel, DonorVotes
from nearkin._unsupervised.column_relations import (
    ColumnCoordinates,
    ColumnDependencies,
    ColumnEmbedding,
    sample_indices,
)

_MAX_DONORS, _MAX_QUERIES, _MIN_QUERIES = 5000, 1000, 4
_ROUND_COUNT, _STEPS_PER_ROUND = 3, 12  # Neighbors are searched again in each round.
_MAX_COORDINATES = 16
# Adam's (learning rate, prior precision) for each parameter.
_RATES_AND_PRECISIONS = {
    "log_weights": (0.2, 0.3),
    "log_decay_exponent": (0.1, 1.0),
    "adjustment_fraction": (0.08, 1.0),
}
_MAX_DECAY_EXPONENT = 12.0


@dataclass(frozen=True)
class LeaveOneOutDonors:
    """The nearest donors of each leave-one-out query, in the form that the loss needs."""

    squared_differences: FloatArray  # (n_queries, n_neighbors, n_coordinates), unweighted
    total_weights: FloatArray  # (n_queries, n_neighbors) weight of the merged equal rows; 0 for no neighbor
    errors: FloatArray  # (n_queries, n_neighbors, n_outputs) donor's value minus the query's; 0 for equal levels
    adjustments: FloatArray


def fit_column_model(store: RowStore, dependencies: ColumnDependencies, target_index: int) -> ColumnModel:
    """Fit the coordinate weights, decay exponent and adjustment fraction that predict one column from the others.

    `target_index` indexes `dependencies.standardizers`. Each round searches for leave-one-out neighbors, takes Adam
    steps, and zeroes all but the _MAX_COORDINATES largest weights.
    """
    standardizer = dependencies.standardizers[target_index]
    model = ColumnModel(
        dependencies.build_embedding(target_index), adjustment_fraction=0.0 if standardizer.is_categorical else 0.7
    )
    donors = ColumnDonors.from_store(store, standardizer, _MAX_DONORS)
    embedded_donors = model.embedding.compute_coordinates(donors.store.rows.features)
    parameters = {
        "log_weights": np.log(model.embedding.weights),
        "log_decay_exponent": np.log([model.decay_exponent]),
        "adjustment_fraction": np.array([model.adjustment_fraction]),
    }
    query_indices = sample_indices(np.arange(len(donors.values)), _MAX_QUERIES)
    adam = Adam.from_parameters(parameters, _RATES_AND_PRECISIONS, prior_weight=1 / len(query_indices))
    for _ in range(_ROUND_COUNT):
        nearest_donors = _find_leave_one_out_donors(model, donors, embedded_donors, query_indices)
        if len(nearest_donors.total_weights) < _MIN_QUERIES:
            break
        for _ in range(_STEPS_PER_ROUND):
            gradients = compute_loss_and_gradients(parameters, nearest_donors, standardizer.is_categorical)[1]
            adam.take_step([gradients[name] for name in parameters])
            np.minimum(
                parameters["log_decay_exponent"], np.log(_MAX_DECAY_EXPONENT), out=parameters["log_decay_exponent"]
            )
            np.clip(parameters["adjustment_fraction"], 0, 1, out=parameters["adjustment_fraction"])
        weights = np.exp(parameters["log_weights"])
        weights[np.argsort(-weights, kind="stable")[_MAX_COORDINATES:]] = 0
        decay_exponent = np.exp(parameters["log_decay_exponent"]).item()
        adjustment_fraction = parameters["adjustment_fraction"].item()
        model = ColumnModel(model.embedding.with_weights(weights), decay_exponent, adjustment_fraction)
    return model


def compute_loss_and_gradients(
    parameters: dict[str, FloatArray], donors: LeaveOneOutDonors, is_categorical: bool
) -> tuple[float, dict[str, FloatArray]]:
    """Return the leave-one-out negative log likelihood per query, and its gradient for each of `parameters`.

    For a category the loss is the mean of -log(vote for the true level); otherwise it is half the log of the sum of
    squared errors. The keys are "log_weights", "log_decay_exponent" and "adjustment_fraction".
    """
    coordinate_weights, decay_exponent = np.exp(parameters["log_weights"]), np.exp(parameters["log_decay_exponent"])
    squared_differences = donors.squared_differences.reshape(-1, len(coordinate_weights))
    kernel_bases = 1 + (squared_differences @ coordinate_weights.astype(squared_differences.dtype)).reshape(
        donors.total_weights.shape
    ).astype(np.float64)
    log_bases = np.log(kernel_bases)
    weights = donors.total_weights * np.exp(-decay_exponent * (log_bases - log_bases[:, :1]))
    weights /= weights.sum(axis=1, keepdims=True)
    if is_categorical:
        is_same_level = donors.errors[:, :, 0] == 0
        # The 0.02 bounds the loss of a query with no agreeing donor.
        likelihoods = (weights * is_same_level).sum(axis=1, keepdims=True) + 0.02
        loss = -np.log(likelihoods).mean()
        grad_weights = is_same_level / likelihoods / -len(likelihoods)
        grad_adjustment = 0.0
    else:
        errors = donors.errors + parameters["adjustment_fraction"] * donors.adjustments
        residuals = np.einsum("qs,qso->qo", weights, errors)
        squared_error = (residuals**2).sum() + 1e-9
        loss, grad_weights = np.log(squared_error) / 2, np.einsum("qo,qso->qs", residuals / squared_error, errors)
        grad_adjustment = (np.einsum("qs,qso->qo", weights, donors.adjustments) * residuals).sum() / squared_error
    grad_log_bases = -decay_exponent * weights * (grad_weights - (weights * grad_weights).sum(axis=1, keepdims=True))
    return float(loss), {
        "log_weights": coordinate_weights
        * ((grad_log_bases / kernel_bases).astype(squared_differences.dtype).ravel() @ squared_differences),
        "log_decay_exponent": np.array([(grad_log_bases * log_bases).sum()]),
        "adjustment_fraction": np.array([grad_adjustment]),
    }


@dataclass(frozen=True, eq=False)
class _PrecomputedEmbedding:
    """An `Embedding` whose input features are already the coordinates of `embedding`, which are slow to compute."""

    embedding: ColumnEmbedding
    output_count: int

    @property
    def distances(self) -> list[Distance]:
        return self.embedding.distances

    def embed_rows(self, features: FloatArray) -> ColumnCoordinates:
        return self.embedding.select_weighted_coordinates(
            ColumnCoordinates([features], features[:, : self.output_count])
        )


def _find_leave_one_out_donors(
    model: ColumnModel, donors: ColumnDonors, embedded: ColumnCoordinates, query_indices: IntArray
) -> LeaveOneOutDonors:
    """Find the DONOR_COUNT nearest other donors of each donor in `query_indices`, under the weights of `model`.

    `embedded` holds all coordinates of all donors. Queries with no donor are dropped.
    """
    (coordinates,), output_count = embedded.coordinates, embedded.linear_predictions.shape[1]
    rows = replace(donors.store.rows, features=coordinates)
    store = donors.store.with_rows(rows, schema=replace(donors.store.schema, time_index=None))
    shape, y_true = (len(query_indices), DONOR_COUNT), donors.get_outputs(rows.targets[query_indices])
    donor_indices, total_weights = np.zeros(shape, np.int64), np.zeros(shape)
    errors, adjustments = np.zeros((*shape, y_true.shape[1])), np.zeros((*shape, output_count))

    def record_votes(batch_indices: IntArray, votes: DonorVotes) -> None:
        selection = batch_indices, slice(min(DONOR_COUNT, votes.weights.shape[1]))
        donor_indices[selection] = votes.row_indices[:, :DONOR_COUNT]
        total_weights[selection] = votes.batch.neighbors[0].stats[:, :DONOR_COUNT, TOTAL_WEIGHT]
        errors[selection] = votes.outputs[:, :DONOR_COUNT] - y_true[batch_indices, None]
        adjustments[selection] = votes.adjustments[:, :DONOR_COUNT]

    embedding = _PrecomputedEmbedding(model.embedding, output_count)
    model.query_donors(
        replace(donors, store=store), Queries.from_stored_rows(rows.take(query_indices)), record_votes, embedding
    )
    has_donor, points = total_weights[:, 0] > 0, coordinates.astype(np.float32)
    squared_differences = np.square(points[donor_indices[has_donor]] - points[query_indices[has_donor], None])
    categorical_differences = squared_differences[
        :, :, len(model.embedding.weights) - model.embedding.is_categorical.sum() :
    ]
    categorical_differences[...] = categorical_differences != 0
    return LeaveOneOutDonors(squared_differences, total_weights[has_donor], errors[has_donor], adjustments[has_donor])
