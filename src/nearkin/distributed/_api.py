"""The public `fit`, `predict` and `load` functions, which apply the estimators to Dask data frames."""

import os
from typing import TYPE_CHECKING, Any

import dask.dataframe as dd
import pandas as pd
import polars as pl

from nearkin._core.filtered_model import apply_filter
from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueryPolicy
from nearkin._errors import NearkinError, warn_notes
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.prediction_columns import PredictionTable
from nearkin._inspection.target_notes import describe_unusual_targets
from nearkin._persistence.model_file import is_sharded, load_model
from nearkin._store.filtering.filter import Filter
from nearkin._table.append import append_columns
from nearkin._training.refit import ensure_cross_fit
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._fitting import TargetSpec, draw_sample, fit_sharded
from nearkin.distributed._model_directory import load_sharded, save_sharded
from nearkin.distributed._partitions import PartitionedTable, PartitionSource, to_checked_partitions
from nearkin.distributed._prediction import PartitionPredictor
from nearkin.distributed._sharded_store import get_sharded_store, summarize_sharded_model

if TYPE_CHECKING:  # Workers import this module, and must not need to import scikit-learn.
    from nearkin._estimators.base import SupervisedEstimator

_DELEGATED_ATTRIBUTES = {"predict", "predict_proba", "predict_interval", "predict_set", "flags", "score", "kneighbors"}
_DELEGATED_ATTRIBUTES |= {"get_params", "classes_", "n_features_in_", "feature_names_in_", "feature_importances_"}
_DELEGATED_ATTRIBUTES |= {"n_neighbors_", "best_params_", "cv_results_", "evaluate"}


