"""The order of the stages from event to verdict. Every interface takes this one path.

events -> encoder -> raw_values -> feature stages -> feature_matrix
       -> scoring models -> score_results -> labels -> decision -> reasons -> incidents
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from streamiforest.alerts.attributor import Attribution
from streamiforest.alerts.stage import AlertStage, AlertStageState
from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE, SCORE_RESULT_STRUCT
from streamiforest.compiler.closures import UNBOUND, create_closure
from streamiforest.detector.event_kernels import CALL_TYPES, compute_event_features, score_event
from streamiforest.detector.keyed_models import KeyedModelRegistry, KeyedModelRegistryState
from streamiforest.detector.label_attribution import attribute_labelled_row
from streamiforest.detector.scoring_model import ScoringModel, ScoringModelState
from streamiforest.detector.verdict_batch import VerdictBatch
from streamiforest.encoding.event_encoder import EventEncoder, EventEncoderState
from streamiforest.errors import EventError, SettingsError
from streamiforest.events.column_batch import view_events
from streamiforest.events.timestamps import TimestampParser
from streamiforest.features.stages import FeatureStages, FeatureStagesState
from streamiforest.feedback.label_stage import LabelStage, LabelStageState
from streamiforest.schema.feature_layout import KEY_COLUMN
from streamiforest.schema.tracker import SCHEMA_UPDATE_INTERVAL
from streamiforest.settings import Settings
from streamiforest.verdict import Verdict

WARMUP_VERDICT = Verdict(0.0, 1.0, False, True)
_unpack_result = SCORE_RESULT_STRUCT.unpack_from


class PipelineState(msgspec.Struct):
    settings: dict[str, Any]
    encoder: EventEncoderState
    features: FeatureStagesState
    shared_model: ScoringModelState
    keyed_models: KeyedModelRegistryState
    alerts: AlertStageState
    labels: LabelStageState | None = None
    stream: msgspec.Raw | msgspec.UnsetType = msgspec.UNSET
    """See `Detector.stream_state`."""


class Pipeline:
    """Encodes, scores and explains events. It is not thread-safe."""

    def __init__(self, settings: Settings, state: PipelineState | None = None) -> None:
        self.settings = settings
        self.encoder = EventEncoder(settings, state.encoder if state else None)
        self.features = FeatureStages(self.encoder.layout)
        self.shared_model = ScoringModel(self.features.layout)
        self.keyed_models = KeyedModelRegistry(self.features.layout, self.shared_model)
        self.alerts = AlertStage(
            settings, self.encoder, self.features, state.alerts if state else None
        )
        self.labels = None if settings.event_id is None else LabelStage(self.features.layout)
        self._compute_event_features = self._run_event_kernel = UNBOUND
        self._bound_stop_count = 0
        self._allocate_buffers(1)
        if state is not None:
            self.features.restore_state(state.features)
            self.shared_model.restore_state(state.shared_model)
            self.keyed_models.restore_state(state.keyed_models)
            if self.labels is not None and state.labels is not None:
                self.labels.restore_state(state.labels)

    def apply_settings(self, settings: Settings) -> None:
        """Use settings that differ only in how alerts are decided and times are parsed."""
        if self.encoder.event_count:
            self._check_times_available(settings)
        TimestampParser(settings.time_format)  # validates it before anything changes
        self.alerts.apply_settings(settings)
        self.encoder.set_time_format(settings.time_format)
        self.settings = settings

    def process_event(self, event: Any, time: Any) -> Verdict:
        """Score an event and learn it, or raise EventError and change nothing.

        It has the steps of `_process_chunk`, with the kernels of all stages in one call.
        """
        encoder = self.encoder
        if encoder.event_count >= self._bound_stop_count:
            if encoder.is_warming_up:
                self._buffer_warmup_event(event, time)
                return WARMUP_VERDICT
            self._bind_event_kernel()
        encoder.encode_record(event, time, self._raw_values, 0)
        scores = self._run_event_kernel(encoder.event_count, True)
        event_count = encoder.event_count = encoder.event_count + 1
        if event_count >= encoder.next_sample_count:
            encoder.sample_rows((event,), self._raw_values, 1)
        if scores is None:
            verdict = self._decide_event(event, self._process_keyed_rows(1))
        else:
            score, p_value, is_update_due, is_check_due = scores
            is_candidate = p_value <= self.alerts.policy.p_value_bound
            attributions = self._attribute_event(self.shared_model) if is_candidate else {}
            if is_update_due or is_check_due:
                self.shared_model.finish_run(self._feature_matrix, 0, is_update_due, is_check_due)
                if is_check_due:  # which can replace the model's arrays
                    self._bound_stop_count = 0
            if attributions or self.alerts.incidents.open_groups or self.labels is not None:
                verdict = self._decide_event(event, attributions)
            else:
                verdict = Verdict(score, p_value, False, not score)
        if event_count >= self._bound_stop_count:
            self.features.finish_rows(self._feature_matrix, 0)
            if not event_count % SCHEMA_UPDATE_INTERVAL:
                self._update_schema(1)
        return verdict

    def process_events(
        self, events: Sequence[Any], times: Sequence[Any] | None, stop_at_error: bool
    ) -> VerdictBatch:
        """Process each event in turn. If `stop_at_error`, an invalid event is the batch's last."""
        self._bound_stop_count = 0  # a batch can replace the arrays that are bound
        encoder, start = self.encoder, 0
        batch = VerdictBatch(np.zeros(len(events), SCORE_RESULT_DTYPE), {}, {})
        while start < len(events):
            previous_count, error = encoder.event_count, None
            if not encoder.is_warming_up:
                error = self._process_chunk(events, times, batch, start)
            else:
                try:
                    self._buffer_warmup_event(events[start], times and times[start])
                    batch.results[start] = 0.0, 1.0, False, True
                except EventError as caught:
                    error = caught.with_traceback(None)
            start += encoder.event_count - previous_count
            if error is not None:
                batch.errors[start] = error
                start += 1
                if stop_at_error:
                    batch.results = batch.results[:start]
                    break
        return batch

    def preview_event(self, event: Any, time: Any, classify: bool) -> Verdict:
        """Score an event without learning it. Only if `classify` can the verdict be an alert."""
        self.encoder.preview_event(event, time, self._raw_values)
        if self.encoder.is_warming_up:
            return WARMUP_VERDICT
        if self.encoder.event_count >= self._bound_stop_count:
            self._bind_event_kernel()
        model = self.shared_model
        if self._run_event_kernel(self.encoder.event_count, False) is None:
            model = self.keyed_models.get_scoring_model(self._raw_values.item(0, KEY_COLUMN))
            model.preview_row(self._feature_matrix, self._score_results)
        attribution = self._attribute_event(model).get(0) if classify else None
        if self.labels is not None:
            attributions = {} if attribution is None else {0: attribution}
            attribution = self._apply_labels(self.labels, attributions, 1, learn=False).get(0)
        if attribution is not None and classify:
            matrix, (score, p_value, _, _) = self._feature_matrix, self._score_results.item(0)
            reasons = self.alerts.classify_row(event, matrix, p_value, 0, attribution, learn=False)
            if reasons is not None:
                return Verdict(score, p_value, True, False, reasons)
        return Verdict(*_unpack_result(self._score_result_bytes))

    def describe_entities(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the event count and baselines of each entity that `values` names."""
        key_fields = (*self.settings.entities, *self.settings.by_fields)
        for name in values.keys() - key_fields:
            raise SettingsError(f"{name!r} is not in `entities` or `by`, which are {key_fields}")
        self.preview_event(values, None, classify=False)
        descriptions = {}
        for stage in self.features.entities:
            if stage.field in values:
                baselines = {
                    key.field: stage.get_baseline(0, key) for key in self.encoder.layout.numbers
                }
                descriptions[stage.field] = {
                    "value": values[stage.field],
                    "event_count": max(0, int(stage.results["event_count"][0]) - 1),
                    "baselines": {name: x for name, x in baselines.items() if math.isfinite(x)},
                }
        return descriptions

    def export_state(self) -> PipelineState:
        """Return the state. It shares arrays with this pipeline."""
        return PipelineState(
            msgspec.structs.asdict(self.settings),
            self.encoder.export_state(),
            self.features.export_state(),
            self.shared_model.export_state(),
            self.keyed_models.export_state(),
            self.alerts.export_state(),
            None if self.labels is None else self.labels.export_state(),
        )

    def _process_chunk(
        self, events: Sequence[Any], times: Sequence[Any] | None, batch: VerdictBatch, start: int
    ) -> EventError | None:
        """Fill `batch` from `start` to the next schema update or invalid event."""
        if len(self._raw_values) < min(len(events) - start, SCHEMA_UPDATE_INTERVAL):
            self._allocate_buffers(SCHEMA_UPDATE_INTERVAL)
        row_count, error = self.encoder.encode_events(events, times, start, self._raw_values)
        if row_count:
            alerts = self._process_rows(view_events(events, start, start + row_count))
            batch.results[start : start + row_count] = self._score_results[:row_count]
            batch.add_alerts(alerts, start)
            if not self.encoder.event_count % SCHEMA_UPDATE_INTERVAL:
                self._update_schema(row_count)
        return error

    def _process_rows(self, events: Sequence[Any]) -> dict[int, Verdict]:
        """Score the rows just encoded from `events`. Returns the alerts by row index."""
        row_count, matrix = len(events), self._feature_matrix
        previous_count = self.encoder.event_count - row_count
        self.features.compute_features(self._raw_values, matrix, row_count, previous_count)
        if self.settings.by is None:
            attributions = self.shared_model.process_rows(
                matrix, self._score_results, row_count, self.alerts.policy
            )
        else:
            attributions = self._process_keyed_rows(row_count)
        return self._decide_rows(events, attributions)

    def _process_keyed_rows(self, row_count: int) -> dict[int, Attribution]:
        return self.keyed_models.process_rows(
            self._key_column[:row_count].tolist(),
            self._feature_matrix,
            self._score_results,
            self.encoder.event_count - row_count,
            self.alerts.policy,
        )

    def _attribute_event(self, model: ScoringModel) -> dict[int, Attribution]:
        attributions: dict[int, Attribution] = {}
        matrix, results = self._feature_matrix, self._score_results
        model.attribute_rows(matrix, results, 0, 1, self.alerts.policy, attributions)
        return attributions

    def _decide_event(self, event: Any, attributions: dict[int, Attribution]) -> Verdict:
        alerts = self._decide_rows((event,), attributions)
        return alerts[0] if alerts else Verdict(*_unpack_result(self._score_result_bytes))

    def _decide_rows(
        self, events: Sequence[Any], attributions: dict[int, Attribution]
    ) -> dict[int, Verdict]:
        """Run the stages after the models. Returns the alerts by row index."""
        row_count, matrix, results = len(events), self._feature_matrix, self._score_results
        alerts = self.alerts
        if self.labels is not None:
            attributions = self._apply_labels(self.labels, attributions, row_count, learn=True)
        if attributions:
            return alerts.process_rows(events, self._raw_values, matrix, results, attributions)
        if alerts.incidents.open_groups:
            alerts.add_quiet_rows(events, self._raw_values, matrix, 0, row_count)
        return {}

    def _apply_labels(
        self, labels: LabelStage, attributions: dict[int, Attribution], row_count: int, learn: bool
    ) -> dict[int, Attribution]:
        """Adjust the scores by the labels so far. Returns the candidates' attributions."""
        raw_values, matrix, results = self._raw_values, self._feature_matrix, self._score_results
        labels.process_rows(raw_values, matrix, results, row_count, learn)
        if not labels.schedule.is_active:
            return attributions
        layout, adjusted = self.features.layout, {}
        for index in self.alerts.policy.find_candidates(results, 0, row_count):
            adjusted[index] = attribute_labelled_row(
                labels, layout, raw_values, matrix, index, attributions.get(index)
            )
        return adjusted

    def _buffer_warmup_event(self, event: Any, time: Any) -> None:
        """Keep an event until there are enough to infer roles from, and then learn them all."""
        if time is None:
            self._check_times_available(self.settings)
        raw_values = self.encoder.buffer_warmup_event(event, time)
        if raw_values is None:
            return
        self._apply_layout()
        feature_matrix = np.zeros((len(raw_values), self.features.layout.width))
        self.features.compute_features(raw_values, feature_matrix, len(raw_values), 0)
        self.shared_model.fit_warmup_rows(feature_matrix)
        for index, key in enumerate(raw_values[:, KEY_COLUMN].tolist()):
            self.keyed_models.buffer_row(key, feature_matrix[index], index)
        if self.labels is not None:
            results = np.zeros(len(raw_values), SCORE_RESULT_DTYPE)
            results[:] = 0.0, 1.0, False, True
            self.labels.process_rows(raw_values, feature_matrix, results, len(results), True)
        self.alerts.advance_clock(1, feature_matrix[0])
        self.alerts.advance_clock(len(feature_matrix), feature_matrix[-1])

    def _check_times_available(self, settings: Settings) -> None:
        for name in ("alert_rate", "incident_rate"):
            rate = getattr(settings, name)
            if isinstance(rate, str) and settings.time is None and not self.encoder.has_times:
                raise SettingsError(
                    f"`{name}` {rate!r} is in event time: set `time`, or pass each event's time"
                )

    def _update_schema(self, row_count: int) -> None:
        """Run the periodic updates, after a chunk of `row_count` rows."""
        self.alerts.advance_clock(self.encoder.event_count, self._feature_matrix[row_count - 1])
        self.encoder.update_schema()
        self._apply_layout()
        if self.labels is not None:
            self.labels.update_model()

    def _apply_layout(self) -> None:
        if self.features.layout.raw is not self.encoder.layout:
            self.features.apply_layout(self.encoder.layout)
            self.shared_model.apply_layout(self.features.layout)
            self.keyed_models.apply_layout(self.features.layout)
            if self.labels is not None:
                self.labels.apply_layout(self.features.layout)
            self._allocate_buffers(1)

    def _bind_event_kernel(self) -> None:
        """Make `_run_event_kernel` current, until the event count reaches `_bound_stop_count`.

        Without `by` it is `score_event`. With `by` it stops before the models, and returns None.
        """
        encoder, matrix = self.encoder, self._feature_matrix
        stop_count = self.features.prepare_rows(encoder.event_count, 1)
        arguments = encoder.complete_rows, self.features.run_stages, self._raw_values, matrix
        self._compute_event_features = closure = create_closure(
            compute_event_features, arguments, CALL_TYPES, self._compute_event_features
        )
        if self.settings.by is None:
            stages = closure, self.shared_model.bind_kernel(1), matrix, self._score_results
            closure = create_closure(score_event, stages, CALL_TYPES, self._run_event_kernel)
        self._run_event_kernel = closure
        update_count = encoder.event_count + encoder.events_until_schema_update
        self._bound_stop_count = min(stop_count, update_count)

    def _allocate_buffers(self, row_count: int) -> None:
        self._raw_values = np.zeros((row_count, self.encoder.layout.width))
        self._feature_matrix = np.zeros((row_count, self.features.layout.width))
        self._key_column = self._raw_values[:, KEY_COLUMN]
        self._score_results = np.zeros(row_count, SCORE_RESULT_DTYPE)
        self._score_result_bytes = memoryview(self._score_results.view(np.uint8))
