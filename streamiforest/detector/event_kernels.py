"""The kernels of all stages for a single event, in one call from Python.

For one row, the calls from stage to stage cost more in Python than the stages themselves.
"""

from collections.abc import Callable

from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.compiler.closures import call_closure, get_call_types
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.novelty import NEW_VALUE_BLOCK_COUNT

CALL_TYPES = get_call_types(0, True)
"""Those of `event_count` and `learn`."""


@compile_without_refcounts
def compute_event_features(
    complete_rows: Callable[..., None],
    run_stages: Callable[..., None],
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    event_count: int,
    learn: bool,
) -> None:
    """Run the closures of the encoder and the feature stages on the first row."""
    call_closure(complete_rows, raw_values, 1, event_count, learn)
    call_closure(run_stages, raw_values, feature_matrix, 0, 1, learn)


@compile_without_refcounts
def score_event(
    compute_features: Callable[..., None],
    process_run: Callable[..., tuple[int, float, bool, bool]],
    feature_matrix: FloatArray,
    score_results: RecordArray,
    event_count: int,
    learn: bool,
) -> tuple[float, float, bool, bool]:
    """Also run a model's closure. Returns the score, the p-value and that closure's two flags."""
    call_closure(compute_features, event_count, learn)
    _, p_value, is_update_due, is_check_due = call_closure(
        process_run, feature_matrix, score_results, 0, 1, NEW_VALUE_BLOCK_COUNT, learn
    )
    return score_results[0]["score"], p_value, is_update_due, is_check_due
