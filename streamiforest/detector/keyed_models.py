"""`by`: a model for each frequent key, and a shared model for keys that are new or rare."""

import math
from collections import OrderedDict
from itertools import chain

import msgspec
import numpy as np

from streamiforest.alerts.attributor import Attribution
from streamiforest.alerts.decision_policy import DecisionPolicy
from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE
from streamiforest.detector.scoring_model import ScoringModel, ScoringModelState
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.serialization.container import check_invariant
from streamiforest.statistics.record_arrays import remap_state
from streamiforest.statistics.robust_estimators import GOLDEN_RATIO_CONJUGATE

# The shared model also learns this share of the other events, so that it stays current.
_SHARED_SAMPLE_RATE = 1 / 8
_MIN_BUFFER_BUDGET_BYTES = 64 * 2**20
_BUFFER_OVERHEAD_BYTES = 256
_IDLE_GAP_COUNT = 8


class WarmupBuffer(msgspec.Struct, gc=False):
    """The feature rows of a key that has no model yet."""

    key: float
    first_event_count: int
    rows: bytearray
    last_event_count: int = 0


class KeyedModelState(msgspec.Struct):
    key: float
    last_event_count: int
    model: ScoringModelState


class KeyedModelRegistryState(msgspec.Struct):
    models: list[KeyedModelState]
    buffers: list[WarmupBuffer]
    buffer_columns: list[FeatureKey]


