"""The fields of a stream and the role of each, kept up to date in bounded memory.

Roles change only in `update_roles`, which runs at fixed event counts. Between two updates, events
can be encoded in any batches with the same result.
"""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial

import msgspec

from streamiforest.events.field_paths import PathFilter, is_subpath
from streamiforest.events.limits import MAX_FIELDS
from streamiforest.events.scalars import JsonScalar, hash_category, is_missing_value, parse_number
from streamiforest.events.text_templates import MASK
from streamiforest.schema import admission
from streamiforest.schema.counter_detection import GroupCounterSampler
from streamiforest.schema.field_statistics import NUMERIC_ROLES, FieldStatistics
from streamiforest.schema.number_formats import infer_number_format
from streamiforest.schema.role_inference import (
    estimate_log_unit,
    extract_value_template,
    find_slow_counters,
    has_repeated_templates,
    infer_role,
    infer_text_role,
)
from streamiforest.schema.validation import FieldProblem, find_name_problems, list_named_fields
from streamiforest.settings import Settings

SCHEMA_UPDATE_INTERVAL = 256

_REVIEW_INTERVAL = 16_384
_EXPIRY_INTERVAL = 2048
_EARLY_REVIEW_EVENT_COUNTS = (256, 512, 2048, 4096)
_MIN_REVIEW_SAMPLE_SIZE = 32
_MAX_REVIEW_SAMPLE_SIZE = 1024
_MAX_LOG_UNIT_REVIEWS = 5
_MAX_CATEGORY_LABELS = 1024
_UNIT_SPOT_SAMPLE_SIZE = 4
_ID_SPOT_SAMPLE_SIZE = 32
_MAX_SPOT_DISTINCT_SHARE = 0.4
# A scan makes a category look like an id, and it is when the category matters most.
_DEMOTION_DELAY_FACTOR = 3
_MIN_EVENTS_WITHOUT_VARIATION = 8192
_MAX_LISTED_FIELDS = 12
_NO_DIRECTION_MESSAGE = (
    "`directions` names {!r}, but it has the role {}, and only numbers have sides"
)
_NO_NUMBERS_MESSAGE = "`roles` calls {!r} a {}, but none of its values is a number"

_logger = logging.getLogger("streamiforest")


class SchemaState(msgspec.Struct):
    fields: dict[str, FieldStatistics] = {}
    candidates: dict[str, FieldStatistics] = {}
    """Fields that have been seen, but not yet admitted."""
    reserved_fields: dict[str, str] = {}
    """The roles of observed fields that the settings reserve or ignore."""
    category_labels: dict[str, dict[int, JsonScalar]] = {}
    """Each category's recent values by their hashes, for explanations."""
    group_counters: GroupCounterSampler = msgspec.field(default_factory=GroupCounterSampler)
    sampled_widths: list[int] = []
    """The number of values in each event that was sampled since the last update."""
    median_width: int = 0
    has_full_spot_sample: bool = False
    churn_ends_at: int = 0
    """Until this event count, keys are short-lived, and only persistent ones are admitted."""
    role_change_count: int = 0


