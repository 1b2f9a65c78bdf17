"""The serial tasks at both ends of a step: from the parameters to the step table, and back to their gradients.

`MetricParameterization.build_coordinate_table` defines the table's coordinates.
"""

import numpy as np

from nearkin._methods.learned.metric.kriging import SMOOTHNESS
from nearkin._methods.learned.metric.step.arrays import (
    SOFTMAX,
    Parameters,
    SplitGAM,
    TableBuffers,
    TableConstants,
    TableLayout,
)
from nearkin._methods.learned.metric.step.vectors import add_scaled, fill_zeros, sum_products
from nearkin._runtime.jit import jit_callee

PADDING_LOGIT = -1e9  # gives the padding among the classes no probability


@jit_callee
def build_table(
    parameters: Parameters, constants: TableConstants, layout: TableLayout, gam: SplitGAM, buffers: TableBuffers
) -> None:
    """Fill `buffers`, except the gradients, for `parameters` and `gam`."""
    table, projection, positions = buffers.table, buffers.projection, buffers.positions
    width, point_width, output_width = table.shape[1], projection.shape[1], gam.effects.shape[1]
    for index in range(len(buffers.kernel_params)):
        value = np.exp(parameters.log_kernel_params[index])
        buffers.kernel_params[index] = value / (1 + value) if index == SMOOTHNESS else value
    for axis in range(len(projection)):
        term = constants.axis_terms[axis]
        scale = constants.initial_scales[term] * np.exp(
            parameters.log_term_scales[term] + parameters.log_global_scale[0]
        )
        buffers.axis_scales[axis] = scale
        for dimension in range(constants.initial_projection.shape[1]):
            projection[axis, dimension] = scale * (
                constants.initial_projection[axis, dimension] + parameters.projection_offset[axis, dimension]
            )

    fill_zeros(table, 0, table.size)
    strength, first_gam_axis = parameters.adjustment_strength[0], len(projection) - gam.axes.shape[1]
    for term in range(len(layout.term_bounds)):
        start, stop = layout.term_bounds[term, 0], layout.term_bounds[term, 1]
        position = mean_position = 0.0
        for row in range(start, stop):
            if layout.knot_indicator[row]:
                log_slope = 0.0
                for order in range(layout.warp_basis.shape[1]):
                    log_slope += layout.warp_basis[row, order] * parameters.warp_coefficients[term, order]
                buffers.increments[row] = layout.knot_increments[row] * np.exp(log_slope)
                position += buffers.increments[row]
                mean_position += layout.knot_weights[row] * position
            positions[row] = position
        is_trainable = constants.is_strength_trainable[term]
        term_strength = strength + parameters.term_strength_offsets[term] if is_trainable else 1.0
        for row in range(start, stop):
            offset = row * width
            positions[row] = (positions[row] - mean_position) * layout.knot_indicator[row]
            positions[row] += layout.level_coordinates[row]
            add_scaled(table, offset, projection, layout.row_axes[row] * point_width, positions[row], point_width)
            for axis in range(gam.axes.shape[1]):
                factor = np.float64(gam.axes[row, axis])
                add_scaled(table, offset, projection, (first_gam_axis + axis) * point_width, factor, point_width)
            add_scaled(table, offset + point_width, gam.effects, row * output_width, term_strength, output_width)

    for output in range(len(gam.intercept)):
        buffers.intercept[output] = strength * gam.intercept[output] + (1 - strength) * constants.null_intercept[output]
    # A regression's intercept may exceed its effects by more than float32 can resolve, so it is added separately.
    for output in range(output_width if gam.link == SOFTMAX else 0):
        table[layout.intercept_row, point_width + output] = (
            buffers.intercept[output] + parameters.intercept_offset[output]
            if output < len(gam.intercept)
            else PADDING_LOGIT
        )


