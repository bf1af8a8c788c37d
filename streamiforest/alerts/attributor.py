"""Divides a candidate's score among its features, by the model that scored it."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType

import msgspec
import numpy as np

from streamiforest.alerts.decision_policy import DecisionPolicy
from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.calibration.calibrator import (
    MIN_NOVELTY_SURPRISAL,
    NOVELTY_LOG_PENALTY,
    Calibrator,
)
from streamiforest.compiler.closures import call_closure, create_closure, get_call_types
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.features.novelty import NOVELTY_RESULT_DTYPE, NoveltyKind, NoveltyStage
from streamiforest.forest import Ensemble
from streamiforest.schema.feature_layout import FeatureKey

_MAX_ATTRIBUTED_FEATURES = 24
_CALL_TYPES = get_call_types(np.zeros((1, 1)), np.zeros(1, NOVELTY_RESULT_DTYPE), 0)


class Attribution(msgspec.Struct, gc=False):
    """What a model knew of one row when it scored it."""

    keys: list[FeatureKey]
    shares: list[float]
    """The leading features and their shares of the score, in descending order of share."""
    typical_values: dict[FeatureKey, float]
    """Each feature's median in the window; for a category, the hash of its mode."""
    range_exceedance: float = 0.0
    is_keyed: bool = False
    """Whether `typical_values` are those of the row's own `by` key."""
    has_distinct_fields: bool = False
    """Whether each of `keys` is known to be the only one of its field."""
    novelties: Mapping[FeatureKey, NoveltyKind] = MappingProxyType({})
    label_clauses: Mapping[FeatureKey, str] = MappingProxyType({})
    """What labels add to the text of a feature's reason."""

    def scale_shares(self, factor: float) -> dict[FeatureKey, float]:
        """Return each feature's share times `factor`."""
        return {key: share * factor for key, share in zip(self.keys, self.shares, strict=True)}

    def set_shares(self, shares: dict[FeatureKey, float]) -> None:
        """Replace `keys` and `shares`. Equal shares keep their order."""
        self.keys = sorted(shares, key=shares.__getitem__, reverse=True)
        self.shares = [shares[key] for key in self.keys]
        self.has_distinct_fields = False


