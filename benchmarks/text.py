"""Compare the learned model with skrub's `tabular_pipeline`, and with itself treating text as categories.

    python benchmarks/text.py [--only NAME ...] [--refit-skrub]

skrub's errors are those that tables.json records, unless --refit-skrub is given, which needs skrub and times it too.
protocol.py defines the split and the error.
"""

import argparse
import time

import protocol
from timing import compute_geometric_mean

from nearkin import NearkinClassifier, NearkinRegressor


def make_learned_model(problem, **settings):
    return (NearkinRegressor if problem.is_regression else NearkinClassifier)(**settings)


def make_skrub_pipeline(problem):
    from skrub import tabular_pipeline

    return tabular_pipeline("regressor" if problem.is_regression else "classifier")


def fit_and_score(problem, estimator):
    """Fit `estimator`, and return (test error, fit seconds)."""
    start = time.perf_counter()
    model = estimator.fit(problem.train, problem.train_targets)
    seconds = time.perf_counter() - start
    return problem.compute_error(problem.predict(model), getattr(model, "classes_", None)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--refit-skrub", action="store_true")
    options = parser.parse_args()
    entries = {name: entry for name, entry in protocol.load_manifest().items() if entry["kind"] == "text"}
    ratios = []
    print("| table | rows | text columns | error over skrub's | without the words | fit | skrub's fit |")
    print("|" + " --- |" * 7)
    for name in options.only or entries:
        problem = protocol.load_problem(name)
        model = make_learned_model(problem)
        error, seconds = fit_and_score(problem, model)
        text_columns = model.summary()["holds_text"]
        categorical_error, _ = fit_and_score(problem, make_learned_model(problem, categorical=text_columns))
        skrub_error, peer_time = entries[name]["reference_error"]["skrub"], ""
        if options.refit_skrub:
            skrub_error, peer_seconds = fit_and_score(problem, make_skrub_pipeline(problem))
            peer_time = f"{peer_seconds:.1f} s"
        ratios.append(error / skrub_error)
        results_text = f"{ratios[-1]:.3f} | {categorical_error / skrub_error:.3f} | {seconds:.1f} s | {peer_time}"
        print(f"| {name} | {len(problem.train):,} | {', '.join(text_columns)} | {results_text} |", flush=True)
    print(f"\nGeometric mean: {compute_geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
