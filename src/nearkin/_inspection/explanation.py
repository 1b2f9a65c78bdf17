"""The result type of `explain`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.serialization import serialize_explanation
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._serialization import State

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, repr=False)
class Explanation:
    """The neighbors, weights and adjustments behind predictions. It prints as a table and renders in a notebook."""

    schema: Schema
    target: Target
    queries: list[QueryExplanation]
    model_description: str  # a phrase that identifies the model in a download

    def __len__(self) -> int:
        return len(self.queries)

    def with_model_name(self, name: str) -> Self:
        """Return a copy whose downloads give `name`, such as a file name, before the model's description."""
        return replace(self, model_description=f"{name}: {self.model_description}")

    def _iter_query_copies(self) -> Iterator[QueryExplanation]:
        """Return an iterator over shallow copies of `queries`, so that each one's cached arrays are freed after use."""
        return map(replace, self.queries)

    def to_frame(self, *, by_column: bool = True) -> "pl.DataFrame":
        """Return a Polars data frame with one row for each query and neighbor.

        With `by_column`, it also has the neighbor's `value_<column>`, `distance_share_<column>` and
        `adjustment_<column>` for each column. A classifier's adjustments are those to the predicted class.
        """
        import polars as pl

        arrays_by_name: dict[str, list[np.ndarray]] = {}
        adjustment_names = dict.fromkeys(
            name for explanation in self.queries for name in explanation.shared_adjustments
        )
        for query_index, explanation in enumerate(self._iter_query_copies()):
            shared_adjustments = {
                name: explanation.shared_adjustments.get(name, np.zeros(len(explanation.values)))
                for name in adjustment_names
            }
            explanation = replace(explanation, shared_adjustments=shared_adjustments)
            names, amounts = explanation.get_named_adjustments()
            rows = explanation.rows
            query_arrays = {
                "query": np.full(len(rows), query_index),
                "row": rows.row_ids,
                "id": rows.row_labels,
                "target": rows.targets,
            }
            query_arrays |= {
                "distance": explanation.distances,
                "weight": explanation.weights,
                "features": rows.features[:, self.schema.source_indices],
            }
            query_arrays |= {
                "adjusted": explanation.compute_adjusted_targets(amounts),
                **(measures := explanation.compute_neighbor_measures()),
            }
            if by_column:
                query_arrays |= {
                    "distance_fractions": self.schema.sum_by_source_column(explanation.compute_distance_fractions()),
                    "adjustments": amounts[:, :, explanation.output_index].copy(),
                }
            for name, values in query_arrays.items():
                if values is not None:
                    arrays_by_name.setdefault(name, []).append(values)
        arrays = {name: np.concatenate(values) for name, values in arrays_by_name.items()}
        frame: dict[str, Any] = {name: arrays[name] for name in ("query", "row", "distance", "weight", "target")}
        if (classes := self.target.classes) is None:
            frame["adjusted"] = arrays["adjusted"][:, 0]
        else:
            frame["target"] = classes[arrays["target"].astype(np.int64)].tolist()
            frame |= {
                f"adjusted_{label}": adjusted_targets
                for label, adjusted_targets in zip(classes, arrays["adjusted"].T, strict=True)
            }
        if "id" in arrays:
            frame["id"] = arrays["id"].tolist()
        frame |= {name: pl.Series(arrays[name], nan_to_null=True) for name in measures}
        if by_column:
            for column, feature_values, fractions in zip(
                self.schema.source_columns, arrays["features"].T, arrays["distance_fractions"].T, strict=True
            ):
                is_numeric = column.is_numeric
                frame[f"value_{column.name}"] = (
                    pl.Series(feature_values, nan_to_null=True) if is_numeric else column.decode(feature_values)
                )
                frame[f"distance_share_{column.name}"] = fractions
            for name, amounts in zip(names, arrays["adjustments"].T, strict=True):
                frame[f"adjustment_{name}"] = frame.get(f"adjustment_{name}", 0) + amounts
        return pl.DataFrame(frame, strict=False)

    def to_dict(self) -> State:
        """Return the explanation as JSON-serializable data. A classifier's `adjustments` are to the predicted class."""
        return {"target": self.target.name, "queries": list(self.iter_query_dicts())}

    def iter_query_dicts(self) -> Iterator[State]:
        """Yield the items of `to_dict()["queries"]` one at a time, which needs less memory."""
        for index, explanation in enumerate(self._iter_query_copies()):
            yield {"query": index} | serialize_explanation(explanation)

    def save_workbook(self, path: str | os.PathLike[str]) -> None:
        """Write each query's adjustment grid to a sheet of an Excel workbook, with its sums as formulas.

        Parameters
        ----------
        path : str or path
            The .xlsx file to write or replace.
        """
        from nearkin._inspection.rendering.workbook import save_workbook

        save_workbook(self.queries, self.model_description, path)

    def __repr__(self) -> str:
        from nearkin._inspection.rendering.render import render_text

        return render_text(self.queries)

    def _repr_html_(self) -> str:
        from nearkin._inspection.rendering.render import render_html

        return render_html(self.queries)