@jit_callee
def add_partial_sums(first_shared_row: int, chunk: int, chunk_count: int, buffers: TableBuffers) -> None:
    """Add `buffers.partial_sums`, in order, to one of `chunk_count` ranges of the shared rows of `grad_table`."""
    row_count, width = len(buffers.table) - first_shared_row, buffers.table.shape[1]
    start, stop = row_count * chunk // chunk_count * width, row_count * (chunk + 1) // chunk_count * width
    for index in range(len(buffers.partial_sums)):
        partial_sum = buffers.partial_sums[index]
        add_scaled(buffers.grad_table, first_shared_row * width + start, partial_sum, start, 1.0, stop - start)


@jit_callee
def backpropagate_table(
    constants: TableConstants, layout: TableLayout, gam: SplitGAM, buffers: TableBuffers, gradients: Parameters
) -> None:
    """Fill all of `gradients` except the kernel parameters' from `buffers.grad_table`, which is then zeroed.

    `gradients` must be zero at the start. `buffers.positions` is overwritten with its gradient.
    """
    grad_table, projection, grad_projection = buffers.grad_table, buffers.projection, buffers.grad_projection
    width, point_width, output_width = grad_table.shape[1], projection.shape[1], gam.effects.shape[1]
    positions, first_gam_axis = buffers.positions, len(projection) - gam.axes.shape[1]
    grad_intercept = grad_table[layout.intercept_row, point_width:]
    # A regression's intercept is recalibrated, which cancels any change in the mean prediction; see `scatter_rows`.
    centering = 0.0 if gam.link == SOFTMAX else grad_intercept[0] / (grad_intercept[1] + 1e-300)
    for output in range(len(gradients.intercept_offset)):
        gradients.intercept_offset[output] = grad_intercept[output]
        gradients.adjustment_strength[0] += grad_intercept[output] * (
            gam.intercept[output] - constants.null_intercept[output]
        )

    fill_zeros(grad_projection, 0, grad_projection.size)
    for term in range(len(layout.term_bounds)):
        start, stop = layout.term_bounds[term, 0], layout.term_bounds[term, 1]
        grad_strength = grad_shift = grad_increment = 0.0
        for row in range(start, stop):
            offset, axis_offset = row * width, layout.row_axes[row] * point_width
            grad_strength += sum_products(
                grad_table, offset + point_width, gam.effects, row * output_width, output_width
            )
            grad_strength -= centering * grad_table[row, point_width + 1] * gam.effects[row, 0]
            add_scaled(grad_projection, axis_offset, grad_table, offset, positions[row], point_width)
            for axis in range(gam.axes.shape[1]):
                gam_offset, factor = (first_gam_axis + axis) * point_width, np.float64(gam.axes[row, axis])
                add_scaled(grad_projection, gam_offset, grad_table, offset, factor, point_width)
            positions[row] = sum_products(grad_table, offset, projection, axis_offset, point_width)
            grad_shift += positions[row] * layout.knot_indicator[row]
        if constants.is_strength_trainable[term]:
            gradients.term_strength_offsets[term] = grad_strength
            gradients.adjustment_strength[0] += grad_strength
        for row in range(stop - 1, start - 1, -1):
            if layout.knot_indicator[row]:
                grad_increment += positions[row] - layout.knot_weights[row] * grad_shift
                for order in range(layout.warp_basis.shape[1]):
                    gradients.warp_coefficients[term, order] += (
                        grad_increment * buffers.increments[row] * layout.warp_basis[row, order]
                    )
    fill_zeros(grad_table, 0, grad_table.size)

    for axis in range(len(projection)):
        grad_log_scale = sum_products(grad_projection, axis * point_width, projection, axis * point_width, point_width)
        gradients.log_term_scales[constants.axis_terms[axis]] += grad_log_scale
        gradients.log_global_scale[0] += grad_log_scale
        for dimension in range(constants.initial_projection.shape[1]):
            gradients.projection_offset[axis, dimension] = grad_projection[axis, dimension] * buffers.axis_scales[axis]