class SchemaTracker:
    """Admits, reviews and expires the fields of a stream.

    Roles are inferred from review samples: all values in the `SCHEMA_UPDATE_INTERVAL` events
    before a review. Spot samples, taken between reviews, catch three changes sooner: a number
    in a new format, numbers after only "N/A", and an id that is a category again.
    """

    def __init__(self, settings: Settings, state: SchemaState | None = None) -> None:
        self._settings = settings
        self.state = state or SchemaState()
        reserved_roles = dict.fromkeys(settings.entities, "entity")
        reserved_roles |= dict.fromkeys(settings.by_fields, "key")
        for path, role in ((settings.time, "time"), (settings.event_id, "id")):
            if path is not None:
                reserved_roles[path] = role
        self._reserved_roles = reserved_roles
        is_ignored = lru_cache(admission.MAX_CANDIDATES)(
            partial(_is_ignored, settings, reserved_roles)
        )
        text_paths = (path for path, role in settings.roles.items() if role not in NUMERIC_ROLES)
        self.path_filter = PathFilter(
            is_ignored if settings.ignore or settings.fields else None,
            frozenset((*reserved_roles, *text_paths)),
        )

    @property
    def roles(self) -> dict[str, str]:
        """The role of every field that has one, scored or not."""
        inferred = {path: field.role or "" for path, field in self.state.fields.items()}
        return dict(sorted((inferred | self.state.reserved_fields).items()))

    @property
    def role_change_count(self) -> int:
        """How many times a field's role has changed."""
        return self.state.role_change_count

    def is_sampling(self, event_count: int) -> bool:
        """Whether the events from `event_count` to the next update form a review sample."""
        update_at = event_count - event_count % SCHEMA_UPDATE_INTERVAL + SCHEMA_UPDATE_INTERVAL
        return update_at % _REVIEW_INTERVAL == 0 or update_at in _EARLY_REVIEW_EVENT_COUNTS

    def observe_values(self, values: Iterable[tuple[str, JsonScalar]], event_count: int) -> int:
        """Add some of an event's normalized values to the review samples. Returns how many."""
        fields, is_ignored, value_count = self.state.fields, self.path_filter.is_ignored, 0
        for path, value in values:
            if value is None:
                if path in self._reserved_roles or (is_ignored and is_ignored(path)):
                    self._register_field(path, event_count)
            elif field := fields.get(path) or self._register_field(path, event_count):
                value_count += 1
                field.first_seen_at = field.first_seen_at or event_count
                field.last_seen_at = event_count
                field.value_count += field.role is None
                if len(field.review_sample) < _MAX_REVIEW_SAMPLE_SIZE:
                    field.review_sample.append(value)
        return value_count

    def sample_event(self, values: Mapping[str, JsonScalar], event_count: int) -> None:
        """Add all of an event's normalized values to the review samples."""
        self.state.sampled_widths.append(self.observe_values(values.items(), event_count))
        if event_count <= self._settings.grace_period:
            for path in values:  # A null shows `find_name_problems` that its field exists.
                self._register_field(path, event_count)

    def sample_columns(
        self, columns: Mapping[str, list[JsonScalar]], row_count: int, previous_event_count: int
    ) -> None:
        """Do as `sample_event` for each row of columns that all belong to admitted fields."""
        widths = [len(columns)] * row_count
        for path, values in columns.items():
            field, last_row_number = self.state.fields[path], row_count
            if None in values:
                widths = [
                    width - (value is None) for width, value in zip(widths, values, strict=True)
                ]
                while last_row_number and values[last_row_number - 1] is None:
                    last_row_number -= 1
                values = [value for value in values if value is not None]
            if values:
                field.last_seen_at = previous_event_count + last_row_number
                field.review_sample += values[: _MAX_REVIEW_SAMPLE_SIZE - len(field.review_sample)]
        self.state.sampled_widths += widths

    def sample_group_event(
        self, group_hash: float, values: Mapping[str, JsonScalar], event_count: int
    ) -> None:
        """Compare an event's numbers with the last event of its key or entity."""
        state = self.state
        fields = {
            path: field
            for path in values
            if (field := state.fields.get(path) or state.candidates.get(path))
        }
        state.group_counters.sample_event(group_hash, values, fields, event_count)

    def add_spot_value(self, path: str, value: JsonScalar) -> None:
        """Record a normalized value of an admitted field, sampled between reviews."""
        field = self.state.fields[path]
        if value is None:
            return
        is_evidence = field.role == "id"
        if field.feature_kind == "category":
            self._add_category_label(path, value)
            is_evidence = field.has_only_missing_tokens and not is_missing_value(value)
        elif field.role != "id" and type(value) is str and not is_missing_value(value):
            number_format = field.number_format
            has_notation = number_format.unit or number_format.is_base64
            is_evidence = math.isnan(
                (number_format.parse_value if has_notation else parse_number)(value)
            )
            if has_notation and not is_evidence:  # The format is still in use, so it must stay.
                field.spot_sample = []
        if is_evidence:
            field.spot_sample.append(value)
            self.state.has_full_spot_sample |= _is_spot_sample_full(field)

    def has_pending_work(self, event_count: int) -> bool:
        """Whether `update_roles` is needed at this update. In a stable stream it seldom is."""
        state = self.state
        has_evidence = bool(state.sampled_widths or state.candidates or state.has_full_spot_sample)
        return has_evidence or event_count % _EXPIRY_INTERVAL == 0

    def update_roles(self, event_count: int) -> None:
        """Expire, review and admit fields. Each change of role is logged and counted."""
        state = self.state
        if state.sampled_widths:
            state.median_width, state.sampled_widths = (
                statistics.median_high(state.sampled_widths),
                [],
            )
        candidates = admission.select_repeated_candidates(state.candidates)
        if admission.has_key_churn(state.fields, candidates, event_count):
            state.churn_ends_at = event_count + admission.CHURN_DURATION_EVENTS
        has_churn = event_count < state.churn_ends_at
        for path in admission.select_expired_fields(state.fields, event_count, has_churn):
            level = logging.INFO if has_churn else logging.WARNING
            _logger.log(
                level, "event %d: field %r has long been absent, and is dropped", event_count, path
            )
            del state.fields[path]
            state.category_labels.pop(path, None)
        roles_before = {path: field.role for path, field in state.fields.items()}
        for path, field in state.fields.items():
            if len(field.review_sample) >= _MIN_REVIEW_SAMPLE_SIZE:
                self._review_field(path, field, event_count)
            elif _is_spot_sample_full(field):
                self._review_spot_sample(path, field, event_count)
        state.has_full_spot_sample = False
        admitted_paths = admission.select_admitted_fields(
            candidates, len(state.fields), event_count, state.median_width, has_churn
        )
        state.fields |= {path: state.candidates.pop(path) for path in admitted_paths}
        for path in admitted_paths:
            self._review_field(path, state.fields[path], event_count)
        for path in find_slow_counters(state.fields):
            if self._get_configured_role(path) is None:
                state.fields[path].role, state.fields[path].log_unit = "counter", 0.0
        if self.is_sampling(event_count - 1):
            state.group_counters.restart_sampling(event_count)
        state.candidates = admission.prune_candidates(state.candidates, event_count)
        changes = [
            f"{path!r} from {role} to {state.fields[path].role}"
            for path, role in roles_before.items()
            if role != state.fields[path].role
        ]
        if changes:
            state.role_change_count += len(changes)
            _logger.warning("event %d: role changed for %s", event_count, ", ".join(changes))

    def find_name_problems(self, named_fields: dict[str, str] | None = None) -> list[FieldProblem]:
        """Check `named_fields`, or else those in the settings, against the fields seen so far."""
        if named_fields is None:
            named_fields = list_named_fields(self._settings)
        state = self.state
        paths = state.fields.keys() | state.candidates.keys() | state.reserved_fields.keys()
        return find_name_problems(named_fields, dict.fromkeys(sorted(paths)))

    def find_role_problems(self, event_count: int, end_of_input: bool) -> list[FieldProblem]:
        """Check that the roles leave something to score. Call it only after warm-up."""
        fields = self.state.fields
        problems = [
            FieldProblem("roles", path, _NO_NUMBERS_MESSAGE.format(path, field.role), False)
            for path, field in fields.items()
            if field.has_no_numbers
        ]
        problems += [
            FieldProblem("directions", path, _NO_DIRECTION_MESSAGE.format(path, field.role), False)
            for path in self._settings.directions
            if (field := fields.get(path)) and field.role not in NUMERIC_ROLES
        ]
        scored = [field for field in fields.values() if field.feature_kind != "presence"]
        if self._settings.entities or any(field.has_varied for field in scored):
            return problems
        unscored = [
            f"{path!r} ({field.role})"
            for path, field in fields.items()
            if field.feature_kind == "presence" and (field.role != "time" or not scored)
        ]
        # On a live input, a message of a new kind may yet arrive.
        for path, labels in self.state.category_labels.items() if end_of_input else ():
            if fields[path].is_templated:
                unscored += [
                    f"the values in {path!r} ({label!r})"
                    for label in labels.values()
                    if MASK in str(label)
                ]
        listed = ", ".join(unscored[:_MAX_LISTED_FIELDS])
        advice = "Set `roles` if one of them is a number or a category"
        is_conclusive = end_of_input or event_count >= _MIN_EVENTS_WITHOUT_VARIATION
        if not scored:
            message = "no field can be scored so far: all are ids, text, times, ignored or too rare"
            message += f": {listed}. {advice}" if listed else ""
            is_waiting = any(field.value_count > 1 for field in self.state.candidates.values())
            problems.append(FieldProblem("roles", None, message, is_conclusive or not is_waiting))
        elif unscored and is_conclusive:
            message = (
                f"no scored field has varied in {event_count:,} events, and these are not "
                f"scored: {listed}. {advice}"
            )
            problems.append(FieldProblem("roles", None, message, is_fatal=True))
        return problems

    def _register_field(self, path: str, event_count: int) -> FieldStatistics | None:
        """Return the statistics of `path`; None if it is reserved, ignored or over the limit."""
        state = self.state
        if field := state.fields.get(path) or state.candidates.get(path):
            return field
        is_ignored = self.path_filter.is_ignored
        if path in self._reserved_roles:
            state.reserved_fields[path] = self._reserved_roles[path]
        elif is_ignored and is_ignored(path):
            if len(state.reserved_fields) < MAX_FIELDS:
                state.reserved_fields[path] = "ignored"
        elif len(state.candidates) < admission.MAX_CANDIDATES:
            field = state.candidates[path] = FieldStatistics(last_seen_at=event_count)
        return field

    def _get_configured_role(self, path: str) -> str | None:
        ancestors = [name for name in self._settings.roles if is_subpath(path, name)]
        return self._settings.roles[max(ancestors, key=len)] if ancestors else None

    def _review_field(self, path: str, field: FieldStatistics, event_count: int) -> None:
        values = field.review_sample
        role, number_format, is_group_counter = infer_role(path, field, self.state.fields)
        if configured_role := self._get_configured_role(path):
            is_group_counter = configured_role == "counter" and (
                is_group_counter or role != "counter"
            )
            role = configured_role
            if role in NUMERIC_ROLES:
                number_format = infer_number_format(values, number_format, True) or number_format
                field.has_no_numbers = all(map(math.isnan, map(number_format.parse_value, values)))
        is_new = event_count <= 2 * SCHEMA_UPDATE_INTERVAL or field.review_count <= 1
        if (is_new or field.has_only_missing_tokens) and role != field.role:
            field.previous_role = field.role if field.review_count > 1 else None
            field.role, field.role_assigned_at = role, event_count
        if _propose_role(field, role, event_count):
            field.is_group_counter = is_group_counter
            if role in NUMERIC_ROLES:
                field.number_format = number_format
        if field.role != "number":
            field.log_unit = 0.0
        elif self._settings.entities and field.review_count < _MAX_LOG_UNIT_REVIEWS:
            # Set once and early, since it restarts the entity baselines.
            field.log_unit = field.log_unit or estimate_log_unit(field)
        field.is_templated = field.role == "text" and (
            field.is_templated or has_repeated_templates(values)
        )
        if field.feature_kind == "category":
            for value, _ in Counter(values).most_common(_MAX_CATEGORY_LABELS):
                self._add_category_label(path, value)
        field.has_only_missing_tokens = (
            not configured_role
            and (field.has_only_missing_tokens or not field.review_count)
            and all(map(is_missing_value, values))
        )
        field.review_count += 1
        field.review_sample, field.spot_sample = [], []

    def _review_spot_sample(self, path: str, field: FieldStatistics, event_count: int) -> None:
        values = field.spot_sample
        field.spot_sample = []
        if field.role in NUMERIC_ROLES:
            self._review_number_format(path, field, values, event_count)
        elif field.has_only_missing_tokens:
            sample = FieldStatistics(review_sample=values)
            role, number_format, _ = infer_role(path, sample, self.state.fields)
            if role == "number":
                field.role, field.role_assigned_at = role, event_count
                field.number_format, field.has_only_missing_tokens = number_format, False
                self.state.category_labels.pop(path, None)
        elif len(set(values)) <= _MAX_SPOT_DISTINCT_SHARE * len(values):
            is_inferred = self._get_configured_role(path) is None
            if is_inferred and infer_text_role(path, values, field.role) == "category":
                _propose_role(field, "category", event_count)

    def _review_number_format(
        self, path: str, field: FieldStatistics, values: list[JsonScalar], event_count: int
    ) -> None:
        """Adopt the format of `values`, if it reads all of them. Otherwise warn, once."""
        number_format = infer_number_format(values, field.number_format, True)
        parse_value = (number_format or field.number_format).parse_value
        unreadable_values = [value for value in values if math.isnan(parse_value(value))]
        if number_format and not unreadable_values:
            if field.number_format.unit not in ("", number_format.unit):
                message = "event %d: the unit of field %r changed from %r to %r"
                _logger.warning(
                    message, event_count, path, field.number_format.unit, number_format.unit
                )
            field.number_format = number_format
        elif unreadable_values and not field.has_unreadable_values:
            field.has_unreadable_values = True
            message = "event %d: field %r is a %s, so values such as %r are scored as missing"
            _logger.warning(message, event_count, path, field.role, unreadable_values[0])

    def _add_category_label(self, path: str, value: JsonScalar) -> None:
        label = extract_value_template(value) if self.state.fields[path].is_templated else value
        labels = self.state.category_labels.setdefault(path, {})
        labels[int(hash_category(label))] = label
        if len(labels) > _MAX_CATEGORY_LABELS:
            del labels[next(iter(labels))]


