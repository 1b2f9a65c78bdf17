"""Benchmark record linkage on labelled tables, beside TF-IDF cosine similarity and Splink.

    python benchmarks/linkage.py [accuracy] [clean] [splink] [scaling] [--rows 100000 1000000]

The labelled tables are in ../shared/data/linkage. Rows with the same `entity` are one record, and a table with a
`side` column is two tables to link. Times are wall-clock, on every core, after a warm-up.
"""

import argparse
import logging
import multiprocessing
import resource
import time
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from timing import measure_best_time

import nearkin

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
LABELED_TABLES = ["febrl1", "febrl3", "febrl4", "restaurants", "abt_buy"]
CLEAN_TABLES = [
    "titanic.csv",
    "telco_churn.csv",
    "credit_g.csv",
    "ames.csv",
    "concrete.csv",
    "auto_mpg.csv",
    "abalone.csv",
]


def load_labeled_table(name):
    """Return the features, each row's entity, and which rows are queries (None for one table)."""
    table = pd.read_csv(DATA_DIRECTORY / "linkage" / f"{name}.csv.gz", dtype=str)
    entities = table.pop("entity").to_numpy()
    return table, entities, (table.pop("side") == "right").to_numpy() if "side" in table else None


def list_pairs(clusters):
    """Return the set of (lower, higher) row index pairs within each of `clusters`."""
    return {pair for rows in clusters for pair in combinations(sorted(rows), 2)}


def compute_f1(predicted_pairs, entities, is_query):
    expected = list_pairs(pd.Series(entities).groupby(entities).indices.values())
    if is_query is not None:
        expected = {(first, second) for first, second in expected if is_query[first] != is_query[second]}
    return 2 * len(predicted_pairs & expected) / (len(predicted_pairs) + len(expected))


def run_nearkin(table, is_query, threshold=0.5):
    if is_query is None:
        return list_pairs(nearkin.NearkinNeighbors().fit(table).duplicates(threshold))
    model = nearkin.NearkinNeighbors().fit(table[~is_query])
    links = model.link(table[is_query], threshold, one_to_one=True).drop_nulls("row")
    return list_pairs(
        zip(np.flatnonzero(~is_query)[links["row"]], np.flatnonzero(is_query)[links["query"]], strict=True)
    )


def compute_baseline_f1(table, entities, is_query):
    """Return the F1 of a character TF-IDF cosine, at the threshold that maximises it."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True, dtype=np.float32)
    vectors = vectorizer.fit_transform(map(" ".join, table.fillna("").to_numpy()))
    cosines = (vectors @ vectors.T).toarray()
    if is_query is not None:  # Mutual best matches across the two tables.
        cosines *= is_query[:, None] != is_query
        cosines *= cosines >= np.maximum.outer(cosines.max(axis=1), cosines.max(axis=0))
    pairs_by_threshold = (np.argwhere(np.triu(cosines > threshold, 1)) for threshold in np.arange(5, 19) / 20)
    return max(compute_f1(list_pairs(pairs.tolist()), entities, is_query) for pairs in pairs_by_threshold)


def measure_accuracy(options):
    print("F1 of nearkin and of the cosine; pairs found at a threshold of 0.9, and the fraction that is true")
    for name in LABELED_TABLES:
        table, entities, is_query = load_labeled_table(name)
        f1 = compute_f1(run_nearkin(table, is_query), entities, is_query)
        is_true = [entities[first] == entities[second] for first, second in run_nearkin(table, is_query, 0.9)]
        baseline = compute_baseline_f1(table, entities, is_query)
        print(f"  {name:12}{f1:.3f}  {baseline:.3f}  {len(is_true):6,}  {np.mean(is_true):.3f}", flush=True)


def measure_clean(options):
    import similar

    print("Tables without duplicates: rows, and pairs with a probability of 0.5 and of 0.9")
    tables = {name: pd.read_csv(DATA_DIRECTORY / "tables" / name).drop_duplicates() for name in CLEAN_TABLES}
    tables |= {
        name: similar.load_table(name, 2000, keep_all_columns=True).drop_duplicates()
        for name in ("cpu_power", "rice_farms")
    }
    for name in "febrl3", "restaurants", "abt_buy":
        table, entities, is_query = load_labeled_table(name)
        is_kept = np.ones(len(table), bool) if is_query is None else ~is_query
        tables[f"{name}, one row of each"] = table[is_kept][~pd.Series(entities[is_kept]).duplicated().to_numpy()]
    for name, table in tables.items():
        probabilities = nearkin.NearkinNeighbors().fit(table).duplicate_pairs()["probability"]
        print(f"  {name:30}{len(table):6,}{len(probabilities):5}{(probabilities >= 0.9).sum():5}", flush=True)


def run_splink(table, is_query):
    """Use the settings of Splink's own examples for FEBRL 3 and FEBRL 4, without their diagnostic columns."""
    from splink import DuckDBAPI, Linker, SettingsCreator, block_on
    from splink import comparison_library as library

    def enable_term_frequency(comparison):
        return comparison.configure(term_frequency_adjustments=True)

    is_link = is_query is not None
    swapped_names_rule = "l.given_name = r.surname and l.surname = r.given_name"
    blocking_rules = [block_on(name) for name in ("soc_sec_id", "date_of_birth", "postcode")]
    deterministic_rules = [block_on("soc_sec_id"), block_on("given_name", "surname", "date_of_birth")]
    comparisons = [
        *(library.NameComparison(name) for name in ("given_name", "surname")),
        library.DateOfBirthComparison("date_of_birth", input_is_string=True, datetime_format="%Y%m%d"),
        library.DamerauLevenshteinAtThresholds("soc_sec_id", [1, 2] if is_link else [2]),
        enable_term_frequency(library.ExactMatch("street_number")),
        enable_term_frequency(
            library.DamerauLevenshteinAtThresholds("postcode", [1, 2]) if is_link else library.ExactMatch("postcode")
        ),
    ]
    if is_link:
        blocking_rules += [block_on("given_name", "surname"), swapped_names_rule]
        blocking_rules += [block_on(name, "address_1") for name in ("state", "street_number")]
    else:
        blocking_rules += [block_on("given_name"), block_on("surname")]
        deterministic_rules.append(f"{swapped_names_rule} and l.date_of_birth = r.date_of_birth")
    settings = SettingsCreator(
        "link_only" if is_link else "dedupe_only", comparisons, blocking_rules_to_generate_predictions=blocking_rules
    )
    database, table = DuckDBAPI(), table.assign(unique_id=range(len(table)))
    input_tables = [table[~is_query], table[is_query]] if is_link else [table]
    linker = Linker([database.register(input_table) for input_table in input_tables], settings, log_level=logging.ERROR)
    linker.training.estimate_probability_two_random_records_match(deterministic_rules, recall=0.8 if is_link else 0.9)
    linker.training.estimate_u_using_random_sampling(max_pairs=1e6)
    for name in "date_of_birth", "postcode":
        linker.training.estimate_parameters_using_expectation_maximisation(block_on(name), is_link)
    pairs = linker.inference.predict(threshold_match_probability=0.5)
    if is_link:
        return list_pairs(pairs.as_pandas_dataframe()[["unique_id_l", "unique_id_r"]].to_numpy().tolist())
    clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(pairs, 0.5).as_pandas_dataframe()
    return list_pairs(clusters.groupby("cluster_id")["unique_id"].agg(list))


