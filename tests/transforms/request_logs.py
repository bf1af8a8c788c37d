"""Generated request logs, and helpers that aggregate and score them."""

import random

from streamiforest import Detector
from streamiforest.transforms.intervals import IntervalAggregator

START_TIME = 1_709_510_400
SERVICES = ("api", "web", "auth", "cart")


def generate_requests(duration_seconds, seed=0, rate=20.0, incident=None, incident_start=0.0):
    """Yield Poisson arrivals at `rate` a second. `incident` lasts from `incident_start` on."""
    rng = random.Random(seed)
    seconds = 0.0
    while True:
        active = incident if seconds >= incident_start else None
        seconds += rng.expovariate(2 * rate if active == "client_flood" else rate)
        if seconds >= duration_seconds:
            return
        service = rng.choice(SERVICES)
        is_flooding = active == "client_flood" and rng.random() < 0.5
        slowdown = 1 + (seconds - incident_start) / 1800 if active == "latency_creep" else 1
        if not (active == "silence" and service == "cart"):
            yield {
                "ts": START_TIME + seconds,
                "service": service,
                "client": f"10.0.0.{7 if is_flooding else rng.randrange(200)}",
                "status": 500 if rng.random() < (0.2 if active == "error_rate" else 0.01) else 200,
                "latency_ms": round(slowdown * rng.lognormvariate(4, 0.5), 1),
            }


def create_aggregator(**settings):
    return IntervalAggregator("10s", time="ts", **settings)


def aggregate_events(aggregator, events):
    result = aggregator.add_events(events)
    assert result.errors == {}
    return result.events + aggregator.close_intervals()


def score_intervals(aggregator, events):
    """Return each interval event with its explained verdict."""
    interval_events = aggregate_events(aggregator, events)
    verdicts = Detector.from_settings(aggregator.detector_settings).process_many(interval_events)
    return [
        (event, aggregator.explain_verdict(event, verdict))
        for event, verdict in zip(interval_events, verdicts, strict=True)
    ]
