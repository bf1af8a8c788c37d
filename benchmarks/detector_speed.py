"""`Detector` on raw events, against River's scaler and HalfSpaceTrees on their numbers alone."""

import argparse
import copy
import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from river import anomaly, preprocessing

from benchmarks.events import (
    generate_flat_events,
    generate_host_metrics,
    generate_payments,
    generate_sparse_events,
)
from benchmarks.timing import measure_min_seconds, print_header, print_row
from streamiforest import Detector, StreamingIsolationForest
from streamiforest.events.field_paths import flatten_event

ROUND_COUNT = 3
WINDOW = 8192


def extract_numbers(event):
    leaves = flatten_event(event)
    return {k: v for k, v in leaves.items() if isinstance(v, int | float) and k != "ts"}


def run_river(model, events):
    for event in events:
        model.score_one(event)
        model.learn_one(event)


def run_event_loop(detector, events):
    for event in events:
        detector.process_one(event)


def bind_model_copies(model, function, data):
    """Return a callable that runs `function` on a new copy of `model` in each round."""
    copies = [copy.deepcopy(model) for _ in range(ROUND_COUNT)]
    return lambda: function(copies.pop(), data)


def report_interfaces(name, events, settings=None, history_count=2 * WINDOW, peer_events=None):
    """Time each interface on the events after the first `history_count`, which are learned."""
    detector = Detector(**settings or {})
    detector.process_many(events[:history_count])
    events = events[history_count:]
    numbers = [extract_numbers(event) for event in (peer_events or events)[:2000]]
    peer = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=0)
    run_river(peer, numbers[:300])
    rows = list(map(flatten_event, events))
    river_seconds, *durations = measure_min_seconds(
        partial(run_river, peer, numbers),
        bind_model_copies(detector, run_event_loop, events),
        bind_model_copies(detector, Detector.process_many, events),
        bind_model_copies(detector, Detector.process_frame, pd.DataFrame(rows)),
        bind_model_copies(
            detector, Detector.process_frame, pl.DataFrame(rows, infer_schema_length=None)
        ),
        rounds=ROUND_COUNT,
    )
    river = 1e6 * river_seconds / len(numbers)
    costs = [1e6 * seconds / len(events) for seconds in durations]
    print_row([name, f"{river:.1f}", *(f"{cost:.1f} ({river / cost:.1f}x)" for cost in costs)])


def print_interface_header(title):
    print_header(title, "River, µs", "`process_one`", "`process_many`", "pandas", "Polars")


def benchmark_settings():
    print_interface_header("Nested payments")
    events = generate_payments(4 * WINDOW)
    report_interfaces("defaults", events)
    report_interfaces("`entities`", events, {"entities": "card"})
    report_interfaces("`time`, `window='2h'`", events, {"time": "ts", "window": "2h"})
    budget = {"time": "ts", "alert_rate": "800/d", "suppress": "geo.country == 'A'"}
    report_interfaces("a budget and a rule", events, budget)
    report_interfaces("half the events alert", events, {"alert_rate": 0.5})
    report_interfaces("the first 1,000 events", events[:1000], history_count=0)
    report_interfaces(
        "`by`, 50 keys, 200,000 events",
        generate_payments(200_000, card_count=50),
        {"by": "card"},
        0,
    )
    print_interface_header("Five metrics a minute")
    report_interfaces("one host", generate_host_metrics(4 * WINDOW, 1), {"time": "ts"})
    fleet = generate_host_metrics(100_000, 20)
    report_interfaces("20 hosts", fleet, {"time": "ts", "by": "host"}, 80_000)


def benchmark_inputs():
    print_interface_header("Flat events")
    count = 4 * WINDOW
    for width, length in ((1, count), (10, count), (100, 2 * WINDOW), (1000, WINDOW // 2)):
        report_interfaces(
            f"{width:,} floats", generate_flat_events(length, width), history_count=length * 3 // 4
        )
    floats = generate_flat_events(count, 10)
    report_interfaces(
        "10 integers", generate_flat_events(count, 10, lambda rng: rng.randrange(100))
    )
    texts = generate_flat_events(count, 10, lambda rng: f"{rng.gauss():.3f}")
    report_interfaces("10 numbers as text", texts, peer_events=floats)
    report_interfaces("10 of 30 keys", generate_sparse_events(count))
    categories = generate_flat_events(count, 10, lambda rng: rng.choice("abcdef"))
    report_interfaces("10 categories", categories, peer_events=floats)


def benchmark_wide_frames():
    print_header("Frame columns", "`process_frame`, µs", "bare forest, µs", "ratio")
    for width in (10, 100):
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5 * WINDOW, width))).add_prefix(
            "x"
        )
        history, frame = frame[: 2 * WINDOW], frame[2 * WINDOW :]
        detector, forest = Detector(), StreamingIsolationForest(seed=0)
        detector.process_frame(history)
        forest.learn_many(history)
        durations = measure_min_seconds(
            bind_model_copies(detector, Detector.process_frame, frame),
            bind_model_copies(forest, StreamingIsolationForest.score_learn_many, frame),
            rounds=ROUND_COUNT,
        )
        costs = [1e6 * seconds / len(frame) for seconds in durations]
        print_row([width, *(f"{cost:.1f}" for cost in costs), f"{costs[0] / costs[1]:.1f}x"])


def benchmark_snapshots():
    print_header("State", "MB", "save, ms", "load, ms", "River's pickle: MB, save, load")
    events = generate_payments(2 * WINDOW)
    peer = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(n_trees=100, seed=0)
    run_river(peer, map(extract_numbers, events[:300]))
    pickled = pickle.dumps(peer)
    for name, settings in (("defaults", {}), ("5,000 entities", {"entities": "card"})):
        detector = Detector(**settings)
        detector.process_many(events)
        data = detector.to_bytes()
        functions = detector.to_bytes, partial(Detector.from_bytes, data)
        functions += partial(pickle.dumps, peer), partial(pickle.loads, pickled)
        save, load, dumps, loads = (
            f"{1e3 * seconds:.0f}" for seconds in measure_min_seconds(*functions)
        )
        peer_figures = f"{len(pickled) / 1e6:.1f}, {dumps}, {loads}"
        print_row([name, f"{len(data) / 1e6:.1f}", save, load, peer_figures])


BENCHMARKS = {
    "settings": benchmark_settings,
    "inputs": benchmark_inputs,
    "frames": benchmark_wide_frames,
    "snapshots": benchmark_snapshots,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS)
    only = parser.parse_args().only
    for benchmark_name in [only] if only else BENCHMARKS:
        BENCHMARKS[benchmark_name]()
