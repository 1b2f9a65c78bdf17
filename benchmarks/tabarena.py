"""Compare the learned model with TabArena's published errors, on the first split of 14 of its tables.

    python benchmarks/tabarena.py

The error is the RMSE, 1 - ROC AUC for two classes, or the log loss for more. Each is shown over that of bagged default
CatBoost. The tables, splits and published errors are read from ../shared/data/tabarena beside the clone.
"""

import warnings

import numpy as np
import pandas as pd
import protocol
from accuracy import fit_learned_model, print_ratio_table
from sklearn.metrics import log_loss, roc_auc_score

from nearkin import NearkinWarning

DATA_DIRECTORY = protocol.SHARED_TABLES_DIRECTORY.with_name("tabarena")
PEERS = ("realmlp_tuned", "tabicl_v2", "tabpfn_3")


def load_problem(entry):
    table = pd.read_csv(DATA_DIRECTORY / f"{entry['name']}.csv.gz", keep_default_na=False, na_values=[""])
    is_regression, targets = entry["task"] == "regression", table.pop(entry["target"])
    targets = targets.to_numpy(float) if is_regression else pd.factorize(targets, sort=True)[0]
    for name in entry["categorical"]:
        table[name] = table[name].fillna("nan").astype(str).astype("category")
    is_test = pd.read_csv(DATA_DIRECTORY / f"{entry['name']}.folds.csv.gz")["repeat0"].to_numpy() == 0
    return protocol.Problem(
        entry["name"], is_regression, table[~is_test], targets[~is_test], table[is_test], targets[is_test]
    )


def compute_ratios(entry):
    problem = load_problem(entry)
    predictions, published_errors = problem.predict(fit_learned_model(problem)), entry["published_error"]
    if problem.is_regression:
        error = problem.compute_error(predictions)
    elif entry["metric"] == "roc_auc":
        error = 1 - roc_auc_score(problem.test_targets, predictions[:, 1])
    else:
        error = log_loss(problem.test_targets, predictions)
    return problem.name[:19], np.array([error, *(published_errors[peer] for peer in PEERS)]) / published_errors[
        "catboost"
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", NearkinWarning)
    print_ratio_table(
        "Error over bagged CatBoost's",
        ["nearkin", *PEERS],
        map(compute_ratios, protocol.load_manifest(DATA_DIRECTORY).values()),
    )
