"""The keys that columns, the schema and the target have in a model file, in their order."""

from dataclasses import fields

import pytest

from nearkin import NearkinError
from nearkin._schema import types
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target

NUMBER_KEYS = {"unit": "kg", "symbol": "kg", "decimal": ",", "size": 2.0, "percent": "fraction"}
LABEL_KEYS = {"drops_zeros": False, "keeps_case": True}
DATE_KEYS = {"date_order": "dmy", "date_format": "%d%m%Y", "last_year": 2030, "zoned": True, "calendar": ("weekday",)}
EXTRA_KEYS = {
    **dict.fromkeys(("number", "cyclic", "latitude", "longitude"), NUMBER_KEYS),
    **dict.fromkeys(("category", "ordered"), LABEL_KEYS),
    **{name: {} for name in ("duration", "boolean", "axis")},
    "date": DATE_KEYS,
    "text": LABEL_KEYS | {"is_named": False, "vocabulary": None},
    "vector": {"size": 3},
}


@pytest.mark.parametrize("type_name", EXTRA_KEYS)
def test_column_round_trips_with_one_key_per_field(type_name):
    common = {"name": "a", "levels": ["x"], "period": 7.0 if type_name == "cyclic" else 0.0}
    state = common | EXTRA_KEYS[type_name] | {"kind": type_name}
    column = types.deserialize_column(state)
    assert list(types.serialize_column(column).items()) == list(state.items())
    assert len(fields(column)) == len(state) - 1
    with pytest.raises(ValueError, match="unknown keys"):
        types.deserialize_column(state | {"extra": 1})


def test_schema_and_target_keys_are_stable():
    state = Schema((types.Number("a"),), ("a",)).to_dict()
    assert " ".join(state) == "columns inputs named left_out time group id missing missing_in invalid"
    assert len(fields(Schema)) == len(state)
    assert " ".join(Target("y").to_dict()) == "name classes written missing invalid dtype"
    with pytest.raises(NearkinError, match="damaged"):
        Schema.from_dict(state | {"extra": 1})
