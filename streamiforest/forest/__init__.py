"""The sliding-window Isolation Forest, over numeric features only."""

from streamiforest.forest.ensemble import Ensemble, ScratchCache
from streamiforest.forest.estimator import StreamingIsolationForest
from streamiforest.forest.parameters import ForestParameters
from streamiforest.forest.scoring import normalize_score, normalize_scores
from streamiforest.forest.state import EnsembleState
from streamiforest.forest.update_schedule import (
    MAX_WINDOW_STEP,
    find_next_update_index,
    insert_rows_until_update,
)

__all__ = [
    "MAX_WINDOW_STEP",
    "Ensemble",
    "EnsembleState",
    "ForestParameters",
    "ScratchCache",
    "StreamingIsolationForest",
    "find_next_update_index",
    "insert_rows_until_update",
    "normalize_score",
    "normalize_scores",
]
