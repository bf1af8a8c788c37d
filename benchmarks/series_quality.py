"""Accuracy, false alerts and pages on labelled service metrics and ordered streams.

With --ablate, each rule of the forecasts and the calibration is turned off in turn, in a process
of its own, since kernels compile their constants in.
"""

import argparse
import importlib
import math
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.timing import print_header, print_row
from streamiforest import Detector

SKIPPED_ROW_COUNT = 256
SECONDS_PER_DAY = 86_400
METRIC_DATASETS = ("cloud", "aiops", "wsd")
COLUMN_TITLES = ("AP", "false alert rate", "segment recall", "false pages a day", "paged recall")
ABLATIONS = {
    "seasons": ("features.seasonality", {"MAX_BUFFER_BYTES": 0}),
    "trend": (
        "features.forecasting",
        {"_MIN_TREND_GAIN": math.inf, "_MIN_FIRST_PERIOD_TREND_GAIN": math.inf},
    ),
    "faster forgetting over long steps": ("features.forecasting", {"_MAX_STEP_COUNT": 1}),
    "discord term": ("features.time_series", {"_DISCORD_WEIGHT": 0.0}),
    "rate control": (
        "calibration.rate_control",
        {"_SERIES_GAINS": (0.0, 0.0), "_INDEPENDENT_GAINS": (0.0, 0.0), "_SERIES_PRIOR": 0.0},
    ),
    "early acceptance of a regime": ("calibration.calibrator", {"_REGIME_EVENT_COUNT": math.inf}),
    "floor of the drift correction": ("calibration.drift_correction", {"_FLOOR_MARGIN": math.inf}),
}


def measure_verdicts(verdicts, labels, day_count):
    """Return the figures of COLUMN_TITLES. A segment is a maximal run of rows labelled 1."""
    verdicts, labels = verdicts[SKIPPED_ROW_COUNT:], labels[SKIPPED_ROW_COUNT:].astype(int)
    is_alert = np.array([verdict.is_anomaly for verdict in verdicts])
    is_page = np.array([verdict.severity > 0 for verdict in verdicts])
    segments = np.flatnonzero(np.diff(labels, prepend=0, append=0)).reshape(-1, 2)
    return (
        average_precision_score(labels, [verdict.score for verdict in verdicts]),
        is_alert[labels == 0].mean(),
        np.mean([is_alert[start:stop].any() for start, stop in segments]),
        is_page[labels == 0].sum() / day_count,
        np.mean([is_page[start:stop].any() for start, stop in segments]),
    )


def measure_metric(path):
    with np.load(path) as arrays:
        times, values, labels = arrays["time"], arrays["value"], arrays["label"]
    pairs = zip(times.tolist(), values.tolist(), strict=True)
    verdicts = Detector(time="ts").process_many([{"ts": t, "value": v} for t, v in pairs])
    day_count = (times[-1] - times[SKIPPED_ROW_COUNT]) / SECONDS_PER_DAY
    return measure_verdicts(verdicts, labels, day_count)


def measure_stream(path):
    with np.load(path) as arrays:
        return measure_verdicts(Detector().process_many(arrays["X"]), arrays["y"], math.nan)


def measure_datasets(data_directory, stride, ablation=None):
    """Return a table row for each dataset, from every `stride`-th of its files."""
    if ablation:
        module_name, constants = ABLATIONS[ablation]
        module = importlib.import_module(f"streamiforest.{module_name}")
        for name, value in constants.items():
            getattr(module, name)  # raises if the constant has been renamed
            setattr(module, name, value)
    datasets = [(f"metrics/{name}", measure_metric) for name in METRIC_DATASETS]
    rows = []
    for name, measure in [*datasets, ("streams/ordered", measure_stream)]:
        paths = sorted((data_directory / name).glob("*.npz"))[::stride]
        precision, rate, recall, pages, paged = np.mean([*map(measure, paths)], axis=0)
        page_text = "" if math.isnan(pages) else f"{pages:.2f}"
        figures = f"{precision:.3f}", f"{rate:.2%}", f"{recall:.2f}", page_text, f"{paged:.2f}"
        rows.append([name, len(paths), *figures])
    return rows


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of metrics/ and streams/ordered/")
    parser.add_argument("--stride", type=int, default=1, help="use every N-th file")
    parser.add_argument("--ablate", action="store_true")
    args = parser.parse_args(argv)
    print_header("Without", "Dataset", "files", *COLUMN_TITLES)
    for ablation in (None, *(ABLATIONS if args.ablate else ())):
        with ProcessPoolExecutor(1) as pool:
            for row in pool.submit(measure_datasets, args.data, args.stride, ablation).result():
                print_row([ablation or "", *row])


if __name__ == "__main__":
    main()
