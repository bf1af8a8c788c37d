"""Verdicts stored by column, so that only alerts cost a Python object."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, overload

import numpy as np
lazy import narwhals
lazy import pandas  # type: ignore[import-untyped]
lazy import pyarrow

from streamiforest.array_types import RecordArray
from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE, SCORE_RESULT_STRUCT
from streamiforest.errors import EventError
from streamiforest.verdict import Verdict

REASON_SEPARATOR = " | "


class VerdictBatch(Sequence[Verdict | EventError]):
    """The results for consecutive events. As a sequence, it has what `try_many` returns.

    Attributes
    ----------
    results : ndarray of SCORE_RESULT_DTYPE, shape (event_count,)
        The fields `score`, `p_value`, `is_anomaly` and `warming_up`. All 0 for an invalid event.
    alerts : dict of int to Verdict
    errors : dict of int to EventError
        Both by event index, in ascending order.
    """

    def __init__(
        self, results: RecordArray, alerts: dict[int, Verdict], errors: dict[int, EventError]
    ) -> None:
        self.results, self.alerts, self.errors = results, alerts, errors

    @classmethod
    def concatenate_batches(cls, batches: Sequence[VerdictBatch]) -> VerdictBatch:
        """Join consecutive batches."""
        if len(batches) == 1:
            return batches[0]
        joined, start = cls(np.zeros(sum(map(len, batches)), SCORE_RESULT_DTYPE), {}, {}), 0
        for batch in batches:
            joined.results[start : start + len(batch)] = batch.results
            joined.add_alerts(batch.alerts, start)
            joined.errors |= {start + index: error for index, error in batch.errors.items()}
            start += len(batch)
        return joined

    def add_alerts(self, alerts: Mapping[int, Verdict], start: int) -> None:
        """Record `alerts`, whose indices count from `start`."""
        is_anomaly = self.results["is_anomaly"]
        for index, alert in alerts.items():
            self.alerts[start + index], is_anomaly[start + index] = alert, True

    def __len__(self) -> int:
        return len(self.results)

    @overload
    def __getitem__(self, index: int) -> Verdict | EventError: ...
    @overload
    def __getitem__(self, index: slice) -> list[Verdict | EventError]: ...
    def __getitem__(self, index: int | slice) -> Verdict | EventError | list[Verdict | EventError]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[each] for each in selected]
        stored = self.alerts.get(selected) or self.errors.get(selected)
        return stored or Verdict(*self.results.item(selected))

    def __iter__(self) -> Iterator[Verdict | EventError]:
        return iter(self.to_list())

    def to_list(self) -> list[Verdict | EventError]:
        """Return a verdict or an error for each event."""
        rows = SCORE_RESULT_STRUCT.iter_unpack(self.results.tobytes())
        items: list[Verdict | EventError] = list(starmap(Verdict, rows))
        for index, item in (self.alerts | self.errors).items():
            items[index] = item
        return items

    def to_frame(self, input_frame: Any) -> Any:
        """Return a data frame of the same library, and pandas index, as `input_frame`."""
        alerts, indices = self.alerts.values(), np.array([*self.alerts], np.int64)
        texts = [REASON_SEPARATOR.join([r.text for r in alert.reasons]) for alert in alerts]
        text_indices = np.full(len(self), -1)
        incidents, severities = np.zeros(len(self), np.int64), np.zeros(len(self))
        text_indices[indices] = np.arange(len(indices))
        incidents[indices] = [alert.incident or 0 for alert in alerts]
        severities[indices] = [alert.severity for alert in alerts]
        is_null = text_indices < 0
        # Each library's own constructors are used, since Narwhals adds up to 2 ms to a call.
        create_frame: Callable[[dict[str, Any]], Any]
        if _is_arrow_table(input_frame):
            create_frame = type(input_frame).from_pydict
            reasons = pyarrow.array(texts, "string").take(pyarrow.array(text_indices, mask=is_null))
            incident_column = pyarrow.array(incidents, mask=is_null)
        elif (library := narwhals.get_native_namespace(input_frame)).__name__ == "polars":
            create_frame = library.DataFrame
            reasons = library.Series([*texts, None], dtype=library.String)[text_indices]
            incident_column = library.Series(incidents).set(library.Series(is_null), None)
        else:
            create_frame = partial(library.DataFrame, index=input_frame.index, copy=False)
            text_array = pandas.array(texts, pandas.StringDtype(na_value=np.nan))
            reasons = text_array.take(text_indices, allow_fill=True)
            incident_column = pandas.arrays.IntegerArray(incidents, is_null)
        columns = {name: self.results[name].copy() for name in SCORE_RESULT_DTYPE.names or ()}
        return create_frame(
            columns | {"reasons": reasons, "incident": incident_column, "severity": severities}
        )


def validate_frame_type(frame: Any) -> None:
    """Raise EventError unless `VerdictBatch.to_frame` can return a frame like `frame`."""
    wrapped = narwhals.from_native(frame, eager_only=True, pass_through=True)
    if wrapped is frame and not _is_arrow_table(frame):
        raise EventError(
            f"`frame` is a {type(frame).__name__}; expected a data frame that is in memory"
        )


def _is_arrow_table(frame: Any) -> bool:
    is_from_pyarrow = type(frame).__module__.startswith("pyarrow")
    return is_from_pyarrow and isinstance(frame, pyarrow.Table | pyarrow.RecordBatch)
