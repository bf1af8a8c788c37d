"""The rate of alerts on the normal rows of long, shuffled streams, against the requested rate."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.timing import print_header, print_row
from streamiforest import Detector

RATES = (0.01, 0.001)
MIN_ROW_COUNT = 10_000


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", type=Path, help="a directory of shuffled .npz files")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    print_header(
        "Normal rows of", "rows", *(f"alerts / requested, at {rate:.1%}" for rate in RATES)
    )
    for path in sorted(args.streams.glob("*.npz")):
        with np.load(path) as stream:
            rows = stream["X"][stream["y"] == 0]
        if len(rows) < MIN_ROW_COUNT:
            continue
        events = [{f"x{j}": value for j, value in enumerate(row)} for row in rows.tolist()]
        cells = []
        for rate in RATES:
            runs = (Detector(rate, seed=seed).process_many(events) for seed in range(args.seeds))
            ratios = [
                np.mean([v.is_anomaly for v in run if not v.warming_up]) / rate for run in runs
            ]
            cells.append(", ".join(f"{ratio:.2f}" for ratio in ratios))
        print_row([path.stem, f"{len(rows):,}", *cells])


if __name__ == "__main__":
    main()
