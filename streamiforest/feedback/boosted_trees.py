"""Gradient-boosted trees: fitted by scikit-learn, and stored and evaluated as plain arrays."""

import math
from typing import Any

import numpy as np

from streamiforest.array_types import BoolArray, FloatArray, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts

TREE_COUNT = 64  # a multiple of 4
TREE_DEPTH = 4
NODE_COUNT = 2 ** (TREE_DEPTH + 1) - 1

# Trees are complete, in heap order: the children of node i are 2i + 1 and 2i + 2.
NODE_DTYPE = np.dtype(
    [
        ("threshold", "f8"),  # larger values go right
        ("log_odds", "f4"),  # the mean over the training rows that reach the node
        ("feature_index", "u2"),
        ("is_missing_right", "?"),
    ],
    align=True,
)


def import_classifier() -> Any:
    """Return scikit-learn's classifier. The import is slow, and only labels need it."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier


def fit_classifier(features: np.ndarray, labels: BoolArray, increasing_column: int) -> Any:
    """Fit the classifier. The odds never fall as the feature in `increasing_column` rises."""
    from threadpoolctl import threadpool_limits

    classifier = import_classifier()(
        learning_rate=0.1,
        max_iter=TREE_COUNT,
        max_depth=TREE_DEPTH,
        min_samples_leaf=10,
        l2_regularization=3.0,
        max_features=0.5,
        monotonic_cst=[int(column == increasing_column) for column in range(features.shape[1])],
        early_stopping=False,
        random_state=0,
    )
    features = np.where(np.isnan(features).all(axis=0), 0, features)  # binning needs a value
    # One thread sums in one order, so that a replay on another machine gives the same trees.
    with threadpool_limits(1, "openmp"):
        return classifier.fit(features, labels)


def export_trees(classifier: Any, log_odds_offset: float) -> RecordArray:
    """Return a fitted classifier's trees, of shape (TREE_COUNT, NODE_COUNT).

    Their sum is its decision function plus `log_odds_offset`. scikit-learn has no public view of
    these trees, so a test compares the two.
    """
    trees = np.zeros((TREE_COUNT, NODE_COUNT), NODE_DTYPE)
    names = ["is_leaf", "value", "count", "num_threshold", "feature_idx", "missing_go_to_left"]

    def copy_node(tree: RecordArray, nodes: list[Any], source_index: int, index: int) -> float:
        is_leaf, value, count, threshold, feature, is_missing_left, *children = nodes[source_index]
        if is_leaf:
            threshold, feature, children = math.inf, 0, [source_index] * 2
        if index < NODE_COUNT // 2:
            left = copy_node(tree, nodes, children[0], 2 * index + 1)
            right = copy_node(tree, nodes, children[1], 2 * index + 2)
            value = right + (left - right) * nodes[children[0]][2] / count
        tree[index] = threshold, value, feature, not is_missing_left
        return float(value)

    for tree, [predictor] in zip(trees, classifier._predictors, strict=True):
        copy_node(tree, predictor.nodes[[*names, "left", "right"]].tolist(), 0, 0)
    trees["log_odds"][0] += classifier._baseline_prediction.item() + log_odds_offset
    return trees


@compile_without_refcounts
def compute_log_odds(trees: RecordArray, features: np.ndarray) -> float:
    """Return the trees' sum for one row of `features`, or -inf if there are no trees."""
    log_odds = 0.0 if len(trees) else -math.inf
    # Four independent paths at a time hide the latency of each step.
    for first in range(0, len(trees), 4):
        a = b = c = d = np.uint64(0)
        for _ in range(TREE_DEPTH):
            a = _find_child(trees, first, a, features)
            b = _find_child(trees, first + 1, b, features)
            c = _find_child(trees, first + 2, c, features)
            d = _find_child(trees, first + 3, d, features)
        log_odds += trees[first, a]["log_odds"] + trees[first + 1, b]["log_odds"]
        log_odds += trees[first + 2, c]["log_odds"] + trees[first + 3, d]["log_odds"]
    return log_odds


@compile_without_refcounts
def add_contributions(trees: RecordArray, features: np.ndarray, contributions: FloatArray) -> None:
    """Add each split's change in log odds to its feature's entry, as in Saabas (2014)."""
    for tree_index in range(len(trees)):
        index = np.uint64(0)
        for _ in range(TREE_DEPTH):
            node = trees[tree_index, index]
            index = _find_child(trees, tree_index, index, features)
            change = trees[tree_index, index]["log_odds"] - node["log_odds"]
            contributions[node["feature_index"]] += change


@compile_without_refcounts
def _find_child(
    trees: RecordArray, tree_index: int, index: np.uint64, features: np.ndarray
) -> np.uint64:
    node = trees[np.uint64(tree_index), index]
    value = features[node["feature_index"]]
    is_right = (value > node["threshold"]) | (math.isnan(value) & node["is_missing_right"])
    return np.uint64(2) * index + np.uint64(1) + np.uint64(is_right)
