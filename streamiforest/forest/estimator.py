"""The forest as a River anomaly detector, over dicts, arrays and data frames."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from river import base

from streamiforest.array_types import FloatArray
from streamiforest.forest.batch_processing import learn_table, score_table
from streamiforest.forest.column_allocator import ColumnAllocator, ColumnAllocatorState
from streamiforest.forest.ensemble import Ensemble
from streamiforest.forest.input_conversion import Features, create_row_writer, read_table
from streamiforest.forest.parameters import ForestParameters, create_error, is_integer
from streamiforest.forest.state import EnsembleState
from streamiforest.locks import create_lock
from streamiforest.serialization import container

_MAX_BUFFERED_ROWS = 128
# Fewer wide rows are buffered, so that they stay in the cache and no event flushes many.
_MAX_BUFFERED_VALUES = 2048


class _EstimatorState(msgspec.Struct):
    ensemble: EnsembleState
    column_allocator: ColumnAllocatorState
    n_jobs: int


class _ReadOnlyParameter:
    """An attribute that reads the model parameter of the same name, as River requires."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: StreamingIsolationForest | None, owner: type) -> Any:
        return self if estimator is None else getattr(estimator._ensemble.parameters, self._name)

    def __set__(self, estimator: StreamingIsolationForest, value: object) -> None:
        raise AttributeError(
            f"`{self._name}` is read-only; "
            f"clone({{{self._name!r}: {value!r}}}) returns a new forest with that value"
        )