def _is_spot_sample_full(field: FieldStatistics) -> bool:
    sample_size = _ID_SPOT_SAMPLE_SIZE if field.role == "id" else _UNIT_SPOT_SAMPLE_SIZE
    return len(field.spot_sample) >= sample_size


def _propose_role(field: FieldStatistics, role: str, event_count: int) -> bool:
    """Record a review's inference, and return whether the field now has that role.

    A review may coincide with an attack. So a different role is adopted only once it has been
    inferred for as long as the current one had lasted, up to one review interval.
    """
    if role != field.role:
        if role != field.proposed_role:
            field.proposed_role, field.proposed_at = role, event_count
        delay = max(1, min(field.proposed_at - field.role_assigned_at, _REVIEW_INTERVAL))
        if field.role == "category" and role == "id":
            delay *= _DEMOTION_DELAY_FACTOR
        elif role == field.previous_role and _is_recovery(field.role, role):
            delay = 0
        if event_count - field.proposed_at < delay:
            return False
        field.previous_role, field.role, field.role_assigned_at = field.role, role, event_count
    field.proposed_role = None
    return True


def _is_recovery(current_role: str | None, role: str) -> bool:
    """Whether a return to `role` would score values that `current_role` does not."""
    return current_role == "id" or (role in NUMERIC_ROLES and current_role not in NUMERIC_ROLES)


def _is_ignored(settings: Settings, reserved_paths: Iterable[str], path: str) -> bool:
    """Whether the settings exclude `path` and everything nested in it."""
    if any(is_subpath(reserved_path, path) for reserved_path in reserved_paths):
        return False
    if any(is_subpath(path, name) for name in settings.ignore):
        return True
    selected = (is_subpath(path, name) or is_subpath(name, path) for name in settings.fields)
    return bool(settings.fields) and not any(selected)
