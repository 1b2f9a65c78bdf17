"""A slow reference implementation of textbook kNN, one query at a time. It imports nothing from nearkin."""

import math
from collections import defaultdict

import numpy as np


def compute_vote_fractions(distances, k, ties="share"):
    """Return each row's fraction of a vote, in [0, 1]. Rows tied at the k-th distance are resolved by `ties`."""
    order = np.argsort(distances, kind="stable")
    votes = np.zeros(len(distances))
    if ties == "first":
        votes[order[:k]] = 1
        return votes
    kth_distance = distances[order[min(k, len(order)) - 1]]
    is_tied = np.isclose(distances, kth_distance, rtol=1e-9, atol=0)
    votes[(distances < kth_distance) & ~is_tied] = 1
    votes[is_tied] = min(1, (k - votes.sum()) / is_tied.sum())
    return votes


def compute_weights(distances, k, weighting="uniform", ties="share", row_weights=1.0):
    """Return each row's weight under `weighting`, normalised to sum to 1."""
    votes = compute_vote_fractions(distances, k, ties)
    kth_distance = distances[votes > 0].max()
    farther_distances = distances[distances > kth_distance * (1 + 1e-9)]
    ratio = np.minimum(distances / ((farther_distances.min() if len(farther_distances) else 2 * kth_distance) or 1), 1)
    if weighting == "distance":
        votes *= distances == 0 if distances.min() == 0 else 1 / distances
    elif weighting != "uniform":
        votes *= {"triangular": 1 - ratio, "epanechnikov": 1 - ratio**2, "gaussian": np.exp(-(ratio**2) / 2)}[weighting]
    votes *= row_weights
    return votes / votes.sum()


def predict_class(distances, labels, k, rule, ties="share"):
    """Return the class with the most uniform votes, breaking ties by `rule`, then class frequency, then sort order."""

    def find_top_labels(scores, candidates):
        return [
            label
            for label in candidates
            if scores[label] >= max(scores[candidate] for candidate in candidates) * (1 - 1e-9)
        ]

    def sum_votes(votes):
        return {label: votes[labels == label].sum() for label in set(labels)}

    votes = compute_vote_fractions(distances, k, ties)
    tied_labels = find_top_labels(sum_votes(votes), sorted(set(labels)))
    if rule == "next":
        for larger_k in range(k + 1, len(labels) + 1):
            tied_labels = find_top_labels(sum_votes(compute_vote_fractions(distances, larger_k, ties)), tied_labels)
    else:
        scores = defaultdict(float)
        for distance, label, vote in zip(distances, labels, votes, strict=True):
            if vote and label in tied_labels:
                inverse_distance = 1 / max(distance, 1e-100)
                scores[label] = (
                    max(scores[label], inverse_distance)
                    if rule == "nearest"
                    else scores[label] + vote * inverse_distance
                )
        tied_labels = find_top_labels(scores, tied_labels)
    return find_top_labels(sum_votes(np.ones(len(labels))), tied_labels)[0]


def compute_great_circle_distance(first, second):
    """Return the distance in km between two (latitude, longitude) pairs in degrees."""
    (a, b), (c, d) = np.radians(first), np.radians(second)
    half_chord = math.sqrt(math.sin((c - a) / 2) ** 2 + math.cos(a) * math.cos(c) * math.sin((d - b) / 2) ** 2)
    return 2 * 6371.0088 * math.asin(min(1, half_chord))


def compute_numeric_difference(first, second, column):
    """Return the absolute difference of two values of `column`, or its root mean square if either is missing."""
    mean, variance = np.nanmean(column), np.nanvar(column)
    if math.isnan(first) and math.isnan(second):
        return math.sqrt(2 * variance)
    if math.isnan(first) or math.isnan(second):
        return math.sqrt((np.nanmax([first, second]) - mean) ** 2 + variance)
    return abs(first - second)


def compute_scale(column, scale):
    """Return the divisor that the scaling method `scale` applies to `column`."""
    minimum, lower_quartile, upper_quartile, maximum = np.nanpercentile(column, [0, 25, 75, 100])
    return {
        "none": 1,
        "standard": np.nanstd(column),
        "range": maximum - minimum,
        "robust": upper_quartile - lower_quartile,
    }[scale]