class StreamingIsolationForest(base.AnomalyDetector):
    """An Isolation Forest over a sliding window of numeric events.

    Scores are in [0, 1]. Higher is more anomalous, and 0.0 means warm-up. Trees are replaced one
    at a time, so no event waits for a whole forest. Features may appear and disappear, and may be
    None, NaN or infinite. Batches give bit for bit the results of the loop, and threads may share
    a forest.

    An event costs O(n_trees * log sample_size + features). The forest ignores the order of events,
    and a monotonic feature, such as a time or an id, degrades its scores. `Detector` handles both,
    and turns scores into decisions.

    Parameters
    ----------
    n_trees : int
        The number of trees.
    sample_size : int
        The number of rows that each tree is built on (ψ).
    window_size : int
        The number of recent events to learn from. Past 8,192, a uniform sample is kept.
    max_depth : int, optional
        The trees' depth. By default log2(sample_size) for "classic", and two less for "enhanced".
    max_features : int or float
        The features that each tree may use: a count, or a share.
    grace_period : int
        The number of events to learn before scoring begins.
    scoring : {"enhanced", "classic"}
        "classic" is the score of [1]. "enhanced" also detects values far out of range, constants
        that change, broken correlations, gaps between modes and dense clusters of anomalies.
    seed : int, optional
        The same seed gives the same scores. None takes a random seed.
    n_jobs : int
        The threads that `score_many` uses; -1 is one for each core. It is the only parameter that
        can be assigned later.

    References
    ----------
    [1] Liu, Ting and Zhou, "Isolation Forest", ICDM 2008.

    Examples
    --------
    >>> forest = StreamingIsolationForest()
    >>> for i in range(500):
    ...     forest.learn_one({"load": i % 10, "errors": i % 3})
    >>> forest.score_one({"load": 5, "errors": 40}) > forest.score_one({"load": 5, "errors": 1})
    True
    >>> next(iter(forest.explain_one({"load": 5, "errors": 40})))
    'errors'
    """

    n_trees = _ReadOnlyParameter()
    sample_size = _ReadOnlyParameter()
    window_size = _ReadOnlyParameter()
    max_depth = _ReadOnlyParameter()
    max_features = _ReadOnlyParameter()
    grace_period = _ReadOnlyParameter()
    scoring = _ReadOnlyParameter()
    seed = _ReadOnlyParameter()

    def __init__(
        self,
        n_trees: int = 100,
        sample_size: int = 256,
        window_size: int = 8192,
        max_depth: int | None = None,
        max_features: int | float = 1.0,
        grace_period: int = 100,
        scoring: str = "enhanced",
        seed: int | None = 0,
        n_jobs: int = 1,
    ) -> None:
        parameters = ForestParameters(
            n_trees=n_trees,
            sample_size=sample_size,
            window_size=window_size,
            max_depth=max_depth,
            max_features=max_features,
            grace_period=grace_period,
            scoring=scoring,
            seed=seed,
        )
        self._attach_ensemble(Ensemble(parameters), n_jobs)

    @property
    def n_jobs(self) -> int:
        """The threads that `score_many` uses; -1 is one for each core."""
        return self._n_jobs

    @n_jobs.setter
    def n_jobs(self, n_jobs: int) -> None:
        _resolve_thread_count(n_jobs)
        self._n_jobs = int(n_jobs)

    def score_one(self, x: Features) -> float:
        """Return the score of event `x`, without learning it."""
        with self._lock:
            index = self._buffered_count
            self._write_row(x, index)
            return self._score_rows(self._buffer, index, index + 1, self._raw_scores)

    def learn_one(self, x: Features) -> None:
        """Learn event `x`."""
        with self._lock:
            if unknown_names := self._write_row(x, self._buffered_count):
                self._register_new_features(x, unknown_names)
            # Rows are buffered until one of them changes a tree, which saves kernel calls.
            self._buffered_count += 1
            if self._buffered_count >= self._flush_count:
                self._flush_buffer()

    def score_learn_one(self, x: Features) -> float:
        """Return the score of event `x`, and then learn it."""
        with self._lock:
            index = self._buffered_count
            unknown_names = self._write_row(x, index)
            score = self._score_rows(self._buffer, index, index + 1, self._raw_scores)
            if unknown_names:
                self._register_new_features(x, unknown_names)
            self._buffered_count += 1
            if self._buffered_count >= self._flush_count:
                self._flush_buffer()
            return score

    def explain_one(self, x: Features) -> dict[Hashable, float]:
        """Return each feature's share of the score of `x`, largest first. Empty during warm-up."""
        with self._lock:
            self._flush_buffer()
            self._write_row(x, 0)
            if not self._ensemble.is_ready:
                return {}
            attributions = self._ensemble.compute_attribution(self._buffer[0]).tolist()
            items = [(name, attributions[i]) for name, i in self._allocator.column_indices.items()]
        total = sum(attributions)
        shares = [(name, value / total if total else 1 / len(items)) for name, value in items]
        return dict(sorted(shares, key=lambda item: -item[1]))

    def score_many(self, X: Any, n_jobs: int | None = None) -> FloatArray:
        """Return the score of each row of a 2-D array or data frame, without learning."""
        thread_count = _resolve_thread_count(self.n_jobs if n_jobs is None else n_jobs)
        names, table = read_table(X)
        with self._lock:
            names = self._resolve_names(names, table)
            return score_table(self._ensemble, self._allocator, names, table, thread_count)

    def learn_many(self, X: Any) -> None:
        """Learn the rows of a 2-D array or data frame, in order."""
        self._learn_table(*read_table(X), None)

    def score_learn_many(self, X: Any) -> FloatArray:
        """Score and then learn each row of a 2-D array or data frame. Return the scores."""
        names, table = read_table(X)
        scores = np.empty(len(table))
        self._learn_table(names, table, scores)
        return scores

    def save(self, path: container.AnyPath) -> None:
        """Write the model atomically to one checksummed file."""
        with self._lock:
            self._allocator.check_serializable()
        container.write_atomically(path, container.encode_snapshot("forest", self.__getstate__()))

    @classmethod
    def load(cls, path: container.AnyPath) -> Self:
        """Continue bit for bit from `save`. A corrupt file raises SnapshotError."""
        estimator, content = cls.__new__(cls), Path(path).read_bytes()
        estimator.__setstate__(container.decode_snapshot(content, "forest", _EstimatorState))
        return estimator

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"n_jobs"}

    def __getstate__(self) -> _EstimatorState:
        with self._lock:
            self._flush_buffer()
            allocator_state = self._allocator.export_state()
            return _EstimatorState(self._ensemble.export_state(), allocator_state, self.n_jobs)

    def __setstate__(self, state: _EstimatorState) -> None:
        container.check_invariant(not state.ensemble.is_timed, "is_timed is true; expected false")
        container.check_invariant(
            state.n_jobs == -1 or state.n_jobs > 0, f"n_jobs is {state.n_jobs}; expected -1 or > 0"
        )
        self._attach_ensemble(Ensemble.from_state(state.ensemble), state.n_jobs)
        self._allocator.restore_state(state.column_allocator)
        self._allocate_buffer()

    def _attach_ensemble(self, ensemble: Ensemble, n_jobs: int) -> None:
        self.n_jobs = n_jobs
        self._ensemble, self._allocator = ensemble, ColumnAllocator(ensemble)
        self._lock = create_lock()
        self._raw_scores = np.zeros(_MAX_BUFFERED_ROWS)
        self._buffered_count = 0
        self._allocate_buffer()

    def _allocate_buffer(self) -> None:
        """Create the row buffer and its writer for the current columns."""
        column_count = self._ensemble.column_count
        row_count = min(_MAX_BUFFERED_VALUES // max(column_count, 1) + 1, _MAX_BUFFERED_ROWS)
        self._buffer = np.empty((row_count, column_count))
        self._write_row = create_row_writer(self._allocator.column_indices, self._buffer)
        self._score_rows, self._flush_count = self._ensemble.score_rows, 1

    def _register_new_features(self, x: Features, unknown_names: list[Hashable]) -> None:
        """Count the unknown features of `x`, and write it again if any of them gets a column."""
        if new_names := self._allocator.count_unknown_features(unknown_names):
            self._flush_buffer()
            self._allocator.allocate_columns(new_names)
            self._allocate_buffer()
            self._write_row(x, 0)

    def _flush_buffer(self) -> None:
        # The counters are reset first, so that they stay valid after a KeyboardInterrupt.
        row_count, self._buffered_count, self._flush_count = self._buffered_count, 0, 1
        self._ensemble.learn_rows(self._buffer, 0, row_count)
        self._flush_count = self._ensemble.find_next_update_index(0, len(self._buffer))

    def _resolve_names(self, names: list[Hashable] | None, table: Any) -> list[Hashable]:
        if names is not None:
            return names
        return self._allocator.infer_array_features(table.shape[1]) if len(table) else []

    def _learn_table(
        self, names: list[Hashable] | None, table: Any, scores: FloatArray | None
    ) -> None:
        with self._lock:
            names = self._resolve_names(names, table)
            self._flush_buffer()
            previous_indices = dict(self._allocator.column_indices)
            try:
                learn_table(self._ensemble, self._allocator, names, table, scores)
            finally:
                self._flush_count = 1
                if self._allocator.column_indices != previous_indices:
                    self._allocate_buffer()


def _resolve_thread_count(n_jobs: int) -> int:
    if not is_integer(n_jobs) or (n_jobs < 1 and n_jobs != -1):
        raise create_error("n_jobs", n_jobs, "a positive integer, or -1")
    return (os.cpu_count() or 1) if n_jobs == -1 else int(n_jobs)
