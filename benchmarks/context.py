"""What context adds on labelled raw events, and the Numenta Anomaly Benchmark's score."""

import argparse
import csv
import gzip
import runpy
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.timing import print_header, print_row
from streamiforest import Detector

SKIPPED_ROW_COUNT = 256
CONTEXTS = {
    "chargebacks.csv": {"time": "transaction_date", "entities": ["user_id"]},
    "sales.csv.gz": {"entities": ["Prod"]},
    "cards.csv.gz": {"time": "time", "entities": ["customer"]},
    "connections.csv.gz": None,
}


def read_events(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        events = list(csv.DictReader(file))
    return events, [int(event.pop("label")) for event in events]


def compute_average_precision(events, labels, settings, seed):
    scores = [verdict.score for verdict in Detector(seed=seed, **settings).process_many(events)]
    return average_precision_score(labels[SKIPPED_ROW_COUNT:], scores[SKIPPED_ROW_COUNT:])


def compute_nab_score(nab, series, settings, seed):
    runs = (
        (
            [verdict.severity for verdict in Detector(seed=seed, **settings).process_many(events)],
            windows,
        )
        for events, windows in series
    )
    return nab["compute_score"](runs)


def format_over_seeds(measure, seed_count, digits, *arguments):
    figures = [measure(*arguments, seed) for seed in range(seed_count)]
    mean, low, high = (f"{each(figures):.{digits}f}" for each in (np.mean, min, max))
    return f"{mean} ({low} to {high})"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="the directory of labelled CSV files")
    parser.add_argument(
        "--nab", type=Path, help="a Python file with load_series() and compute_score()"
    )
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    print_header("Events", "AP, no settings", "AP with context")
    for name, context in CONTEXTS.items():
        data = read_events(args.events / name)
        figures = [
            ""
            if settings is None
            else format_over_seeds(compute_average_precision, args.seeds, 3, *data, settings)
            for settings in ({}, context)
        ]
        print_row([name, *figures])
    if args.nab:
        nab = runpy.run_path(str(args.nab))
        series = list(nab["load_series"]())
        print_header("NAB, standard profile", "score on `severity`")
        scores = format_over_seeds(
            compute_nab_score, args.seeds, 1, nab, series, {"time": "timestamp"}
        )
        print_row(["`time`", scores])


if __name__ == "__main__":
    main()
