"""The mapping from a metric's trained parameters to its lookup table of coordinates.

Each table row has a position on one *axis*. A numeric term's knots lie along their own axis, warped monotonically; a
categorical level or a missing value has an indicator axis. The GAM's linear predictors are further axes. Each axis is
multiplied by its term's scale, and one linear projection then mixes the axes, reducing them to `MAX_DIMENSIONS`.
"""

import numpy as np
from scipy.sparse import csr_array

from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.lookup_tables import FIRST_KNOT_OFFSET, MISSING_OFFSET
from nearkin._methods.learned.metric.adam import ParameterDict
from nearkin._methods.learned.metric.principal_axes import PrincipalAxes
from nearkin._serialization import BoolArray, FloatArray

MAX_DIMENSIONS = 32
MAX_GAM_DIMENSIONS = 8
MAX_LEVEL_AXES, TOTAL_LEVEL_AXIS_BUDGET = 48, 600
WARP_COSINE_COUNT = 6
COMPONENT_SCALE = 1.5  # of a text or vector column, relative to a numeric column
PCA_SAMPLE_ROWS = 2000  # rows used to find the principal axes


class AxisLayout:
    """The axis and initial position of each lookup table row. It does not depend on the targets."""

    def __init__(self, basis: SplineBasis) -> None:
        self.basis, self.term_offsets, table_row_count = basis, basis.knots.term_offsets[:-1], len(basis.frequencies)
        self.table_row_terms = basis.knots.get_table_row_terms()  # (n_table_rows,), as are the next five arrays
        self.table_row_axes = np.zeros(table_row_count, np.int64)
        # A level's position on its axis, and a knot's distance from the previous knot.
        self.level_coordinates = np.zeros(table_row_count)
        self.knot_increments = np.zeros(table_row_count)
        # 1 at the knots of numeric terms, else 0; and the fraction of the term's non-missing rows at each such knot.
        self.knot_indicator = np.zeros(table_row_count)
        self.knot_weights = np.zeros(table_row_count)
        interval_midpoints = np.zeros(table_row_count)
        max_level_axes = int(
            np.clip(TOTAL_LEVEL_AXIS_BUDGET // max(basis.knots.is_categorical.sum(), 1), 3, MAX_LEVEL_AXES)
        )
        axis_terms: list[int] = []
        for term_index, term in enumerate(basis.terms):
            if term.unit_positions is None or term.z_scores is None or term.ranks is None:
                levels = np.argsort(-term.frequencies, kind="stable")[: np.count_nonzero(term.frequencies)]
            else:
                levels = np.array(
                    [MISSING_OFFSET] if term.frequencies[MISSING_OFFSET] and not term.is_component else [],
                    np.int64,
                )
                knot_rows = slice(term.table_rows.start + FIRST_KNOT_OFFSET, term.table_rows.stop)
                positions = (term.z_scores + term.ranks) / 2 if len(term.z_scores) > 2 else np.array([0, 1.4])
                positions = COMPONENT_SCALE * term.z_scores if term.is_component else positions
                self.table_row_axes[knot_rows], self.knot_indicator[knot_rows] = len(axis_terms), 1
                self.knot_weights[knot_rows] = (
                    term.frequencies[FIRST_KNOT_OFFSET:] / term.frequencies[FIRST_KNOT_OFFSET:].sum()
                )
                self.knot_increments[knot_rows][1:] = np.diff(positions)
                interval_midpoints[knot_rows][1:] = (term.unit_positions[1:] + term.unit_positions[:-1]) / 2
                axis_terms.append(term_index)
            # Levels beyond `max_level_axes` reuse the axes, with alternating sign.
            cycles, axis_offsets = np.divmod(np.arange(len(levels)), max_level_axes)
            self.table_row_axes[term.table_rows.start + levels] = len(axis_terms) + axis_offsets
            self.level_coordinates[term.table_rows.start + levels] = (-1.0) ** cycles
            axis_terms += [term_index] * min(max_level_axes, len(levels))
        # The components of one text or vector column share the scale of the first.
        is_component = np.array([term.is_component for term in basis.terms])
        is_group_start = ~(is_component & np.roll(is_component, 1))
        # (n_terms,): the term whose scale each uses
        self.term_groups = np.flatnonzero(is_group_start)[np.cumsum(is_group_start) - 1]
        self.axis_terms = self.term_groups[axis_terms]  # (n_axes,): the term whose scale each axis uses
        orders = np.arange(1, WARP_COSINE_COUNT + 1)
        self.warp_basis = np.cos(np.pi * interval_midpoints[:, None] * orders) / orders
        self.principal_axes = PrincipalAxes(self._embed_sample())

    def _embed_sample(self) -> np.ndarray:
        """Return the initial positions `(n_rows, n_axes)` of up to `PCA_SAMPLE_ROWS` training rows.

        Each term value lies on a single axis, so no dense table of shape `(n_table_rows, n_axes)` is needed.
        """
        knot_positions = self.basis.knot_positions.take(slice(PCA_SAMPLE_ROWS))
        positions = knot_positions.evaluate_terms(
            self.compute_coordinates(self.knot_increments).astype(np.float32)[:, None]
        )
        indptr = np.arange(0, positions.size + 1, len(self.term_offsets))
        shape = len(positions), len(self.axis_terms)
        return csr_array(
            (positions.ravel(), self.table_row_axes[knot_positions.table_rows].ravel(), indptr), shape
        ).toarray()

    def compute_coordinates(self, knot_increments: FloatArray) -> FloatArray:
        """Return each table row's position on its axis, from the cumulative sum of `knot_increments`.

        Numeric terms are centred, so that a missing value lies at the mean.
        """
        uncentered = np.cumsum(knot_increments)
        return (
            uncentered - self.sum_by_term(self.knot_weights * uncentered)[self.table_row_terms]
        ) * self.knot_indicator + self.level_coordinates

    def standardize_effects(self, effects: FloatArray) -> FloatArray:
        """Return a GAM's `effects` as axes: the non-redundant outputs, scaled to unit total variance, or zeros."""
        effects = effects[:, : effects.shape[1] if effects.shape[1] > 2 else 1]  # Two classes' scores are opposite.
        max_effect = np.abs(effects).max() or 1
        effect_sums = self.basis.knot_positions.take(slice(PCA_SAMPLE_ROWS)).sum_terms(effects / max_effect)
        return effects / (float(max_effect * np.sqrt(effect_sums.var(axis=0).sum())) or np.inf)

    def sum_by_term(self, values: FloatArray) -> FloatArray:
        """Sum `values` `(n_table_rows, ...)` over each term's table rows, giving `(n_terms, ...)`."""
        return np.add.reduceat(values, self.term_offsets)


class MetricParameterization:
    """The differentiable map from parameters to a coordinate table, initialised from the terms' relevance in a GAM."""

    def __init__(
        self,
        layout: AxisLayout,
        effects: FloatArray,
        relevance_exponent: float,
        rng: np.random.Generator,
        term_mask: BoolArray,
    ) -> None:
        """Set each term's initial scale to its relevance in `effects`, to the power `relevance_exponent`.

        Terms outside `term_mask` have scale 0 permanently. The initial projection is the identity or, with more than
        `MAX_DIMENSIONS` axes, PCA of the term axes beside a random projection of the GAM axes.
        """
        self.layout, term_count = layout, len(layout.term_offsets)
        effects = layout.standardize_effects(effects)
        self.output_count = effects.shape[1]
        relevance = layout.basis.compute_term_relevance(effects, layout.term_groups)
        group_terms = np.unique(layout.term_groups)
        # One scale per term, then one for the GAM's axes.
        self.initial_scales = np.r_[(relevance / relevance[group_terms].mean()) ** relevance_exponent, 1]
        self.axis_terms = np.r_[layout.axis_terms, [term_count] * self.output_count]
        self.initial_scales[:-1] *= term_mask
        if len(self.axis_terms) > MAX_DIMENSIONS:
            term_axis_count = len(self.axis_terms) - self.output_count
            gam_dimension_count = min(self.output_count, MAX_GAM_DIMENSIONS)
            components = layout.principal_axes.compute_top_components(
                MAX_DIMENSIONS - gam_dimension_count, self.initial_scales[self.axis_terms[:term_axis_count]]
            )
            self.initial_projection = np.zeros((len(self.axis_terms), components.shape[1] + gam_dimension_count))
            self.initial_projection[:term_axis_count, :-gam_dimension_count] = components
            self.initial_projection[term_axis_count:, -gam_dimension_count:] = np.linalg.qr(
                rng.normal(size=(self.output_count, gam_dimension_count))
            )[0]
            self.initial_projection[term_axis_count:] *= np.sqrt(self.output_count / gam_dimension_count)
        else:
            self.initial_projection = np.eye(len(self.axis_terms))

    def init_parameters(self) -> ParameterDict:
        """Return the coordinate table's parameters, all zero, which gives the initial scales and projection."""
        term_count = len(self.layout.term_offsets)
        shapes = {
            "log_global_scale": (1,),
            "log_term_scales": self.initial_scales.shape,
            "warp_coefficients": (term_count, WARP_COSINE_COUNT),
            "projection_offset": self.initial_projection.shape,
        }
        return {name: np.zeros(shape) for name, shape in shapes.items()}

    def build_coordinate_table(self, parameters: ParameterDict, gam_axes: FloatArray) -> np.ndarray:
        """Return the float32 coordinate table for `parameters`. `gam_axes` comes from `standardize_effects`."""
        layout = self.layout
        increments = layout.knot_increments * np.exp(
            np.einsum("ij,ij->i", layout.warp_basis, parameters["warp_coefficients"][layout.table_row_terms])
        )
        scales = self.initial_scales * np.exp(parameters["log_term_scales"] + parameters["log_global_scale"])
        projection = scales[self.axis_terms, None] * (self.initial_projection + parameters["projection_offset"])
        term_coordinates = layout.compute_coordinates(increments)[:, None] * projection[layout.table_row_axes]
        return (term_coordinates + gam_axes @ projection[len(layout.axis_terms) :]).astype(np.float32)
