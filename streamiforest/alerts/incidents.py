"""Groups alerts into incidents, decides which alerts page, and reports how incidents end."""

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Literal

import msgspec

from streamiforest.alerts.field_levels import LevelReader
from streamiforest.alerts.paging import AlertStrength
from streamiforest.events.field_paths import get_field_value
from streamiforest.events.scalars import JsonScalar, normalize_scalar, parse_number
from streamiforest.serialization.container import check_invariant
from streamiforest.settings import Settings
from streamiforest.verdict import Incident, Reason

QUIET_EVENT_COUNT = 30
"""An incident ends after this many of its group's events without an alert."""
MAX_OPEN_GROUP_COUNT = 50_000
MAX_ENDED_COUNT = 10_000

# An incident also ends after a day without an alert, unless its `by` key is merely slow.
_STALE_SECONDS = 86_400.0
_MAX_AGE_SECONDS = 7 * _STALE_SECONDS
_STALE_GROUP_EVENT_COUNT = 100
_ESCALATION_SEVERITY = 2.0
_RECOVERY_EVENT_COUNT = 100
_MAX_SPACING = 10_000  # a new key has too few events to estimate its spacing from
_MAX_FIELD_COUNT = 16
_COVERED_FIELD_SHARE = 0.25
# A field is part of what has paged once it is in half of the incident's alerts, and in this many.
_MIN_COVERED_MENTION_COUNT = 8
_OUTCOME_EVENT_COUNT = 7  # the last quiet events, of which the majority decides the outcome
_MAX_UNEXAMINED_COUNT = QUIET_EVENT_COUNT - _OUTCOME_EVENT_COUNT
# Incidents of different groups have one cause if their onsets are this close together.
_CAUSE_GROUP_EVENT_COUNT = 10
_CAUSE_SECONDS = 900.0
_MAX_CAUSE_COUNT = 1024


class Alert(msgspec.Struct, gc=False):
    """What the tracker needs to know of one alert."""

    levels: LevelReader
    row_index: int
    """In `levels`."""
    event_index: int
    """In the whole stream."""
    group_hash: float
    group_event_count: float
    time: float | None
    strength: AlertStrength
    reasons: tuple[Reason, ...]
    rewritten_reasons: tuple[Reason, ...] = ()
    """What to report in place of `reasons`, if a transform has derived the scored fields."""


class FieldChange(msgspec.Struct, gc=False):
    """One field's part in an incident."""

    mention_count: int = 0
    lead_count: int = 0
    """The alerts whose first reason it was."""
    peak_severity: float = 0.0
    anomalous_level: JsonScalar = None
    """At `peak_severity`."""
    typical_level: JsonScalar = None
    """At the first alert that it led."""

    def is_lasting(self, level: JsonScalar) -> bool:
        """Return whether `level` is still nearer the anomalous level than the typical one."""
        anomalous, typical = self.anomalous_level, self.typical_level
        if typical is None and anomalous is not None:
            return False
        number, peak, usual = parse_number(level), parse_number(anomalous), parse_number(typical)
        if math.isnan(number) or math.isnan(peak) or math.isnan(usual):
            return level == anomalous != typical
        return abs(number - peak) < abs(number - usual)


class OpenIncident(msgspec.Struct, gc=False, eq=False):
    """An incident whose end has not been reported."""

    number: int
    group_hash: float
    key: dict[str, JsonScalar]
    start_time: float | None
    last_index: int
    last_time: float | None
    event_spacing: float = 1.0
    """Events in the stream for each event of the group."""
    alert_count: int = 0
    quiet_count: int = 0
    """The group's events since the last alert."""
    fields: tuple[str, ...] = ()
    rewritten_fields: tuple[str, ...] = ()
    """Like `fields`, but from `Alert.rewritten_reasons`."""
    covered_fields: tuple[str, ...] = ()
    """Fields that a page has reported. Their alerts add no more evidence."""
    evidence: float = 0.0
    onset_index: int = 0
    """Where `evidence` last rose from 0, which estimates the change point."""
    onset_time: float | None = None
    peak_severity: float = 0.0
    """Of all its alerts, whether they paged or not."""
    peak_reasons: tuple[str, ...] = ()
    paged_severity: float = 0.0
    has_discord: bool = True
    """Whether its first alert had one. A discord that starts later is no sign of escalation."""
    changes: dict[str, FieldChange] = {}
    lasting_count: int = 0
    """The quiet events, of the last `_OUTCOME_EVENT_COUNT`, in which the change has lasted."""
    leader_number: int | None = None
    """The incident that paged for the same cause, in place of this one."""
    follower_count: int = 0
    outcome: Literal["recovered", "accepted"] | None = None


