"""The forest's speed through each interface, beside River, coniferest and scikit-learn."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from coniferest.isoforest import IsolationForest as Coniferest
from river.anomaly import HalfSpaceTrees
from sklearn.ensemble import IsolationForest

from benchmarks.timing import measure_min_seconds, print_header, print_row
from streamiforest import StreamingIsolationForest

FEATURE_COUNTS = 1, 3, 12, 32, 40, 100, 1000
WINDOW_SIZE = 8192


def generate_rows(row_count, feature_count, seed=0):
    """Correlated features, mostly within the [0, 1] that Half-Space Trees expect."""
    rng = np.random.default_rng(seed)
    mixed = rng.normal(size=(row_count, 3)) @ np.random.default_rng(0).normal(
        size=(3, feature_count)
    )
    return 0.5 + 0.05 * mixed + 0.02 * rng.normal(size=mixed.shape)


def format_feature_count(feature_count):
    return "1 feature" if feature_count == 1 else f"{feature_count:,} features"


def list_feature_names(rows):
    return [f"x{j}" for j in range(rows.shape[1])]


def convert_to_events(rows):
    keys = list_feature_names(rows)
    return [dict(zip(keys, row, strict=True)) for row in rows.tolist()]


def process_events(model, stream):
    for x in stream:
        model.score_one(x)
        model.learn_one(x)


def measure_latencies(model, stream):
    clock, times = time.perf_counter, []
    for x in stream:
        start = clock()
        model.score_one(x)
        model.learn_one(x)
        times.append(clock() - start)
    return times


def generate_streams():
    for feature_count in FEATURE_COUNTS:
        yield (
            format_feature_count(feature_count),
            convert_to_events(generate_rows(WINDOW_SIZE, feature_count)),
        )
    rng, events = np.random.default_rng(0), convert_to_events(generate_rows(WINDOW_SIZE, 10))
    yield "10 integers", convert_to_events((generate_rows(WINDOW_SIZE, 10) * 1000).astype(int))
    yield (
        "10, a third absent",
        [{k: v for k, v in x.items() if rng.random() > 1 / 3} for x in events],
    )
    yield "10, keys shuffled", [dict(sorted(x.items(), key=lambda _: rng.random())) for x in events]
    yield "10 and an ever-new key", [x | {f"new{i}": 0.5} for i, x in enumerate(events)]


def benchmark_events():
    titles = "µs", "River, µs", "Times as fast", "99.9th percentile, µs", "That, over River's mean"
    print_header("`score_one` + `learn_one`", *titles)
    for name, stream in generate_streams():
        ours, river = StreamingIsolationForest(), HalfSpaceTrees(seed=0)
        process_events(ours, stream)
        seconds = measure_min_seconds(
            partial(process_events, ours, stream), partial(process_events, river, stream), rounds=3
        )
        mean, peer = (1e6 * each / len(stream) for each in seconds)
        tail_latency = 1e6 * np.quantile(measure_latencies(ours, stream * 2), 0.999)
        figures = f"{mean:.2f}", f"{peer:.1f}", f"{peer / mean:.1f}", f"{tail_latency:.0f}"
        print_row([name, *figures, f"{tail_latency / peer:.1f}"])


def benchmark_batches():
    peers = "coniferest, µs", "scikit-learn, µs", "Times coniferest", "Classic, times coniferest"
    print_header("`score_many`, per row", "µs", *peers, "Gain from `n_jobs=2`")
    for feature_count in FEATURE_COUNTS:
        window, rows = (
            generate_rows(WINDOW_SIZE, feature_count),
            generate_rows(min(100_000, 4_000_000 // feature_count), feature_count, seed=1),
        )
        ours, classic = StreamingIsolationForest(), StreamingIsolationForest(scoring="classic")
        ours.learn_many(window)
        classic.learn_many(window)
        scorers = (
            ours.score_many,
            Coniferest(n_jobs=1, random_seed=0).fit(window).score_samples,
            IsolationForest(random_state=0).fit(window).score_samples,
            classic.score_many,
            partial(ours.score_many, n_jobs=2),
        )
        seconds = measure_min_seconds(*(partial(score, rows) for score in scorers), rounds=3)
        one_thread, coniferest_time, sklearn_time, classic_time, two_threads = (
            1e6 * each / len(rows) for each in seconds
        )
        figures = (
            one_thread,
            coniferest_time,
            sklearn_time,
            coniferest_time / one_thread,
            coniferest_time / classic_time,
            one_thread / two_threads,
        )
        print_row([format_feature_count(feature_count), *(f"{figure:.2f}" for figure in figures)])


def benchmark_containers():
    kinds = "Array", "Integers", "A third NaN", "pandas", "Polars"
    print_header("`score_learn_many`, µs per row", *kinds, "Save and load, ms", "Saved, MB")
    for feature_count in (1, 10, 100, 1000):
        rows = generate_rows(min(50_000, 4_000_000 // feature_count), feature_count)
        with_missing = np.where(np.random.default_rng(0).random(rows.shape) < 1 / 3, np.nan, rows)
        frames = (
            pd.DataFrame(rows, columns=list_feature_names(rows)),
            pl.DataFrame(rows, schema=list_feature_names(rows)),
        )
        cells = []
        for data in (rows, (rows * 1000).astype(int), with_missing, *frames):
            model = StreamingIsolationForest()
            [seconds] = measure_min_seconds(partial(model.score_learn_many, data), rounds=3)
            cells.append(f"{1e6 * seconds / len(rows):.2f}")
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "forest")
            both = measure_min_seconds(
                partial(model.save, path), partial(model.load, path), rounds=2
            )
            cells += f"{1e3 * sum(both):.0f}", f"{path.stat().st_size / 1e6:.1f}"
        print_row([format_feature_count(feature_count), *cells])


def benchmark_compilation():
    """Each program runs twice with a new kernel cache, so the difference is the compile time."""
    events = "({'a': i % 7 * 1.5, 'b': i * i % 11 * 0.5} for i in range(3000))"
    programs = {
        "The forest": [
            "-c",
            f"import streamiforest as s; forest = s.StreamingIsolationForest()\n"
            f"for x in {events}: forest.score_learn_one(x)",
        ],
        "`Detector`": ["-c", f"import streamiforest as s; s.Detector().process_many({events})"],
        "`streamiforest demo`": ["-m", "streamiforest", "demo"],
    }
    print_header("Program", "First run, s", "Second run, s", "Compilation, s")
    for name, arguments in programs.items():
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": directory}
            command = [sys.executable, *arguments]
            run = partial(subprocess.run, command, env=environment, capture_output=True, check=True)
            first, second = measure_min_seconds(run, run, rounds=1)
        print_row([name, *(f"{seconds:.1f}" for seconds in (first, second, first - second))])


def run_soak_test(event_count):
    """Speed, memory and scores should stay flat."""
    print_header("Events", "µs per event", "Peak MB", "Median score", "99th percentile")
    model, size = StreamingIsolationForest(), 100_000
    batch_count = max(1, event_count // size // 10)
    for tenth in range(10):
        seconds = 0.0
        for batch in range(batch_count):
            rows, start = (
                generate_rows(size, 10, seed=tenth * batch_count + batch),
                time.perf_counter(),
            )
            scores = model.score_learn_many(rows)
            seconds += time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
        cells = f"{1e6 * seconds / batch_count / size:.2f}", f"{megabytes:.0f}"
        quantiles = (f"{q:.3f}" for q in np.quantile(scores, [0.5, 0.99]))
        print_row([f"{(tenth + 1) * batch_count * size:,}", *cells, *quantiles])


PARTS = {
    "events": benchmark_events,
    "batches": benchmark_batches,
    "containers": benchmark_containers,
    "compilation": benchmark_compilation,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument(
        "--soak", type=int, nargs="?", const=10**8, metavar="N", help="stream N events instead"
    )
    args = parser.parse_args(argv)
    if args.soak:
        run_soak_test(args.soak)
    else:
        for name in [args.only] if args.only else PARTS:
            PARTS[name]()


if __name__ == "__main__":
    main()