class Attributor:
    """Attributes one model's candidates. It is valid until the model's columns change."""

    def __init__(
        self,
        forest: Ensemble,
        novelty: NoveltyStage,
        calibrator: Calibrator,
        layout: MatrixLayout,
        column_keys: list[FeatureKey | None],
        is_keyed: bool,
    ) -> None:
        self._novelty, self._calibrator, self._is_keyed = novelty, calibrator, is_keyed
        self._keys = [key for key in column_keys if key]
        self._columns = np.array([j for j, key in enumerate(column_keys) if key], np.int64)
        self._score_terms = [term for term in layout.score_terms.items() if term[0].field]
        fields = {key.field for key in self._keys}
        # A feature without a field is reported under the time field, which may be another's.
        self._has_distinct_fields = len(fields - {""}) == len(self._keys)
        self._typical_values: dict[FeatureKey, float] = {}
        count = min(len(self._keys), _MAX_ATTRIBUTED_FEATURES)
        self._key_indices, self._shares = np.zeros(count, np.int64), np.zeros(count)
        buffers = np.zeros(len(column_keys)), self._key_indices, self._shares
        self._rank_columns = create_closure(
            _rank_columns, (forest.create_attributor(), self._columns, *buffers), _CALL_TYPES
        )

    def set_typical_values(self, column_medians: FloatArray) -> None:
        """Give later attributions these medians, and the categories' present modes."""
        medians = zip(self._keys, column_medians[self._columns].tolist(), strict=True)
        self._typical_values = dict(medians) | self._novelty.get_mode_hashes()

    def attribute_rows(
        self,
        feature_matrix: FloatArray,
        raw_scores: FloatArray,
        score_results: RecordArray,
        start: int,
        stop: int,
        policy: DecisionPolicy,
        attributions: dict[int, Attribution],
    ) -> None:
        """Add the candidates among the scored rows `start:stop` to `attributions`, by row index.

        Call it before the forest replaces a tree or a subspace model.
        """
        inputs, results = self._novelty.forest_inputs, self._novelty.results
        get_key = self._keys.__getitem__
        for index in policy.find_candidates(score_results, start, stop):
            surprisal, score_offset, range_exceedance = self._rank_columns(inputs, results, index)
            attribution = attributions[index] = Attribution(
                [*map(get_key, self._key_indices.tolist())],
                self._shares.tolist(),
                self._typical_values,
                range_exceedance,
                self._is_keyed,
                self._has_distinct_fields,
            )
            if score_offset or surprisal > MIN_NOVELTY_SURPRISAL:
                raw_score = raw_scores.item(index) + score_offset
                self._add_score_terms(attribution, feature_matrix, index, raw_score)
                self._add_novelties(
                    attribution, feature_matrix, index, raw_score, surprisal, policy.max_p_value
                )

    def _add_score_terms(
        self, attribution: Attribution, feature_matrix: FloatArray, row_index: int, raw_score: float
    ) -> None:
        for key, column in self._score_terms:
            if (term := feature_matrix.item(row_index, column)) > 0:
                excess = max(raw_score - self._calibrator.compute_raw_score(0.5), term)
                shares = attribution.scale_shares(1 - term / excess)
                attribution.set_shares(shares | {key: term / excess})

    def _add_novelties(
        self,
        attribution: Attribution,
        feature_matrix: FloatArray,
        row_index: int,
        raw_score: float,
        max_surprisal: float,
        max_p_value: float,
    ) -> None:
        """Give a share to each novelty that is an alert in itself, or outranks the forest."""
        if max_surprisal <= MIN_NOVELTY_SURPRISAL:
            return

        def compute_raw_score(log_p_value: float) -> float:
            return self._calibrator.compute_row_score(self._novelty.results, row_index, log_p_value)

        min_score = min(raw_score, compute_raw_score(math.log(max_p_value)))
        novelty_score = compute_raw_score(NOVELTY_LOG_PENALTY - max_surprisal)
        if novelty_score < min_score:
            return
        novelties = attribution.novelties = {
            key: kind
            for key, kind, surprisal in self._novelty.list_novelties(feature_matrix, row_index)
            if surprisal > MIN_NOVELTY_SURPRISAL
            and compute_raw_score(NOVELTY_LOG_PENALTY - surprisal) >= min_score
        }
        if not novelties:
            return
        # Each has a larger share than the forest's whole score, unless that outranks them all.
        forest_weight = 0.0
        if attribution.keys and raw_score > compute_raw_score(math.log(min(0.5, 5 * max_p_value))):
            forest_weight = 3 * len(novelties) if raw_score > novelty_score else 0.9
        total_weight = len(novelties) + forest_weight
        shares = attribution.scale_shares(forest_weight / total_weight) if forest_weight else {}
        for key in novelties:
            shares[key] = shares.get(key, 0.0) + 1 / total_weight
        attribution.set_shares(shares)
        # In a long run of such alerts, some other field sets a small record by chance.
        leading_kind = novelties.get(attribution.keys[0])
        if leading_kind in ("missing", "new") and attribution.range_exceedance < 1:
            attribution.range_exceedance = 0.0


@compile_without_refcounts
def _rank_columns(
    attribute_row: Callable[..., None],
    columns: IntArray,
    contributions: FloatArray,
    indices: IntArray,
    shares: FloatArray,
    forest_inputs: FloatArray,
    novelty_results: RecordArray,
    row_index: int,
) -> tuple[float, float, float]:
    """Find the forest columns that contribute most to the score of one row.

    Parameters
    ----------
    attribute_row : closure
        From `Ensemble.create_attributor`.
    columns : ndarray of shape (used_column_count,)
        The forest columns that hold a feature.
    contributions : ndarray of shape (column_count,)
        Scratch space.
    indices, shares : ndarray of equal length, at most used_column_count
        Output: indices into `columns`, and their shares in descending order.

    Returns
    -------
    surprisal, score_offset, range_exceedance : float
        Those of `novelty_results[row_index]`, which NumPy is slow to read.
    """
    for column in range(len(contributions)):
        contributions[column] = 0.0
    call_closure(attribute_row, forest_inputs[row_index : row_index + 1], contributions)
    total = 0.0
    for column in range(len(contributions)):
        total += contributions[column]
    if not total:  # no feature is anomalous alone, so all contribute equally
        for column in range(len(contributions)):
            contributions[column] = abs(forest_inputs[row_index, column]) < np.inf
            total += contributions[column]
    for rank in range(len(shares)):
        shares[rank] = -1.0
    # An insertion sort that drops the smallest. Of equal shares, the later column comes first.
    for index in range(len(columns) - 1, -1, -1):
        share, rank = contributions[columns[index]] / (total or 1.0), len(shares) - 1
        if share > shares[rank]:
            while rank and share > shares[rank - 1]:
                indices[rank], shares[rank] = indices[rank - 1], shares[rank - 1]
                rank -= 1
            indices[rank], shares[rank] = index, share
    result = novelty_results[row_index]
    return result["surprisal"], result["score_offset"], result["range_exceedance"]
