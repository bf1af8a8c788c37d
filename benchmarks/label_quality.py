"""What late labels add to average precision, what they cost, and how well a budget holds."""

import argparse
import csv
import gzip
import heapq
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.timing import print_header, print_row
from streamiforest import Detector

HOUR, DAY = 3600, 86_400
BATCH_SIZE = 64
TIMED_EVENT_COUNT = 30_000


class Scenario(NamedTuple):
    entities: tuple[str, ...]
    alert_delay_seconds: float
    other_delay_seconds: float
    first_day: int


SCENARIOS = {
    "cards_all": Scenario(("customer", "terminal"), 7 * DAY, 7 * DAY, 21),
    "cards": Scenario(("customer",), 4 * HOUR, 7 * DAY, 15),
}


def read_events(path):
    """Return the events without their labels, the labels, and seconds since the first event."""
    with gzip.open(path, "rt", newline="") as file:
        events = list(csv.DictReader(file))
    labels = np.array([int(event.pop("label")) for event in events])
    times = np.array([datetime.fromisoformat(f"{event['time']}Z").timestamp() for event in events])
    return events, labels, times - times[0]


def replay_events(detector, events, labels, times, scenario):
    """Score in batches, giving each label before the first batch that starts after it arrives.

    Returns the verdicts and the longest pause, in seconds, of any one call.
    """
    verdicts, pending_labels, longest_pause = [], [], 0.0

    def call_timed(function, *arguments):
        nonlocal longest_pause
        start_time = time.perf_counter()
        result = function(*arguments)
        longest_pause = max(longest_pause, time.perf_counter() - start_time)
        return result

    for start in range(0, len(events), BATCH_SIZE):
        while pending_labels and pending_labels[0][0] <= times[start]:
            _, index = heapq.heappop(pending_labels)
            call_timed(detector.learn_label, events[index]["id"], bool(labels[index]))
        verdicts += call_timed(detector.process_many, events[start : start + BATCH_SIZE])
        for index, verdict in enumerate(verdicts[start:], start):
            delay = scenario.alert_delay_seconds if verdict.is_anomaly else None
            heapq.heappush(
                pending_labels, (times[index] + (delay or scenario.other_delay_seconds), index)
            )
    return verdicts, longest_pause


def measure_scoring_seconds(detectors, events, span_seconds):
    """Return each detector's least time over three repetitions of `events`, each later in time.

    The least time is that of a repetition without a refit, which is reported as a pause.
    """
    durations = []
    for repetition in range(1, 4):
        shift = timedelta(seconds=repetition * span_seconds)
        later_events = [
            event
            | {
                "id": f"{event['id']}-{repetition}",
                "time": str(datetime.fromisoformat(event["time"]) + shift),
            }
            for event in events
        ]
        for detector in detectors:
            start_time = time.process_time()
            detector.process_many(later_events)
            durations.append(time.process_time() - start_time)
    return np.reshape(durations, (3, -1)).min(axis=0)


def measure_budget(events, labels, seed):
    """Return a row for "100/d": daily alerts after day 3, and frauds against each day's top 100."""
    detector = Detector("100/d", time="time", entities="customer", ignore="id", seed=seed)
    results = detector.try_batch(events).results
    days = np.array([event["time"][:10] for event in events])
    alert_counts, caught_count, top_fraud_count, shared_count = [], 0, 0, 0
    for day in np.unique(days)[3:]:
        is_alert, day_labels = results["is_anomaly"][days == day], labels[days == day]
        top_indices = np.argsort(-results["score"][days == day], kind="stable")[:100]
        alert_counts.append(is_alert.sum())
        caught_count += day_labels[is_alert].sum()
        top_fraud_count += day_labels[top_indices].sum()
        shared_count += (day_labels * is_alert)[top_indices].sum()
    return [
        f"{min(alert_counts)} to {max(alert_counts)}",
        str(caught_count),
        str(top_fraud_count),
        f"{shared_count / top_fraud_count:.1%}",
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="the directory of cards.csv.gz, cards_all.csv.gz")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    print_header(
        "Events",
        "AP, no labels",
        "AP, late labels",
        "Alert rate",
        "Scoring time, against no labels",
        "Against no `event_id`",
        "Longest pause",
        "Store, MB per million events",
    )
    for name, scenario in SCENARIOS.items():
        events, labels, times = read_events(arguments.events / f"{name}.csv.gz")
        settings = {"time": "time", "entities": scenario.entities, "seed": arguments.seed}
        plain, labelled = Detector(ignore="id", **settings), Detector(event_id="id", **settings)
        plain_verdicts = plain.process_many(events)
        unlabelled = Detector(event_id="id", **settings)
        unlabelled.process_many(events)
        warmup = Detector(event_id="id", **settings)  # so that no pause is a compilation
        replay_events(warmup, events[:20_000], labels, 20 * times, scenario)
        verdicts, longest_pause = replay_events(labelled, events, labels, times, scenario)
        first = int(np.searchsorted(times, scenario.first_day * DAY))
        precisions = [
            average_precision_score(labels[first:], [verdict.score for verdict in run[first:]])
            for run in (plain_verdicts, verdicts)
        ]
        plain_seconds, unlabelled_seconds, labelled_seconds = measure_scoring_seconds(
            (plain, unlabelled, labelled),
            events[-TIMED_EVENT_COUNT:],
            times[-1] - times[-TIMED_EVENT_COUNT],
        )
        print_row(
            [
                name,
                *(f"{precision:.3f}" for precision in precisions),
                f"{np.mean([verdict.is_anomaly for verdict in verdicts[first:]]):.2%}",
                f"{labelled_seconds / unlabelled_seconds:.2f}x",
                f"{labelled_seconds / plain_seconds:.2f}x",
                f"{longest_pause:.2f} s",
                str(labelled.describe()["labels"]["bytes_per_event"]),
            ]
        )
    print()
    print_header(
        "Alerts a day at `100/d` on cards",
        "Frauds caught",
        "Frauds in each day's top 100",
        "Share of those caught",
    )
    events, labels, _ = read_events(arguments.events / "cards.csv.gz")
    print_row(measure_budget(events, labels, arguments.seed))


if __name__ == "__main__":
    main()
