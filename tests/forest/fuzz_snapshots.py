"""Loads corrupted snapshots that have a valid checksum, and uses those that are accepted.

Run as `NUMBA_BOUNDSCHECK=1 python -m tests.forest.fuzz_snapshots ROUND_COUNT`. It prints the
number that were accepted.
"""

import copy
import sys

import numpy as np

from streamiforest import SnapshotError
from streamiforest.forest import Ensemble, EnsembleState
from streamiforest.serialization import container
from tests.forest.streams import (
    create_ensemble,
    generate_gaussian_rows,
    insert_missing_values,
    process_rows,
)

INTEGERS = [0, 1, -1, 2, 39, 40, 41, 2**31, 2**60, 2**63 - 1, -(2**63)]
FLOATS = [0, -1, 0.999, 7, 1e-40, 1e30, -1e30, 3e38, np.inf, np.nan]
ARRAY_NAMES = [*["status"] * 3, "columns", "slots", "window_rows", "window_times"]
ARRAY_NAMES += "thresholds", "key_indices", "leaf_values"


def corrupt_state(state, rng):
    name = rng.choice(ARRAY_NAMES)
    array, choice = getattr(state, name), rng.random()
    if choice < 0.1:
        variants = array[1:], array[None], np.zeros(array.shape, "i2"), np.r_[array, array]
        setattr(state, name, variants[rng.integers(len(variants))].copy())
    elif choice < 0.3:
        content = np.frombuffer(array.tobytes(), np.uint8).copy()
        content[rng.integers(len(content), size=20)] = rng.integers(256, size=20)
        setattr(state, name, content.view(array.dtype).reshape(array.shape))
    else:
        if array.dtype.names:
            array = array[rng.choice(array.dtype.names)]
        value = rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
        array[rng.integers(len(array))] = value.astype(array.dtype)


def main(round_count):
    rng, rows = (
        np.random.default_rng(0),
        insert_missing_values(generate_gaussian_rows(150, 33), 0.1),
    )
    time_steps, states, accepted_count = np.full(len(rows), 0.01), [], 0
    for column_count, is_timed, scoring, row_count in (
        (4, False, "enhanced", 150),
        (4, True, "classic", 150),
        (4, False, "enhanced", 1),
        (33, False, "enhanced", 150),
    ):
        ensemble = create_ensemble(
            column_count, is_timed, n_trees=5, window_size=40, grace_period=9, scoring=scoring
        )
        process_rows(ensemble, rows[:row_count, :column_count], time_steps)
        states.append(ensemble.export_state())
    for round_index in range(round_count):
        state = copy.deepcopy(states[round_index % len(states)])
        with np.errstate(all="ignore"):
            corrupt_state(state, rng)
        snapshot = container.encode_snapshot("f", state)
        try:
            ensemble = Ensemble.from_state(container.decode_snapshot(snapshot, "f", EnsembleState))
        except SnapshotError:
            continue
        accepted_count += 1
        own_rows = rows[:, : ensemble.column_count]
        assert (ensemble.compute_attribution(own_rows[0]) >= 0).all()
        assert np.isfinite(process_rows(ensemble, own_rows, time_steps)).all()
        ensemble.compute_column_medians()
        ensemble.add_columns(1)
        ensemble.reset_column(0)
    print(accepted_count)


if __name__ == "__main__":
    main(int(sys.argv[1]))
