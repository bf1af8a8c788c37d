"""How soon `interval` pages for each incident in a request log, and how fast it reads events."""

import argparse
import runpy
import time
from itertools import batched
from pathlib import Path

from benchmarks.timing import print_header, print_row
from streamiforest import Detector, IntervalAggregator

SETTINGS = {"time": "ts", "by": "service", "entities": "client"}
BATCH_SIZE = 1024


def list_page_times(events):
    """Return the time of the raw event at which each page is raised."""
    aggregator = IntervalAggregator("10s", **SETTINGS)
    detector, page_times = Detector.from_settings(aggregator.detector_settings), []
    for batch in batched(events, BATCH_SIZE, strict=False):
        result = aggregator.add_events(batch)
        verdicts = detector.process_many(result.events)
        for verdict, index in zip(verdicts, result.closing_indices, strict=True):
            if verdict.severity > 0:
                page_times.append(batch[index]["ts"])
    return page_times


def measure_seconds(function, events):
    durations = []
    for _ in range(3):
        start_time = time.process_time()
        function(events)
        durations.append(time.process_time() - start_time)
    return min(durations)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", type=Path, help="a Python file with generate_requests")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args(argv)
    scenarios, seeds = runpy.run_path(str(arguments.scenarios)), range(arguments.seeds)
    generate_requests = scenarios["generate_requests"]
    incident_time = scenarios["START_TIME"] + scenarios["INCIDENT_START_SECONDS"]

    print_header("Request log", "Result for each seed")
    page_counts = [len(list_page_times(generate_requests(None, seed))) for seed in seeds]
    print_row(["healthy: pages in 2.5 hours", ", ".join(map(str, page_counts))])
    for incident in scenarios["REQUEST_INCIDENTS"]:
        delays = []
        for seed in seeds:
            page_times = list_page_times(generate_requests(incident, seed))
            later_pages = (f"{t - incident_time:.0f}" for t in page_times if t > incident_time + 10)
            delays.append(next(later_pages, "none"))
        print_row([f"`{incident}`: seconds to the first page", ", ".join(delays)])

    events = list(generate_requests(None))[:60_000]
    interval_seconds = measure_seconds(list_page_times, events)
    print_header("Scoring each event, with", "Its time, against 10-second intervals")
    for settings in ({"time": "ts"}, SETTINGS):
        seconds = measure_seconds(lambda e, s=settings: Detector(**s).process_many(e), events)
        print_row(
            [", ".join(f"`{name}`" for name in settings), f"{seconds / interval_seconds:.1f}x"]
        )


if __name__ == "__main__":
    main()