class Cause(msgspec.Struct, gc=False):
    """The alerts of all groups that one field leads."""

    evidence: float = 0.0
    last_index: int = 0
    recovery_end_index: int = 0
    """Until here, the field's moving averages are still returning from a paged incident."""
    leader_number: int | None = None
    """The latest incident that paged for this field."""
    severity: float = 0.0
    onset_index: int = 0
    """Of the latest incident that the leader stands for."""
    onset_time: float | None = None


class IncidentTrackerState(msgspec.Struct):
    incident_count: int = 0
    open_incidents: list[OpenIncident] = []
    causes: dict[str, Cause] = {}
    ended_incidents: list[Incident] = []


class IncidentTracker:
    """The open incidents of each group: a `by` key, else the first entity, else the stream.

    Attributes
    ----------
    open_groups : dict of float to list of OpenIncident
        By group hash, least recently alerting first. Pass each event of these groups to
        `add_alert` or `add_quiet_events`.
    """

    def __init__(self, settings: Settings, state: IncidentTrackerState | None = None) -> None:
        state = state or IncidentTrackerState()
        self._group_fields = settings.group_fields
        self._is_grouped_by_entity = bool(settings.entities and not settings.by_fields)
        self.incident_count = state.incident_count
        self.open_groups: OrderedDict[float, list[OpenIncident]] = OrderedDict()
        self._incidents = {incident.number: incident for incident in state.open_incidents}
        check_invariant(
            len(self._incidents) == len(state.open_incidents), "repeated incident number"
        )
        for incident in sorted(state.open_incidents, key=lambda incident: incident.last_index):
            if incident.outcome is None:
                self.open_groups.setdefault(incident.group_hash, []).append(incident)
                self.open_groups.move_to_end(incident.group_hash)
        self._causes = state.causes
        self._ended = deque(state.ended_incidents, MAX_ENDED_COUNT)

    def add_alert(self, alert: Alert, min_evidence: float, decay: float) -> tuple[int, float]:
        """Return the alert's incident number and severity, which is 0 unless it pages.

        `min_evidence` is the evidence at which an incident pages, and `decay` the evidence that
        each event without an alert removes.
        """
        fields, strength = [reason.field for reason in alert.reasons], alert.strength
        incident = self._find_incident(alert, fields)
        quiet_count, incident.quiet_count = incident.quiet_count, 0
        severity = strength.compute_severity(incident.has_discord)
        is_stronger = severity >= incident.peak_severity + _ESCALATION_SEVERITY
        _record_alert(incident, alert, fields, severity)

        field = fields[0] if fields else ""
        evidence = incident.evidence - decay * quiet_count
        if evidence <= 0:
            evidence, incident.onset_index, incident.onset_time = 0.0, alert.event_index, alert.time
        is_covered = _is_field_covered(incident, field)
        gain = 0.0 if is_covered else strength.compute_evidence()
        cause = self._update_cause(field, alert.event_index, gain, decay, 2 * min_evidence)
        incident.evidence = max(0.0, evidence + gain)
        if is_covered:
            is_page = is_stronger
        else:
            is_recovering = alert.event_index < cause.recovery_end_index
            is_page = incident.evidence >= min_evidence
            is_page |= strength.is_extreme(min_evidence, is_recovering)
            if self._group_fields and not incident.covered_fields:
                is_page |= cause.evidence >= min_evidence
        if is_page or is_covered:
            recovery_length = int(_RECOVERY_EVENT_COUNT * min(incident.event_spacing, _MAX_SPACING))
            cause.recovery_end_index = alert.event_index + recovery_length
        if not is_page:
            return incident.number, 0.0

        reported = [
            reason.field for reason in alert.reasons if reason.share >= _COVERED_FIELD_SHARE
        ]
        reported = [*dict.fromkeys((field, *reported))]
        incident.covered_fields = tuple(dict.fromkeys((*reported, *incident.covered_fields)))
        incident.evidence = 0.0
        # Only some groups may have a discord, so it is no measure by which to compare them.
        cause_severity = strength.compute_severity(has_discord=False)
        if self._group_fields and self._join_cause(reported, incident, cause_severity):
            return incident.number, 0.0
        incident.paged_severity = max(incident.paged_severity, severity)
        return incident.number, severity

    def add_quiet_events(
        self, group_hash: float, levels: LevelReader, start: int, stop: int
    ) -> None:
        """Count rows `start:stop`, none of them alerts, against a group's open incidents."""
        for incident in self.open_groups[group_hash].copy():
            incident.quiet_count += stop - start
            if incident.quiet_count > _MAX_UNEXAMINED_COUNT:
                self._update_outcome(incident, levels, start, stop)

    def end_stale_incidents(self, event_index: int, time: float | None) -> None:
        """End the incidents of groups that have stopped sending. Call it at fixed event counts."""
        while self.open_groups:
            incident = next(iter(self.open_groups.values()))[0]
            if not self._is_stale(incident, event_index, time):
                return
            self._end_stale_incident(incident)

    def list_open_incidents(self) -> list[Incident]:
        """Return the incidents whose end has not been reported, oldest first."""
        return [_summarize_incident(incident, None) for incident in self._incidents.values()]

    def pop_ended_incidents(self) -> list[Incident]:
        """Return and forget the incidents that have ended, in that order."""
        ended = list(self._ended)
        self._ended.clear()
        return ended

    def export_state(self) -> IncidentTrackerState:
        """Return the state. Of the unreported ends, it has those of paged incidents."""
        paged = [incident for incident in self._ended if incident.peak_severity]
        return IncidentTrackerState(
            self.incident_count, [*self._incidents.values()], self._causes, paged
        )

    def _find_incident(self, alert: Alert, fields: list[str]) -> OpenIncident:
        """Return the incident that `alert` continues or opens, last in its group's list.

        For the group's other incidents, the alert is counted as a quiet event.
        """
        open_groups, group_hash = self.open_groups, alert.group_hash
        for incident in open_groups.get(group_hash, [])[::-1]:
            if self._is_stale(incident, alert.event_index, alert.time):
                self._end_stale_incident(incident)
            # In a mixed stream, a nearby alert about other fields is a separate incident.
            elif not incident.quiet_count or not set(fields).isdisjoint(incident.fields):
                open_groups[group_hash].remove(incident)
                break
        else:
            incident = self._open_incident(alert)
        if open_groups.get(group_hash):
            self.add_quiet_events(group_hash, alert.levels, alert.row_index, alert.row_index + 1)
        open_groups.setdefault(group_hash, []).append(incident)
        open_groups.move_to_end(group_hash)
        if len(open_groups) > MAX_OPEN_GROUP_COUNT:
            for oldest in next(iter(open_groups.values())).copy():
                self._end_stale_incident(oldest)
        return incident

    def _open_incident(self, alert: Alert) -> OpenIncident:
        self.incident_count += 1
        key = {
            name: normalize_scalar(get_field_value(alert.levels.events[alert.row_index], name))
            for name in self._group_fields
        }
        incident = self._incidents[self.incident_count] = OpenIncident(
            self.incident_count,
            alert.group_hash,
            key,
            alert.time,
            alert.event_index,
            alert.time,
            has_discord=not math.isnan(alert.strength.discord),
        )
        return incident

    def _update_outcome(
        self, incident: OpenIncident, levels: LevelReader, start: int, stop: int
    ) -> None:
        """Examine the incident's last quiet events among rows `start:stop`, and end it if due."""
        end_index = stop + QUIET_EVENT_COUNT - incident.quiet_count
        if incident.alert_count > 1 and incident.changes:
            field, change = max(incident.changes.items(), key=lambda item: item[1].lead_count)
            for index in range(max(start, end_index - _OUTCOME_EVENT_COUNT), min(stop, end_index)):
                incident.lasting_count += change.is_lasting(levels.read_level(index, field))
        if end_index <= stop:
            self._end_incident(incident, 2 * incident.lasting_count > _OUTCOME_EVENT_COUNT)

    def _get_cause(self, field: str) -> Cause:
        cause = self._causes.pop(field) if field in self._causes else Cause()
        self._causes[field] = cause
        if len(self._causes) > _MAX_CAUSE_COUNT:
            del self._causes[next(iter(self._causes))]
        return cause

    def _update_cause(
        self, field: str, event_index: int, gain: float, decay: float, max_evidence: float
    ) -> Cause:
        cause = self._get_cause(field)
        quiet_count = event_index - cause.last_index - 1
        cause.evidence = min(max(0.0, cause.evidence - decay * quiet_count) + gain, max_evidence)
        cause.last_index = event_index
        return cause

    def _join_cause(self, fields: Sequence[str], incident: OpenIncident, severity: float) -> bool:
        """Return whether another incident's page for one of `fields` covers this one.

        If not, this one leads.
        """
        causes = [*map(self._get_cause, fields)]
        leaders = (self._find_leader(cause, incident, severity) for cause in causes)
        leader = next(filter(None, leaders), None)
        for cause in causes:
            cause.onset_index, cause.onset_time = incident.onset_index, incident.onset_time
            if leader is None:
                cause.leader_number, cause.severity = incident.number, severity
        if leader is not None and incident.leader_number is None:
            incident.leader_number = leader.number
            leader.follower_count += 1
        return leader is not None

    def _find_leader(
        self, cause: Cause, incident: OpenIncident, severity: float
    ) -> OpenIncident | None:
        leader = self._incidents.get(cause.leader_number or 0)
        event_gap = abs(incident.onset_index - cause.onset_index)
        is_covered = (
            leader is not incident
            and not incident.paged_severity
            and severity < cause.severity + _ESCALATION_SEVERITY
            and event_gap <= _CAUSE_GROUP_EVENT_COUNT * incident.event_spacing
            and abs((incident.onset_time or 0.0) - (cause.onset_time or 0.0)) <= _CAUSE_SECONDS
        )
        return leader if is_covered else None

    def _is_stale(self, incident: OpenIncident, event_index: int, time: float | None) -> bool:
        event_count = event_index - incident.last_index
        age = float(event_count)  # without times, an event counts as a second
        if time is not None and incident.last_time is not None:
            age = abs(time - incident.last_time)
        return age > _STALE_SECONDS and (
            self._is_grouped_by_entity
            or event_count > _STALE_GROUP_EVENT_COUNT * incident.event_spacing
            or (bool(self._group_fields) and age > _MAX_AGE_SECONDS)
        )

    def _end_stale_incident(self, incident: OpenIncident) -> None:
        """End an incident whose group has stopped. A key that was failing has not recovered."""
        is_failing = not incident.quiet_count and incident.alert_count >= QUIET_EVENT_COUNT
        self._end_incident(incident, is_failing and not self._is_grouped_by_entity)

    def _end_incident(self, incident: OpenIncident, is_accepted: bool) -> None:
        group = self.open_groups[incident.group_hash]
        group.remove(incident)
        if not group:
            del self.open_groups[incident.group_hash]
        incident.outcome = "accepted" if is_accepted else "recovered"
        # The end of a page is reported only once every incident that it stands for has ended.
        ended: OpenIncident | None = incident
        while ended is not None and ended.outcome and ended.follower_count <= 0:
            del self._incidents[ended.number]
            self._ended.append(_summarize_incident(ended, ended.outcome))
            if ended := self._incidents.get(ended.leader_number or 0):
                ended.follower_count -= 1


