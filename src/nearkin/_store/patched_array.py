"""A matrix whose rows can be replaced without copying the others."""

from dataclasses import dataclass, field

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._search.appendable import append_rows, copy_with_capacity
from nearkin._serialization import FloatArray, IntArray

MAX_PATCH_FRACTION = 1 / 64  # of `len(PatchedArray.base)`; above it, the patches are merged into a new base


@dataclass(frozen=True, eq=False)
class PatchedArray:
    """A copy-on-write matrix: `base`, except for the rows at the sorted `patch_indices`, which are `patch_rows`."""

    base: FloatArray
    patch_indices: IntArray = field(default_factory=lambda: np.empty(0, np.int64))
    patch_rows: FloatArray = field(default_factory=lambda: np.empty(0))

    @cached_property
    def merged(self) -> FloatArray:
        """The matrix with the patches applied: `base` itself if there are none, and otherwise a copy."""
        if not len(self.patch_indices):
            return self.base
        merged = copy_with_capacity(self.base)
        merged[self.patch_indices] = self.patch_rows
        return merged

    def with_changes(self, indices: IntArray, rows: FloatArray, appended_rows: FloatArray) -> "PatchedArray":
        """Return the matrix with `rows` at `indices`, followed by `appended_rows`. This one is unchanged."""
        if len(self.patch_indices) > MAX_PATCH_FRACTION * len(self.base):
            return PatchedArray(self.merged).with_changes(indices, rows, appended_rows)
        base = append_rows(self.base, appended_rows)
        if not len(indices):
            return PatchedArray(base, self.patch_indices, self.patch_rows)
        patch_indices, latest_indices = np.unique(np.r_[indices, self.patch_indices], return_index=True)
        return PatchedArray(
            base, patch_indices, np.vstack([rows, self.patch_rows.reshape(-1, rows.shape[1])])[latest_indices]
        )

    def apply_patches(self, indices: IntArray, rows: FloatArray) -> None:
        """Update `rows`, which equal `base[indices]`, in place to equal `merged[indices]`. Index -1 is skipped."""
        if len(self.patch_indices):
            patch_offsets = np.searchsorted(self.patch_indices, indices)
            is_patched = self.patch_indices.take(patch_offsets, mode="clip") == indices
            rows[is_patched] = self.patch_rows[patch_offsets[is_patched]]
