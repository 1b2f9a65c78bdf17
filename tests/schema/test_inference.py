import datetime
import json
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from nearkin import NearkinError
from nearkin._schema.inference import infer_schema
from nearkin._schema.schema import Schema, TableOptions, UnseenLabel
from nearkin._schema.target import Target, infer_target, read_sample_weights
from nearkin._table.frames import to_table

COLUMNS = {
    "size": [1.5, None, 3.0, 4.0],
    "rooms": [1, 2, None, 2],
    "colour": ["red", "blue", None, "red"],
    "garden": [True, False, None, True],
    "sold": [datetime.datetime(1970, 1, day, 12) for day in (1, 2, 3)] + [None],
}
EXPECTED_FEATURES = [
    [1.5, 1, 1, 1, 0.5],
    [np.nan, 2, 0, 0, 1.5],
    [3, np.nan, np.nan, np.nan, 2.5],
    [4, 2, 1, 1, np.nan],
]
FRAME_FACTORIES = {
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas, objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
    "text": lambda columns: pl.DataFrame(columns).cast(pl.String),
    "lists": lambda columns: [list(row) for row in zip(*columns.values(), strict=True)],
    "dict": dict,
    "Polars, lazy": pl.LazyFrame,
    "Arrow batch": pa.record_batch,
    "records": lambda columns: pl.DataFrame(columns).to_dicts(),
}


def get_column_names(encoded):
    return [column.name for column in encoded.schema.columns]


@pytest.mark.parametrize("make_frame", FRAME_FACTORIES.values(), ids=FRAME_FACTORIES)
def test_every_container_gives_the_same_column_types_and_features(make_frame):
    encoded = infer_schema(make_frame(COLUMNS))
    assert [column.type_name for column in encoded.schema.columns] == [
        "number",
        "number",
        "category",
        "boolean",
        "date",
    ]
    assert_array_equal(encoded.features, EXPECTED_FEATURES)
    assert_array_equal(
        infer_schema(pl.DataFrame(COLUMNS)).schema.encode(make_frame(COLUMNS)).features, EXPECTED_FEATURES
    )


def test_ordered_categories_keep_their_order():
    levels, cells = ["low", "middle", "high"], ["high", "low", None]
    frame = pd.DataFrame({"a": pd.Categorical(cells, levels, ordered=True)})
    for X in (frame, pa.Table.from_pandas(frame), pl.DataFrame({"a": cells}, {"a": pl.Enum(levels)})):
        encoded = infer_schema(X)
        assert encoded.schema.columns[0].type_name == "ordered"
        assert_array_equal(encoded.features[:, 0], [2, 0, np.nan])
    queries = encoded.schema.encode([["Middle"], ["huge"], [None]])
    assert_array_equal(queries.features[:, 0], [1, np.nan, np.nan])
    assert queries.unseen_labels == [UnseenLabel(1, "a", "huge")]
    assert queries.take(np.array([1, 2])).unseen_labels == [UnseenLabel(0, "a", "huge")]


def test_dict_is_read_as_one_row_or_as_columns():
    schema = infer_schema({"a": [1, 2], "b": ["x", "y"]}).schema
    assert schema.encode({"a": 3, "b": "y"}).features.tolist() == [[3, 1]]
    assert schema.encode({"a": np.array([3, 4]), "b": "y"}).features.tolist() == [[3, 1], [4, 1]]
    with pytest.raises(NearkinError, match="'b' has 1 of 2"):
        schema.encode({"a": [3, 4], "b": ["y"]})


def test_dropped_and_extra_columns_are_not_parsed():
    frame = pl.DataFrame({"mass": ["1.234", "2.345"], "list": [[1], [2]], "parts": ["1,5", "2,25"]})
    encoded = infer_schema(frame, TableOptions(drop=["list", "parts"]))
    assert encoded.features.tolist() == encoded.schema.encode(frame).features.tolist() == [[1.234], [2.345]]
    schema = infer_schema({"day": ["01/13/2024"]}).schema
    queries = schema.encode({"day": "01/02/2024", "extra": "13/01/2024"})
    assert schema.columns[0].decode(queries.features[0]) == ["2024-01-02"]