class KeyedModelRegistry:
    """Routes each row to its key's model. Models and buffers are kept in order of last use."""

    def __init__(self, layout: MatrixLayout, shared_model: ScoringModel) -> None:
        self._layout, self._shared_model = layout, shared_model
        self._settings = layout.raw.settings
        self._models: OrderedDict[float, ScoringModel] = OrderedDict()
        self._last_event_counts: dict[float, int] = {}
        self._buffers: OrderedDict[float, WarmupBuffer] = OrderedDict()
        self._buffered_bytes = 0

    def __len__(self) -> int:
        return len(self._models)

    @property
    def latest_model(self) -> ScoringModel:
        """The most recently used key's model, or else the shared model."""
        return next(reversed(self._models.values()), self._shared_model)

    def apply_layout(self, layout: MatrixLayout) -> None:
        """Remap the state after a schema change."""
        old_columns, self._layout = self._layout.keys, layout
        for model in self._models.values():
            model.apply_layout(layout)
        self._remap_buffers(old_columns)

    def get_scoring_model(self, key: float) -> ScoringModel:
        """Return the model that would score a row with `key`."""
        model = self._models.get(key)
        return model if model is not None and model.is_ready else self._shared_model

    def process_rows(
        self,
        keys: list[float],
        feature_matrix: FloatArray,
        score_results: RecordArray,
        previous_event_count: int,
        policy: DecisionPolicy,
    ) -> dict[int, Attribution]:
        """Score and learn one row for each of `keys`, as `ScoringModel.process_rows` does.

        Models are independent of each other, so each processes all its rows in one call.
        """
        row_count, shared_model = len(keys), self._shared_model
        row_indices, sampled_indices = self._route_rows(keys, feature_matrix, previous_event_count)
        if len(row_indices) == 1 and len(sampled_indices) in (0, row_count):  # nothing to sort
            if sampled_indices:
                shared_model.process_rows(feature_matrix, score_results, row_count, None)
            return row_indices.popitem()[0].process_rows(
                feature_matrix, score_results, row_count, policy
            )
        # The shared model comes first, so that a sampled row's own model replaces its result.
        scored_indices = row_indices.pop(shared_model, [])
        row_indices = {shared_model: sorted(scored_indices + sampled_indices)} | row_indices
        order = [*chain.from_iterable(row_indices.values())]
        sorted_matrix = feature_matrix.take(order, axis=0)
        sorted_results = np.zeros(len(order), SCORE_RESULT_DTYPE)
        attributions, start = {}, 0
        for model, indices in row_indices.items():
            is_scoring = model is not shared_model or scored_indices
            model_attributions = model.process_rows(
                sorted_matrix[start:],
                sorted_results[start:],
                len(indices),
                policy if is_scoring else None,
            )
            for offset, attribution in model_attributions.items():
                if model is not shared_model or indices[offset] in scored_indices:
                    attributions[indices[offset]] = attribution
            start += len(indices)
        # Each row takes its last result. In "clip" mode, `take` needs no temporary array.
        positions = np.zeros(row_count, np.int64)
        np.maximum.at(positions, order, np.arange(len(order)))
        sorted_matrix.take(positions, 0, feature_matrix[:row_count], "clip")
        sorted_results.take(positions, 0, score_results[:row_count], "clip")
        return attributions

    def buffer_row(self, key: float, row: FloatArray, event_count: int) -> None:
        """Keep a feature row until its key has `grace_period` of them, and then fit a model."""
        if math.isnan(key):
            return
        buffer = self._pop_buffer(key) or WarmupBuffer(key, event_count, bytearray())
        buffer.rows += row.tobytes()
        buffer.last_event_count = event_count
        full_buffer_bytes = self._settings.grace_period * row.nbytes
        if len(buffer.rows) >= full_buffer_bytes:
            self._create_model(buffer, event_count)
            return
        self._buffers[key] = buffer
        self._buffered_bytes += len(buffer.rows) + _BUFFER_OVERHEAD_BYTES
        # The budget lets `max_keys` keys warm up concurrently.
        budget_bytes = self._settings.max_keys * (full_buffer_bytes + _BUFFER_OVERHEAD_BYTES)
        while self._buffered_bytes > max(_MIN_BUFFER_BUDGET_BYTES, budget_bytes):
            # Plain LRU eviction would let no key finish where too many arrive in rotation.
            oldest = next(iter(self._buffers.values()))
            is_oldest_ahead = key in self._buffers and len(oldest.rows) > len(buffer.rows)
            is_oldest_kept = is_oldest_ahead and not _is_idle(oldest, row.nbytes, event_count)
            self._pop_buffer(key if is_oldest_kept else oldest.key)

    def export_state(self) -> KeyedModelRegistryState:
        """Return the state. It shares arrays with the models."""
        models = [
            KeyedModelState(key, self._last_event_counts[key], model.export_state())
            for key, model in self._models.items()
        ]
        return KeyedModelRegistryState(models, [*self._buffers.values()], self._layout.keys)

    def restore_state(self, state: KeyedModelRegistryState) -> None:
        """Continue from `export_state`, under the same layout."""
        for stored in state.models:
            self._last_event_counts[stored.key] = stored.last_event_count
            self._models[stored.key] = ScoringModel(self._layout, self._shared_model)
            self._models[stored.key].restore_state(stored.model)
        row_bytes = 8 * len(state.buffer_columns)
        for buffer in state.buffers:
            message = f"a warm-up buffer has {len(buffer.rows)} bytes, in rows of {row_bytes}"
            check_invariant(row_bytes and len(buffer.rows) % row_bytes == 0, message)
            self._buffers[buffer.key] = buffer
        self._remap_buffers(state.buffer_columns)

    def _route_rows(
        self, keys: list[float], feature_matrix: FloatArray, event_count: int
    ) -> tuple[dict[ScoringModel, list[int]], list[int]]:
        """Return the rows that each model scores, and those that the shared model only learns."""
        row_indices: dict[ScoringModel, list[int]] = {}
        sampled_indices, models = [], self._models
        for index, key in enumerate(keys):
            model = models.get(key)
            if model is None:
                self.buffer_row(key, feature_matrix[index], event_count + index)
                model = self._shared_model
            else:
                models.move_to_end(key)
                self._last_event_counts[key] = event_count + index
                if not model.is_ready:  # it learns at once, since that routes the key's next row
                    row = feature_matrix[index : index + 1].copy()
                    model.process_rows(row, np.zeros(1, SCORE_RESULT_DTYPE), 1, None)
                    model = self._shared_model
                # Not periodic, since keys that arrive in rotation would alias with a period.
                elif (event_count + index) * GOLDEN_RATIO_CONJUGATE % 1 < _SHARED_SAMPLE_RATE:
                    sampled_indices.append(index)
            if model in row_indices:
                row_indices[model].append(index)
            else:
                row_indices[model] = [index]
        return row_indices, sampled_indices

    def _create_model(self, buffer: WarmupBuffer, event_count: int) -> None:
        if len(self._models) >= self._settings.max_keys:
            oldest_key = next(iter(self._models))
            # Only a key that was idle for the whole warm-up is evicted, or keys would thrash.
            if self._last_event_counts[oldest_key] > buffer.first_event_count:
                return
            del self._models[oldest_key], self._last_event_counts[oldest_key]
        model = self._models[buffer.key] = ScoringModel(self._layout, self._shared_model)
        self._last_event_counts[buffer.key] = event_count
        model.fit_warmup_rows(np.frombuffer(buffer.rows).reshape(-1, self._layout.width))

    def _pop_buffer(self, key: float) -> WarmupBuffer | None:
        buffer = self._buffers.pop(key, None)
        if buffer is not None:
            self._buffered_bytes -= len(buffer.rows) + _BUFFER_OVERHEAD_BYTES
        return buffer

    def _remap_buffers(self, old_columns: list[FeatureKey]) -> None:
        # Buffers can be many, so the columns are matched once. The appended column is all NaN.
        sources = np.full(self._layout.width, len(old_columns))
        remap_state(np.arange(len(old_columns)), old_columns, sources, self._layout.keys)
        self._buffered_bytes = 0
        for buffer in self._buffers.values():
            rows = np.frombuffer(buffer.rows).reshape(-1, len(old_columns))
            rows = np.column_stack([rows, np.full(len(rows), np.nan)])
            buffer.rows = bytearray(rows.take(sources, axis=1).tobytes())
            self._buffered_bytes += len(buffer.rows) + _BUFFER_OVERHEAD_BYTES


def _is_idle(buffer: WarmupBuffer, row_bytes: int, event_count: int) -> bool:
    """Return whether a key has been absent for many times its mean gap."""
    gap_count = max(1, len(buffer.rows) // row_bytes - 1)
    mean_gap = (buffer.last_event_count - buffer.first_event_count) / gap_count
    return event_count - buffer.last_event_count > _IDLE_GAP_COUNT * mean_gap
