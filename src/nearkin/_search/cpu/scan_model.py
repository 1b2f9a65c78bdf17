"""Estimates, from a sample of Euclidean points, of how a scan will go. They affect its speed, never its results."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._search.matrix import VECTOR_SIZE, round_up

_PROBE_COUNT, _PROBE_NEIGHBOR_COUNT = 48, 8
_VISIT_PROBE_COUNT, _VISIT_ROW_COUNT = 16, 64
_INDEPENDENT_PAIR_COUNT = 16
"""Each holds nearby points, so a tile and a panel pass a stage about as often as one of this many random pairs."""


class Neighborhood(NamedTuple):
    """The typical distance to the k-th neighbor, and the power with which the row count grows with distance there."""

    radius: float
    intrinsic_dimension: float


def estimate_neighborhood(sample: np.ndarray, neighbor_fraction: float) -> Neighborhood:
    """Return the neighborhood that contains `neighbor_fraction` of the points: k over the row count.

    It extrapolates the distances within `sample`, by the power law that Hill's estimator fits to them.
    """
    squared_norms = np.einsum("ij,ij->i", sample, sample)
    probes = slice(None, None, max(1, len(sample) // _PROBE_COUNT))
    scores = squared_norms - 2 * sample[probes] @ sample.T + squared_norms[probes, None]
    nearest = np.sort(scores, axis=1)[:, 1 : _PROBE_NEIGHBOR_COUNT + 1].astype(float)
    logarithms = np.log(np.maximum(nearest, 1e-30)) / 2
    exponent = min(max(float(np.median(logarithms[:, -1] - logarithms[:, :-1].mean(axis=1))), 1e-3), 1)
    shrinkage = (neighbor_fraction * len(sample) / nearest.shape[1]) ** exponent
    return Neighborhood(math.exp(np.median(logarithms[:, -1])) * shrinkage, 1 / exponent)


def reorder_pairs(sample: np.ndarray, pair_order: np.ndarray) -> np.ndarray:
    """Return a copy of `sample` with its pairs of dimensions in `pair_order`, padded to a multiple of VECTOR_SIZE."""
    padded = np.zeros((len(sample), round_up(sample.shape[1])), np.float32)
    padded[:, : sample.shape[1]] = sample
    pairs = padded.view(np.uint64)
    pairs[:, : len(pair_order)] = pairs.take(pair_order, axis=1)
    return padded


def estimate_visit_fractions(sample: np.ndarray, pair_order: np.ndarray, radius: float) -> np.ndarray:
    """Return, for each VECTOR_SIZE dimensions in `pair_order`, the fraction of tiles that have not exited before."""
    probes, rows = (
        reorder_pairs(points[:: max(1, len(points) // count)], pair_order)
        for points, count in ((sample[1::2], _VISIT_PROBE_COUNT), (sample[::2], _VISIT_ROW_COUNT))
    )
    probes, rows = (points.reshape(len(points), -1, VECTOR_SIZE).transpose(1, 0, 2) for points in (probes, rows))
    scores = -2 * probes @ rows.transpose(0, 2, 1)
    scores += np.einsum("bij,bij->bi", probes, probes)[:, :, None] + np.einsum("bij,bij->bi", rows, rows)[:, None]
    pass_fractions = (scores.cumsum(axis=0)[:-1] <= np.float64(radius) ** 2).mean(axis=(1, 2))
    return np.append(1, 1 - (1 - pass_fractions) ** _INDEPENDENT_PAIR_COUNT)
