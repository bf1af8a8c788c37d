"""The batch that every sink takes, and the interface that it implements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, cast

import numpy as np

from streamiforest.detector.verdict_batch import VerdictBatch
from streamiforest.sources import RecordBatch
from streamiforest.verdict import Incident, Verdict


@dataclass(frozen=True)
class ScoredBatch:
    """Events with their verdicts.

    Attributes
    ----------
    records : RecordBatch
        The scored events and their positions. `records.rejections` lists the records that could
        not be scored, in input order.
    verdict_batch : VerdictBatch
        One row for each of `records.events`, and no errors.
    ended_incidents : sequence of Incident
        The incidents that ended during the batch, paged or not, in that order.
    """

    records: RecordBatch
    verdict_batch: VerdictBatch
    ended_incidents: Sequence[Incident] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.verdict_batch)

    def __bool__(self) -> bool:
        """A batch without verdicts may still have rejections or ended incidents."""
        return True

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """An object for each verdict. `verdict_batch` is cheaper."""
        return cast(list[Verdict], self.verdict_batch.to_list())

    def select_rows(self, indices: Sequence[int]) -> ScoredBatch:
        """Return the events at `indices`, with their verdicts."""
        return ScoredBatch(
            self.records.select_rows(indices),
            select_verdicts(self.verdict_batch, indices),
            ended_incidents=self.ended_incidents,
        )

    def find_alert_indices(self) -> list[int]:
        """Return the indices of the events with `is_anomaly` set."""
        return list(self.verdict_batch.alerts)

    def find_page_indices(self) -> list[int]:
        """Return the indices of the alerts with `severity` > 0."""
        return [index for index, alert in self.verdict_batch.alerts.items() if alert.severity]

    def list_paged_ends(self) -> list[Incident]:
        """Return the ended incidents that had paged."""
        return [incident for incident in self.ended_incidents if incident.peak_severity]


class Sink(Protocol):
    """Receives each scored batch, in input order."""

    def write_batch(self, batch: ScoredBatch) -> None: ...

    def finish_output(self) -> None:
        """Write whatever was buffered until the end of the input."""


def select_verdicts(verdicts: VerdictBatch, indices: Sequence[int]) -> VerdictBatch:
    """Return the rows at `indices`, none of which may be an error."""
    results = verdicts.results[np.asarray(indices, np.intp)]
    alert_rows = np.flatnonzero(results["is_anomaly"]).tolist()
    return VerdictBatch(results, {row: verdicts.alerts[indices[row]] for row in alert_rows}, {})
