import subprocess
import sys
import uuid
import zipfile
from collections import Counter
from copy import deepcopy
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from command import run_cli

import nearkin
from nearkin import KNeighborsClassifier, NearkinError, NearkinRegressor
from nearkin._schema.inference import infer_schema
from nearkin._schema.text_features.tokenization import count_terms, split_normalized_words
from nearkin._schema.text_features.vocabulary import Vocabulary

WORD_VALUES = {"oak": 40, "walnut": 60, "pine": 10, "antique": 50, "broken": -30, "leather": 25}
ITEM_NAMES = ("table", "chair", "desk", "shelf", "bench", "cabinet", "stool", "wardrobe")


def make_random_words(rng, word_count):
    return " ".join("".join(rng.choice(list("abcdefghiklmnoprstuv"), 6)) for _ in range(word_count))


def make_listings(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    title_words = [rng.choice(list(WORD_VALUES), 2, replace=False) for _ in range(row_count)]
    titles = [
        f"{' '.join(words)} {rng.choice(ITEM_NAMES)} {make_random_words(rng, 1)}".capitalize() for words in title_words
    ]
    size = rng.uniform(0, 20, row_count).round(1)
    price = (
        np.array([100 + sum(map(WORD_VALUES.get, words)) for words in title_words]) + size + rng.normal(0, 3, row_count)
    )
    return pl.DataFrame({"title": titles, "size": size}), price


def compute_rmse(predicted, expected):
    return np.sqrt(np.mean((predicted - expected) ** 2))


@pytest.fixture(scope="module")
def model():
    return NearkinRegressor(n_jobs=1).fit(*make_listings())


def test_count_terms_matches_a_slicing_reference():
    texts = ["The cat, the CAT's cot", "", "a", "東京の家 to let", "?!", "Crème brûlée"]
    counts = count_terms(texts)
    for row, text in enumerate(texts):
        words = split_normalized_words(text)
        spaced = f" {' '.join(words)} "
        ngrams = [spaced[index : index + size] for size in (3, 4) for index in range(len(spaced) - size + 1)]
        terms = Counter([*ngrams, *zip(words), *pairwise(words)])
        assert sorted(counts[[row]].data) == sorted(terms.values())
    assert split_normalized_words("Crème BRÛLÉE, 東京 हिन्दी") == ["creme", "brulee", "東", "京", "हिन्दी"]


def test_term_hashes_are_stable():
    assert count_terms(["ab c"]).indices.tolist() == [
        222607232,
        247216892,
        836616000,
        1059223233,
        1109522188,
        1492957808,
        1643906956,
        1643906957,
        1740285626,
        1861603112,
    ]


@pytest.mark.parametrize("use_svd", [True, False])
def test_embedding_is_independent_of_batch_and_fit_order(use_svd):
    titles = make_listings()[0]["title"].to_list()
    vocabulary = Vocabulary.fit(titles, 32, use_svd=use_svd)
    assert np.array_equal(vocabulary.embed_texts(titles)[7], vocabulary.embed_texts([titles[7]])[0])
    assert np.array_equal(
        vocabulary.embed_texts(titles), Vocabulary.fit(titles[::-1], 32, use_svd=use_svd).embed_texts(titles)
    )


def test_text_column_is_detected_and_tolerates_typos(model):
    X, price = make_listings(seed=1)
    assert model.summary()["columns"] == {"title": "text", "size": "number"}
    assert model.summary()["holds_text"] == ["title"]
    assert compute_rmse(model.predict(X), price) < 0.2 * price.std()
    assert model.summary()["error"]["rmse"] == pytest.approx(compute_rmse(model.predict(X), price), rel=0.35)
    mistyped = X.with_columns(pl.col("title").str.replace_many(["alnut", "ntique"], ["alnutt", "ntiqe"]))
    assert compute_rmse(model.predict(mistyped), price) < 0.4 * price.std()
    assert model.feature_importances_[0] > 0.8
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_explanation_shows_one_text_column_with_shared_words(model):
    query = {"title": "antique walnut desk", "size": 10}
    explanation = model.explain(query)
    (query_explanation,) = explanation.to_dict()["queries"]
    nearest = query_explanation["neighbours"][0]
    assert "axis" not in repr(explanation) + str(query_explanation) + str(explanation.to_frame().columns)
    assert "shared words" in repr(explanation)
    assert f"({nearest['contrasts']['title']}): {nearest['values']['title']}" in repr(explanation)
    shared_words = set(nearest["values"]["title"].lower().split()) & set(query["title"].split())
    assert set(nearest["contrasts"]["title"].lower().removeprefix("shares ").split(", ")) == shared_words
    assert nearest["target"] + sum(nearest["adjustments"].values()) == pytest.approx(nearest["adjusted"])
    assert sum(
        neighbor["weight"] * neighbor["adjusted"] for neighbor in query_explanation["neighbours"]
    ) == pytest.approx(query_explanation["prediction"])
    assert not any("category" in flag for flag in query_explanation["flags"])
    assert np.isfinite(model.predict({"title": [None, "", "!!!", "ΩΩΩ", "oak " * 25_000], "size": 10})).all()


@pytest.mark.slow
def test_noise_text_and_identifiers_are_excluded():
    rng, (X, price) = np.random.default_rng(0), make_listings(150)
    X, price = X.select("size"), X["size"].to_numpy() + rng.normal(size=len(X))
    noise = {
        "note": [make_random_words(rng, 5) for _ in price],
        "key": [str(uuid.UUID(bytes=rng.bytes(16))) for _ in price],
        "order": [f"Order {index}" for index in np.argsort(np.argsort(price))],
    }
    noisy = X.hstack(pl.DataFrame(noise))
    with pytest.warns(UserWarning, match=r"'key' \(an identifier.*'order' \(an identifier.*'note' \(text whose"):
        estimator = NearkinRegressor(n_jobs=1).fit(noisy, price)
    assert np.array_equal(estimator.predict(noisy), NearkinRegressor(n_jobs=1).fit(X, price).predict(X))


def test_stored_row_predictions_do_not_leak_through_text():
    rng = np.random.default_rng(0)
    stems = [make_random_words(rng, 4) for _ in range(100)]
    X, noise = {"note": [f"{stem} {end}" for stem in stems for end in ("one", "two")]}, rng.normal(size=200)
    estimator = NearkinRegressor(text="note", n_jobs=1).fit(X, noise)
    assert compute_rmse(estimator.predict(None), noise) > 0.97 * noise.std()
    assert estimator.summary()["error"]["rmse"] > 0.97 * noise.std()


@pytest.mark.slow
def test_repeated_phrases_use_both_level_and_word_effects():
    rng, (X, price) = np.random.default_rng(0), make_listings(120)
    price, row_indices = price - X["size"].to_numpy() + rng.normal(0, 12, len(X)), rng.integers(0, 90, 600)
    estimator = NearkinRegressor(n_jobs=1).fit(
        X[row_indices].select("title"), price[row_indices] + rng.normal(0, 2, len(row_indices))
    )
    assert compute_rmse(estimator.predict(X[row_indices]), price[row_indices]) < 2
    assert compute_rmse(estimator.predict(X[90:]), price[90:]) < 0.6 * price.std()


def test_scripts_without_spaces_are_detected_as_text():
    rng = np.random.default_rng(0)
    sentences = ["".join(rng.choice(list("美味不好吃的很这个菜非常难服务"), 9)) for _ in range(50)]
    assert infer_schema({"review": sentences, "n": range(50)}, detect_text=True).schema.columns[0].type_name == "text"
    assert infer_schema({"review": sentences, "n": range(50)}).schema.columns[0].name == "n"


def test_added_texts_are_saved_and_removed_texts_are_erased(model, tmp_path):
    X = {"title": ["Zebrano chair", "Zebrano desk"], "size": [1, 2]}
    estimator, path = deepcopy(model).add(X, [120, 125], refit=False), tmp_path / "m.nearkin"
    estimator.save(path)
    assert b"Zebrano" in zipfile.ZipFile(path).read("nearkin.json")
    assert np.array_equal(nearkin.load(path).predict(X), estimator.predict(X))
    estimator.remove([0, 200, 201]).save(path)
    assert b"Zebrano" not in path.read_bytes()
    terms = nearkin.load(path).model_.schema.columns[0].vocabulary.term_hashes
    assert not np.isin(count_terms(["zebrano"]).indices, terms).all()


def test_condensed_model_stores_only_retained_texts(tmp_path):
    X, price = make_listings(50)
    condensed = NearkinRegressor(n_jobs=1).fit(X, price).condense(tolerance=1.0)
    condensed.save(tmp_path / "m.nearkin")
    content = (tmp_path / "m.nearkin").read_bytes()
    assert sum(title.encode() in content for title in X["title"]) == condensed.summary()["rows"] < 50
    assert compute_rmse(nearkin.load(tmp_path / "m.nearkin").predict(X), price) < 0.5 * price.std()
    removed_row_id = int(condensed.model_.rows.row_ids[0])
    condensed.remove([removed_row_id]).save(tmp_path / "m.nearkin")
    assert X["title"][removed_row_id] not in nearkin.load(tmp_path / "m.nearkin").model_.schema.columns[0].levels


@pytest.mark.parametrize("metric", ["euclidean", "gower"])
def test_classic_model_accepts_a_declared_text_column(metric):
    names = ["Maria Schneider", "Mario Rossi", "Иван Петров", "山田太郎", "John Smith", "Mary Smith"]
    estimator = KNeighborsClassifier(1, text="name", metric=metric).fit({"name": names}, names)
    misspelled = ["maria schnieder", "Rossi, Mario", "Иван Петрв", "山田太朗", "Jon Smith", "Marry Smith"]
    assert estimator.predict({"name": misspelled}).tolist() == names
    assert estimator.kneighbors({"name": "Quux Zwyk"})[0][0, 0] == pytest.approx(0.85, abs=0.2)
    with pytest.raises(NearkinError, match="both categorical and text"):
        KNeighborsClassifier(1, text="name", categorical="name").fit({"name": names}, names)


@pytest.mark.slow
def test_commands_handle_text_columns(tmp_path):
    (X, price), table_path, model_path = make_listings(80), tmp_path / "t.csv", tmp_path / "m.nearkin"
    X.with_columns(price=price).write_csv(table_path)
    assert run_cli("inspect", table_path, "--json").json["columns"][0]["kind"] == "text"
    fit_result = run_cli(
        "fit", table_path, "--target", "price", "--text", "title", "-o", model_path, "--report", tmp_path / "r.html"
    )
    assert "holds every row's title" in fit_result.out
    explain_result = run_cli(
        "explain", model_path, table_path, "--row", 0, "--set", "title=oak desk", "--report", tmp_path / "e.html"
    )
    assert explain_result.status == 0
    pages = [(tmp_path / name).read_text() for name in ("r.html", "e.html")]
    assert not any(
        "[axis" in text for text in (*pages, fit_result.out, explain_result.out, run_cli("inspect", model_path).out)
    )
    assert "80" in run_cli("predict", model_path, table_path).err  # The queries are recognized as the 80 stored rows.
    script = "import sys; from nearkin._cli.main import main; sys.exit(main(sys.argv[1:]) or 'sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "predict", model_path, table_path], check=True, capture_output=True)
    assert "text columns" in run_cli("compare", table_path, "--target", "price", "--text", "title").error
