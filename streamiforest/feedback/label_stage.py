"""The pipeline stage that learns from labels, between calibration and the decision."""

import math
from typing import Any, cast

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE
from streamiforest.compiler.closures import create_closure, get_call_types
from streamiforest.features.entity_stage import HISTORY_KINDS
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.feedback.anomaly_clusters import (
    MIN_SURPRISAL,
    SURPRISAL_COLUMN,
    AnomalyClusters,
    AnomalyClustersState,
)
from streamiforest.feedback.boosted_trees import (
    NODE_COUNT,
    NODE_DTYPE,
    TREE_COUNT,
    export_trees,
    fit_classifier,
    import_classifier,
)
from streamiforest.feedback.entity_labels import (
    DECAY_SECONDS,
    ENTITY_LABELS_DTYPE,
    LABEL_FEATURE_KINDS,
    add_entity_labels,
    compute_entity_key,
)
from streamiforest.feedback.event_store import NO_LABEL, NO_SLOT, EventStore, EventStoreState
from streamiforest.feedback.label_kernels import LabelArrays, process_rows, rescore_events
from streamiforest.feedback.rank_mapping import create_identity_mapping, fit_rank_mapping
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.statistics.lru_table import (
    ColumnGroup,
    LruHashTable,
    LruHashTableState,
    find_slot,
)
from streamiforest.statistics.robust_estimators import GOLDEN_RATIO_CONJUGATE

MIN_ANOMALY_COUNT = 20
"""No trees are fitted to fewer anomaly labels."""
REFIT_GROWTH = 0.25
REFIT_INTERVAL_EVENTS = 65_536
MAPPING_SAMPLE_SIZE = 16_384
MAX_TRAINING_ROWS = 16_000
MAX_TRAINING_VALUES = 600_000
MAX_NORMALS_PER_ANOMALY = 100
# The trees' odds count half with this many anomaly labels, and far less with fewer.
_HALF_TRUST_ANOMALY_COUNT = 50
_SETTLED_NORMAL_COUNT = 20  # more normal labels no longer change a cluster's limit
_CALL_TYPES = get_call_types(
    np.zeros((1, 1)), np.zeros((1, 1)), np.zeros(1, SCORE_RESULT_DTYPE), 0, 0, True, True
)


class LabelCounts(msgspec.Struct):
    """What became of the labels so far."""

    anomalous: int = 0
    normal: int = 0
    """Events whose present label is the one or the other."""
    repeated: int = 0
    corrected: int = 0
    """Labels that equalled an event's earlier label, and those that replaced or retracted it."""
    unknown: int = 0
    """Labels for an id that was never seen, or has expired."""


class LabelSchedule(msgspec.Struct):
    """The counts that decide when the model is refitted."""

    event_count: int = 0
    is_active: bool = False
    has_new_labels: bool = False
    new_anomaly_count: int = 0
    cluster_change_count: int = 0
    fitted_anomaly_count: int = 0
    refit_count: int = 0


class LabelStageState(msgspec.Struct):
    schedule: LabelSchedule
    counts: LabelCounts
    store: EventStoreState
    entities: LruHashTableState
    clusters: AnomalyClustersState
    trees: np.ndarray
    mapping: np.ndarray


