import pickle
from itertools import combinations, permutations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data import get_shared_path
from rapidfuzz.distance import OSA
from scipy.sparse import csr_array

from nearkin import Filter, NearkinError, NearkinNeighbors, NearkinWarning
from nearkin._search import sparse
from nearkin._unsupervised.linkage import assignment, candidates, model, pairs
from nearkin._unsupervised.linkage.text import PackedTexts

ROW_COUNT = 200
DUPLICATED_ROWS = list(range(0, 80, 10))
EXPECTED_SETS = [[row, ROW_COUNT + index] for index, row in enumerate(DUPLICATED_ROWS)]


def make_people(row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)

    def make_words(distinct_count):
        words = ["".join(rng.choice(list("abdeiklmnorstu"), 7)).title() for _ in range(distinct_count)]
        return pd.Series(rng.choice(words, row_count))

    return pd.DataFrame(
        {
            "given_name": make_words(40),
            "surname": make_words(5 * row_count),
            "address": pd.Series(rng.integers(1, 200, row_count)).astype(str) + " " + make_words(100) + " Street",
            "city": rng.choice(["Leeds", "York", "Hull", "Bath"], row_count),
            "age": rng.integers(18, 90, row_count).astype(float),
            "phone": rng.integers(2 * 10**9, 10**10, row_count).astype(str),
        }
    )


def append_duplicates(table, **changes):
    return pd.concat([table, table.iloc[DUPLICATED_ROWS].assign(**changes)], ignore_index=True)


def add_audit_columns(table):
    rng = np.random.default_rng(1)
    return table.assign(
        id=range(len(table)),
        created=pd.date_range("2024-01-01", periods=len(table), freq="37h"),
        token=[f"{value:016x}" for value in rng.integers(2**62, size=len(table))],
    )


def find_duplicate_sets(table, **options):
    return NearkinNeighbors(**options).fit(table).duplicates()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"surname": lambda rows: rows["surname"].str[1:].str.upper(), "age": np.nan},
        {"given_name": lambda rows: rows["address"], "address": make_people()["given_name"]},
        {"surname": lambda rows: rows["given_name"] + " " + rows["surname"], "given_name": None},
        {"address": None, "city": None, "age": np.nan},
        {"phone": lambda rows: "(" + rows["phone"].str[:3] + ") " + rows["phone"].str[3:]},
    ],
    ids=["equal", "typo", "swapped", "merged", "partial", "malformed"],
)
def test_duplicate_records_are_found(changes):
    assert find_duplicate_sets(append_duplicates(make_people(), **changes)) == EXPECTED_SETS


def test_columns_that_never_agree_do_not_hide_duplicates():
    table = append_duplicates(make_people().assign(source="crm"), source="web")
    assert find_duplicate_sets(add_audit_columns(table)) == EXPECTED_SETS


def test_email_column_identifies_duplicates():
    people = make_people()
    emails = (people["surname"] + people["phone"].str[:3] + "@example.org").to_frame("email")
    assert find_duplicate_sets(append_duplicates(emails.assign(city=people["city"]), city=None)) == EXPECTED_SETS


def test_set_may_be_larger_than_the_candidate_list():
    table = add_audit_columns(make_people().iloc[[*range(ROW_COUNT), *[0] * 45]])
    assert find_duplicate_sets(table) == [[0, *range(ROW_COUNT, ROW_COUNT + 45)]]


def test_duplicates_may_have_small_errors_in_every_number(monkeypatch):
    monkeypatch.setattr(candidates, "BLOCK_SIZE", 150)
    rng = np.random.default_rng(0)
    table = rng.normal(size=(400, 7))
    duplicates = table[:5] + rng.normal(0, 0.01, (5, 7))
    assert find_duplicate_sets(np.vstack([table, duplicates])) == [[row, 400 + row] for row in range(5)]


@pytest.mark.parametrize("seed", range(2))
def test_tables_without_duplicates_give_no_sets(seed):
    rng = np.random.default_rng(seed)
    assert find_duplicate_sets(add_audit_columns(make_people(seed=seed))) == []
    assert find_duplicate_sets(rng.normal(size=(300, 2)) @ rng.normal(size=(2, 8)) + rng.normal(0, 0.1, (300, 8))) == []
    assert find_duplicate_sets(rng.choice(["red", "green", "blue"], (500, 4))) == []


def test_repeated_measurements_under_equal_settings_are_not_duplicates():
    rng = np.random.default_rng(0)
    settings, days = np.repeat(rng.uniform(0, 500, (100, 7)).round(1), 4, axis=0), np.tile([3, 7, 28, 90], 100)
    table = np.column_stack([settings, days, rng.normal(np.log(days)).round(2)])
    assert find_duplicate_sets(np.vstack([table, table[:1]])) == [[0, 400]]


