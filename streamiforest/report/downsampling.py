"""Divides the stream into a fixed number of buckets, whose size doubles as it grows."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from streamiforest.report.sampled_events import SampledEvent

BUCKET_COUNT = 512


class DownsamplingBuckets:
    """Keeps each bucket's threshold, and its highest alert so that isolated alerts are plotted."""

    def __init__(self) -> None:
        self.bucket_size = 1
        self.peak_alerts: dict[int, SampledEvent] = {}
        self._max_unflagged_scores = np.full(BUCKET_COUNT, -np.inf)
        self._min_alert_scores = np.full(BUCKET_COUNT, np.inf)
        self._thresholds = np.full(BUCKET_COUNT, np.nan)

    def add_batch(
        self,
        start_index: int,
        unflagged_scores: NDArray[np.float64],
        alert_scores: NDArray[np.float64],
        threshold: float | None,
        get_copy: Callable[[int], SampledEvent],
    ) -> None:
        """Add a batch after `start_index` events. Each score array is -inf for other events."""
        stop_index = start_index + len(unflagged_scores)
        while stop_index > self.bucket_size * BUCKET_COUNT:
            self._merge_bucket_pairs()
        bucket_indices = np.arange(start_index, stop_index) // self.bucket_size
        np.maximum.at(self._max_unflagged_scores, bucket_indices, unflagged_scores)
        if threshold is not None:
            self._thresholds[bucket_indices[-1]] = threshold
        alert_indices = np.flatnonzero(alert_scores > -np.inf)
        if not len(alert_indices):
            return
        np.minimum.at(
            self._min_alert_scores, bucket_indices[alert_indices], alert_scores[alert_indices]
        )
        alert_indices = alert_indices[np.argsort(-alert_scores[alert_indices], kind="stable")]
        updated_buckets, peak_offsets = np.unique(bucket_indices[alert_indices], return_index=True)
        for bucket_index, index in zip(
            updated_buckets.tolist(), alert_indices[peak_offsets].tolist(), strict=True
        ):
            if (
                bucket_index not in self.peak_alerts
                or alert_scores[index] > self.peak_alerts[bucket_index].score
            ):
                self.peak_alerts[bucket_index] = get_copy(index)

    def estimate_thresholds(self) -> list[tuple[int, float]]:
        """Return (event number, threshold) at the start of each bucket that has scores.

        The threshold is known only at the end of a batch. For earlier buckets it is clamped
        between the highest unflagged score and the lowest alert score.
        """
        points, threshold = [], np.nan
        for bucket_index in reversed(range(BUCKET_COUNT)):
            if not np.isnan(self._thresholds[bucket_index]):
                threshold = self._thresholds[bucket_index]
            max_unflagged = self._max_unflagged_scores[bucket_index]
            min_alert = self._min_alert_scores[bucket_index]
            if not np.isnan(threshold) and (max_unflagged > -np.inf or min_alert < np.inf):
                threshold = sorted((threshold, max_unflagged, min_alert))[1]
                points.append((bucket_index * self.bucket_size + 1, float(threshold)))
        return points[::-1]

    def _merge_bucket_pairs(self) -> None:
        self.bucket_size *= 2
        pair_count = BUCKET_COUNT // 2
        earlier, later = self._thresholds[::2], self._thresholds[1::2]
        for array, merged, fill_value in (
            (self._thresholds, np.where(np.isnan(later), earlier, later), np.nan),
            (
                self._max_unflagged_scores,
                self._max_unflagged_scores.reshape(pair_count, 2).max(axis=1),
                -np.inf,
            ),
            (
                self._min_alert_scores,
                self._min_alert_scores.reshape(pair_count, 2).min(axis=1),
                np.inf,
            ),
        ):
            array[:pair_count], array[pair_count:] = merged, fill_value
        by_score = sorted(self.peak_alerts.items(), key=lambda item: (item[1].score, -item[0]))
        self.peak_alerts = {bucket_index // 2: alert for bucket_index, alert in by_score}
