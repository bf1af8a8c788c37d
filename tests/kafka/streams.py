"""Generated request logs and labelled payments."""

import random

START_TIME = 1_704_067_200


def generate_requests(duration_seconds, incident=None, incident_start=0, rate=8, seed=0):
    """Return requests to two services. `incident` is "error_rate" or "silence", in `cart`."""
    rng, seconds, events = random.Random(seed), 0.0, []
    while (seconds := seconds + rng.expovariate(rate)) < duration_seconds:
        service = rng.choice(["api", "cart"])
        active = incident if service == "cart" and seconds >= incident_start else None
        event = {
            "ts": round(START_TIME + seconds, 3),
            "service": service,
            "client": f"10.0.0.{rng.randrange(200)}",
            "status": 500 if rng.random() < (0.3 if active == "error_rate" else 0.01) else 200,
            "latency_ms": round(rng.lognormvariate(4, 0.5), 1),
        }
        if active != "silence":
            events.append(event)
    return events


def generate_labelled_payments(count, seed=0):
    """Return events and their labels. Only labels reveal the fraud, which is at two terminals."""
    rng = random.Random(seed)
    events = [
        {
            "id": f"tx-{index}",
            "ts": START_TIME + 60 * index,
            "terminal": f"terminal-{rng.randrange(20)}",
            "amount": round(rng.lognormvariate(3, 0.5), 2),
        }
        for index in range(count)
    ]
    return events, [event["terminal"] in ("terminal-3", "terminal-7") for event in events]
