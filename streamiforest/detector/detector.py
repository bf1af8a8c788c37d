"""The public detector: raw events in, calibrated and explained decisions out."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self, cast

import msgspec
from river import base

from streamiforest.detector.batches import generate_batches
from streamiforest.detector.pipeline import Pipeline, PipelineState
from streamiforest.detector.verdict_batch import VerdictBatch, validate_frame_type
from streamiforest.errors import (
    EventError,
    FieldWarning,
    ReadOnlySettingError,
    SettingsError,
    SnapshotError,
)
from streamiforest.events.timestamps import TimestampParser
from streamiforest.feedback.label_stage import LabelCounts, LabelStage
from streamiforest.feedback.labels import convert_label, hash_event_id
from streamiforest.forest import normalize_score
from streamiforest.locks import create_lock
from streamiforest.schema.validation import FieldError
from streamiforest.serialization import container
from streamiforest.settings import DECISION_SETTINGS, Settings
from streamiforest.verdict import Incident, Verdict

type Event = Mapping[Any, Any]
type Names = str | Sequence[str] | None


class Detector(base.AnomalyDetector):
    """Flags anomalous events in a stream, with no schema and no labels.

    Events are dicts, and may hold nested objects, lists, text, ids and timestamps. Each field's
    role is inferred. Memory is bounded, and several threads may share a detector.

    Each parameter is also an attribute. `alert_rate`, `threshold`, `incident_rate` and `suppress`
    can be assigned at any time, and nothing learned is lost. The others are read-only.

    Parameters
    ----------
    alert_rate : float or str
        The share of normal events to flag, or a budget for all alerts such as "100/d".
    threshold : float, optional
        Flag scores from this one up, in place of `alert_rate`.
    incident_rate : float or str, optional
        The rate of false pages (`severity` > 0), in the same two forms. The default is one a day
        and at most one in 1,000 events; without times, one in 100,000 events.
    suppress : sequence of str, optional
        CEL expressions. An event that matches one is never flagged.
    window : int or str
        How much of the past counts as normal: a number of events, or a duration such as "6h".
    time : str, optional
        The field that holds each event's time.
    time_format : str, optional
        For ambiguous times: a `strptime` pattern, "day-first", "month-first", or an epoch unit
        ("s", "ms", "us", "ns" or "excel").
    entities : sequence of str, optional
        Fields such as a card or user. Events are also compared with that entity's own history.
    by : str or sequence of str, optional
        Fields such as a host. Each combination of their values gets its own model.
    series : bool, optional
        Whether numbers are scored against a forecast. None decides for each field and key.
    shingle : int
        Score each number together with its last `shingle - 1` values.
    directions : mapping, optional
        "high" or "low" by field name: only that side of the field is anomalous.
    event_id : str, optional
        The field that identifies an event for `learn_label`. It is not scored.
    fields : sequence of str, optional
        Use only these fields, and what is nested in them.
    ignore : sequence of str, optional
        Leave out these fields, and what is nested in them.
    roles : mapping, optional
        Roles by field name, in place of the inferred ones: "number", "category", "counter",
        "id", "text" or "time".
    max_entities : int
        How many values of each entity field to remember.
    max_keys : int
        How many values of `by` may have their own model.
    grace_period : int
        The number of warm-up events.
    n_trees, sample_size, max_depth, max_features, scoring, seed
        As for `StreamingIsolationForest`.

    Examples
    --------
    >>> detector = Detector()
    >>> _ = detector.process_many({"amount": 20 + i % 7, "country": "NL"} for i in range(500))
    >>> verdict = detector.process_one({"amount": 9000, "country": "NL"})
    >>> verdict.is_anomaly, verdict.reasons[0].text
    (True, 'amount is 9000; usually 23')
    """

    stream_state = b""
    """What a command saved with the model, in MessagePack. It is only saved again."""

    def __init__(
        self,
        alert_rate: float | str = 0.01,
        *,
        threshold: float | None = None,
        incident_rate: float | str | None = None,
        suppress: Names = None,
        window: int | str = 8192,
        time: str | None = None,
        time_format: str | None = None,
        entities: Names = None,
        by: Names = None,
        series: bool | None = None,
        shingle: int = 1,
        directions: Mapping[str, str] | None = None,
        event_id: str | None = None,
        fields: Names = None,
        ignore: Names = None,
        roles: Mapping[str, str] | None = None,
        max_entities: int = 1_000_000,
        max_keys: int = 1000,
        n_trees: int = 100,
        sample_size: int = 256,
        max_depth: int | None = None,
        max_features: int | float = 1.0,
        grace_period: int = 100,
        scoring: str = "enhanced",
        seed: int | None = 0,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name in _SETTING_NAMES}
        self._attach_pipeline(Pipeline(Settings.read(arguments)))

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create a detector with `settings`."""
        return cls(**msgspec.structs.asdict(settings))

    @property
    def settings(self) -> Settings:
        """The validated settings."""
        return self._pipeline.settings

    @property
    def n_events(self) -> int:
        """The number of events learned."""
        return self._pipeline.encoder.event_count

    @property
    def field_roles(self) -> dict[str, str]:
        """Each field's role by its dotted name. Empty until warm-up ends."""
        with self._lock:
            encoder = self._pipeline.encoder
            return {} if encoder.is_warming_up else encoder.schema.roles

    @property
    def role_change_count(self) -> int:
        """How many times a field's role has changed."""
        return self._pipeline.encoder.schema.role_change_count

    @property
    def alert_threshold(self) -> float | None:
        """The score at which alerts begin now; with `by`, the shared model's. None in warm-up."""
        with self._lock:
            model, policy = self._pipeline.shared_model, self._pipeline.alerts.policy
            if not model.is_ready:
                return None
            raw_score = model.calibrator.compute_raw_score(policy.nominal_p_value)
            return policy.min_score or normalize_score(raw_score)

    @property
    def window_span(self) -> float | None:
        """The seconds that the window covers; with `by`, the latest key's. None without times."""
        with self._lock:
            return self._pipeline.keyed_models.latest_model.blocks.covered_seconds

    @property
    def suppressed_count(self) -> int:
        """How many events would have been alerts but for `suppress`."""
        return self._pipeline.alerts.policy.state.suppressed_count

    @property
    def incident_count(self) -> int:
        """How many incidents have been opened, which is the latest incident number."""
        return self._pipeline.alerts.incidents.incident_count

    @property
    def open_incidents(self) -> list[Incident]:
        """The incidents that have not ended, oldest first."""
        with self._lock:
            return self._pipeline.alerts.incidents.list_open_incidents()

    @property
    def budget_share(self) -> float:
        """This detector's part of rates in time, such as "100/d", that several detectors share."""
        return self._pipeline.alerts.policy.state.budget_share

    @budget_share.setter
    def budget_share(self, share: float) -> None:
        if not 0 < share <= 1:
            raise SettingsError(f"`budget_share` is {share!r}; expected above 0 and at most 1")
        with self._lock:
            self._pipeline.alerts.policy.state.budget_share = float(share)
            self._pipeline.alerts.apply_settings(self.settings)

    @property
    def time_reader(self) -> TimestampParser:
        """The parser of the time field. A caller that can look ahead may set its date order."""
        return self._pipeline.encoder.time_parser

    def update_settings(self, **changes: Any) -> None:
        """Change decision settings or `time_format`, or raise SettingsError and change nothing.

        A new `alert_rate` clears `threshold`, unless that is given too.
        """
        if "alert_rate" in changes:
            changes.setdefault("threshold", None)
        with self._lock:
            settings = Settings.read(msgspec.structs.asdict(self.settings) | changes)
            for name in changes.keys() - {*DECISION_SETTINGS, "time_format"}:
                if getattr(settings, name) != getattr(self.settings, name):
                    raise ReadOnlySettingError(name)
            self._pipeline.apply_settings(settings)
        if "suppress" in changes and not self._pipeline.encoder.is_warming_up:
            self._warn_of_rule_fields()

    def process_one(self, event: Event, time: Any = None) -> Verdict:
        """Score an event, then learn it. `time` replaces the time field."""
        with self._lock:
            verdict = self._pipeline.process_event(event, time)
        if self._needs_field_check:
            self._warn_of_field_problems()
        return verdict

    def process_many(self, events: Any, times: Iterable[Any] | None = None) -> list[Verdict]:
        """Call `process_one` on each of an iterable of events, or each row of a frame or matrix.

        As in a loop, an invalid event raises EventError once those before it have been learned.
        """
        return cast(
            list[Verdict], self._process_events(events, times, stop_at_error=True).to_list()
        )

    def process_frame(self, frame: Any, times: Iterable[Any] | None = None) -> Any:
        """Like `process_many`, but from a pandas, Polars or Arrow table to one of the same kind.

        The result has a column for each field of `Verdict`. `reasons` holds their texts.
        """
        validate_frame_type(frame)  # first, so that no event is learned without a result
        return self._process_events(frame, times, stop_at_error=True).to_frame(frame)

    def try_many(
        self, events: Any, times: Iterable[Any] | None = None
    ) -> list[Verdict | EventError]:
        """Like `process_many`, but an invalid event is skipped, and its error is its result."""
        return self._process_events(events, times, stop_at_error=False).to_list()

    def try_batch(self, events: Any, times: Iterable[Any] | None = None) -> VerdictBatch:
        """Like `try_many`, but the results are stored by column."""
        return self._process_events(events, times, stop_at_error=False)

    def evaluate_one(self, event: Event, time: Any = None) -> Verdict:
        """Return the verdict that `process_one` would, without an incident. Nothing is learned."""
        with self._lock:
            return self._pipeline.preview_event(event, time, classify=True)

    def score_one(self, x: Event) -> float:
        """Return the score that `process_one` would. Nothing is learned."""
        with self._lock:
            return self._pipeline.preview_event(x, None, classify=False).score

    def learn_one(self, x: Event) -> None:
        """Learn an event, as `process_one` does."""
        self.process_one(x)

    def learn_label(self, event_id: Any, is_anomaly: bool | None) -> bool:
        """Learn whether an earlier event was an anomaly. Later scores and reasons reflect it.

        A second label for an event replaces the first, and None retracts it. Returns False if the
        event was never seen or has expired; that is counted in `label_counts`, and is no error.
        """
        id_hash, label = hash_event_id(event_id), convert_label(is_anomaly)
        with self._lock:
            return self._get_label_stage().learn_label(id_hash, label)

    def has_event(self, event_id: Any) -> bool:
        """Return whether `learn_label` would find the event. Nothing changes."""
        id_hash = hash_event_id(event_id)
        with self._lock:
            return self._get_label_stage().store.find_slot(id_hash) >= 0

    @property
    def label_counts(self) -> dict[str, int]:
        """The counts of "anomalous", "normal", "repeated", "corrected" and "unknown" labels."""
        with self._lock:
            labels = self._pipeline.labels
            return msgspec.structs.asdict(labels.counts if labels else LabelCounts())

    def pop_ended_incidents(self) -> list[Incident]:
        """Return the incidents that have ended since the last call; at most the latest 10,000."""
        with self._lock:
            return self._pipeline.alerts.incidents.pop_ended_incidents()

    def describe(self, entity: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Summarize the settings and what has been learned, as plain values.

        `entity` maps entity fields, and any `by` fields, to values. The result then has those
        entities' event counts and baselines.
        """
        description = {
            "settings": msgspec.to_builtins(self.settings),
            "event_count": self.n_events,
            "warming_up": self.alert_threshold is None,
            "field_roles": self.field_roles,
            "window_seconds": self.window_span,
            "alert_threshold": self.alert_threshold,
            "key_count": len(self._pipeline.keyed_models),
            "incident_count": self.incident_count,
            "suppressed_count": self.suppressed_count,
        }
        if self._pipeline.labels is not None:
            description["labels"] = self._pipeline.labels.describe_model()
        if entity:
            with self._lock:
                description["entities"] = self._pipeline.describe_entities(entity)
        return description

    def check_fields(self, end_of_input: bool = False) -> None:
        """Raise FieldError, a SettingsError, if the settings do not fit the events so far."""
        with self._lock:
            problems = self._pipeline.encoder.find_field_problems(end_of_input)
        if problems:
            raise FieldError(problems)

    def to_bytes(self) -> bytes:
        """Return the whole state, as `save` writes it."""
        with self._lock:
            state = self._pipeline.export_state()
            state.stream = msgspec.Raw(self.stream_state) if self.stream_state else msgspec.UNSET
            return container.encode_snapshot("detector", state)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Create a detector that continues bit for bit from `to_bytes`."""
        detector = cls.__new__(cls)
        detector.__setstate__((None, data))
        return detector

    def save(self, path: container.AnyPath) -> None:
        """Write the whole state to a file, atomically."""
        container.write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: container.AnyPath) -> Self:
        """Create a detector that continues bit for bit from `save`."""
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except SnapshotError as error:
            raise SnapshotError(f"{path}: {error}") from None

    def __getstate__(self) -> tuple[None, bytes]:
        return None, self.to_bytes()

    def __setstate__(self, state: tuple[object, bytes]) -> None:
        stored = container.decode_snapshot(state[1], "detector", PipelineState)
        try:
            self._attach_pipeline(Pipeline(Settings.read(stored.settings), stored))
        except SettingsError as error:
            raise SnapshotError(f"the snapshot's settings are not valid: {error}") from None
        self.stream_state = bytes(stored.stream or b"")

    @property
    def _mutable_attributes(self) -> set[str]:
        """The attributes that River's `mutate` may set."""
        return set(DECISION_SETTINGS)

    def _attach_pipeline(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._lock = create_lock()
        self._needs_field_check = pipeline.encoder.is_warming_up

    def _process_events(
        self, events: Any, times: Iterable[Any] | None, stop_at_error: bool
    ) -> VerdictBatch:
        results: list[VerdictBatch] = []
        for batch, batch_times in generate_batches(events, times):
            with self._lock:
                results.append(self._pipeline.process_events(batch, batch_times, stop_at_error))
            if stop_at_error and results[-1].errors:
                break
        if self._needs_field_check:
            self._warn_of_field_problems()
        verdicts = VerdictBatch.concatenate_batches(results)
        if stop_at_error and verdicts.errors:
            index, error = verdicts.errors.popitem()
            raise type(error)(f"event {index}: {error}")
        return verdicts

    def _get_label_stage(self) -> LabelStage:
        if self._pipeline.labels is None:
            raise SettingsError("labels need `event_id`: the field that identifies each event")
        return self._pipeline.labels

    def _warn_of_field_problems(self) -> None:
        """Warn, and do not raise: a field may be optional, and not have occurred yet."""
        if not self._pipeline.encoder.is_warming_up:
            self._needs_field_check = False
            try:
                self.check_fields()
            except SettingsError as error:
                _issue_field_warning(str(error))
            self._warn_of_rule_fields()

    def _warn_of_rule_fields(self) -> None:
        """A rule with a misspelt field never matches, which nothing else would show."""
        with self._lock:
            named_fields = dict.fromkeys(
                self._pipeline.alerts.policy.rules.list_fields(), "suppress"
            )
            problems = self._pipeline.encoder.schema.find_name_problems(named_fields)
        for problem in problems:
            _issue_field_warning(f"so far, {problem.message}")


def _issue_field_warning(message: str) -> None:
    warnings.warn(message, FieldWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def _create_setting_property(name: str) -> property:
    def get_setting(detector: Detector) -> Any:
        value = getattr(detector.settings, name)
        if isinstance(value, dict | tuple):  # River cannot clone an empty tuple
            return copy(value) or None
        return value

    def set_setting(detector: Detector, value: Any) -> None:
        if name not in DECISION_SETTINGS:
            raise ReadOnlySettingError(name)
        detector.update_settings(**{name: value})

    return property(get_setting, set_setting)


_SETTING_NAMES = Settings.__struct_fields__
for _name in _SETTING_NAMES:
    setattr(Detector, _name, _create_setting_property(_name))
