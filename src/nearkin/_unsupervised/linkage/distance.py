"""The distance between two records of one table: the fraction of their information on which they disagree.

Unlike the match weights, it barely adapts to the presumed matches, so related but distinct records cannot train it to
ignore their differences.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._serialization import FloatArray
from nearkin._unsupervised.linkage.comparisons import EQUAL, LEVELS_PER_NAT, MAX_SIMILAR, MISSING, ONE_EDIT
from nearkin._unsupervised.linkage.fields import LinkageField
from nearkin._unsupervised.linkage.match_weights import ONE_EDIT_BIN

# Limits on the fraction of a field's information that is credited to similar but unequal values.
_MAX_CREDIT, _MAX_TEXT_CREDIT = 0.95, 0.8
_NOISE_NATS = 5  # Numbers as close as one random pair in exp(5) get the maximum credit.
_ROW_TEXT_WEIGHT = 0.3
_PRIOR_LOSS = 0.5  # In nats. Keeps records with few comparable fields from being close.


@dataclass(frozen=True)
class RecordDistance:
    """Lookup tables of the information that a pair of records loses at each agreement level."""

    information: np.ndarray  # (n_fields,) in nats
    losses: np.ndarray  # (n_fields, n_levels) in nats

    @classmethod
    def from_fields(
        cls,
        fields: Sequence[LinkageField],
        field_weights: np.ndarray,
        random_counts: FloatArray,
        separations: FloatArray,
    ) -> Self:
        """Build the tables from each field's entropy, scaled by the user's `field_weights`.

        `random_counts` is `count_levels` of random pairs, and `separations` is `MatchWeights.separations`.
        """
        information, credits = np.empty(len(fields)), np.ones((len(fields), MISSING + 1))
        levels = np.arange(ONE_EDIT)
        for index, (field, counts) in enumerate(zip(fields, random_counts, strict=False)):
            entropy = max(field.entropy, 1e-9)
            if field.numeric_values is None:
                credits[index, :ONE_EDIT] = _MAX_TEXT_CREDIT * (levels / MAX_SIMILAR) ** 2
            else:
                credits[index, :ONE_EDIT] = (levels / LEVELS_PER_NAT / _NOISE_NATS) ** 2
            edit_nats = -np.log((counts[ONE_EDIT_BIN:].sum() + 1e-3) / (counts.sum() + 1))
            credits[index, ONE_EDIT] = min(edit_nats / entropy, _MAX_TEXT_CREDIT)
            # A field of unique values counts only as far as matches agree in it: a name does, and a GUID does not.
            information[index] = entropy * (separations[index] if entropy >= np.log(len(field.codes)) else 1)
        credits[:, :EQUAL] = np.minimum(credits[:, :EQUAL], _MAX_CREDIT)
        information *= field_weights
        return cls(information.astype(np.float32), ((1 - credits) * information[:, None]).astype(np.float32))

    def compute_distances(self, levels: np.ndarray) -> FloatArray:
        """Return a distance in [0, 1] for each pair, ignoring missing cells.

        `levels` has shape (n_fields + 1, n_pairs).
        """
        total_loss = sum(losses.take(field_levels) for losses, field_levels in zip(self.losses, levels, strict=False))
        field_distances = (total_loss + _PRIOR_LOSS) / (self.information @ (levels[:-1] != MISSING) + _PRIOR_LOSS)
        text_distances = 1 - levels[-1] / np.float32(MAX_SIMILAR)
        return np.where(
            levels[-1] == MISSING,
            field_distances,
            field_distances + _ROW_TEXT_WEIGHT * (text_distances - field_distances),
        )
