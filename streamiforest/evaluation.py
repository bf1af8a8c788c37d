"""Metrics of verdicts against labels: ROC AUC, average precision, and precision and recall."""

import reprlib
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamiforest.array_types import RecordArray
from streamiforest.detector.verdict_batch import VerdictBatch
from streamiforest.errors import EventError, StreamiforestError
from streamiforest.verdict import Verdict

ALERT_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)

_SECONDS_PER_DAY = 86_400
_RESULT_DTYPE = np.dtype(
    [("score", "f8"), ("p_value", "f8"), ("is_anomaly", "?"), ("warming_up", "?")]
)
_LABEL_ROWS = {False: 0, True: 1, None: 2}
_LABEL_WORDS = {
    True: "true t yes y anomaly anomalous abnormal outlier fraud fraudulent attack malicious "
    "fault faulty failure bad positive",
    False: "false f no n normal nominal inlier legit legitimate genuine benign healthy ok good "
    "negative",
    None: "na n/a nan <na> null none unknown ?",
}
_LABELS: dict[str, bool | None] = {"1": True, "0": False, "": None} | {
    word: label for label, words in _LABEL_WORDS.items() for word in words.split()
}


def read_label(value: object) -> bool | None:
    """Return True for an anomaly, False for a normal event, and None for no label.

    >>> [read_label(value) for value in (1, "0.0", "Yes", "normal", "")]
    [True, False, True, False, None]
    """
    # Old data sets end a label with a full stop, and ARFF exports keep it in quotes.
    word = str(value).strip().strip("'\"").rstrip(".").casefold()
    if word in _LABELS:
        return _LABELS[word]
    try:
        number = float(word.replace(",", "."))
    except ValueError:
        number = None
    if number in (0, 1):
        return number == 1
    problem = (
        "is ambiguous, as some tools mean an anomaly by it and others a normal event"
        if number == -1
        else "is not understood"
    )
    raise EventError(
        f"the label {reprlib.repr(value)} {problem}; use 1, true, yes or anomaly for an anomaly, "
        "0, false, no or normal for a normal event, and leave it empty where it is not known"
    )


def collect_results(verdicts: Sequence[Verdict]) -> RecordArray:
    """Return a record array with the `score`, `p_value`, `is_anomaly` and `warming_up` of each."""
    if isinstance(verdicts, VerdictBatch):
        return verdicts.results
    rows = [(v.score, v.p_value, v.is_anomaly, v.warming_up) for v in verdicts]
    return np.array(rows, _RESULT_DTYPE)


class ThresholdMetrics(msgspec.Struct, frozen=True):
    """The alerts that one decision threshold gives."""

    alert_rate: float | None
    """An event alerts if its p-value is at most this. None for the detector's own decisions."""
    alerts: int
    true_alerts: int
    precision: float
    """The share of alerts that are anomalies; 0 where there are no alerts."""
    recall: float
    """The share of anomalies that raised an alert."""
    f1: float
    alerts_per_day: float | None = None
    """Alerts on all scored events, unlabelled ones too. None if the duration is unknown."""


class Summary(msgspec.Struct, frozen=True):
    """The metrics of an evaluation. ROC AUC and average precision rank events by score."""

    events: int
    """The events that count: labelled, and scored after warm-up."""
    anomalies: int
    """How many of those are labelled as anomalies."""
    warming_up: int
    """Left out, because they have no score."""
    unlabelled: int
    """Left out, because they have no label."""
    roc_auc: float
    average_precision: float
    rates: tuple[ThresholdMetrics, ...]
    """One row for each alert rate, lowest first."""
    flagged: ThresholdMetrics
    """The alerts that the detector did raise, under its own settings."""
    days: float | None = None
    """The event time that the scored events span, if it is known."""


