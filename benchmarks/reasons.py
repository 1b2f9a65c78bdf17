"""Compare `reasons` with sampled Shapley values, beside replacing one column at a time, and time it.

    python benchmarks/reasons.py TABLE TARGET [--model classic|learned|comparables] [--classes]

The error is the norm of the difference from the sampled values, relative to theirs. "Top 3" is the fraction of their
three largest that a method also ranks in its first three. The table must have no latitude and longitude.
"""

import argparse
import time

import numpy as np
import polars as pl

import nearkin

QUERY_COUNT, TIMED_QUERY_COUNT, PERMUTATION_COUNT = 20, 1000, 400


def create_estimator(kind, is_classifier):
    if kind == "classic":
        return (nearkin.KNeighborsClassifier if is_classifier else nearkin.KNeighborsRegressor)(10, scale="standard")
    estimator_class = nearkin.NearkinClassifier if is_classifier else nearkin.NearkinRegressor
    return estimator_class(comparables=5 if kind == "comparables" else None)


def sample_shapley_values(predict, query, background, rng):
    """Return the mean marginal contribution of each column of the one-row `query`, over random permutations."""
    width = query.width
    ranks = np.argsort(rng.random((PERMUTATION_COUNT, width)), axis=1)
    row_indices = rng.integers(1, len(background) + 1, size=PERMUTATION_COUNT)
    sources = np.where(ranks[:, None] < np.arange(width + 1)[:, None], 0, row_indices[:, None, None]).reshape(-1, width)
    pool = pl.concat([query, background])
    predictions = predict(pl.DataFrame([series[sources[:, index]] for index, series in enumerate(pool)]))
    return np.take_along_axis(np.diff(predictions.reshape(-1, width + 1)), ranks, axis=1).mean(axis=0)


def replace_one_column(predict, query, background):
    """Return the change in the prediction of `query` when each column in turn gets its median or its mode."""
    typical_values = [
        pl.Series(series.name, [series.median() if series.dtype.is_numeric() else series.drop_nulls().mode().min()])
        for series in background
    ]
    return [predict(query)[0] - predict(query.with_columns(value))[0] for value in typical_values]


def format_agreement(estimates, expected):
    top_pairs = zip(*(np.argsort(-np.abs(values))[:, :3] for values in (estimates, expected)), strict=True)
    overlap = np.mean([len(set(first) & set(second)) / 3 for first, second in top_pairs])
    return f"error {np.linalg.norm(estimates - expected) / np.linalg.norm(expected):.2f}, top 3 {overlap:.0%}"


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("target")
    parser.add_argument("--model", choices=["classic", "learned", "comparables"], default="learned")
    parser.add_argument("--classes", action="store_true", help="fit a classifier")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    table = nearkin.read_table(arguments.table).sample(fraction=1, shuffle=True, seed=0)
    split = min(TIMED_QUERY_COUNT, len(table) // 4)
    model = create_estimator(arguments.model, arguments.classes)
    model.fit(table[split:].drop(arguments.target), table[split:][arguments.target])
    names = list(model.summary()["columns"])
    queries, background = table[:split].select(names), table[split:].select(names)
    model.predict(queries[:5])
    setup_seconds = measure_cpu_seconds(model.reasons, queries[:1])
    ratio = measure_cpu_seconds(model.reasons, queries) / measure_cpu_seconds(model.predict, queries)
    results = []
    for query in queries[:QUERY_COUNT].iter_slices(1):
        reasons = model.reasons(query, None)

        def predict(rows, reasons=reasons):
            if not arguments.classes:
                return model.predict(rows)
            return model.predict_proba(rows)[:, model.classes_.tolist().index(reasons["class"][0])]

        contributions = dict(reasons.select("column", "contribution").rows())
        expected = sample_shapley_values(predict, query, background, rng)
        results.append(
            [expected, [contributions[name] for name in names], replace_one_column(predict, query, background)]
        )
    expected, estimates, baseline = np.swapaxes(results, 0, 1)
    print(f"reasons: {format_agreement(estimates, expected)}; one column: {format_agreement(baseline, expected)}")
    print(
        f"{len(names)} columns; {ratio:.0f} times the time of predict, after {setup_seconds:.1f} s for the first call"
    )


if __name__ == "__main__":
    main()
