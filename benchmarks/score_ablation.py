"""What each rule of the default score contributes: accuracy with that rule disabled.

Kernels are compiled again for each rule, which takes about ten seconds.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks import accuracy, hard_cases
from benchmarks.timing import print_header, print_row
from streamiforest.forest import score_weights

# For each rule, the constants of `score_weights` that disable it.
RULES = {
    "trees": {"SPARSITY_WEIGHT": 0.0, "HIGH_SPARSITY_WEIGHT": 0.0},
    "tails": {"TAIL_WEIGHT": 0.0, "MIDDLE_TAIL_WEIGHT": 0.0},
    "extreme-tails": {"EXTREME_TAIL_WEIGHT": 0.0},
    "mahalanobis": {"MAHALANOBIS_WEIGHT": 0.0},
    "violation": {"VIOLATION_WEIGHT": 0.0},
    "compression": {"COMPRESSION_SCALE": 1e3},
    "robust-scaling": {"MAX_RANGE_RATIO": 1.0},
    "outlier-replacement": {"MAX_OUTLIER_COUNT": 0},
    "stationarity-weights": {"MIN_STATIONARITY": 1.0},
    "correlation-weights": {"CORRELATION_GAIN": 0.0},
    "sparse-weights": {"SPARSE_TIE_SHARE": 2.0},
    "cluster-penalty": {"CLUSTER_DISTANCE_PENALTY": 0.0},
    "recurring-modes": {"MIN_MODE_SHARE": 1.0},
}


def measure_variant(overrides, streams_directory, seed_count):
    """Return the mean AP of each directory of streams, and the mean metric of the hard cases."""
    vars(score_weights).update(overrides)
    precisions = {}
    for path in sorted(streams_directory.rglob("*.npz")):
        with np.load(path) as data:
            rows, labels = data["X"].astype(float), data["y"]
        _, precision = accuracy.measure_accuracy(
            accuracy.score_with_default, rows, labels, seed_count
        )
        precisions.setdefault(f"{path.parent.name}, AP", []).append(precision)
    precisions["hard cases"] = [
        hard_cases.measure_quality(case, "enhanced", seed)
        for case in hard_cases.CASES
        for seed in range(seed_count)
    ]
    return {name: float(np.mean(values)) for name, values in precisions.items()}


@contextmanager
def create_evaluator(streams_directory, seed_count) -> Iterator[Callable[[dict], dict]]:
    """Yield a function that runs `measure_variant` in a new process, with its own kernel cache.

    Numba freezes constants when it compiles, so one process can measure only one variant.
    """
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        os.environ["NUMBA_CACHE_DIR"] = cache_directory
        yield lambda overrides: pool.submit(
            measure_variant, overrides, streams_directory, seed_count
        ).result()


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("streams", type=Path, help="a directory with .npz files, at any depth")
    parser.add_argument("--seeds", type=int, default=1)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    args = parser.parse_args(argv)
    with create_evaluator(args.streams, args.seeds) as evaluate_variant:
        baseline = evaluate_variant({})
        print_header("Without", *baseline)
        print_row(["nothing", *(f"{value:.3f}" for value in baseline.values())])
        for rule in args.rules:
            figures = evaluate_variant(RULES[rule])
            print_row([rule, *(f"{figures[name] - baseline[name]:+.3f}" for name in baseline)])


if __name__ == "__main__":
    main()