@pytest.mark.parametrize("keys", [[uuid.UUID(int=1), uuid.UUID(int=2)], [b"\xfe", b"\xff"], [2**60, 2**60 + 1]])
def test_group_keys_of_any_type_stay_distinct(keys):
    for make_frame in (pl.DataFrame, dict):
        encoded = infer_schema(
            make_frame({"key": [*keys, keys[0], None], "x": [1, 2, 3, 4]}), TableOptions(group="key")
        )
        assert encoded.groups[0] == encoded.groups[2] != encoded.groups[1]


@pytest.mark.parametrize("name", ["no", "obs", "Index"])
@pytest.mark.parametrize("convert", [list, lambda values: [*map(str, values[1:]), "NaN"]])
def test_row_number_column_requires_nearly_consecutive_values(name, convert):
    shuffled = np.random.default_rng(0).permutation(100)
    for values, is_row_number in (
        (shuffled, True),
        (shuffled[:75] + 1, True),
        (shuffled * 7, False),
        (shuffled**2, False),
    ):
        excluded_columns = infer_schema({name: convert(values), "x": 1}).schema.excluded_columns
        assert excluded_columns == ({name: "a row number"} if is_row_number else {})


def test_columns_match_by_name_and_unseen_labels_are_appended():
    schema = infer_schema(pl.DataFrame({"floor_area": [1.0, 2.0], "b": ["x", "y"]})).schema
    encoded = schema.encode(pl.DataFrame({"extra": [[1]] * 3, " B": ["z", "y", "Z"], "Floor Area": [3, 4, 5]}))
    assert encoded.features.tolist() == [[3, 2], [4, 1], [5, 2]]
    assert (schema.columns[1].levels, encoded.schema.columns[1].levels) == (("x", "y"), ("x", "y", "Z"))
    with pytest.raises(NearkinError, match=r"missing 'floor_area'.*Did you mean 'floor_area' instead of 'flor_area'"):
        schema.encode(pl.DataFrame({"flor_area": [1], "b": ["x"]}))


@pytest.mark.parametrize("row_count", [12, 30_000])
def test_non_feature_columns_are_excluded(row_count):
    row_indices = np.arange(row_count)
    frame = pd.DataFrame(
        {
            "Unnamed: 0": row_indices,
            "customerID": row_indices * 7,
            "year": 1790 + 10 * row_indices,
            "grid": row_indices,
            "shop_id": row_indices % 3,
            "index": row_indices / 7,
            "code": [f"K{index}" for index in row_indices],
            "remark": [f"this is what row {index} has to say" for index in row_indices],
            "blank": np.nan,
            "day": pd.date_range("1950-01-01", periods=row_count).strftime("%d/%m/%Y")[::-1].str.replace("/", "."),
        }
    )
    encoded = infer_schema(frame)
    assert get_column_names(encoded) == ["year", "grid", "shop_id", "index", "day"]
    reasons = [reason.partition(":")[0] for reason in encoded.schema.excluded_columns.values()]
    assert reasons == ["a row number", "an identifier", "an identifier", "free text", "empty"]
    assert get_column_names(infer_schema(frame[:12], TableOptions(columns=["code", "customerID"]))) == [
        "customerID",
        "code",
    ]
    assert len(get_column_names(infer_schema(frame[:12].to_numpy()))) == frame.shape[1]


@pytest.mark.parametrize("seed", range(5))
def test_inference_is_invariant_to_row_and_column_order(seed):
    rng = np.random.default_rng(seed)
    frame = pl.DataFrame(
        {
            "a": ["65.000"] * 99 + ["800"],
            "b": ["01/02/2024"] * 99 + ["13/02/2024"],
            "c": rng.choice(["Red", "red", "blue"], 100),
            "d": ["10115"] * 99 + ["01067"],
            "e": [None] * 99 + ["1,5"],
        }
    )
    row_order, column_order = rng.permutation(100), rng.permutation(5)
    original, shuffled = infer_schema(frame), infer_schema(frame[row_order][:, column_order.tolist()])
    assert [original.schema.columns[index] for index in column_order] == list(shuffled.schema.columns)
    assert_array_equal(original.features[row_order][:, column_order], shuffled.features)


