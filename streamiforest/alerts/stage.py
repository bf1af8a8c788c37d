"""The last stage: from score results to alerts, with reasons and incidents, in event order."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from streamiforest.alerts.attributor import Attribution
from streamiforest.alerts.decision_policy import DecisionPolicy, DecisionState
from streamiforest.alerts.derived_events import DerivedEvent
from streamiforest.alerts.explanations import ExplanationBuilder
from streamiforest.alerts.field_levels import LevelReader
from streamiforest.alerts.incidents import Alert, IncidentTracker, IncidentTrackerState
from streamiforest.alerts.paging import (
    AlertStrength,
    PageThreshold,
    PageThresholdState,
    compute_evidence_decay,
)
from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.encoding.event_encoder import EventEncoder
from streamiforest.features.matrix_layout import (
    EVENT_TIME_COLUMN,
    GROUP_COUNT_COLUMN,
    STREAM_ELAPSED_COLUMN,
)
from streamiforest.features.stages import FeatureStages
from streamiforest.settings import Settings
from streamiforest.verdict import Reason, Verdict

_NO_GROUP = 0.0  # the group hash of events without a key or an entity; others are at least 1


class AlertStageState(msgspec.Struct):
    decision: DecisionState = msgspec.field(default_factory=DecisionState)
    page_threshold: PageThresholdState = msgspec.field(default_factory=PageThresholdState)
    incidents: IncidentTrackerState = msgspec.field(default_factory=IncidentTrackerState)


class AlertStage:
    """Decides, explains and groups the alerts among the rows that the models have scored."""

    def __init__(
        self,
        settings: Settings,
        encoder: EventEncoder,
        features: FeatureStages,
        state: AlertStageState | None = None,
    ) -> None:
        state = state or AlertStageState()
        self._encoder, self._features = encoder, features
        self._explanations = ExplanationBuilder(encoder, features)
        self._is_keyed, self._is_grouped = bool(settings.by_fields), bool(settings.group_fields)
        self._group_column = encoder.layout.group_column
        self.policy = DecisionPolicy(settings, state.decision)
        self.incidents = IncidentTracker(settings, state.incidents)
        self._page_threshold = PageThreshold(state.page_threshold)
        self._page_threshold.apply_settings(settings, state.decision.budget_share)

    def apply_settings(self, settings: Settings) -> None:
        """Use new decision settings, or raise SettingsError and change nothing."""
        self.policy.apply_settings(settings)
        self._page_threshold.apply_settings(settings, self.policy.state.budget_share)

    def process_rows(
        self,
        events: Sequence[Mapping[Any, Any]],
        raw_values: FloatArray,
        feature_matrix: FloatArray,
        score_results: RecordArray,
        attributions: Mapping[int, Attribution],
    ) -> dict[int, Verdict]:
        """Return the alerts by row index.

        `events` are the latest that the encoder has counted, and `attributions` has an entry for
        each candidate among them.
        """
        alerts, start, policy, incidents = {}, 0, self.policy, self.incidents
        levels = LevelReader(events, feature_matrix, self._features.layout)
        first_event_index = self._encoder.event_count - len(events)
        min_evidence = self._page_threshold.min_evidence
        decay = compute_evidence_decay(policy.nominal_p_value)
        # With many alerts, these two loops take a quarter less time than one that does both.
        accepted = []
        for index in sorted(attributions):
            attribution, event = attributions[index], events[index]
            score, p_value, _, _ = score_results.item(index)
            reasons = self.classify_row(event, feature_matrix, p_value, index, attribution, True)
            if reasons is not None:
                accepted.append((index, score, p_value, attribution.range_exceedance, reasons))
        for index, score, p_value, range_exceedance, reasons in accepted:
            if start < index and incidents.open_groups:
                self.add_quiet_rows(events, raw_values, feature_matrix, start, index)
            start, event_index = index + 1, first_event_index + index
            group_hash, group_event_count = _NO_GROUP, event_index + 1.0
            if self._is_grouped:
                group_hash = self._get_group_hash(raw_values, index)
                group_event_count = self._get_group_event_count(feature_matrix, index)
            time = feature_matrix.item(index, EVENT_TIME_COLUMN)
            discord = levels.read_discord(index, reasons[0].field) if reasons else math.nan
            alert = Alert(
                levels,
                index,
                event_index,
                group_hash,
                group_event_count,
                None if math.isnan(time) else time,
                AlertStrength(p_value, range_exceedance, discord),
                reasons,
            )
            if isinstance(event := events[index], DerivedEvent):
                alert.rewritten_reasons = event.rewrite_reasons(reasons, event)
            number, severity = incidents.add_alert(alert, min_evidence, decay)
            alerts[index] = Verdict(score, p_value, True, False, reasons, number, severity)
        if start < len(events) and incidents.open_groups:
            self.add_quiet_rows(events, raw_values, feature_matrix, start, len(events))
        return alerts

    def add_quiet_rows(
        self,
        events: Sequence[Mapping[Any, Any]],
        raw_values: FloatArray,
        feature_matrix: FloatArray,
        start: int,
        stop: int,
    ) -> None:
        """Count rows `start:stop`, none of them alerts, against the open incidents."""
        incidents, open_groups = self.incidents, self.incidents.open_groups
        if self._is_grouped and stop - start > 1:
            levels = LevelReader(events, feature_matrix, self._features.layout)
            hashes = np.fmax(raw_values[start:stop, self._group_column], _NO_GROUP).tolist()
            for index in compress(range(start, stop), map(open_groups.__contains__, hashes)):
                incidents.add_quiet_events(hashes[index - start], levels, index, index + 1)
            return
        group_hash = self._get_group_hash(raw_values, start) if self._is_grouped else _NO_GROUP
        if group_hash in open_groups:
            levels = LevelReader(events, feature_matrix, self._features.layout)
            incidents.add_quiet_events(group_hash, levels, start, stop)

    def classify_row(
        self,
        event: Mapping[Any, Any],
        feature_matrix: FloatArray,
        p_value: float,
        row_index: int,
        attribution: Attribution,
        learn: bool,
    ) -> tuple[Reason, ...] | None:
        """Return a candidate's reasons if it is an alert, or else None."""
        elapsed_seconds = feature_matrix.item(row_index, STREAM_ELAPSED_COLUMN)
        if not self.policy.classify_candidate(event, p_value, elapsed_seconds, learn):
            return None
        return self._explanations.build_reasons(event, feature_matrix, row_index, attribution)

    def advance_clock(self, event_count: int, features: FloatArray) -> None:
        """Follow event time, from the feature row of the `event_count`-th event.

        Call it at fixed event counts, so that results do not depend on batch boundaries.
        """
        elapsed_seconds, time = (
            features.item(STREAM_ELAPSED_COLUMN),
            features.item(EVENT_TIME_COLUMN),
        )
        self.policy.update_event_rate(event_count, elapsed_seconds)
        self._page_threshold.update_event_rate(event_count, elapsed_seconds)
        self.incidents.end_stale_incidents(event_count, None if math.isnan(time) else time)

    def export_state(self) -> AlertStageState:
        """Return the state. It is not a copy."""
        return AlertStageState(
            self.policy.state, self._page_threshold.state, self.incidents.export_state()
        )

    def _get_group_hash(self, raw_values: FloatArray, row_index: int) -> float:
        group_hash: float = raw_values.item(row_index, self._group_column)
        return _NO_GROUP if math.isnan(group_hash) else group_hash

    def _get_group_event_count(self, feature_matrix: FloatArray, row_index: int) -> float:
        if self._is_keyed:
            return feature_matrix.item(row_index, GROUP_COUNT_COLUMN)
        return float(self._features.entities[0].results["event_count"].item(row_index))