def _record_alert(incident: OpenIncident, alert: Alert, fields: list[str], severity: float) -> None:
    incident.alert_count, incident.lasting_count = incident.alert_count + 1, 0
    incident.last_index, incident.last_time = alert.event_index, alert.time
    incident.event_spacing = (alert.event_index + 1) / max(1.0, alert.group_event_count)
    changes, older_fields = incident.changes, [*incident.fields]
    for field in fields:
        if field in changes:
            changes[field].mention_count += 1
        elif len(changes) < _MAX_FIELD_COUNT:
            changes[field] = FieldChange(1)
        if field in older_fields:
            older_fields.remove(field)
    incident.fields = tuple(fields + older_fields)[:_MAX_FIELD_COUNT]
    if alert.rewritten_reasons:
        names = (*(reason.field for reason in alert.rewritten_reasons), *incident.rewritten_fields)
        incident.rewritten_fields = tuple(dict.fromkeys(names))[:_MAX_FIELD_COUNT]
    if fields and (change := changes.get(field := fields[0])):
        if not change.lead_count:
            typical = alert.reasons[0].typical
            change.typical_level = alert.levels.remove_season(alert.row_index, field, typical)
        if severity > change.peak_severity:
            change.anomalous_level = alert.levels.read_level(alert.row_index, field)
            change.peak_severity = severity
        change.lead_count += 1
    if severity > incident.peak_severity:
        incident.peak_severity = severity
        if fields:
            reasons = alert.rewritten_reasons or alert.reasons
            incident.peak_reasons = tuple([reason.text for reason in reasons])


def _is_field_covered(incident: OpenIncident, field: str) -> bool:
    """Return whether a page has reported `field`, or an anomaly that it has long been part of."""
    if field in incident.covered_fields or not incident.covered_fields:
        return bool(incident.covered_fields)
    change = incident.changes.get(field, FieldChange())
    secondary_count = change.mention_count - change.lead_count
    return secondary_count >= max(_MIN_COVERED_MENTION_COUNT, incident.alert_count / 2)


def _summarize_incident(
    incident: OpenIncident, outcome: Literal["recovered", "accepted"] | None
) -> Incident:
    return Incident(
        incident.number,
        incident.key,
        incident.rewritten_fields or incident.fields,
        incident.start_time,
        incident.last_time,
        incident.alert_count,
        incident.paged_severity,
        incident.peak_reasons,
        outcome,
    )
