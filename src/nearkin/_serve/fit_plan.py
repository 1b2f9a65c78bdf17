"""The user's settings for fitting a model to an uploaded table, and the fit itself."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from nearkin._core.settings import LearnedSettings
from nearkin._io.read import open_table
from nearkin._persistence.model_file import save_model
from nearkin._schema.inference import infer_column_types
from nearkin._schema.schema import TableOptions
from nearkin._serve.fields import build_file_options, get_file_option_fields
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.uploads import Upload
from nearkin._table.table import Table
from nearkin._training.fit import fit_model

ROLE_LABELS = {
    "": "As it was read",
    "use": "Use it anyway",
    "categorical": "Categories",
    "text": "Text",
    "id": "Row label",
    "latitude": "Latitude",
    "longitude": "Longitude",
    "time": "Time (earlier rows only)",
    "group": "Group",
    "drop": "Leave out",
}
COORDINATE_ROLES = ("latitude", "longitude")
_SINGLE_COLUMN_ROLES = ("id", "latitude", "longitude", "time", "group")
_COORDINATE_NAME_PATTERNS = {"latitude": r"(?i)lat(itude)?", "longitude": r"(?i)lo?ng(itude)?|lon"}


@dataclass(frozen=True)
class FitRequest:
    """The unparsed fields of the fit form, as in `?target=price&comparables=5&role.zip=categorical&sheet=2`."""

    file_options: dict[str, str]
    roles: dict[str, str]  # column name -> key of ROLE_LABELS
    target: str
    task: str
    comparables: str

    @classmethod
    def from_query_params(cls, query_params: QueryParams) -> Self:
        return cls(
            file_options=get_file_option_fields(query_params),
            roles={key.removeprefix("role."): role for key, role in query_params.items() if key.startswith("role.")},
            target=query_params.get("target", ""),
            task=query_params.get("task", ""),
            comparables=query_params.get("comparables", "5").strip(),
        )

    def to_query_params(self) -> dict[str, str]:
        """Return the query parameters from which `from_query_params` rebuilds this request."""
        optional_fields = {"target": self.target, "task": self.task} | self.file_options
        role_fields = {f"role.{name}": role for name, role in self.roles.items()}
        return (
            {name: text for name, text in optional_fields.items() if text}
            | role_fields
            | {"comparables": self.comparables}
        )

    def build_url(self, upload: Upload) -> str:
        """Return the relative URL of the start page for `upload`, with this request's choices."""
        return f"start?{urlencode({'table': upload.id} | self.to_query_params())}"

    def read_table(self, upload: Upload) -> Table:
        """Read the uploaded file with this request's file options."""
        return open_table(upload.path, build_file_options(self.file_options, upload.name))

    def resolve_roles(self, table: Table) -> Self:
        """Return a copy with only the valid roles of the columns of `table` other than the target.

        If exactly one pair of columns is named like a latitude and a longitude, they get those roles by default.
        """
        names = [name for name in table.names if name != self.target]
        roles = {name: self.roles[name] for name in names if self.roles.get(name) in ROLE_LABELS}
        default_roles = {
            name: role
            for role, pattern in _COORDINATE_NAME_PATTERNS.items()
            for name in names
            if re.fullmatch(pattern, name)
        }
        is_overridden = any(
            role != default_roles[name] if name in default_roles else role in COORDINATE_ROLES
            for name, role in roles.items()
        )
        if tuple(default_roles.values()) == COORDINATE_ROLES and not is_overridden:
            roles |= default_roles
        return replace(self, roles=roles)

    def get_columns_with_role(self, role: str) -> list[str]:
        return [name for name, column_role in self.roles.items() if column_role == role]

    def to_table_options(self, X: Table) -> TableOptions:
        """Convert the column roles to `TableOptions` for the feature table `X`.

        Raises `FormValidationError` if a single-column role is repeated, or if only one of latitude and longitude is
        set.
        """
        column_by_role = {}
        for role in _SINGLE_COLUMN_ROLES:
            if len(names := self.get_columns_with_role(role)) > 1:
                raise FormValidationError(
                    {f"role.{names[1]}": f"Only one column can have this role, and {names[0]!r} has it."}
                )
            column_by_role[role] = names[0] if names else None
        location_columns = [name for role in COORDINATE_ROLES for name in self.get_columns_with_role(role)]
        if len(location_columns) == 1:
            raise FormValidationError(
                {f"role.{location_columns[0]}": "A place needs both a latitude and a longitude. Choose the other."}
            )
        options = TableOptions(
            categorical=self.get_columns_with_role("categorical") or None,
            text=self.get_columns_with_role("text") or None,
            location=location_columns or None,
            time=column_by_role["time"],
            group=column_by_role["group"],
            id=column_by_role["id"],
            drop=self.get_columns_with_role("drop") or None,
        )
        if not (forced_columns := self.get_columns_with_role("use")):
            return options
        return replace(options, columns=[*dict.fromkeys([*infer_column_types(X, options)[0], *forced_columns])])

    def to_settings(self) -> LearnedSettings:
        """Return the `LearnedSettings`. Raises `FormValidationError` unless `comparables` is empty or 1 to 9999."""
        if not self.comparables:
            return LearnedSettings()
        if not re.fullmatch(r"[1-9][0-9]{0,3}", self.comparables):
            raise FormValidationError({"comparables": "Give a whole number, such as 5, or leave this empty."})
        return LearnedSettings(comparables=int(self.comparables))


def fit_and_save(upload: Upload, fit_request: FitRequest, output_path: Path) -> None:
    """Fit a model to `upload` under `fit_request`, and save it to `output_path`."""
    table = fit_request.read_table(upload)
    fit_request = fit_request.resolve_roles(table)
    X, y = table.drop_columns(fit_request.target), table.get_column(fit_request.target)
    settings, options = fit_request.to_settings(), fit_request.to_table_options(X)
    save_model(fit_model(X, y, settings, options, task=fit_request.task or None), output_path)
