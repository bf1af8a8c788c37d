"""The evidence that a run of alerts is an incident, and the level at which it pages.

Evidence is the CUSUM statistic (Page, 1954) of a power test martingale on the p-values (Vovk,
Nouretdinov and Gammerman, 2003). On independent uniform p-values it reaches h at most once in
exp(h) events.
"""

import math
from functools import lru_cache

import msgspec

from streamiforest.settings import Settings, TimeRate, parse_time_rate
from streamiforest.statistics.event_rate import EventRate

_BETTING_EXPONENT = 0.2
_LOG_BETTING_EXPONENT = math.log(_BETTING_EXPONENT)
# Consecutive p-values of a series are dependent, and so are worth less than independent ones.
_SERIES_EVIDENCE_SHARE = 0.5
_SINGLE_ALERT_SHARE = 0.25  # of the false page rate, spent on single p-values
# On normal series, an alert with a discord above d has a rate of about exp(-rarity) * d ** -index.
_DISCORD_LOG_RARITY = 4.7
_DISCORD_TAIL_INDEX = 10.0
_DISCORD_P_VALUE_FACTOR = 10.0  # a short history has many discords, so the p-value must agree
_DISCORD_SEVERITY = 4.0
_DEFAULT_TIME_RATE = TimeRate(1, 86_400.0)
_MAX_DEFAULT_EVENT_SHARE = 1e-3
_EVENT_SHARE_WITHOUT_TIMES = 1e-5


class AlertStrength(msgspec.Struct, gc=False):
    """The measures of how anomalous one alert is."""

    p_value: float
    range_exceedance: float
    """How far it is outside all that the stream has shown, in widths of that range."""
    discord: float = math.nan
    """That of its leading field, if that is a series. See `features.discords`."""

    def compute_evidence(self) -> float:
        """Return the alert's log likelihood ratio, in nats."""
        evidence = _LOG_BETTING_EXPONENT + (_BETTING_EXPONENT - 1) * math.log(self.p_value)
        return evidence if math.isnan(self.discord) else _SERIES_EVIDENCE_SHARE * evidence

    def compute_severity(self, has_discord: bool = True) -> float:
        """Return up to 1 for rarity, and more for a value or a state that has no precedent.

        Exceeding the range by a tenth of its width adds 2, by its whole width 4, and by ten 6.
        """
        severity = min(max(-math.log10(self.p_value), 0.01), 10) / 10
        if self.range_exceedance:
            severity += 2 * math.log10(1 + 100 * min(self.range_exceedance, 1e6))
        if has_discord and self.discord > 1:
            severity += _DISCORD_SEVERITY * math.log(self.discord)
        return severity

    def is_extreme(self, min_evidence: float, is_recovering: bool) -> bool:
        """Return whether this alert pages by itself, where an incident needs `min_evidence`.

        A series that `is_recovering` from an incident has a high discord for that reason alone.
        """
        page_share = math.exp(-min_evidence)
        # A whole range width always pages. Less is enough where false pages may be more frequent.
        if self.range_exceedance >= min(1.0, math.sqrt(_EVENT_SHARE_WITHOUT_TIMES / page_share)):
            return True
        if math.isnan(self.discord):
            return self.p_value <= _SINGLE_ALERT_SHARE * page_share
        min_discord = math.exp((min_evidence - _DISCORD_LOG_RARITY) / _DISCORD_TAIL_INDEX)
        is_rare = self.p_value <= _DISCORD_P_VALUE_FACTOR * page_share
        return is_rare and self.discord >= min_discord and not is_recovering


@lru_cache(16)
def compute_evidence_decay(alert_p_value: float) -> float:
    """Return the evidence that one event removes by having a p-value above `alert_p_value`."""
    return -math.log((1 - alert_p_value**_BETTING_EXPONENT) / (1 - alert_p_value))


class PageThresholdState(msgspec.Struct):
    event_rate: EventRate = msgspec.field(default_factory=EventRate)


class PageThreshold:
    """Converts `incident_rate` to the evidence at which an incident pages."""

    def __init__(self, state: PageThresholdState | None = None) -> None:
        self.state = state or PageThresholdState()

    def apply_settings(self, settings: Settings, budget_share: float) -> None:
        """Use a new `incident_rate`, of which this detector has `budget_share` if it is in time."""
        rate = self._rate = settings.incident_rate
        self._time_rate = _DEFAULT_TIME_RATE
        if isinstance(rate, str):
            self._time_rate = parse_time_rate(rate, "incident_rate")
        self._budget_share = budget_share
        self._update_threshold()

    def update_event_rate(self, event_count: int, elapsed_seconds: float) -> None:
        """Follow the stream's rate. Call it at fixed event counts."""
        memory_seconds = 2 * self._time_rate.period_seconds
        self.state.event_rate.update_estimate(event_count, elapsed_seconds, memory_seconds)
        self._update_threshold()

    def _update_threshold(self) -> None:
        events_per_second = self.state.event_rate.events_per_second
        if isinstance(self._rate, float):
            event_share = self._rate
        elif events_per_second is None:
            event_share = _EVENT_SHARE_WITHOUT_TIMES
        else:
            page_count, period_seconds = self._time_rate
            event_share = page_count * self._budget_share / (events_per_second * period_seconds)
            if self._rate is None:
                event_share = min(event_share, _MAX_DEFAULT_EVENT_SHARE)
        self.min_evidence = -math.log(max(event_share, 1e-15))
