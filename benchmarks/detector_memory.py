"""The memory of entities and keys, and whether memory and speed stay flat on a long stream."""

import argparse
import multiprocessing
import resource
import time

import numpy as np
import pandas as pd

from benchmarks.events import START_TIME, generate_unique_key_events
from benchmarks.timing import print_header, print_row
from streamiforest import Detector

BATCH_SIZE = 10_000
FLEET_SETTINGS = {"by": "key", "time": "ts"}

# Each case has a name, settings, an event count, a key count and a count of numeric fields.
CASES = {
    "entities": [
        ("a million entities, 3 numbers", {"entities": "key"}, 1_200_000, 1_000_000, 3),
        ("a million entities, 10 numbers", {"entities": "key"}, 1_200_000, 1_000_000, 10),
    ],
    "keys": [
        ("100,000 rare keys, 10 numbers", {"by": "key"}, 200_000, 100_000, 10),
        ("100 keys, 100 numbers", {"by": "key"}, 300_000, 100, 100),
    ],
    "fleet": [
        ("10,000 keys, 10 numbers", FLEET_SETTINGS, 5_000_000, 10_000, 10),
        (
            "the same, `max_keys=10000`",
            FLEET_SETTINGS | {"max_keys": 10_000},
            5_000_000,
            10_000,
            10,
        ),
    ],
}


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_growth(name, settings, event_count, key_count, field_count):
    """Send one event for each key a minute. Every key has its own level of each number."""
    rng = np.random.default_rng(0)

    def generate_frame(start):
        minutes, keys = np.divmod(np.arange(start, start + BATCH_SIZE), key_count)
        values = rng.normal(size=(BATCH_SIZE, field_count)) + (keys % 7)[:, None]
        frame = pd.DataFrame(values).add_prefix("field_")
        return frame.assign(key=keys, ts=START_TIME + 60 * minutes)

    Detector(**settings | {"max_keys": 1}).process_frame(generate_frame(0))  # loads the kernels
    detector, initial_megabytes = Detector(**settings), get_peak_megabytes()
    seconds, alert_rates = 0.0, []
    for start in range(0, event_count, BATCH_SIZE):
        frame, start_time = generate_frame(start), time.perf_counter()
        alert_rates.append(detector.process_frame(frame)["is_anomaly"].mean())
        seconds += time.perf_counter() - start_time
    megabytes = get_peak_megabytes() - initial_megabytes
    alert_rate = np.mean(alert_rates[len(alert_rates) // 2 :])
    cost = 1e6 * seconds / event_count
    print_row([name, f"{event_count:,}", f"{megabytes:,.0f}", f"{cost:.1f}", f"{alert_rate:.2%}"])


def run_soak_test(event_count):
    print_header("Events with unique keys and entities", "µs an event", "peak MB")
    detector, stage_length = Detector(time="ts", entities="user"), event_count // 5
    for stage_start in range(0, event_count, stage_length):
        seconds, stage_stop = 0.0, stage_start + stage_length
        for start in range(stage_start, stage_stop, BATCH_SIZE):
            events = generate_unique_key_events(start, start + BATCH_SIZE)
            start_time = time.perf_counter()
            detector.process_many(events)
            seconds += time.perf_counter() - start_time
        cost = 1e6 * seconds / stage_length
        print_row([f"{stage_stop:,}", f"{cost:.1f}", f"{get_peak_megabytes():.0f}"])


def run_in_new_process(function, *arguments):
    """Run `function` where the peak memory is its own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*CASES, "soak"])
    parser.add_argument("--soak", type=int, default=5_000_000, help="events in the long stream")
    arguments = parser.parse_args()
    cases = [case for name in CASES if arguments.only in (None, name) for case in CASES[name]]
    if cases:
        print_header("Context", "Events", "MB added", "µs an event", "Alerts, second half")
    for case in cases:
        run_in_new_process(measure_growth, *case)
    if arguments.only in (None, "soak"):
        run_in_new_process(run_soak_test, arguments.soak)


if __name__ == "__main__":
    main()
