"""Time the classic estimators and their optional features, beside scikit-learn. Usage: estimators.py [PART ...]"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import protocol
from sklearn import neighbors
from sklearn.model_selection import GridSearchCV
from timing import format_duration, measure_best_time

from nearkin import KNeighborsClassifier, KNeighborsRegressor


def print_speedup(label, nearkin_seconds, peer_seconds, peer_name="scikit-learn"):
    print(
        f"{label:58} {format_duration(nearkin_seconds):>9}  {peer_seconds / nearkin_seconds:7.1f}x {peer_name}",
        flush=True,
    )


def make_regression_data(row_count, column_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    return X, np.sin(X[:, 0]) + X[:, 1] + rng.normal(0, 0.3, row_count)


def measure_tuning():
    """Time selecting k from 1..30 on 20,000 rows: exact leave-one-out beside a 5-fold grid search on all cores."""
    for column_count in (3, 8, 20):
        X, y = make_regression_data(20_000, column_count)
        nearkin_seconds = measure_best_time(partial(KNeighborsRegressor(range(1, 31)).fit, X, y), time_budget=5)
        grid = GridSearchCV(neighbors.KNeighborsRegressor(), {"n_neighbors": range(1, 31)}, n_jobs=-1)
        print_speedup(
            f"tuning k, {column_count} columns", nearkin_seconds, measure_best_time(partial(grid.fit, X, y), repeats=1)
        )


def measure_predicting():
    """Time `predict` beside the faster of scikit-learn on one core and on all cores."""
    for row_count, column_count in ((1000, 4), (100_000, 4), (50_000, 12), (20_000, 64)):
        (X, y), (queries, _) = (
            make_regression_data(row_count, column_count),
            make_regression_data(5000, column_count, 1),
        )
        for estimator_type, target in (("Regressor", y), ("Classifier", y > 0)):
            for convert in (np.asarray, partial(pd.DataFrame, columns=[f"c{index}" for index in range(column_count)])):
                nearkin_model = {"Regressor": KNeighborsRegressor, "Classifier": KNeighborsClassifier}[estimator_type]()
                peers = [getattr(neighbors, f"KNeighbors{estimator_type}")(n_jobs=n_jobs) for n_jobs in (1, -1)]
                for model in (nearkin_model, *peers):
                    model.fit(convert(X), target)
                for batch_size in (5000, 1):
                    batch = convert(queries[:batch_size])
                    nearkin_seconds, *peer_seconds = (
                        measure_best_time(partial(model.predict, batch), repeats=30, time_budget=0.15)
                        for model in (nearkin_model, *peers)
                    )
                    name = "array" if convert is np.asarray else "frame"
                    print_speedup(
                        f"{estimator_type.lower()}, {row_count:,} x {column_count}, {name} of {batch_size:,}",
                        nearkin_seconds,
                        min(peer_seconds),
                    )


def measure_extras():
    """Time intervals, flags, and the `time` and `group` constraints, as multiples of a plain prediction's time."""
    problem = protocol.load_problem("king_county", protocol.SHARED_TABLES_DIRECTORY, max_rows=None)
    table = pd.read_csv(protocol.SHARED_TABLES_DIRECTORY / "king_county.csv.gz").sample(frac=1, random_state=0)
    train, test = table[: len(problem.train)], table[len(problem.train) :]
    for name, make_estimator in get_estimator_factories().items():
        unconstrained_model = make_estimator(drop=["id", "price"]).fit(train, train["price"])
        constrained_model = make_estimator(drop=["price"], time="date", group="id").fit(train, train["price"])

        def predict_with_extras(model=unconstrained_model):
            return model.predict(test), model.predict_interval(test), model.flags(test)

        predict_with_extras(), constrained_model.predict(test)
        predict_seconds = measure_best_time(partial(unconstrained_model.predict, test), repeats=15)
        extras_ratio, constrained_ratio = (
            measure_best_time(function, repeats=15) / predict_seconds
            for function in (predict_with_extras, partial(constrained_model.predict, test))
        )
        print(
            f"{name}: predict {format_duration(predict_seconds)}; "
            f"with intervals and flags {extras_ratio:.2f}x; time and group {constrained_ratio:.2f}x"
        )


def get_estimator_factories():
    from nearkin import NearkinRegressor

    return {"classic": partial(KNeighborsRegressor, 10, scale="standard"), "learned": NearkinRegressor}


def measure_updating():
    """Time adding 100 rows to a million, or removing 100, and then predicting, beside refitting and predicting."""
    for column_count in (3, 8):
        (X, y), (new_X, new_y) = (
            make_regression_data(1_000_000, column_count),
            make_regression_data(100, column_count, 1),
        )
        all_X, all_y = np.r_[X, new_X], np.r_[y, new_y]
        refit_seconds = measure_best_time(
            lambda X=all_X, y=all_y, new_X=new_X: KNeighborsRegressor().fit(X, y).predict(new_X), time_budget=3
        )
        times = []
        for _ in range(3):  # Refit, so that each timed update is its model's first.
            model = KNeighborsRegressor().fit(X, y)
            times.append(measure_best_time(lambda model=model, X=new_X, y=new_y: model.add(X, y).predict(X), repeats=1))
        print_speedup(f"adding, {column_count} columns", min(times), refit_seconds, "a refit")
        print_speedup(
            "removing",
            measure_best_time(lambda model=model, X=new_X: model.remove(range(100)).predict(X), repeats=1),
            refit_seconds,
            "a refit",
        )


def measure_condensing():
    """Condense pendigits for 1-NN, and print the accuracy and the time beside imbalanced-learn's."""
    from imblearn.under_sampling import CondensedNearestNeighbour

    table = pd.read_csv(protocol.SHARED_TABLES_DIRECTORY / "pendigits.csv").to_numpy()
    (X, X_test), (y, y_test) = np.split(table[:, :-1], [7494]), np.split(table[:, -1], [7494])
    model = KNeighborsClassifier(1).fit(X, y)
    condensed_model = model.condense()
    before, after = (classifier.score(X_test, y_test) for classifier in (model, condensed_model))
    print(f"kept {condensed_model.summary()['rows'] / len(X):.1%}; accuracy {before:.2%} to {after:.2%}")
    # Its one-row queries are slower on all cores.
    peer = CondensedNearestNeighbour(sampling_strategy="all", random_state=0)
    peer_seconds = measure_best_time(partial(peer.fit_resample, X, y), repeats=1)
    print_speedup(
        "condensing",
        measure_best_time(lambda: KNeighborsClassifier(1).fit(X, y).condense()),
        peer_seconds,
        "imbalanced-learn",
    )


PARTS = {
    function.__name__.removeprefix("measure_"): function
    for function in (measure_tuning, measure_predicting, measure_extras, measure_updating, measure_condensing)
}

if __name__ == "__main__":
    for algorithm in "kd_tree", "brute":  # This loads the kernels.
        for estimator_class in KNeighborsRegressor, KNeighborsClassifier:
            sample = make_regression_data(5000, 3)[0]
            estimator_class("auto", algorithm=algorithm).fit(sample, sample[:, 0] > 0).predict(sample)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