class Evaluation:
    """Compares a stream of verdicts with its labels. It stores four bytes for each labelled event.

    Parameters
    ----------
    alert_rates : iterable of float
        The p-value thresholds at which to count alerts.
    """

    def __init__(self, alert_rates: Iterable[float] = ALERT_RATES) -> None:
        self.alert_rates = tuple(sorted(set(alert_rates)))
        self._warmup_count = 0
        self._unlabelled_count = 0
        self._scores_by_label = (bytearray(), bytearray())
        # Rows: see _LABEL_ROWS. Columns: each rate, then the detector's own alerts.
        self._alert_counts = np.zeros((3, len(self.alert_rates) + 1), np.int64)

    def add(self, verdicts: Sequence[Verdict], labels: Sequence[bool | None]) -> None:
        """Count a batch. There is one label for each verdict, in any form of `read_label`."""
        self.add_results(collect_results(verdicts), labels)

    def add_results(self, results: RecordArray, labels: Sequence[bool | None]) -> None:
        """Like `add`, for a record array with `score`, `p_value`, `is_anomaly` and `warming_up`."""
        if len(results) != len(labels):
            raise StreamiforestError(f"got {len(results)} verdicts but {len(labels)} labels")
        rows = [
            _LABEL_ROWS[label if label in _LABEL_ROWS else read_label(label)] for label in labels
        ]
        label_rows = np.where(results["warming_up"], -1, np.array(rows, np.int8))
        self._warmup_count += int(np.count_nonzero(label_rows < 0))
        for label, row in _LABEL_ROWS.items():
            group = results[label_rows == row]
            p_values = np.sort(group["p_value"])
            self._alert_counts[row, :-1] += p_values.searchsorted(self.alert_rates, side="right")
            self._alert_counts[row, -1] += np.count_nonzero(group["is_anomaly"])
            if label is None:
                self._unlabelled_count += len(group)
            else:
                self._scores_by_label[row].extend(group["score"].astype(np.float32).tobytes())

    def summary(self, duration_seconds: float | None = None) -> Summary:
        """Compute the metrics so far. Raises `StreamiforestError` unless both labels have occurred.

        `duration_seconds` is the event time that the scored events span, for `alerts_per_day`.
        """
        normal, anomalous = self._sort_scores()
        precision, recall = self.compute_precision_recall()
        # Twice the Mann-Whitney U: pairs in which the anomaly scores higher. A tie counts half.
        doubled_u = sum(int(normal.searchsorted(anomalous, s).sum()) for s in ("left", "right"))
        days = duration_seconds / _SECONDS_PER_DAY if duration_seconds else None
        *rates, flagged = (
            _compute_threshold_metrics(rate, counts, len(anomalous), days)
            for rate, counts in zip((*self.alert_rates, None), self._alert_counts.T, strict=True)
        )
        return Summary(
            events=len(normal) + len(anomalous),
            anomalies=len(anomalous),
            warming_up=self._warmup_count,
            unlabelled=self._unlabelled_count,
            roc_auc=doubled_u / (2 * len(normal) * len(anomalous)),
            average_precision=float(precision @ np.diff(recall, prepend=0)),
            rates=tuple(rates),
            flagged=flagged,
            days=days,
        )

    def compute_precision_recall(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Compute precision and recall at each anomaly's score, highest first."""
        normal, anomalous = self._sort_scores()
        thresholds = np.unique(anomalous)[::-1]
        true_positives = len(anomalous) - anomalous.searchsorted(thresholds)
        false_positives = len(normal) - normal.searchsorted(thresholds)
        return true_positives / (true_positives + false_positives), true_positives / len(anomalous)

    def _sort_scores(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        counts = [len(scores) // 4 for scores in self._scores_by_label]
        if not all(counts):
            raise StreamiforestError(f"cannot evaluate: {self._describe_missing_class(*counts)}")
        normal, anomalous = (np.frombuffer(scores, np.float32) for scores in self._scores_by_label)
        normal.sort()  # In place: the order of arrival is not needed.
        anomalous.sort()
        return normal, anomalous

    def _describe_missing_class(self, normal_count: int, anomaly_count: int) -> str:
        if labelled_count := normal_count + anomaly_count:
            label = "normal" if normal_count else "as anomalies"
            cause = f"all {labelled_count:,} labelled events after warm-up are labelled {label}"
            if self._unlabelled_count:
                cause += (
                    f", and {self._unlabelled_count:,} have an empty label, which means unknown"
                )
            return f"{cause}; both normal events and anomalies are needed"
        if self._unlabelled_count:
            return f"none of the {self._unlabelled_count:,} events after warm-up has a label"
        if self._warmup_count:
            return f"all {self._warmup_count:,} events fell in the detector's warm-up"
        return "there are no events"


def _compute_threshold_metrics(
    alert_rate: float | None, counts: NDArray[np.int64], anomaly_count: int, days: float | None
) -> ThresholdMetrics:
    false_count, true_count, unlabelled_count = counts.tolist()
    alert_count = false_count + true_count
    return ThresholdMetrics(
        alert_rate=alert_rate,
        alerts=alert_count,
        true_alerts=true_count,
        precision=true_count / alert_count if alert_count else 0.0,
        recall=true_count / anomaly_count,
        f1=2 * true_count / (alert_count + anomaly_count),
        alerts_per_day=(alert_count + unlabelled_count) / days if days else None,
    )
