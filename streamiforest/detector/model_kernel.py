"""The kernel of a `ScoringModel`: all that it does for a row, apart from periodic work."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE, compute_p_values
from streamiforest.compiler.closures import call_closure, get_call_types
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.block_history import BlockArrays, add_rows
from streamiforest.features.hourly_activity import write_hour_rarity
from streamiforest.features.novelty import NoveltyArrays, build_forest_inputs
from streamiforest.forest import find_next_update_index, insert_rows_until_update

ABSENCE_CHECK_INTERVAL = 128
NO_COLUMN = -1
CALL_TYPES = get_call_types(np.zeros((1, 1)), np.zeros(1, SCORE_RESULT_DTYPE), 0, 0, 0, True)
"""Those of the parameters of `process_run` after `model`."""


class ModelArrays(NamedTuple):
    """The parts of one model, and buffers that are indexed like the feature matrix."""

    score_rows: Callable[..., float]  # a closure
    forest_status: RecordArray
    window: FloatArray
    block: BlockArrays
    novelty: NoveltyArrays
    calibration: RecordArray
    hours: RecordArray
    raw_scores: FloatArray
    window_steps: FloatArray
    hour_column: int
    """NO_COLUMN until the window spans days."""
    rescore_interval: int
    """ABSENCE_CHECK_INTERVAL if there is none."""
    has_columns: int
    has_series: int


@compile_without_refcounts
def process_run(
    model: ModelArrays,
    feature_matrix: FloatArray,
    score_results: RecordArray,
    start: int,
    stop: int,
    new_block_count: int,
    learn: bool,
) -> tuple[int, float, bool, bool]:
    """Score and learn rows from `start`, up to `stop` or the first row that makes other work due.

    No tree changes within such a run, so its rows are scored together.

    Returns
    -------
    stop : int
        The index after the run.
    min_p_value : float
    is_update_due : bool
        Whether the caller must call `Ensemble.replace_due_estimators`.
    is_check_due : bool
        Whether the events that remain in the block are a multiple of ABSENCE_CHECK_INTERVAL or of
        `rescore_interval`. That includes the end of the block.
    """
    steps, inputs, raw_scores = model.window_steps, model.novelty.forest_inputs, model.raw_scores
    if stop - start > 1:
        last_index = model.block.remaining_count[0] - 1
        offset = min(last_index % ABSENCE_CHECK_INTERVAL, last_index % model.rescore_interval)
        stop = min(stop, start + offset + 1)
        stop = add_rows(model.block, feature_matrix, start, stop, steps, False)
        stop = find_next_update_index(model.forest_status, start, stop, steps)
    add_rows(model.block, feature_matrix, start, stop, steps, learn)
    if model.hour_column != NO_COLUMN:
        write_hour_rarity(model.hours, feature_matrix, model.hour_column, start, stop, learn)
    build_forest_inputs(model.novelty, feature_matrix, start, stop, new_block_count, learn)
    is_update_due = False
    if model.has_columns:
        call_closure(model.score_rows, inputs, start, stop, raw_scores)
        if learn:
            _, is_update_due = insert_rows_until_update(
                model.forest_status, model.window, inputs, start, stop, steps
            )
    min_p_value = compute_p_values(
        model.calibration,
        model.has_series != 0,
        raw_scores,
        model.novelty.results,
        score_results,
        start,
        stop,
        learn,
    )
    count = model.block.remaining_count[0]
    is_check_due = not (count % ABSENCE_CHECK_INTERVAL and count % model.rescore_interval)
    return stop, min_p_value, is_update_due, is_check_due