def test_rows_with_only_common_values_are_not_duplicates():
    assert (
        find_duplicate_sets(append_duplicates(make_people(), surname=None, address=None, age=np.nan, phone=None)) == []
    )


def test_duplicate_pairs_match_the_sets_and_name_the_columns():
    table = append_duplicates(make_people(), surname=lambda rows: rows["surname"] + "e", city="Oslo", age=np.nan)
    estimator = pickle.loads(pickle.dumps(NearkinNeighbors().fit(table.iloc[[*range(len(table)), 0]])))
    actual = estimator.duplicate_pairs()
    expected = sorted(pair for rows in estimator.duplicates() for pair in combinations(rows, 2))
    assert actual.select("row", "other_row").rows() == expected
    assert actual.row(0)[3:] == ("given_name, address, phone", "surname", "city", "age")
    threshold = actual["probability"].median()
    assert estimator.duplicate_pairs(threshold).equals(actual.filter(pl.col("probability") >= threshold))


def test_probabilities_are_invariant_to_row_order():
    table = append_duplicates(make_people(), address=None)
    order = np.random.default_rng(0).permutation(len(table))
    original, shuffled = (NearkinNeighbors().fit(rows).duplicate_pairs() for rows in (table, table.iloc[order]))
    np.testing.assert_allclose(shuffled["probability"].sort(), original["probability"].sort())


def test_many_equal_rows_are_one_set_and_too_many_pairs_are_rejected(monkeypatch):
    monkeypatch.setattr(pairs, "MAX_PAIRS", 10**6)
    estimator = NearkinNeighbors().fit(make_people().iloc[[*range(ROW_COUNT), *[9] * 3000]])
    assert estimator.duplicates() == [[9, *range(ROW_COUNT, ROW_COUNT + 3000)]]
    with pytest.raises(NearkinError, match="repeated 3,001 times"):
        estimator.duplicate_pairs()


def test_options_and_filters_limit_duplicates():
    table = append_duplicates(make_people(), age=lambda rows: rows["age"] + np.arange(len(rows)))
    estimator = NearkinNeighbors().fit(table)
    assert estimator.duplicates(among=Filter(same=["age"])) == EXPECTED_SETS[:1]
    assert estimator.duplicates(among=Filter(within={"age": 2}, exclude=[10])) == EXPECTED_SETS[:3:2]
    assert estimator.duplicates(among=Filter(only=[])) == []
    assert find_duplicate_sets(table, drop=["phone", "surname"], feature_weights={"address": 0, "given_name": 0}) == []


def test_malformed_cell_fails_only_the_methods_that_need_its_value():
    table = append_duplicates(make_people(), phone="n0t known")
    estimator = NearkinNeighbors().fit(table)
    assert estimator.duplicates() == EXPECTED_SETS
    with pytest.raises(NearkinError, match="'phone': 'n0t known' is not a number"):
        estimator.kneighbors()


def test_fit_copies_its_input():
    table = np.random.default_rng(0).normal(size=(50, 4))
    estimator = NearkinNeighbors().fit(table)
    table[1] = table[0]
    assert estimator.duplicates() == []


@pytest.mark.parametrize("overlap", [0, 20, ROW_COUNT])
def test_link_finds_the_overlap_and_nothing_else(overlap):
    stored = make_people().assign(id=range(ROW_COUNT))
    duplicates = stored[:overlap][::-1].assign(surname=lambda rows: rows["surname"].str[:-1], phone=None)
    queries = pd.concat([duplicates, make_people(seed=1)[overlap:]]).assign(id=range(ROW_COUNT))
    links = NearkinNeighbors().fit(stored).link(queries[queries.columns[::-1]])
    assert links["query"].to_list() == list(range(ROW_COUNT))
    assert links["row"].to_list() == [*duplicates.index, *[None] * (ROW_COUNT - overlap)]
    assert ((links["probability"] >= 0.5) == links["row"].is_not_null()).all()


@pytest.mark.parametrize("row_count", [4, ROW_COUNT])
def test_link_on_one_text_column(row_count):
    people = make_people(row_count)
    emails = (people["surname"] + people["phone"] + "@example.org").to_frame("email")
    links = NearkinNeighbors().fit(emails).link(emails[::-1])
    assert links["row"].to_list() == list(range(row_count))[::-1]


def test_one_to_one_uses_each_stored_row_once():
    people = make_people()
    estimator = NearkinNeighbors().fit(people.iloc[[*range(ROW_COUNT), 5]])
    queries = pd.concat([people.iloc[[3]].assign(address="Elsewhere"), people.iloc[[3, 5, 5, 5]]])
    assert estimator.link(queries)["row"].to_list() == [3, 3, 5, 5, 5]
    assert estimator.link(queries, one_to_one=True)["row"].to_list() == [None, 3, 5, ROW_COUNT, None]
    assert estimator.link(queries, among=Filter(exclude=[5], same=["age"]))["row"].to_list() == [3, 3, *[ROW_COUNT] * 3]
    assert estimator.link(queries[:0]).is_empty()