def test_options_assign_column_roles():
    frame = pl.DataFrame(
        {"lon": [1, 2], "zip": [5, 6], "lat": [3, 4], "hour": [0, 23], "t": [1, 2], "g": ["a", None], "who": [7, 8]}
    )
    options = TableOptions(["zip"], ("lat", "lon"), {"hour": 24}, time="t", group="g", id="who")
    encoded = infer_schema(frame, options)
    assert get_column_names(encoded) == ["zip", "lat", "lon", "hour", "t"]
    assert [column.type_name for column in encoded.schema.columns] == [
        "category",
        "latitude",
        "longitude",
        "cyclic",
        "number",
    ]
    assert (encoded.schema.time_index, encoded.row_labels) == (4, ["7", "8"])
    assert encoded.schema.encode(frame.drop("g", "who")).groups is None
    assert Schema.from_dict(json.loads(json.dumps(encoded.schema.to_dict()))) == encoded.schema


def test_group_ids_match_across_tables_and_missing_groups_are_unique():
    training = infer_schema(pl.DataFrame({"x": [1, 2, 3, 4], "g": [7, 7, None, None]}), TableOptions(group="g"))
    queries = training.schema.encode(pl.DataFrame({"x": [5, 6, 7], "g": ["7", "8", None]}))
    assert training.groups[0] == training.groups[1] == queries.groups[0]
    assert len({*training.groups, *queries.groups}) == 5


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.empty((0, 2)), {}, "0 sample"),
        (np.empty((3, 0)), {}, "0 feature"),
        (np.ones(3), {}, "Reshape your data"),
        ([[1, 2], [3]], {}, "not all of one length"),
        (np.array([[1j]]), {}, "Complex data"),
        ([[1.0], [np.inf]], {}, "Row 1, column 'x0'.*infinity"),
        ("houses.csv", {}, "read_table"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "Two columns are named 'a'"),
        ([[100, 10]], {"location": (0, 1)}, "swapped"),
        ([[1, 2]], {"location": (0,)}, "two columns"),
        ([[1, 2]], {"cyclic": {0: -1}}, "period"),
        ([[1, 2]], {"cyclic": {0: 24}, "categorical": [0]}, "both cyclic and categorical"),
        ([[1, "a"]], {"time": 1}, "dates or numbers"),
        (pl.DataFrame({"zip": [1]}), {"categorical": ["zipp"]}, "Did you mean 'zip'"),
        (pl.DataFrame({"id": [1, 2]}), {}, "No column is left"),
    ],
)
def test_invalid_tables_and_options_are_rejected(X, options, message):
    with pytest.raises(NearkinError, match=message):
        infer_schema(X, TableOptions(**options))


def test_features_do_not_share_memory_with_the_input():
    for X in (np.ones((3, 2)), pd.DataFrame(np.ones((3, 1)))):
        assert not np.shares_memory(infer_schema(X).features, np.asarray(X))


def test_array_input_imports_no_dataframe_library():
    script = (
        "import sys, numpy; from nearkin._schema import inference, target; inference.infer_schema(numpy.eye(2));"
        "target.infer_target(numpy.ones(2), 'regression'); assert not {'polars', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "corruption",
    [{"columns": []}, {"time": 5}, {"inputs": ["other"]}, {"left_out": []}, {"group": "absent"}, {"extra": 1}]
    + [
        {"columns": [{"name": "x0", "levels": [], "period": 0.0, "kind": type_name}]}
        for type_name in ("latitude", "cyclic", "shape")
    ],
)
def test_corrupt_schema_is_rejected(corruption):
    with pytest.raises(NearkinError, match="damaged"):
        Schema.from_dict(infer_schema([[1.0]]).schema.to_dict() | corruption)


