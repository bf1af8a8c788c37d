"""Learning: rows enter the window, and trees and subspace models are replaced in rotation.

The schedule depends only on the clock, never on values. So the rows between two replacements can
be scored as one block, with the same results as one at a time.
"""

from collections.abc import Callable

from streamiforest.array_types import FloatArray, Record, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.forest.dtypes import MODEL_COUNT
from streamiforest.forest.sliding_window import advance_clock, insert_row

# One event advances a timed window by at most this share. The rest is carried to later events.
MAX_WINDOW_STEP = 1 / 512
# A gap in the stream ages the model by at most this many windows.
_MAX_PENDING_TIME = 0.5


@compile_without_refcounts
def find_next_update_index(
    status_array: RecordArray, start: int, stop: int, time_steps: FloatArray
) -> int:
    """Return the index after the first row that makes a tree due, or else `stop`."""
    status = status_array[0]
    pending_time, pending_tree_count = status["pending_time"], status["pending_tree_count"]
    for index in range(start, stop):
        learned_count = status["learned_count"] + index - start + 1
        time_step = time_steps[index] if status["is_timed"] else 0.0
        _, pending_time, pending_tree_count = _advance_schedule(
            status, learned_count, pending_time, pending_tree_count, time_step
        )
        if pending_tree_count >= 1:
            return index + 1
    return stop


@compile_without_refcounts
def insert_rows_until_update(
    status_array: RecordArray,
    window: FloatArray,
    rows: FloatArray,
    start: int,
    stop: int,
    time_steps: FloatArray,
) -> tuple[int, bool]:
    """Insert `rows[start:stop]` into the window, and stop early if a tree becomes due.

    Returns
    -------
    next_index : int
        The first row that was not inserted.
    is_update_due : bool
        Whether the caller must now call `replace_due_estimators`.
    """
    status = status_array[0]
    for index in range(start, stop):
        status["learned_count"] += 1
        clock_step, status["pending_time"], status["pending_tree_count"] = _advance_schedule(
            status,
            status["learned_count"],
            status["pending_time"],
            status["pending_tree_count"],
            time_steps[index] if status["is_timed"] else 0.0,
        )
        advance_clock(status, window, clock_step)
        insert_row(status, window, rows[index])
        if status["pending_tree_count"] >= 1:
            return index + 1, True
    return stop, False


def replace_due_estimators(
    status_array: RecordArray,
    build_tree: Callable[[int], None],
    fit_subspace_model: Callable[[int], None],
    regroup_features: Callable[[int], int],
) -> bool:
    """Replace the trees that are due, and the subspace models at the same point of the rotation.

    Each function takes the index of a tree or model. Returns whether the recurring modes are due
    for an update. This loop stays in Python, so that only wide data compiles `regroup_features`.
    """
    due_count, tree_index, tree_count, group_size = _pop_due_trees.call(status_array)
    are_modes_due = False
    for _ in range(due_count):
        first_model = -(-tree_index * MODEL_COUNT // tree_count)
        for model_index in range(first_model, -(-(tree_index + 1) * MODEL_COUNT // tree_count)):
            if group_size > 1 and model_index % group_size == 0:
                changed_mask = regroup_features(model_index)
                for other_index in range(model_index + 1, model_index + group_size):
                    if changed_mask >> other_index & 1:
                        fit_subspace_model(other_index)
            fit_subspace_model(model_index)
            # Modes are updated once a rotation, and twice until the window is full.
            if model_index == MODEL_COUNT // 2:
                are_modes_due |= bool(status_array["clock"] < status_array["window_length"])
            are_modes_due |= model_index == 0
        build_tree(tree_index)
        tree_index = (tree_index + 1) % tree_count
    return are_modes_due


@compile_without_refcounts
def _advance_schedule(
    status: Record,
    learned_count: int,
    pending_time: float,
    pending_tree_count: float,
    time_step: float,
) -> tuple[float, float, float]:
    """Compute the effect of row number `learned_count`, without changing `status`.

    `time_step` is the time since the previous row, in windows. Returns the step of the clock,
    and the new `pending_time` and `pending_tree_count`.
    """
    clock_step = 1.0
    if status["is_timed"]:
        if time_step > 0:
            pending_time = min(pending_time + time_step, _MAX_PENDING_TIME)
        window_share = min(pending_time, MAX_WINDOW_STEP)
        pending_time -= window_share
        clock_step = window_share * status["window_length"]
    tree_count, grace_period = status["tree_count"], status["grace_period"]
    if learned_count > grace_period:
        # All trees are replaced once a window, and faster until the first window is full.
        replaced_share = max(clock_step / status["window_length"], 1 / learned_count)
        return clock_step, pending_time, pending_tree_count + tree_count * replaced_share
    # The first trees are built over the last `step_count` rows of the grace period.
    step_count = max(1, min(tree_count, grace_period // 8))
    step = learned_count - (grace_period - step_count)
    if step > 0:
        pending_tree_count += (
            tree_count * step // step_count - tree_count * (step - 1) // step_count
        )
    return clock_step, pending_time, pending_tree_count


@BoundKernel
@compile_without_refcounts
def _pop_due_trees(status_array: RecordArray) -> tuple[int, int, int, int]:
    """Return the number of due trees, the index of the first, `tree_count` and `group_size`."""
    status = status_array[0]
    due_count, first_index = int(status["pending_tree_count"]), status["next_tree_index"]
    status["pending_tree_count"] -= due_count
    status["next_tree_index"] = (first_index + due_count) % status["tree_count"]
    return due_count, first_index, status["tree_count"], status["group_size"]