def test_link_uses_columns_that_only_one_table_has():
    people = make_people()
    queries = pd.DataFrame({"contact": people["surname"] + ", " + people["given_name"] + ", " + people["phone"]})
    with pytest.warns(NearkinWarning, match="'contact'"):
        links = NearkinNeighbors().fit(people).link(queries)
    assert links["row"].to_list() == list(range(ROW_COUNT))


def test_sample_and_short_posting_lists_give_the_same_sets(monkeypatch):
    monkeypatch.setattr(model, "MAX_TRAINING_QUERIES", 100)
    monkeypatch.setattr(sparse, "_TOTAL_POSTINGS", 0)
    monkeypatch.setattr(sparse, "_MIN_POSTINGS", 64)
    assert find_duplicate_sets(append_duplicates(make_people(), city=None)) == EXPECTED_SETS


@pytest.mark.parametrize("threshold", [-0.1, 50, np.nan, "high", True])
def test_invalid_threshold_is_rejected(threshold):
    with pytest.raises(NearkinError, match="must be a probability") as caught:
        NearkinNeighbors().fit(make_people(10)).duplicates(threshold)
    assert caught.value.parameter == "threshold"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_f1"), [("febrl1", 0.99), ("restaurants", 0.976), ("abt_buy", 0.9)])
def test_labelled_benchmarks_reach_the_minimum_f1(name, min_f1):
    table = pd.read_csv(get_shared_path(f"linkage/{name}.csv.gz"), dtype=str)
    entities = table.pop("entity").to_numpy()
    if "side" in table:
        is_left = (table.pop("side") == "left").to_numpy()
        actual = NearkinNeighbors().fit(table[is_left]).link(table[~is_left], one_to_one=True).drop_nulls("row")
        is_match = entities[is_left][:, None] == entities[~is_left]
        is_correct = is_match[actual["row"], actual["query"]]
    else:
        actual = NearkinNeighbors().fit(table).duplicate_pairs()
        is_match = np.triu(entities[:, None] == entities, 1)
        is_correct = is_match[actual["row"], actual["other_row"]]
    assert 2 * is_correct.sum() / (len(actual) + is_match.sum()) >= min_f1
    assert is_correct[actual["probability"] >= 0.9].mean() >= 0.9


def test_single_edits_agree_with_rapidfuzz():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abé"), rng.integers(1, 6))) for _ in range(100)]
    first, second = np.divmod(np.arange(100**2), 100)
    expected = [OSA.distance(words[left], words[right]) <= 1 for left, right in zip(first, second, strict=True)]
    assert PackedTexts.from_series(pl.Series(words)).is_within_one_edit(first, second).tolist() == expected


def test_sparse_search_agrees_with_dense_cosines():
    rng = np.random.default_rng(0)
    pattern, weights, rows = rng.random((60, 200)) < 0.2, rng.uniform(1, 3, 200), np.arange(60)
    vectors = pattern * weights / np.linalg.norm(pattern * weights, axis=1, keepdims=True)
    expected = vectors @ vectors.T
    term_sets = sparse.TermSets.from_matrix(csr_array(pattern), weights)
    np.testing.assert_allclose(term_sets.compute_cosines(*np.divmod(np.arange(3600), 60)), expected.ravel(), 1e-5)
    np.fill_diagonal(expected, -1)
    np.testing.assert_array_equal(term_sets.find_neighbors(rows, rows, 4, 1), np.argsort(-expected)[:, :4])


@pytest.mark.parametrize("seed", range(5))
def test_matching_has_the_maximum_weight(seed, monkeypatch):
    monkeypatch.setattr(assignment, "_BATCH_SIZE", 2)
    rng = np.random.default_rng(seed)
    matrix = rng.uniform(1, 9, (6, 6)) * (rng.random((6, 6)) < 0.3)
    first, second = np.nonzero(matrix)
    edges = assignment.find_maximum_matching(first, second, matrix[first, second])
    assert len(set(first[edges])) == len(set(second[edges])) == len(edges)
    expected = max(matrix[range(6), columns].sum() for columns in permutations(range(6)))
    assert matrix[first, second][edges].sum() == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [{"metric": "cosine"}, {"scale": "log"}, {"drop": "town"}, {"location": ["age"]}, {"feature_weights": {"age": -1}}],
)
def test_invalid_settings_are_rejected_at_fit(options):
    with pytest.raises(NearkinError):
        NearkinNeighbors(**options).fit(make_people(10))
