"""Randomized truncated SVD by subspace iteration (Halko, Martinsson and Tropp, 2011)."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nearkin._runtime.parallel import map_in_pool

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_OVERSAMPLE_COUNT = 16
_BLOCK_COLUMNS = 24


class RandomizedSVD(NamedTuple):
    """The leading singular triplets of an (m, n) matrix, in factored form and in ascending order.

    The left vectors are `basis @ rotation`, and the right vectors `projection @ rotation / sqrt(eigenvalues)`.
    """

    basis: np.ndarray  # (m, basis_size), with orthonormal columns
    projection: np.ndarray  # (n, basis_size) float64: `matrix.T @ basis`
    eigenvalues: np.ndarray  # (n_components,): the squared singular values
    rotation: np.ndarray  # (basis_size, n_components)


def compute_randomized_svd(
    matrix: "np.ndarray | csr_array", component_count: int, iteration_count: int
) -> RandomizedSVD:
    """Compute the `component_count` largest singular triplets of `matrix` by randomized subspace iteration.

    The `iteration_count` power iterations run in the dtype of `matrix` (float32 or float64), from a fixed seed.
    """
    shape = matrix.shape[0], component_count + _OVERSAMPLE_COUNT
    basis = np.random.default_rng(0).standard_normal(shape, matrix.dtype)
    for _ in range(iteration_count):
        basis = np.linalg.qr(_map_column_blocks(lambda block: matrix @ (matrix.T @ block), basis))[0]
    projection = _map_column_blocks(lambda block: matrix.T @ block, basis).astype(np.float64, copy=False)
    eigenvalues, rotation = np.linalg.eigh(projection.T @ projection)
    return RandomizedSVD(basis, projection, eigenvalues[-component_count:], rotation[:, -component_count:])


def _map_column_blocks(multiply: Callable[[np.ndarray], np.ndarray], basis: np.ndarray) -> np.ndarray:
    """Return `multiply(basis)`, computed for a few columns at a time, so that a fit's threads can share the work."""
    blocks = np.split(basis, range(_BLOCK_COLUMNS, basis.shape[1], _BLOCK_COLUMNS), axis=1)
    return np.hstack(map_in_pool(multiply, blocks))