@pytest.mark.parametrize(
    "y", [np.array([3, 1, 3], np.int8), np.array(["b", "B", "b"]), pd.Series(["b", "a", "b"]), [True, False, True]]
)
def test_classes_keep_their_spelling_and_type(y):
    target, codes = infer_target(y, "classification")
    restored = Target.from_dict(json.loads(json.dumps(target.to_dict())))
    assert restored.classes.dtype == target.classes.dtype
    assert restored.classes[codes.astype(int)].tolist() == list(y)
    assert codes.tolist() == restored.encode(y)[1].tolist() == [1, 0, 1]


def test_new_class_is_appended_and_missing_class_is_nan():
    target, codes = infer_target(["b", "c"], "classification")[0].encode(["a", None, "c"])
    assert target.classes.tolist() == ["b", "c", "a"]
    assert_array_equal(codes, [2, np.nan, 1])


def test_task_is_inferred_or_required():
    for y, classes in (["a", "b", "c"], ["a", "b", "c"]), ([0, 1, 0], [0, 1]), ([0.5, 1], None), (range(21), None):
        assert infer_target(y, None)[0].to_dict()["classes"] == classes
    for value_count in (3, 20):
        with pytest.raises(NearkinError, match="task="):
            infer_target(range(value_count), None)


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        (None, "regression", "y is None"),
        ([0.5, 1], "classification", "Unknown label type"),
        (["a", 1], "classification", "Unknown label type"),
        (["a", "b"], "regression", "not a number"),
        ([np.nan], "regression", "No row has a target"),
        ([1, np.inf], "regression", "infinity"),
        (np.ones((2, 2)), "regression", "1d array"),
    ],
)
def test_invalid_targets_are_rejected(y, task, message):
    with pytest.raises(NearkinError, match=message):
        infer_target(y, task)


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, np.nan], [1, np.inf], [0, 0], [[1], [1]], ["a", "b"]])
def test_invalid_sample_weights_are_rejected(weights):
    with pytest.raises(NearkinError, match="weight"):
        read_sample_weights(weights, 2)


@pytest.mark.parametrize("task", ["classification", None])
@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1,000", "5,000"], ["1,000", "5,000"]),
        (["10%", "20%"], ["10%", "20%"]),
        (["01", "02"], ["01", "02"]),
        (["+1", "-1"], ["+1", "-1"]),
        (["1.0", "2.0", "NA"], [1, 2]),
        (["TRUE", "FALSE"], [False, True]),
    ],
)
def test_class_labels_from_a_file_keep_their_spelling(cells, classes, task):
    if task is None and "%" in cells[0]:
        cells = classes = ["100%", "200%"]  # Fractional values would be inferred as a regression target.
    y = to_table({"y": cells, "x": "1.5"}).get_column("y")
    target, codes = infer_target(y, task)
    assert target.classes.tolist() == classes
    assert_array_equal(target.encode(y)[1], codes)


def test_intervals_bytes_and_durations_are_valid_targets():
    assert infer_target(pd.cut([1, 9], [0, 5, 10]), "classification")[0].classes.tolist() == ["(0, 5]", "(5, 10]"]
    for y in (np.array([b"a", b"b"]), pd.Series([b"a", b"b"])):
        target, _ = infer_target(y, "classification")
        assert (target.classes.tolist(), target.encode(y)[1].tolist()) == (["a", "b"], [0, 1])
    for y in (["6:00:00", "12:00:00"], pd.Series(pd.to_timedelta([6, 12], "h"))):
        assert infer_target(y, "regression")[1].tolist() == [0.25, 0.5]


def test_auto_excluded_columns_omit_those_excluded_by_options():
    table = {"x": range(9), "empty": [None] * 9, "gone": range(9), "label": list("abcdefghi")}
    schema = infer_schema(table, TableOptions(drop="gone", id="label")).schema
    assert set(schema.excluded_columns) == {"empty", "gone", "label"}
    assert schema.auto_excluded_columns == {"empty": "empty"}


@pytest.mark.parametrize("class_name", ["csr_array", "dok_array", "dok_matrix"])
def test_sparse_input_is_rejected(class_name):
    with pytest.raises(NearkinError, match="sparse"):
        infer_schema(getattr(sparse, class_name)(np.eye(3)))
