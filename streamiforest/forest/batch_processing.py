"""Scoring and learning of whole tables, with the same results as one row at a time."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.forest.column_allocator import ColumnAllocator
from streamiforest.forest.ensemble import Ensemble, RowScorer
from streamiforest.forest.scoring import normalize_scores

# Rows are converted in chunks of about this many values, which stay in the cache.
_CHUNK_VALUE_COUNT = 2**15


def score_table(
    ensemble: Ensemble,
    allocator: ColumnAllocator,
    names: list[Hashable],
    table: Any,
    thread_count: int,
) -> FloatArray:
    """Return the score of each row of `table`, whose columns are the features `names`."""
    scores, converter = np.empty(len(table)), _ChunkConverter(ensemble, allocator, names)
    chunk_starts = iter(range(0, len(table), converter.chunk_size))  # shared by the threads

    def score_chunks(score_rows: RowScorer) -> None:
        for start in chunk_starts:
            rows = converter.convert_chunk(table[start : start + converter.chunk_size])
            chunk_scores = scores[start : start + len(rows)]
            score_rows(rows, 0, len(rows), chunk_scores)
            normalize_scores(chunk_scores, chunk_scores)

    thread_count = min(thread_count, len(table) // converter.chunk_size)
    if thread_count > 1:
        # A pool is not kept between calls, since a forked child would not inherit its threads.
        with ThreadPoolExecutor(thread_count) as pool:
            scorers = [ensemble.create_thread_scorer() for _ in range(thread_count)]
            list(pool.map(score_chunks, scorers))
    else:
        score_chunks(ensemble.score_rows)
    return scores


def learn_table(
    ensemble: Ensemble,
    allocator: ColumnAllocator,
    names: list[Hashable],
    table: Any,
    scores: FloatArray | None,
) -> None:
    """Learn each row of `table`. If `scores` is given, first write the row's score to it."""
    converter, chunk_start = _ChunkConverter(ensemble, allocator, names), 0
    while chunk_start < len(table):
        chunk, unknown_names = converter.cut_chunk(table[chunk_start:])
        rows, start = converter.convert_chunk(chunk), 0
        while start < len(rows):
            stop = len(rows)
            if scores is not None:
                stop = ensemble.find_next_update_index(start, stop)
                ensemble.score_rows(rows, start, stop, scores[chunk_start:])
            # As for a dict, a row is scored without its new features and learned with them.
            if unknown_names and (new_names := allocator.count_unknown_features(unknown_names)):
                allocator.allocate_columns(new_names)
                converter = _ChunkConverter(ensemble, allocator, names)
                rows = converter.convert_chunk(chunk)
            ensemble.learn_rows(rows, start, stop)
            start = stop
        chunk_start += len(rows)
    if scores is not None:
        normalize_scores(scores, scores)


class _ChunkConverter:
    """Reorders a table's columns to the ensemble's. It is valid until columns are allocated."""

    def __init__(
        self, ensemble: Ensemble, allocator: ColumnAllocator, names: list[Hashable]
    ) -> None:
        known = allocator.column_indices
        self._names, self._column_count = names, ensemble.column_count
        self._source_indices = [index for index, name in enumerate(names) if name in known]
        self._unknown_indices = [index for index, name in enumerate(names) if name not in known]
        self._target_indices = [known[name] for name in names if name in known]
        self._is_in_order = [known.get(name) for name in names] == list(range(self._column_count))
        self.chunk_size = max(64, _CHUNK_VALUE_COUNT // max(8, len(names), self._column_count))

    def cut_chunk(self, table: Any) -> tuple[Any, list[Hashable]]:
        """Return the first rows of `table`, and the unknown features that have a value in them.

        A row with such a value is a chunk of its own.
        """
        chunk = table[: self.chunk_size]
        if self._unknown_indices:
            is_present = ~np.isnan(chunk[:, self._unknown_indices])
            if is_present[0].any():
                indices = np.compress(is_present[0], self._unknown_indices)
                return chunk[:1], [self._names[index] for index in indices]
            if is_present.any():
                chunk = chunk[: is_present.any(axis=1).argmax()]
        return chunk, []

    def convert_chunk(self, chunk: Any) -> FloatArray:
        """Return `chunk` as C-contiguous float64 rows in the ensemble's column order."""
        if self._is_in_order:
            # Always a copy: bound kernels assume an aligned array.
            return np.array(chunk, np.float64, order="C")
        rows = np.full((len(chunk), self._column_count), np.nan)
        rows[:, self._target_indices] = chunk[:, self._source_indices]
        return rows
