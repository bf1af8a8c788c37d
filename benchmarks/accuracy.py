"""ROC AUC / average precision on labelled streams, beside peers.

Each row is scored and then learned, and the first 256 are left out of the metrics. The data is
directories of `.npz` files that hold `X` and `y`.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.timing import print_header, print_row
from streamiforest import StreamingIsolationForest

WARMUP_COUNT, REFIT_INTERVAL, WINDOW_SIZE = 256, 1024, 8192


def score_with_default(rows, seed):
    return StreamingIsolationForest(seed=seed).score_learn_many(rows)


def score_with_classic(rows, seed):
    return StreamingIsolationForest(seed=seed, scoring="classic").score_learn_many(rows)


def score_with_refitting(rows, fit):
    """A batch model on a stream: `fit(window)` returns a function that scores rows."""
    scores = np.zeros(len(rows))
    for start in range(WARMUP_COUNT, len(rows), REFIT_INTERVAL):
        block = slice(start, start + REFIT_INTERVAL)
        scores[block] = fit(rows[max(0, start - WINDOW_SIZE) : start])(rows[block])
    return scores


def score_with_scikit_learn(rows, seed):
    from sklearn.ensemble import IsolationForest

    return -score_with_refitting(
        rows, lambda window: IsolationForest(random_state=seed).fit(window).score_samples
    )


def score_with_half_space_trees(rows, seed):
    from river import anomaly, preprocessing

    model = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=seed)
    events = (dict(enumerate(row)) for row in rows.tolist())
    return score_event_by_event(events, model.score_one, model.learn_one)


def score_with_random_cut_forest(rows, seed):
    from krcf import RandomCutForest

    model = RandomCutForest({"dimensions": rows.shape[1], "shingle_size": 1, "random_seed": seed})
    return score_event_by_event(rows.tolist(), model.score, model.update)


def score_event_by_event(events, score, learn):
    scores = []
    for event in events:
        scores.append(score(event))
        learn(event)
    return np.array(scores)


# Each peer, with the module that it needs.
PEERS = {
    "scikit-learn": (score_with_scikit_learn, "sklearn"),
    "River": (score_with_half_space_trees, "river"),
    "krcf": (score_with_random_cut_forest, "krcf"),
}


def measure_accuracy(detector, rows, labels, seed_count):
    runs = [detector(rows, seed)[WARMUP_COUNT:] for seed in range(seed_count)]
    metrics = roc_auc_score, average_precision_score
    return [np.mean([metric(labels[WARMUP_COUNT:], run) for run in runs]) for metric in metrics]


def print_figures(name, figures):
    """The best AUC and the best AP of a row are bold, whoever has them."""
    best = np.round(figures, 3).max(axis=0)
    cells = [
        [f"**{v:.3f}**" if v == top else f"{v:.3f}" for v, top in zip(pair, best, strict=True)]
        for pair in np.round(figures, 3)
    ]
    print_row([name, *map(" / ".join, cells)])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", type=Path, help="a directory with .npz files, at any depth")
    parser.add_argument("--seeds", type=int, default=3, help="for this forest; peers get one")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    args = parser.parse_args(argv)
    directories = sorted({file.parent for file in args.streams.rglob("*.npz")})
    if not directories:
        parser.error(f"{args.streams} holds no .npz file")
    detectors = {
        "Default": (score_with_default, args.seeds),
        "Classic": (score_with_classic, args.seeds),
    }
    for name in args.peers:
        if importlib.util.find_spec(PEERS[name][1]):
            detectors[name] = PEERS[name][0], 1
        else:
            print(f"{name} is not installed, and is left out.")
    for directory in directories:
        print_header(f"{directory.name}, AUC / AP", *detectors)
        table = []
        for file in sorted(directory.glob("*.npz")):
            with np.load(file) as data:
                rows, labels = data["X"].astype(float), data["y"]
            table.append(
                [
                    measure_accuracy(run, rows, labels, seed_count)
                    for run, seed_count in detectors.values()
                ]
            )
            print_figures(file.stem, table[-1])
        print_figures("Mean", np.mean(table, axis=0))


if __name__ == "__main__":
    main()
