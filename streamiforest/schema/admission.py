"""The policy for which new fields get a column, and when fields lose theirs.

A column costs memory for a whole window and time on every event, however few values it holds. So
a field that is sparse or short-lived must not get one as easily as a field in every event.
"""

from collections.abc import Mapping

from streamiforest.events.limits import MAX_FIELDS
from streamiforest.schema.field_statistics import FieldStatistics

type Fields = Mapping[str, FieldStatistics]

MAX_CANDIDATES = 2 * MAX_FIELDS
CHURN_DURATION_EVENTS = 8192

_FIELD_TIMEOUT_EVENTS = 24_576
_CANDIDATE_TIMEOUT_EVENTS = 8192
_PRUNE_INTERVAL_EVENTS = 2048
_MIN_TIMEOUT_EVENTS = 1024
_PERSISTENT_LIFETIME_EVENTS = 2048
_MIN_VALUE_COUNT = 32
_MIN_PERSISTENT_VALUE_COUNT = 16
# While fields and candidates are this few, columns are cheap, and a rare field needs fewer values.
_MAX_NARROW_FIELD_COUNT, _MIN_NARROW_VALUE_COUNT = 64, 4
_DENSE_VALUE_COUNT = 128
# With this many short-lived fields, the keys are taken to be data, as in a map keyed by user.
_MIN_CHURN_FIELD_COUNT = 8
# More are needed if they have few values, since a rare field can seem to have ended by chance.
_MIN_CHURN_RARE_COUNT = 32
# Sparse fields may raise the field count to this, or to a multiple of the median event's.
_MIN_FIELD_BUDGET = 256
_BUDGET_FACTOR, _PERSISTENT_BUDGET_FACTOR = 16, 64


def select_repeated_candidates(candidates: Fields) -> Fields:
    """Return the candidates with two values or more, the only ones that can be admitted."""
    return {path: field for path, field in candidates.items() if field.value_count > 1}


def has_key_churn(fields: Fields, candidates: Fields, event_count: int) -> bool:
    """Whether many fields have appeared repeatedly for a short time, and then stopped.

    `candidates` are those of `select_repeated_candidates`.
    """
    ended_counts = [
        field.value_count for field in candidates.values() if _has_ended(field, event_count)
    ]
    certain_count = sum(value_count >= _MIN_PERSISTENT_VALUE_COUNT for value_count in ended_counts)
    certain_count += sum(_is_short_lived(field, event_count) for field in fields.values())
    return certain_count >= _MIN_CHURN_FIELD_COUNT or len(ended_counts) >= _MIN_CHURN_RARE_COUNT


def select_expired_fields(fields: Fields, event_count: int, has_churn: bool) -> list[str]:
    """Return the paths of fields that have been absent for too long."""
    return [
        path
        for path, field in fields.items()
        if event_count - field.last_seen_at > _FIELD_TIMEOUT_EVENTS
        or (has_churn and _is_short_lived(field, event_count))
    ]


def select_admitted_fields(
    candidates: Fields, field_count: int, event_count: int, median_width: int, has_churn: bool
) -> list[str]:
    """Return the paths of the candidates that get a role now.

    `candidates` are those of `select_repeated_candidates`. `field_count` fields have a role
    already, and the median event has `median_width` values.
    """
    # Sparse fields join a young stream early, or the forest would keep changing under its
    # calibration.
    min_value_count = min(max(event_count // 128, 2), _MIN_VALUE_COUNT)
    min_lifetime = min(_PERSISTENT_LIFETIME_EVENTS, event_count // 2)
    is_narrow = field_count + len(candidates) <= _MAX_NARROW_FIELD_COUNT and not has_churn
    min_persistent_count = _MIN_NARROW_VALUE_COUNT if is_narrow else _MIN_PERSISTENT_VALUE_COUNT
    dense, established, provisional = [], {}, {}
    for path, field in candidates.items():
        value_count = field.value_count
        if value_count < min(min_value_count, min_persistent_count):
            continue
        is_persistent = field.last_seen_at - field.first_seen_at >= min_lifetime
        if _has_ended(field, event_count) or (has_churn and not is_persistent):
            continue
        lifetime = event_count - field.first_seen_at
        if value_count >= max(min(_DENSE_VALUE_COUNT, event_count / 2), lifetime / 4):
            dense.append(path)
        elif is_persistent and value_count >= min_persistent_count:
            established[path] = value_count
        elif value_count >= min_value_count:
            provisional[path] = value_count
    admitted = sorted(dense)
    for counts, factor in ((established, _PERSISTENT_BUDGET_FACTOR), (provisional, _BUDGET_FACTOR)):
        budget = max(_MIN_FIELD_BUDGET, factor * median_width) - field_count - len(admitted)
        admitted += _select_most_frequent(counts, max(0, budget))
    return admitted[: max(0, MAX_FIELDS - field_count)]


def prune_candidates(
    candidates: dict[str, FieldStatistics], event_count: int
) -> dict[str, FieldStatistics]:
    """Return those of all candidates that are worth keeping."""
    if event_count % _PRUNE_INTERVAL_EVENTS and len(candidates) < MAX_CANDIDATES:
        return candidates
    kept = [
        (path, field)
        for path, field in candidates.items()
        if event_count - field.last_seen_at <= _CANDIDATE_TIMEOUT_EVENTS
    ]
    if len(kept) >= MAX_CANDIDATES:
        # Keys that never repeat must not keep a real field out.
        kept = [(path, field) for path, field in kept if field.value_count > 1][-MAX_FIELDS:]
    return dict(kept)


def _has_ended(candidate: FieldStatistics, event_count: int) -> bool:
    """Whether a candidate has been absent for its whole lifetime plus eight mean gaps."""
    lifetime = candidate.last_seen_at - candidate.first_seen_at
    mean_gap = lifetime / (candidate.value_count - 1)
    return event_count - candidate.last_seen_at > lifetime + 8 * mean_gap


def _is_short_lived(field: FieldStatistics, event_count: int) -> bool:
    lifetime = field.last_seen_at - field.first_seen_at
    return event_count - field.last_seen_at > max(_MIN_TIMEOUT_EVENTS, lifetime)


def _select_most_frequent(value_counts: Mapping[str, int], limit: int) -> list[str]:
    """Return at most `limit` paths. Paths with equal counts are all selected, or none is."""
    cutoff = sorted(value_counts.values(), reverse=True)[limit] if len(value_counts) > limit else 0
    return sorted(path for path, count in value_counts.items() if count > cutoff)
