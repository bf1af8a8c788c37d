"""Decides which scored events are alerts: by rate, budget or threshold, and then by rules."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from streamiforest.alerts.rules import SuppressionRules
from streamiforest.array_types import IntArray, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.settings import MAX_EVENT_SHARE, Settings, parse_time_rate
from streamiforest.statistics.event_rate import EventRate

# A budget is a token bucket whose balance may differ from zero by this share of one period's
# tokens. The p-value limit is the nominal one times (1 + balance / capacity) squared, so the last
# tokens go only to the most anomalous events.
_CAPACITY_SHARE = 0.5
_MIN_CAPACITY = 2.0
_MAX_LIMIT_FACTOR = 4.0
_DEFAULT_PERIOD_SECONDS = 86_400.0
_PASS_RATE_MEMORY = 200
_MIN_PASS_RATE = 0.02
# A gap is an outage or a holiday if it exceeds all three: this share of a period, the time in which
# this many tokens accrue, and this multiple of the longest recent gap.
_SILENCE_PERIOD_SHARE, _SILENCE_TOKEN_COUNT, _SILENCE_GAP_FACTOR = 0.25, 4.0, 2.0
_MEMORY_PERIODS = 2.0


class DecisionState(msgspec.Struct):
    budget_share: float = 1.0
    suppressed_count: int = 0
    event_rate: EventRate = msgspec.field(default_factory=EventRate)
    token_balance: float = 0.0
    last_elapsed_seconds: float | None = None
    """When the balance and the next two fields were last brought up to date."""
    active_seconds: float = 0.0
    """Elapsed time without silences."""
    longest_gap_seconds: float = 0.0
    pass_rate: float = 1.0
    """The recent share of candidates that no rule suppressed."""
    applied_pass_rate: float = 1.0


class DecisionPolicy:
    """Applies `alert_rate` or `threshold`, and `suppress`.

    Models call `find_candidates`, which is pure, in any order. `classify_candidate` then makes the
    final decision in event order.

    Attributes
    ----------
    max_p_value : float
        The largest p-value that a candidate can have, unless `min_score` is set.
    p_value_bound : float
        The same, but 1 if `min_score` is set.
    nominal_p_value : float
        The p-value at which alerts begin. Under a budget, that at a balance of zero.
    """

    def __init__(self, settings: Settings, state: DecisionState | None = None) -> None:
        self.state = state or DecisionState()
        self._indices = np.zeros(1, np.int64)
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        """Use new decision settings, or raise SettingsError and change nothing."""
        self.rules = SuppressionRules(settings.suppress)
        self.min_score = settings.threshold
        rate = settings.alert_rate
        self._budget = parse_time_rate(rate, "alert_rate") if isinstance(rate, str) else None
        self._event_share = 0.01 if isinstance(rate, str) else rate
        self._period_seconds, self._token_count = _DEFAULT_PERIOD_SECONDS, math.inf
        if self._budget is None:
            self.state.token_balance = 0.0
        else:
            self._period_seconds = self._budget.period_seconds
            self._token_count = self._budget.event_count * self.state.budget_share
        self._capacity = max(_CAPACITY_SHARE * self._token_count, _MIN_CAPACITY)
        self._update_limits()

    def update_event_rate(self, event_count: int, elapsed_seconds: float) -> None:
        """Follow the stream's rate. Call it at fixed event counts."""
        state = self.state
        if math.isfinite(elapsed_seconds):
            self._advance_time(state, elapsed_seconds)
            memory_seconds = _MEMORY_PERIODS * self._period_seconds
            state.event_rate.update_estimate(event_count, state.active_seconds, memory_seconds)
        state.applied_pass_rate = state.pass_rate
        self._update_limits()

    def find_candidates(self, score_results: RecordArray, start: int, stop: int) -> list[int]:
        """Return the indices in `start:stop` of the rows that may become alerts."""
        if stop - start > len(self._indices):
            self._indices = np.zeros(stop - start, np.int64)
        count = _find_candidates.call(score_results, start, stop, *self._limits, self._indices)
        return self._indices[:count].tolist() if count else []

    def classify_candidate(
        self, event: Mapping[Any, Any], p_value: float, elapsed_seconds: float, learn: bool
    ) -> bool:
        """Return whether a candidate is an alert. If `learn`, count it and spend its token."""
        state = self.state if learn else msgspec.structs.replace(self.state)
        is_suppressed = self.rules.is_suppressed(event)
        state.pass_rate += ((not is_suppressed) - state.pass_rate) / _PASS_RATE_MEMORY
        has_budget = self._budget is not None and self.min_score is None
        if has_budget:
            self._advance_time(state, elapsed_seconds)
            limit_factor = max(0.0, 1 + state.token_balance / self._capacity) ** 2
            if p_value > limit_factor * self.nominal_p_value:
                return False
        state.suppressed_count += is_suppressed
        state.token_balance -= has_budget and not is_suppressed
        return not is_suppressed

    def _advance_time(self, state: DecisionState, elapsed_seconds: float) -> None:
        """Add the time that has passed, and its tokens.

        A silence counts as a usual gap. Otherwise it would fill the bucket and lower the estimated
        event rate, and the traffic after it would exceed the budget.
        """
        if not math.isfinite(elapsed_seconds):
            return
        last_seconds, state.last_elapsed_seconds = state.last_elapsed_seconds, elapsed_seconds
        gap = 0.0 if last_seconds is None else max(0.0, elapsed_seconds - last_seconds)
        period, usual_gap = self._period_seconds, state.longest_gap_seconds
        max_gap = max(
            period * max(_SILENCE_PERIOD_SHARE, _SILENCE_TOKEN_COUNT / self._token_count),
            _SILENCE_GAP_FACTOR * usual_gap,
        )
        seconds = usual_gap if gap > max_gap and state.active_seconds else gap
        decay = math.exp(-seconds / (_MEMORY_PERIODS * period))
        state.longest_gap_seconds = max(gap, usual_gap * decay)
        state.active_seconds += seconds
        if self._budget is not None:
            balance = state.token_balance + self._token_count * seconds / period
            state.token_balance = min(max(balance, -self._capacity - 1), self._capacity)

    def _update_limits(self) -> None:
        state, events_per_second = self.state, self.state.event_rate.events_per_second
        self.nominal_p_value = self.max_p_value = self._event_share
        if self._budget is not None:
            if events_per_second is not None:
                event_count = events_per_second * self._period_seconds
                event_count *= max(_MIN_PASS_RATE, state.applied_pass_rate)
                share = self._token_count / event_count
                self.nominal_p_value = min(MAX_EVENT_SHARE, max(1e-12, share))
            self.max_p_value = min(MAX_EVENT_SHARE, _MAX_LIMIT_FACTOR * self.nominal_p_value)
        self.p_value_bound = 1.0 if self.min_score else self.max_p_value
        self._limits = (0.0, self.min_score) if self.min_score else (self.max_p_value, math.inf)


@BoundKernel
@compile_without_refcounts
def _find_candidates(
    score_results: RecordArray,
    start: int,
    stop: int,
    max_p_value: float,
    min_score: float,
    indices: IntArray,
) -> int:
    """Write the candidates' row indices to `indices`, and return their count."""
    count = 0
    for index in range(start, stop):
        result = score_results[index]
        if result["p_value"] <= max_p_value or result["score"] >= min_score:
            indices[count] = index
            count += 1
    return count
