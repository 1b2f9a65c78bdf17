"""Fitting of a GAM for each split and for all rows, with the link function chosen by validation loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from nearkin._core.backtest import HORIZON_FRACTIONS
from nearkin._core.training_data import TrainingData
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.fitting import (
    GAMDesign,
    average_gams,
    extrapolate_time_trend,
    find_high_cardinality_terms,
    refit_random_effects,
)
from nearkin._methods.learned.gam.link_functions import encode_targets, get_candidate_links
from nearkin._methods.learned.parallel_fitting import run_jobs
from nearkin._methods.learned.selection.screening import ColumnScreening
from nearkin._methods.learned.splits import Split
from nearkin._methods.learned.training_sample import LearningSet
from nearkin._serialization import BoolArray

MAX_REFIT_VALUES = 32_000_000  # limit on rows x classes for refitting random effects on all rows


@dataclass(frozen=True)
class SplitGAMs:
    """The GAM of each split and the final GAM, which share one basis and one link."""

    basis: SplineBasis
    final: AdditiveModel
    by_split: list[AdditiveModel]
    uses_all_rows: bool  # whether high-cardinality effects were fitted on all rows, not just the sample
    extrapolated_term: int | None  # index of the time term, if its trend is extrapolated


def fit_split_gams(
    training: TrainingData,
    learning_set: LearningSet,
    basis: SplineBasis | None = None,
    term_mask: BoolArray | None = None,
    links: list[str] | None = None,
    screening: ColumnScreening | None = None,
    code_columns: Sequence[int] = (),
) -> SplitGAMs:
    """Fit a GAM on each split and on all rows, with the one of `links` that has the lowest validation loss.

    By default the basis is built from the sample, with a categorical term for each of `code_columns`, and `links` come
    from `get_candidate_links`. `term_mask` restricts the terms; `screening` overrides it with a mask for each split.
    """
    if basis is None:
        column_mask = None if screening is None else screening.union_mask
        basis = SplineBasis.from_features(
            training.schema,
            features=learning_set.rows.take(learning_set.sample_indices).features,
            all_features=learning_set.rows.features,
            column_mask=column_mask,
            code_columns=code_columns,
        )
    fitter = _SplitGAMFitter(training, learning_set, basis, term_mask, screening)
    selection_splits = learning_set.splits[: learning_set.selection_split_count]
    links = links or get_candidate_links(fitter.sample_rows, training.class_count)

    def fit_gams(jobs: Sequence[tuple[str, int | None]]) -> list[AdditiveModel]:
        return run_jobs(fitter.fit, jobs, "Fitting the trend", training.n_jobs)

    fitted_gams = fit_gams(list(product(links, range(len(selection_splits)))))
    gams_by_link = {link: [gam for gam in fitted_gams if gam.link == link] for link in links}
    link = min(links, key=lambda link: sum(map(fitter.compute_validation_loss, gams_by_link[link], selection_splits)))
    remaining_jobs = [(link, split) for split in range(learning_set.selection_split_count, len(learning_set.splits))]
    all_rows_mask = np.ones(len(learning_set.rows), np.bool_)
    # Averaging the splits' GAMs has lower variance than a refit, but no time-series split has seen the latest rows.
    if training.schema.time_index is None and len(selection_splits) > 2:
        final_gam = fitter.finalize_gam(average_gams(gams_by_link[link]), all_rows_mask)
        remaining_gams = fit_gams(remaining_jobs)
    else:
        final_gam, *remaining_gams = fit_gams([(link, None), *remaining_jobs])
    return SplitGAMs(
        basis=fitter.basis,
        final=final_gam,
        by_split=gams_by_link[link] + remaining_gams,
        uses_all_rows=fitter.uses_all_rows,
        extrapolated_term=fitter.find_extrapolated_term(final_gam),
    )


class _SplitGAMFitter:
    """A fitter of GAMs on a shared basis. Its row masks cover all rows of the learning set, not just the sample."""

    def __init__(
        self,
        training: TrainingData,
        learning_set: LearningSet,
        basis: SplineBasis,
        term_mask: BoolArray | None,
        screening: ColumnScreening | None,
    ) -> None:
        self._learning_set, self._class_count = learning_set, training.class_count
        self.sample_rows = learning_set.rows.take(learning_set.sample_indices)
        self.basis, self._screening = basis, screening
        self._design = GAMDesign.from_basis(self.basis, term_mask)
        knots = self.basis.knots
        time_column = training.schema.time_index
        term_mask = self._design.term_mask
        self._time_column = (
            None
            if time_column is None or (knots.is_categorical | ~term_mask)[knots.get_term_index(time_column)]
            else time_column
        )
        # The sample has too few rows per level of a high-cardinality term, so its effects are refitted on all rows.
        self._high_cardinality_terms = find_high_cardinality_terms(self.basis, term_mask)
        fits_in_memory = len(learning_set.rows) * training.class_count <= MAX_REFIT_VALUES
        self.uses_all_rows = (
            bool(self._high_cardinality_terms) and fits_in_memory and len(self.sample_rows) < len(learning_set.rows)
        )
        self._refit_rows = learning_set.rows if self.uses_all_rows else self.sample_rows
        self._refit_knot_positions = (
            knots.locate_rows(learning_set.rows.features) if self.uses_all_rows else self.basis.knot_positions
        )

    def fit(self, link: str, split_index: int | None) -> AdditiveModel:
        """Fit and finalise a GAM with `link` on a split's training rows, or on all rows if `split_index` is None."""
        learning_set, design = self._learning_set, self._design
        train_mask = (
            np.ones(len(learning_set.rows), np.bool_)
            if split_index is None
            else learning_set.splits[split_index].train_mask
        )
        if self._screening is not None:
            design = GAMDesign.from_basis(
                self.basis, self._screening.get_mask(split_index)[self.basis.knots.term_encoder.columns]
            )
        return self.finalize_gam(
            design.fit(self.sample_rows, train_mask[learning_set.sample_indices], self._class_count, link), train_mask
        )

    def finalize_gam(self, gam: AdditiveModel, train_mask: BoolArray) -> AdditiveModel:
        """Return `gam` with high-cardinality effects refitted and the time trend extrapolated, on `train_mask`."""
        if not self._high_cardinality_terms and self._time_column is None:
            return gam
        refit_mask = train_mask if self.uses_all_rows else train_mask[self._learning_set.sample_indices]
        knot_positions, rows = self._refit_knot_positions.take(refit_mask), self._refit_rows.take(refit_mask)
        if self._high_cardinality_terms:
            gam = refit_random_effects(
                gam,
                self.basis,
                term_indices=self._high_cardinality_terms,
                knot_positions=knot_positions,
                rows=rows,
                class_count=self._class_count,
            )
        return (
            gam
            if self._time_column is None
            else extrapolate_time_trend(gam, self.basis.knots, knot_positions, rows, time_column=self._time_column)
        )

    def compute_validation_loss(self, gam: AdditiveModel, split: Split) -> float:
        """Return the weighted squared error of `gam` on the sampled validation rows, relative to the target range."""
        rows, validation_mask = self.sample_rows, split.validation_mask[self._learning_set.sample_indices]
        errors = gam.predict_mean(self.basis.knot_positions.take(validation_mask)) - encode_targets(
            rows.targets[validation_mask], self._class_count
        )
        return float(rows.weights[validation_mask] @ ((errors / (np.ptp(rows.targets) or 1)) ** 2).sum(axis=1))

    def find_extrapolated_term(self, gam: AdditiveModel) -> int | None:
        """Return the index of the time term if its effect in `gam` varies beyond the last row, otherwise None."""
        if self._time_column is None:
            return None
        term_index = self.basis.knots.get_term_index(self._time_column)
        future_effects = gam.effects[self.basis.knots.get_table_rows(term_index)][-len(HORIZON_FRACTIONS) - 2 :, 0]
        return term_index if np.ptp(future_effects) else None