class ShardedEstimator:
    """A fitted estimator whose rows are stored on the workers, as returned by `fit` and `load`.

    It predicts, scores, flags and explains in-memory tables as the original estimator would.
    For a Dask frame of queries, use `nearkin.distributed.predict`.

    Attributes
    ----------
    classes_, n_features_in_, feature_names_in_, feature_importances_, n_neighbors_, best_params_, cv_results_
        Those that the estimator would have if it were fitted on one machine.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> import pandas as pd
    >>> from nearkin import KNeighborsRegressor, distributed
    >>> homes = pd.DataFrame({"area": range(50, 150), "price": range(100, 300, 2)})
    >>> model = distributed.fit(KNeighborsRegressor(3), dd.from_pandas(homes, npartitions=2), "price")
    >>> model.summary()["rows"]
    100
    """

    def __init__(self, model: Model) -> None:
        from nearkin._estimators.loading import build_estimator

        self.model_, self._estimator = model, build_estimator(model)

    def __getattr__(self, name: str) -> Any:
        if name in _DELEGATED_ATTRIBUTES:
            return getattr(self._estimator, name)
        raise AttributeError(f"A sharded estimator has no {name!r}. To change its rows, fit it again.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in _DELEGATED_ATTRIBUTES if hasattr(self, name))]

    def __repr__(self) -> str:
        row_counts = get_sharded_store(self.model_).totals.row_counts
        return f"ShardedEstimator({self._estimator!r}, rows={sum(row_counts):,}, shards={len(row_counts)})"

    def __reduce__(self) -> Any:
        raise NearkinError("A sharded estimator's rows are on the cluster. Keep it with save(path), not by pickling.")

    def explain(self, X: Any, coverage: float = 0.9, *, among: Filter | None = None) -> Explanation:
        """Return the stored rows behind the prediction for each row of `X`, with their weights and adjustments."""
        return self._estimator.explain(X, coverage, among=among)

    def summary(self) -> dict[str, Any]:
        """Return the columns used, the settings, the estimated error, the shard count and any notes."""
        return summarize_sharded_model(self.model_)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to the directory `path`, which `nearkin.distributed.load` opens on any cluster size."""
        save_sharded(self.model_, path)


def fit(
    estimator: "SupervisedEstimator", frame: dd.DataFrame, target: str, *, sample_weight: str | None = None
) -> ShardedEstimator:
    """Fit a model with an estimator's settings to a Dask frame, with one shard for each partition.

    Parameters
    ----------
    estimator : one of nearkin's four estimators
        The source of the settings. It is not modified.
    frame : dask.dataframe.DataFrame
        The training table. Its rows are numbered consecutively across the partitions.
    target : str
        The column to predict.
    sample_weight : str, optional
        The column that holds each row's weight.

    Returns
    -------
    ShardedEstimator

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> import pandas as pd
    >>> from nearkin import KNeighborsRegressor, distributed
    >>> homes = pd.DataFrame({"area": range(50, 150), "price": range(100, 300, 2)})
    >>> model = distributed.fit(KNeighborsRegressor(3), dd.from_pandas(homes, npartitions=2), "price")
    >>> model.predict({"area": [80]})
    array([160.])
    """
    from nearkin._estimators.base import SupervisedEstimator

    if not isinstance(estimator, SupervisedEstimator):
        raise NearkinError(f"Expected one of nearkin's estimators, such as NearkinRegressor(), not {estimator!r}.")
    if not all(isinstance(name, str | int | None) for name in (target, sample_weight)) or target is None:
        raise NearkinError(
            "target and sample_weight must be the names of columns of the frame; "
            f"got target={target!r:.60} and sample_weight={sample_weight!r:.60}."
        )
    tasks.prepare_cluster()
    partitions = PartitionedTable.from_dask_frame(frame)
    sample = draw_sample(partitions)
    target_spec = TargetSpec(target, estimator._task, sample_weight, has_exact_labels=True)
    parameters = estimator.get_params(deep=False)
    settings, options = estimator._get_settings(parameters), estimator._get_options()
    model = fit_sharded(
        partitions,
        sample,
        target_spec,
        settings,
        options,
        class_weight=parameters.get("class_weight"),
        n_jobs=parameters["n_jobs"],
    )
    warn_notes(describe_unusual_targets(model))
    return ShardedEstimator(model)


def load(path: str | os.PathLike[str]) -> ShardedEstimator:
    """Load a sharded model onto the current cluster.

    Parameters
    ----------
    path : str or path
        A directory written by `ShardedEstimator.save`, which every worker can read.

    Returns
    -------
    ShardedEstimator

    Examples
    --------
    >>> import tempfile
    >>> import dask.dataframe as dd
    >>> import pandas as pd
    >>> from nearkin import KNeighborsRegressor, distributed
    >>> homes = pd.DataFrame({"area": range(50, 150), "price": range(100, 300, 2)})
    >>> model = distributed.fit(KNeighborsRegressor(3), dd.from_pandas(homes, npartitions=2), "price")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model.save(f"{folder}/homes")
    ...     distributed.load(f"{folder}/homes").predict({"area": [80]})
    array([160.])
    """
    return ShardedEstimator(load_sharded(path))


def predict(model: Any, frame: dd.DataFrame, *, coverage: float = 0.9, among: Filter | None = None) -> dd.DataFrame:
    """Predict the rows of a Dask frame, lazily.

    Parameters
    ----------
    model : fitted estimator or path
        A sharded or ordinary estimator, or the path of a saved one.
    frame : dask.dataframe.DataFrame
        The queries.
    coverage : float, default=0.9
        The target probability that an interval contains the true value.
    among : Filter, optional
        Which stored rows may be neighbours.

    Returns
    -------
    dask.dataframe.DataFrame
        The input columns, then `prediction`, `lower` and `upper` or each `probability_<class>`, and `flags`.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> import pandas as pd
    >>> from nearkin import KNeighborsRegressor, distributed
    >>> homes = pd.DataFrame({"area": range(50, 150), "price": range(100, 300, 2)})
    >>> model = distributed.fit(KNeighborsRegressor(3), dd.from_pandas(homes, npartitions=2), "price")
    >>> new = dd.from_pandas(pd.DataFrame({"area": [80, 120]}), npartitions=1)
    >>> distributed.predict(model, new).compute()[["area", "prediction"]]
       area  prediction
    0    80       160.0
    1   120       240.0
    """
    fitted_model, frames = _resolve_model(model), to_checked_partitions(frame)
    tasks.prepare_cluster()
    fitted_model = fitted_model if among is None else apply_filter(ensure_cross_fit(fitted_model), among)
    fitted_model.calibration.describe_insufficient_rows(coverage)
    # The class labels must keep their dtype even if `time` or a filter leaves a row without a prediction.
    is_nullable = bool(fitted_model.class_count) and (
        fitted_model.schema.time_index is not None or bool(fitted_model.conditions)
    )
    predictor = PartitionPredictor(fitted_model, coverage, PartitionSource(), StoredQueryPolicy.FLAG)
    meta = _append_prediction_columns(frame._meta, predictor.predict_empty_frame(frame._meta), is_nullable)
    if predictor.needs_row_counts:
        partitions = PartitionedTable.from_dask_frame(frame)
        prediction_tasks = list(
            map(predictor.create_prediction_task, frames, partitions.row_offsets, partitions.row_counts)
        )
    else:
        prediction_tasks = [predictor.create_prediction_task(partition) for partition in frames]
    output_partitions = [
        tasks.create_task(_append_prediction_columns, *pair, is_nullable)
        for pair in zip(frames, prediction_tasks, strict=True)
    ]
    divisions = frame.divisions if frame.known_divisions else None
    return dd.from_delayed(output_partitions, meta, divisions, prefix="nearkin-predict", verify_meta=False)


def _resolve_model(model: Any) -> Model:
    """Return the `Model` of a fitted estimator, or load it if `model` is a path."""
    if isinstance(model, str | os.PathLike):
        return load_sharded(model) if is_sharded(model) else load_model(model)
    if not isinstance(fitted_model := getattr(model, "model_", None), Model):
        raise NearkinError(f"Expected a fitted nearkin estimator, not {model!r}. Call fit first.")
    return fitted_model


def _append_prediction_columns(frame: pd.DataFrame, predictions: PredictionTable, is_nullable: bool) -> pd.DataFrame:
    """Return `frame` with the columns of `predictions` appended.

    With `is_nullable`, a non-string `prediction` column gets a PyArrow dtype, so that nulls do not change its type.
    """
    prediction_frame = predictions.frame
    columns = prediction_frame.with_columns(pl.col("flags").fill_null("")).to_pandas()
    if is_nullable and prediction_frame["prediction"].dtype != pl.String:
        columns["prediction"] = prediction_frame["prediction"].to_pandas(use_pyarrow_extension_array=True)
    return append_columns(frame, columns)