class LabelStage:
    """Stores each event's features, and adjusts scores by the labels of earlier events.

    An event's odds of being labelled an anomaly are the sum of two terms: a prior that is
    inversely proportional to its p-value, and the odds from boosted trees. Normal labels on similar
    anomalies limit both. The sum is mapped back to a p-value by its rank among recent events.
    Until the first label, scores are not touched.

    Attributes
    ----------
    keys : list of FeatureKey
        The columns of the stored features.
    features, model_log_odds : ndarray
        For each row of the latest call: its features and the trees' log odds.
    """

    def __init__(self, layout: MatrixLayout) -> None:
        import_classifier()  # It takes about a second, which must not fall inside a live stream.
        settings = layout.raw.settings
        self.schedule, self.counts = LabelSchedule(), LabelCounts()
        self.store = EventStore(len(settings.entities))
        self.clusters = AnomalyClusters()
        self.trees = np.zeros((0, NODE_COUNT), NODE_DTYPE)
        self.keys: list[FeatureKey] = []
        self._mapping = create_identity_mapping()
        self._entities = LruHashTable(settings.max_entities)
        labels = ColumnGroup(["labels"], np.zeros((), ENTITY_LABELS_DTYPE))
        self._entities.apply_columns(labels=labels)
        self.apply_layout(layout)

    def apply_layout(self, layout: MatrixLayout) -> None:
        """Remap the stored features after a schema change."""
        copied_keys = [
            key
            for key in layout.keys
            if key in layout.weights or key.kind in ("presence", "ratio_deviation", *HISTORY_KINDS)
        ]
        self._source_columns = np.array([layout.columns[key] for key in copied_keys], np.int64)
        self._id_column = cast(int, layout.raw.event_id_column)
        self._bound_events: RecordArray | None = None
        keys = [FeatureKey("surprisal"), FeatureKey("key"), *copied_keys]
        for field in layout.raw.settings.entities:
            keys += [FeatureKey(kind, field) for kind in LABEL_FEATURE_KINDS]
        if keys != self.keys:
            self.keys = keys
            self.store.apply_keys(keys)
            self.clusters.apply_keys(keys)
            self._allocate_buffers(1)
            self.trees = self.trees[:0]
            if self.schedule.is_active:
                self._refit_model()

    def process_rows(
        self,
        raw_values: FloatArray,
        feature_matrix: FloatArray,
        score_results: RecordArray,
        row_count: int,
        learn: bool,
    ) -> None:
        """Adjust the first `row_count` of `score_results`. If `learn`, store the rows too."""
        schedule = self.schedule
        if learn:
            self.store.reserve_slots(row_count)
        if row_count > len(self.features):
            self._allocate_buffers(row_count)
        if self._bound_events is not self.store.events:
            self._bind_kernel()
        self._process_rows(
            raw_values,
            feature_matrix,
            score_results,
            row_count,
            schedule.event_count,
            schedule.is_active,
            learn,
        )
        if learn:
            schedule.event_count += row_count

    def update_model(self) -> None:
        """Refit what is due. Call it after every 256th event, once the alerts are explained."""
        schedule = self.schedule
        event_count = schedule.event_count
        is_power_of_two = event_count.bit_count() == 1
        if not schedule.is_active:
            return
        # A young stream's label features still drift, so its mapping is refitted more often.
        mapping_interval = min(2 ** event_count.bit_length() // 16, MAPPING_SAMPLE_SIZE)
        is_mapping_due = not event_count % mapping_interval
        # Each of a cluster's first normal labels moves a few events across the threshold.
        max_change_count = min(event_count // 1024, 16) + 1
        if schedule.has_new_labels and (is_power_of_two or not event_count % REFIT_INTERVAL_EVENTS):
            self._refit_model()
        elif is_mapping_due or schedule.cluster_change_count >= max_change_count:
            self._refit_mapping(self._list_recent_slots(), are_trees_new=False)

    def learn_label(self, id_hash: float, label: int) -> bool:
        """Give an event the label 1, 0 or NO_LABEL. Returns whether the event is stored."""
        store, schedule, counts = self.store, self.schedule, self.counts
        slot = store.find_slot(id_hash)
        if slot == NO_SLOT:
            counts.unknown += 1
            return False
        _, event_index, _, _, _, _, _, previous_label, _ = store.events.item(slot)
        if label == previous_label:
            counts.repeated += label != NO_LABEL
            return True
        normal_change = (label == 0) - (previous_label == 0)
        anomaly_change = (label == 1) - (previous_label == 1)
        counts.corrected += previous_label != NO_LABEL
        counts.normal += normal_change
        counts.anomalous += anomaly_change
        event = store.events[slot]
        event["label"], event["label_delay"] = label, schedule.event_count - event_index
        if label == 1:
            store.retain_event(slot)
        if store.entity_hashes.size:
            self._add_entity_labels(slot, normal_change + anomaly_change, anomaly_change)
        if not schedule.is_active:
            schedule.is_active = True
            self._refit_model()
        if store.features.item(slot, SURPRISAL_COLUMN) >= MIN_SURPRISAL:
            features, event_count = store.features[slot], schedule.event_count
            clusters = self.clusters.clusters
            count = self.clusters.add_label(features, event_count, normal_change, anomaly_change)
            if self.clusters.clusters is not clusters:
                self._bound_events = None
            schedule.cluster_change_count += 0 < count <= _SETTLED_NORMAL_COUNT
        schedule.has_new_labels = True
        schedule.new_anomaly_count += abs(anomaly_change)
        if anomaly_change and (
            schedule.new_anomaly_count >= REFIT_GROWTH * schedule.fitted_anomaly_count
        ):
            self._refit_model()
        return True

    def get_entity_labels(self, entity_hash: float, entity_index: int) -> Record:
        """Return an entity's ENTITY_LABELS_DTYPE record."""
        entities, key = self._entities, compute_entity_key(entity_hash, entity_index)
        slot = find_slot(entities.slots, entities.key_count, key, False)[1]
        return entities.arrays["labels"][slot, 0]

    def describe_model(self) -> dict[str, Any]:
        """Return the sizes of the store and the model, for people."""
        return {
            "label_counts": msgspec.structs.asdict(self.counts),
            "stored_event_count": self.store.used_count,
            "bytes_per_event": self.store.bytes_per_event,
            "tree_count": len(self.trees),
            "refit_count": self.schedule.refit_count,
        }

    def export_state(self) -> LabelStageState:
        """Return the state. It shares arrays with this stage."""
        return LabelStageState(
            self.schedule,
            self.counts,
            self.store.export_state(),
            self._entities.export_state(),
            self.clusters.export_state(),
            self.trees,
            self._mapping,
        )

    def restore_state(self, state: LabelStageState) -> None:
        """Continue from `export_state`, under the same layout."""
        self.schedule, self.counts = state.schedule, state.counts
        self.store.restore_state(state.store)
        self._entities.restore_state(state.entities)
        self.clusters.restore_state(state.clusters)
        self.trees = np.zeros((TREE_COUNT if state.trees.size else 0, NODE_COUNT), NODE_DTYPE)
        restore_array("label trees", self.trees, state.trees)
        restore_array("label mapping", self._mapping, state.mapping)
        max_index = self.trees["feature_index"].max(initial=0)
        check_invariant(max_index < len(self.keys), f"a label tree splits on feature {max_index}")
        event_count = self.schedule.event_count
        check_invariant(0 <= event_count < 2**62, f"the label stage has {event_count} events")

    def _add_entity_labels(self, slot: int, label_change: int, anomaly_change: int) -> None:
        entities, store = self._entities, self.store
        hashes = store.entity_hashes[slot]
        previous_slots = entities.slots
        entities.reserve_slots(len(hashes))
        if entities.slots is not previous_slots:
            self._bound_events = None
        table = entities.slots, entities.key_count, entities.arrays["labels"]
        _, _, time, event_time, *_ = store.events.item(slot)
        add_entity_labels.call(*table, hashes, time, event_time, label_change, anomaly_change)
        if anomaly_change >= 0:
            return
        # A retracted anomaly may have been the entity's first or last.
        anomaly_slots = np.flatnonzero(store.events["label"][: store.used_count] == 1)
        for index, entity_hash in enumerate(hashes.tolist()):
            own_slots = anomaly_slots[store.entity_hashes[anomaly_slots, index] == entity_hash]
            if len(times := np.sort(store.events["time"][own_slots])):
                run_starts = times[np.diff(times, prepend=-math.inf) > DECAY_SECONDS[-1]]
                labels = self.get_entity_labels(entity_hash, index)
                labels["first_anomaly_time"] = run_starts[-1]
                labels["last_anomaly_time"] = times[-1]
                labels["last_anomaly_event_time"] = store.events["event_time"][own_slots].max()

    def _refit_model(self) -> None:
        schedule, store = self.schedule, self.store
        anomaly_slots, normal_slots = self._list_training_slots()
        schedule.fitted_anomaly_count = anomaly_count = len(anomaly_slots)
        schedule.has_new_labels, schedule.new_anomaly_count = False, 0
        if min(anomaly_count, len(normal_slots)) >= MIN_ANOMALY_COUNT:
            max_row_count = min(MAX_TRAINING_ROWS, MAX_TRAINING_VALUES // len(self.keys))
            anomalies = _sample_slots(anomaly_slots, max(max_row_count // 4, MIN_ANOMALY_COUNT))
            normal_count = min(max_row_count, MAX_NORMALS_PER_ANOMALY * anomaly_count)
            normals = _sample_slots(normal_slots, max(normal_count - len(anomalies), 100))
            slots = np.concatenate([anomalies, normals])
            labels = np.arange(len(slots)) < len(anomalies)
            classifier = fit_classifier(store.features[slots], labels, SURPRISAL_COLUMN)
            sampling_ratio = (len(normals) / len(normal_slots)) / (len(anomalies) / anomaly_count)
            trust = 1 / (1 + (_HALF_TRUST_ANOMALY_COUNT / anomaly_count) ** 2)
            self.trees = export_trees(classifier, math.log(sampling_ratio * trust))
            schedule.refit_count += 1
        elif self.counts.anomalous < MIN_ANOMALY_COUNT:  # The labels were retracted.
            self.trees = self.trees[:0]
        slots = self._list_recent_slots()
        self.clusters.fit_scales(store.features[slots[-MAPPING_SAMPLE_SIZE // 4 :]])
        self._refit_mapping(slots, are_trees_new=True)

    def _list_training_slots(self) -> tuple[IntArray, IntArray]:
        """Return the slots of the anomalies and of the normal events.

        Often only anomalies or only alerts are labelled. So an unlabelled event counts as normal
        once it is older than most events were when their labels arrived.
        """
        events = self.store.events[: self.store.used_count]
        labels = events["label"].copy()
        delays = events["label_delay"][labels != NO_LABEL]
        max_delay = np.quantile(delays, 0.75) if len(delays) else math.inf
        is_mature = events["event_index"] <= self.schedule.event_count - max_delay
        is_normal = (labels == 0) | ((labels == NO_LABEL) & is_mature)
        # Retained events that outlive the others are nearly all anomalous, and would skew the odds.
        is_recent = events["event_index"] >= self.schedule.event_count - len(events)
        return np.flatnonzero(labels == 1), np.flatnonzero(is_normal & is_recent)

    def _list_recent_slots(self) -> IntArray:
        event_count = self.schedule.event_count
        count = min(max(event_count // 2, MAPPING_SAMPLE_SIZE // 8), MAPPING_SAMPLE_SIZE)
        slots = self.store.list_recent_slots(event_count, count)
        return slots[self.store.events["score"][slots] > 0]  # without the warm-up events

    def _refit_mapping(self, slots: IntArray, are_trees_new: bool) -> None:
        store, log_odds = self.store, np.zeros(len(slots))
        self.schedule.cluster_change_count, self._bound_events = 0, None
        if not len(slots):
            return
        rescore_events.call(self._get_arrays(), slots, are_trees_new, log_odds)
        surprisals = store.features[slots, SURPRISAL_COLUMN].astype(np.float64)
        self._mapping = fit_rank_mapping(log_odds, surprisals, store.events["score"][slots])

    def _allocate_buffers(self, row_count: int) -> None:
        self.features = np.zeros((row_count, len(self.keys)), np.float32)
        self.model_log_odds = np.zeros(row_count)
        self._bound_events = None

    def _bind_kernel(self) -> None:
        """Make `_process_rows` current. Setting `_bound_events` to None marks it as stale."""
        self._process_rows = create_closure(process_rows, (self._get_arrays(),), _CALL_TYPES)
        self._bound_events = self.store.events

    def _get_arrays(self) -> LabelArrays:
        entities, store, clusters = self._entities, self.store, self.clusters
        return LabelArrays(
            self._source_columns,
            self._id_column,
            entities.slots,
            entities.key_count,
            entities.arrays["labels"],
            store.events,
            store.links,
            store.counters,
            store.entity_hashes,
            store.features,
            clusters.scales,
            clusters.clusters,
            clusters.coordinates,
            clusters.point,
            self.trees,
            self._mapping,
            self.features,
            self.model_log_odds,
        )


def _sample_slots(slots: IntArray, max_count: int) -> IntArray:
    """Return an evenly spread sample, which no period in the stream can align with."""
    if len(slots) <= max_count:
        return slots
    fractions = np.arange(max_count) * GOLDEN_RATIO_CONJUGATE % 1
    return slots[np.sort((fractions * len(slots)).astype(np.int64))]
