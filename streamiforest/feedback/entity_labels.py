"""Each entity's confirmed anomalies, as features for its later events.

A compromised terminal's payments look like any other; only its labels set it apart. The windows
are those of the Fraud Detection Handbook (Le Borgne et al., 2022), as exponential decays.
"""

import math

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.statistics.lru_table import copy_slot, find_slot

DECAY_SECONDS = (86_400.0, 7 * 86_400.0, 30 * 86_400.0)
DECAY_COUNT = len(DECAY_SECONDS)

LABEL_FEATURE_KINDS = (
    "anomaly_count_1d",
    "anomaly_count_7d",
    "anomaly_count_30d",
    "anomaly_rate_1d",
    "anomaly_rate_7d",
    "anomaly_rate_30d",
    "seconds_since_last_anomaly",
    "seconds_since_first_anomaly",
)
LABEL_FEATURE_COUNT = len(LABEL_FEATURE_KINDS)

# Times are those of the labelled events, not of the labels' arrival.
ENTITY_LABELS_DTYPE = np.dtype(
    [
        ("label_count", "i8"),
        ("anomaly_count", "i8"),
        ("reference_time", "f8"),  # of the latest labelled event; the sums are decayed to it
        ("first_anomaly_time", "f8"),  # of the current run, which a gap of 30 days ends
        ("last_anomaly_time", "f8"),
        ("last_anomaly_event_time", "f8"),  # for reasons; the label clock lags by two events
        ("label_sums", "f8", (DECAY_COUNT,)),
        ("anomaly_sums", "f8", (DECAY_COUNT,)),
    ]
)
_NEVER_SECONDS = 1e12
_MIN_LABEL_SUM = 1e-9  # what rounding leaves after a retraction


@compile_without_refcounts
def compute_entity_key(entity_hash: float, entity_index: int) -> float:
    """Return the table key of an entity, so that equal values of two fields stay apart."""
    return entity_hash + entity_index


@compile_without_refcounts
def write_label_features(labels: Record, time: float, features: FloatArray, start: int) -> None:
    """Write the `LABEL_FEATURE_KINDS` features at `time` into `features[start:]`."""
    has_anomalies = labels["anomaly_count"] > 0
    for index in range(DECAY_COUNT):
        count = rate = 0.0
        if has_anomalies:
            anomaly_sum = max(labels["anomaly_sums"][index], 0.0)
            count = anomaly_sum * math.exp((labels["reference_time"] - time) / DECAY_SECONDS[index])
            rate = anomaly_sum / max(labels["label_sums"][index], _MIN_LABEL_SUM)
        features[start + index], features[start + DECAY_COUNT + index] = count, rate
    start += 2 * DECAY_COUNT
    features[start] = time - labels["last_anomaly_time"] if has_anomalies else _NEVER_SECONDS
    features[start + 1] = time - labels["first_anomaly_time"] if has_anomalies else _NEVER_SECONDS


@BoundKernel
@compile_without_refcounts
def add_entity_labels(
    slots: RecordArray,
    key_count: IntArray,
    entity_labels: RecordArray,
    entity_hashes: FloatArray,
    time: float,
    event_time: float,
    label_change: int,
    anomaly_change: int,
) -> None:
    """Add a label to each of one event's entities. Changes of -1 retract it.

    `slots`, `key_count` and `entity_labels` are an `LruHashTable` of ENTITY_LABELS_DTYPE.
    """
    for entity_index in range(len(entity_hashes)):
        if math.isnan(entity_hashes[entity_index]):
            continue
        key = compute_entity_key(entity_hashes[entity_index], entity_index)
        slot, source = find_slot(slots, key_count, key, True)
        copy_slot(entity_labels, slot, source)
        labels = entity_labels[slot, 0]
        reference_time = max(time, labels["reference_time"])
        for index in range(DECAY_COUNT):
            decay = math.exp((labels["reference_time"] - reference_time) / DECAY_SECONDS[index])
            weight = math.exp((time - reference_time) / DECAY_SECONDS[index])
            label_sums, anomaly_sums = labels["label_sums"], labels["anomaly_sums"]
            label_sums[index] = label_sums[index] * decay + label_change * weight
            anomaly_sums[index] = anomaly_sums[index] * decay + anomaly_change * weight
        labels["reference_time"] = reference_time
        if anomaly_change > 0:
            is_first = not labels["anomaly_count"]
            starts_run = is_first or time - labels["last_anomaly_time"] > DECAY_SECONDS[-1]
            if starts_run or time < labels["first_anomaly_time"]:
                labels["first_anomaly_time"] = time
            if is_first or time > labels["last_anomaly_time"]:
                labels["last_anomaly_time"] = time
            if is_first or not event_time <= labels["last_anomaly_event_time"]:
                labels["last_anomaly_event_time"] = event_time
        labels["label_count"] = max(labels["label_count"] + label_change, 0)
        labels["anomaly_count"] = max(labels["anomaly_count"] + anomaly_change, 0)
