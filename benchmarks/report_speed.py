"""The cost of a report and an evaluation, relative to scoring the same events.

python -m benchmarks.report_speed [--scale 0.1]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import perf_counter

import numpy as np

from streamiforest import Detector
from streamiforest.evaluation import Evaluation
from streamiforest.report import Report

# Events, numeric fields, characters of free text, alert rate.
CASES = {
    "10 fields, short": (100_000, 10, 0, 0.01),
    "10 fields": (2_000_000, 10, 0, 0.01),
    "10 fields, half alert": (200_000, 10, 0, 0.5),
    "1,000 fields": (20_000, 1000, 0, 0.01),
    "10 fields and 100 kB of text": (50_000, 10, 100_000, 0.01),
}


def generate_batches(event_count, field_count, text_length):
    rng = np.random.default_rng(0)
    names = ["time", *(f"sensor_{index}" for index in range(field_count))]
    batch_size = 200 if text_length else 2000 if field_count < 100 else 500
    for start in range(0, event_count, batch_size):
        times = 1.7e9 + np.arange(start, min(start + batch_size, event_count))
        rows = np.column_stack([times, rng.normal(size=(len(times), field_count))]).tolist()
        events = [dict(zip(names, row, strict=True)) for row in rows]
        for event in events if text_length else ():
            event["note"] = f"note {event['time']} ".ljust(text_length, "x")
        yield events, (rng.random(len(events)) < 0.01).tolist()


def get_peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def measure_case(event_count, field_count, text_length, alert_rate):
    warmup_detector = Detector(time="time", alert_rate=alert_rate)
    for events, _ in generate_batches(4000, field_count, text_length):
        warmup_detector.process_many(events)
    del warmup_detector
    initial_megabytes = get_peak_megabytes()

    detector = Detector(time="time", alert_rate=alert_rate)
    report, evaluation = Report("benchmark", detector), Evaluation()
    seconds = Counter()

    def call_timed(name, function, *arguments):
        start = perf_counter()
        result = function(*arguments)
        seconds[name] += perf_counter() - start
        return result

    for events, labels in generate_batches(event_count, field_count, text_length):
        verdicts = call_timed("score", detector.process_many, events)
        call_timed("report", report.add, events, verdicts, labels)
        call_timed("evaluation", evaluation.add, verdicts, labels)
    with tempfile.TemporaryDirectory() as output_directory:
        page = Path(output_directory, "report.html")
        call_timed("write", report.write, page, evaluation)
        page_size = page.stat().st_size
    return [
        f"{event_count:,}",
        *(f"{1e6 * seconds[name] / event_count:.2f}" for name in ("score", "report", "evaluation")),
        f"{seconds['report'] / seconds['score']:.0%}",
        f"{seconds['write']:.1f}",
        f"{page_size / 1e6:.1f}",
        f"{get_peak_megabytes() - initial_megabytes:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each stream's length")
    scale = parser.parse_args().scale
    print(
        "| Stream | Events | Scoring, µs | `Report.add`, µs | `Evaluation.add`, µs "
        "| Report / scoring | Writing, s | Page, MB | Extra peak memory, MB |"
    )
    print("|---" + "|--:" * 8 + "|")
    for name, (event_count, *shape) in CASES.items():
        # A process each, since peak memory never falls.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cells = pool.apply(measure_case, (max(int(event_count * scale), 2000), *shape))
        print("|", " | ".join((name, *cells)), "|", flush=True)


if __name__ == "__main__":
    main()
