"""The public `compare` function, which converts its arguments to `StudySettings` and runs the study."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from nearkin._core.settings import KNNSettings, LearnedSettings
from nearkin._errors import NearkinError, suggest_name, warn_notes
from nearkin._estimators.multi_output import split_targets
from nearkin._evaluation.comparison.plan import LabeledTable, StudySettings
from nearkin._report.study import Study
from nearkin._schema.inference import apply_reading_options
from nearkin._schema.schema import TableOptions
from nearkin._table.frames import to_table
from nearkin._table.table import Table


def compare(
    table: Any,
    target: Any,
    *,
    validation: Any = None,
    test: Any = None,
    columns: Sequence[Sequence[str | int] | str | int] | str | None = None,
    split: Sequence[float] | None = None,
    folds: int | None = None,
    k: int | str | Iterable[int] = "auto",
    degree: int | Iterable[int] | None = None,
    at: Any = None,
    learned: bool = True,
    task: str | None = None,
    sample_weight: Any = None,
    random_state: int = 0,
    n_jobs: int | None = None,
    **options: Any,
) -> Study:
    """Compare kNN on several sets of columns with the learned model, polynomial fits and a constant baseline.

    Parameters
    ----------
    table : data frame, array or path
        The data.
    target : str, int or array-like
        The column of `table` to predict, or the target's values, as in ``compare(X, y)``.
    validation, test : data frame, array, path or (X, y) tuple, optional
        The validation set, on which all settings are selected, and the test set, which is used only for scoring. Each
        is a table that has the target column, or a tuple of the features and the target's values.
    columns : list, optional
        The sets of columns to try, such as ``["TV", ["TV", "Radio"]]``. By default, each promising column alone, and
        then all columns together.
    split : tuple, optional
        The sizes of a (training, validation, test) or (training, test) split of `table`: row counts, taken in file
        order, or fractions, taken after shuffling.
    folds : int, optional
        The number of cross-validation folds. With neither `folds` nor a validation set, settings are selected by
        leave-one-out.
    k : int, list of int or "auto", default="auto"
        The numbers of neighbours to try.
    degree : int or list of int, optional
        The degrees of the polynomials to try in each single column.
    at : dict, list of dicts or table, optional
        Query rows, for which each model's prediction is reported.
    learned : bool, default=True
        Whether to fit the learned model too.
    task : {"regression", "classification"}, optional
        Needed only if the target has a few distinct integers, which could be either amounts or classes.
    sample_weight : str, int or array-like, optional
        The column that holds each row's weight, or a weight for each row of `table`.
    random_state : int, default=0
        The seed of the shuffles and of the learned model.
    n_jobs : int, optional
        The number of threads. By default, one for each core.
    **options
        The table options and the classic estimators' other parameters, such as ``scale="range"``.

    Returns
    -------
    Study
        The results. `facts` has them as a dict, and `save_report` writes them as an HTML page.

    Examples
    --------
    >>> from nearkin import compare
    >>> study = compare("examples/census.csv", "population", k=range(1, 6), degree=[1, 2], learned=False)
    >>> study.facts["best"]
    'the polynomial in year'
    """
    k = options.pop("n_neighbors", k)
    table_option_names, knn_names = ({field.name for field in fields(group)} for group in (TableOptions, KNNSettings))
    for name in sorted(options.keys() - table_option_names - knn_names):
        raise NearkinError(
            f"compare has no option {name!r}. {suggest_name(name, sorted(table_option_names | knn_names))}"
        )
    table_options = TableOptions(**{name: options[name] for name in table_option_names & options.keys()})
    labeled_table = _load_labeled_table(table, target, sample_weight, table_options)
    holdout_inputs = {"validation": validation, "test": test}
    holdout_tables = {
        name: _load_holdout_table(name, holdout, target, sample_weight, table_options)
        for name, holdout in holdout_inputs.items()
        if holdout is not None
    }
    settings = StudySettings(
        table=labeled_table,
        holdout_tables=holdout_tables,
        options=table_options,
        task=task,
        column_sets=None
        if columns is None
        else [
            [labeled_table.X.get_column(name).name for name in _to_list(column_set)] for column_set in _to_list(columns)
        ],
        split=split,
        fold_count=folds,
        seed=random_state,
        classic=KNNSettings(_normalize_k(k), **{name: options[name] for name in knn_names & options.keys()}),
        learned=LearnedSettings(random_state=random_state) if learned else None,
        degrees=None if degree is None else _to_list(degree),
        queries=at,
        n_jobs=n_jobs,
    )
    study = Study(settings)
    warn_notes(note for part in (labeled_table, *holdout_tables.values()) for note in part.X.notes)
    return study


def _to_list(values: Any) -> list[Any]:
    """Return an iterable as a list. Any other value, or a string or mapping, becomes a list of one item."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else [values]


def _normalize_k(k: Any) -> Any:
    """Return `k` unchanged if it is a string such as "auto", and otherwise as a list of candidates."""
    return k if isinstance(k, str) else _to_list(k)


def _get_series_name(values: Any) -> str | None:
    """Return the name of a series or of a data frame's first column, or None if `values` has no string name."""
    names = getattr(values, "column_names", getattr(values, "columns", [getattr(values, "name", None)]))
    return next((name for name in names if isinstance(name, str)), None)


def _load_holdout_table(name: str, holdout: Any, target: Any, weights: Any, options: TableOptions) -> LabeledTable:
    """Load the `validation` or `test` argument, called `name`. `target` and `weights` are those of the main table."""
    weight_column = weights if np.isscalar(weights) else None
    if isinstance(holdout, tuple) and len(holdout) == 2:
        return _load_labeled_table(holdout[0], holdout[1], weight_column, options)
    if (target_column := target if np.isscalar(target) else _get_series_name(target)) is None:
        raise NearkinError(f"target has values but no name, so {name} must be a tuple (X, y).", parameter=name)
    return _load_labeled_table(holdout, target_column, weight_column, options)


def _load_labeled_table(table_or_path: Any, target: Any, weights: Any, options: TableOptions) -> LabeledTable:
    """Read or convert `table_or_path`, and split it into the features, the target and any sample weights.

    `target` and `weights` are each a column of the table, or values. A column with the name of such values is not a
    feature, since it would leak them.
    """
    if split_targets(target):
        raise NearkinError("target must be a single column. Call compare once for each target.", parameter="target")
    if isinstance(table_or_path, str | os.PathLike):
        from nearkin._io.file_options import FileOptions
        from nearkin._io.read import open_table

        expected_columns = [str(target)] if np.isscalar(target) else []
        table_or_path = open_table(table_or_path, FileOptions(expected_columns=expected_columns))
    table: Table = apply_reading_options(to_table(table_or_path), options)
    if isinstance(target, list | tuple) and len(target) != table.row_count and set(map(str, target)) <= {*table.names}:
        raise NearkinError(f"target must be one column's name, not a list; got {target!r}.", parameter="target")
    non_feature_columns = [value for value in (target, weights) if np.isscalar(value)]
    non_feature_columns += [name for name in map(_get_series_name, (target, weights)) if name in table.names]
    y, weights = (table.get_column(value) if np.isscalar(value) else value for value in (target, weights))
    return LabeledTable(table.drop_columns(*non_feature_columns), y, weights)
