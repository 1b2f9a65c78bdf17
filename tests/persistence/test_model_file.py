import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from models import ESTIMATORS, get_fitted_model, make_mixed_table, predict_outputs

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError
from nearkin._persistence.model_file import save_model

QUERIES = make_mixed_table(30, 1)[0]


@pytest.fixture
def path(tmp_path):
    get_fitted_model("tuned classifier").save(tmp_path / "model.nearkin")
    return tmp_path / "model.nearkin"


def rewrite_archive(path, get_replacements, compression=zipfile.ZIP_STORED):
    """Replace the archive members that `get_replacements(members)` returns, keeping the checksums valid."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (members | get_replacements(members)).items():
            archive.writestr(name, content)


def to_npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_saved_model_round_trips(name, tmp_path):
    model = get_fitted_model(name)
    model.save(tmp_path / "one")
    loaded = nearkin.load(tmp_path / "one")
    assert type(loaded) is type(model)
    assert predict_outputs(loaded, QUERIES).tolist() == predict_outputs(model, QUERIES).tolist()
    assert loaded.explain(QUERIES).to_dict() == model.explain(QUERIES).to_dict()
    assert loaded.summary() == model.summary()
    assert loaded.get_params() == {
        key: list(value) if isinstance(value, range) else value for key, value in model.get_params().items()
    }
    loaded.save(tmp_path / "other")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "other").read_bytes()


@pytest.mark.parametrize("labels", [[1, 2], [True, False], ["é", "$"], [1.0, 2.0]])
def test_labels_and_parameters_keep_their_types(labels, tmp_path):
    model = KNeighborsClassifier(np.int64(1), p=np.inf, class_weight={labels[0]: 2}, feature_weights=np.ones(1))
    model.fit([[0], [1]], labels).save(tmp_path / "model")
    loaded = nearkin.load(tmp_path / "model")
    assert [(label, type(label)) for label in loaded.predict([[0], [1]]).tolist()] == [
        (label, type(label)) for label in labels
    ]
    assert (loaded.class_weight, loaded.p) == ({labels[0]: 2}, np.inf)


def test_dropped_columns_are_not_stored(tmp_path):
    table, targets, _ = make_mixed_table(50)
    KNeighborsRegressor(drop=["colour"]).fit(table, targets).save(tmp_path / "model")
    assert b"green" not in (tmp_path / "model").read_bytes()


def test_corrupted_file_is_rejected_or_predicts_identically(path):
    original_bytes, rng = path.read_bytes(), np.random.default_rng(0)
    expected, rejected_count = nearkin.load(path).predict_proba(QUERIES), 0
    for offset in [
        *rng.integers(len(original_bytes), size=100),
        *range(len(original_bytes) - 100, len(original_bytes)),
    ]:
        path.write_bytes(original_bytes[:offset])
        with pytest.raises(NearkinError, match="damaged"):
            nearkin.load(path)
        path.write_bytes(
            original_bytes[:offset] + bytes([original_bytes[offset] ^ 0x10]) + original_bytes[offset + 1 :]
        )
        try:
            assert (nearkin.load(path).predict_proba(QUERIES) == expected).all()
        except NearkinError:
            rejected_count += 1
    assert rejected_count > 100


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name.startswith(("learned", "comparables")) else name
        for name in ESTIMATORS
    ],
)
def test_load_rejects_arrays_of_the_wrong_shape_or_dtype(name, tmp_path):
    model = get_fitted_model(name).model_
    if cross_fit := model.cross_fit:  # One fold's arrays are representative.
        model = replace(
            model, cross_fit=replace(cross_fit, predictors=cross_fit.predictors[:1], folds=cross_fit.folds.clip(max=0))
        )
    save_model(model, path := tmp_path / "model")
    nearkin.load(path)
    original_bytes = path.read_bytes()
    for member in zipfile.ZipFile(path).namelist()[1:]:
        array = np.load(io.BytesIO(zipfile.ZipFile(io.BytesIO(original_bytes)).read(member)))
        for invalid_array in (array[None], array.astype(np.float16), array.astype(object)):
            path.write_bytes(original_bytes)
            rewrite_archive(
                path, lambda _, member=member, invalid_array=invalid_array: {member: to_npy_bytes(invalid_array)}
            )
            with pytest.raises(NearkinError, match="damaged"):
                nearkin.load(path)


def test_load_rejects_an_out_of_range_class_index(path):
    def shift_targets(members):
        name = json.loads(members["nearkin.json"])["model"]["rows"]["targets"]["is"]
        return {name: to_npy_bytes(np.load(io.BytesIO(members[name])) + 1)}

    rewrite_archive(path, shift_targets)
    with pytest.raises(NearkinError, match="'targets' is not valid"):
        nearkin.load(path)


def test_load_rejects_arrays_larger_than_the_file(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 9)})
    rewrite_archive(path, lambda _: {"0.npy": header.getvalue()})
    with pytest.raises(NearkinError, match="damaged"):
        nearkin.load(path)
    rewrite_archive(path, lambda _: {"0.npy": to_npy_bytes(np.zeros(10**6))}, zipfile.ZIP_DEFLATED)
    with pytest.raises(NearkinError, match="'sizes' is not valid"):
        nearkin.load(path)


def test_load_rejects_a_newer_format_with_an_upgrade_hint(path):
    rewrite_archive(path, lambda _: {"nearkin.json": json.dumps({"format": 99})})
    with pytest.raises(NearkinError, match=r"newer version.*Upgrade"):
        nearkin.load(path)


def test_missing_file_or_directory_gives_a_clear_error(tmp_path):
    with pytest.raises(NearkinError, match=r"Cannot read.*No such file"):
        nearkin.load(tmp_path / "absent")
    with pytest.raises(NearkinError, match="Cannot write"):
        get_fitted_model("classic regressor").save(tmp_path / "absent" / "model")