def measure_splink(options):
    print("F1 and seconds of nearkin | Splink, and Splink's time over nearkin's")
    for name in "febrl3", "febrl4":
        table, entities, is_query = load_labeled_table(name)
        scores, seconds = [], []
        for run in run_nearkin, run_splink:
            scores.append(compute_f1(run(table, is_query), entities, is_query))
            seconds.append(measure_best_time(lambda: run(table, is_query), repeats=3, time_budget=15))  # noqa: B023
        results = " | ".join(f"{f1:.4f} {elapsed:5.2f}" for f1, elapsed in zip(scores, seconds, strict=True))
        print(f"  {name:8}{results}  {seconds[1] / seconds[0]:.1f}x", flush=True)


def generate_people(row_count):
    """Return stored rows and queries, `row_count` in all. The first half of the queries copy the first stored rows.

    Cells are drawn from FEBRL 4's columns. In a copy, a fifth of the cells lose a character and a tenth are missing.
    """
    source, rng, size = pl.from_pandas(load_labeled_table("febrl4")[0]), np.random.default_rng(0), row_count * 3 // 4
    people = pl.DataFrame([column.gather(rng.integers(len(source), size=size)) for column in source])
    people = people.with_columns(soc_sec_id=pl.Series(rng.integers(10**8, 10**9, size)).cast(pl.String))

    def corrupt_column(column):
        uniform_samples, deletion_indices = rng.random(len(column)), pl.Series(rng.integers(4, size=len(column)))
        shortened = column.str.slice(0, deletion_indices) + column.str.slice(deletion_indices + 1)
        return shortened.zip_with(pl.Series(uniform_samples < 0.2), column).set(pl.Series(uniform_samples > 0.9), None)

    duplicate_records = pl.DataFrame([corrupt_column(column) for column in people[: row_count // 4]])
    return people[: row_count // 2], pl.concat([duplicate_records, people[row_count // 2 :]])


def time_link(row_count):
    """Link two tables of `row_count` rows in total, and return (seconds, peak GiB, F1)."""
    warnings.simplefilter("ignore")
    for size in 2000, row_count:  # The first iteration loads the kernels.
        stored, queries = generate_people(size)
        start = time.perf_counter()
        links = nearkin.NearkinNeighbors().fit(stored).link(queries, one_to_one=True).drop_nulls("row")
        seconds = time.perf_counter() - start
    correct_count = links.filter(pl.col("query") == pl.col("row"), pl.col("query") < row_count // 4).height
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return seconds, gigabytes, 2 * correct_count / (len(links) + row_count // 4)


def measure_scaling(options):
    print("Linking two tables of people: rows in all, seconds, peak GiB and F1")
    for row_count in options.rows:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # A new process isolates the peak memory.
            print("  {:>9,} {:6.1f} {:5.2f}  {:.4f}".format(row_count, *pool.apply(time_link, [row_count])), flush=True)


if __name__ == "__main__":
    functions = measure_accuracy, measure_clean, measure_splink, measure_scaling
    parts = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    warnings.simplefilter("ignore")
    for part in options.parts or parts:
        parts[part](options)
