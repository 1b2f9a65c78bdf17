"""Building a fitted estimator from a `Model` or a model file."""

import os
from typing import Any

import nearkin
from nearkin._core.model import Model
from nearkin._persistence.model_file import is_sharded, load_model_or_index
from nearkin._search.index import NeighborIndex
from nearkin._training.families import get_model_family


def build_estimator(model: Model) -> Any:
    """Return a fitted estimator of the class that matches `model`, with the parameters that it was fitted with."""
    class_prefix = get_model_family(model).estimator_prefix
    estimator = getattr(nearkin, class_prefix + ("Classifier" if model.class_count else "Regressor"))()
    default_parameters = estimator.get_params(deep=False)
    estimator.set_params(
        **{name: value for name, value in model.metadata.parameters.items() if name in default_parameters}
    )
    estimator.model_ = model
    return estimator


def load(path: str | os.PathLike[str]) -> Any:
    """Load a fitted estimator from a model file.

    Parameters
    ----------
    path : str or path
        A file written by `save` or `nearkin fit`, or the directory of a sharded model.

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved, or a `NeighborIndex`.

    Examples
    --------
    >>> import tempfile
    >>> import nearkin
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nearkin.KNeighborsRegressor(1).fit([[50], [80]], [100, 160]).save(f"{folder}/homes.nearkin")
    ...     nearkin.load(f"{folder}/homes.nearkin").predict([[75]])
    array([160.])
    """
    if is_sharded(path):
        return nearkin.distributed.load(path)
    if isinstance(model := load_model_or_index(path), Model):
        return build_estimator(model)
    if isinstance(model, list):
        estimators = list(map(build_estimator, model))
        estimator = type(estimators[0])(**estimators[0].get_params(deep=False))
        estimator.estimators_ = estimators
        return estimator
    if isinstance(model, NeighborIndex):
        return model
    forecaster = nearkin.NearkinForecaster(**model.parameters)
    forecaster.model_ = model
    return forecaster
