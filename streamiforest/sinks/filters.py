"""Sinks that forward a subset of the events to another sink."""

from collections.abc import Callable, Sequence

import numpy as np

from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE
from streamiforest.detector.verdict_batch import VerdictBatch
from streamiforest.sinks.protocol import ScoredBatch, Sink
from streamiforest.sources import Event, RecordBatch
from streamiforest.statistics.top_k import BoundedTopK
from streamiforest.verdict import Verdict


class FilterSink:
    """Forwards the rows whose indices `find_indices` returns."""

    def __init__(self, sink: Sink, find_indices: Callable[[ScoredBatch], Sequence[int]]) -> None:
        self._sink = sink
        self._find_indices = find_indices

    def write_batch(self, batch: ScoredBatch) -> None:
        self._sink.write_batch(batch.select_rows(self._find_indices(batch)))

    def finish_output(self) -> None:
        self._sink.finish_output()


class TopScoresSink:
    """Keeps the `event_count` highest scores, and forwards them at the end, highest first."""

    def __init__(self, sink: Sink, event_count: int) -> None:
        self._sink = sink
        self._top_rows = BoundedTopK[tuple[Event, int, Verdict]](event_count)

    def write_batch(self, batch: ScoredBatch) -> None:
        results = batch.verdict_batch.results
        scores = np.where(results["warming_up"], -np.inf, results["score"])
        indices = np.flatnonzero(scores > self._top_rows.admission_priority)
        order = np.argsort(-scores[indices], kind="stable")[: self._top_rows.capacity]
        best = batch.select_rows(indices[order].tolist())
        for row in zip(best.records.events, best.records.positions, best.verdicts, strict=True):
            self._top_rows.add_item(row[2].score, row)

    def finish_output(self) -> None:
        if self._top_rows:
            events, positions, verdicts = zip(*self._top_rows.get_sorted_items(), strict=True)
            results = [(v.score, v.p_value, v.is_anomaly, v.warming_up) for v in verdicts]
            alerts = {index: v for index, v in enumerate(verdicts) if v.is_anomaly}
            verdict_batch = VerdictBatch(np.array(results, SCORE_RESULT_DTYPE), alerts, {})
            self._sink.write_batch(ScoredBatch(RecordBatch(list(events), positions), verdict_batch))
        self._sink.finish_output()
