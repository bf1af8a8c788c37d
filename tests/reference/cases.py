"""Streams and settings behind the stored reference data. Stored files depend on every draw."""

import math
import random

START_TIME = 1_700_006_400


def generate_payments(event_count):
    """Nested events with every role, an optional field, a late field and rare outliers."""
    rng = random.Random(1)
    card_medians = [rng.lognormvariate(3.5, 1.0) for _ in range(60)]
    events = []
    for index in range(event_count):
        card_index = rng.randrange(60)
        quantity = rng.randint(1, 9)
        amount = quantity * card_medians[card_index] * rng.lognormvariate(0, 0.1)
        event = {
            "id": f"{rng.getrandbits(64):016x}",
            "ts": START_TIME + 300 * index,
            "card": f"card-{card_index}",
            "shop": f"shop-{rng.randrange(3)}",
            "quantity": quantity,
            "amount": round(amount * (40 if index % 397 == 396 else 1), 2),
            "total": 5 * index + rng.randrange(5),
            "geo": {"country": rng.choice(["NL", "DE", "FR"]), "km": rng.gammavariate(3, 1)},
            "online": rng.random() < 0.6,
        }
        if rng.random() < 0.3:
            event["tip"] = round(rng.uniform(1, 5), 2)
        if index >= 900:
            event["fee"] = round(rng.gauss(2, 0.2), 3)
        if index % 811 == 810:
            event["geo"]["country"] = f"country-{index}"
        events.append(event)
    return events


def generate_metrics(event_count):
    """Three hosts with a daily season, a counter for each host and rare spikes."""
    rng = random.Random(2)
    totals = [0, 10_000, 500_000]
    events = []
    for index in range(event_count):
        host_index, seconds = index % 3, 900 * (index // 3)
        load = (20 + 10 * host_index) * (1 + 0.5 * math.sin(2 * math.pi * seconds / 86_400))
        totals[host_index] += int(rng.gauss(600, 30))
        events.append(
            {
                "ts": START_TIME + seconds,
                "host": f"host-{host_index}",
                "cpu": round(rng.gauss(load, 1) + (45 if index % 701 == 700 else 0), 2),
                "requests": totals[host_index],
            }
        )
    return events


def generate_single_host(event_count):
    return [event for event in generate_metrics(3 * event_count) if event["host"] == "host-0"]


def generate_numbers(event_count, width=6):
    rng = random.Random(3)
    return [{f"x{j}": rng.gauss(j, 1) for j in range(width)} for _ in range(event_count)]


def generate_wide_numbers(event_count):
    return generate_numbers(event_count, 45)


CASES = {
    "default": (generate_payments, {}),
    "numbers": (generate_numbers, {"alert_rate": 0.02}),
    "wide": (generate_wide_numbers, {"window": 300}),
    "classic": (generate_numbers, {"scoring": "classic", "threshold": 0.6}),
    "entities": (generate_payments, {"time": "ts", "entities": ["card", "shop"]}),
    "time_window": (generate_payments, {"time": "ts", "window": "2d", "ignore": ["geo.km"]}),
    "by": (generate_metrics, {"time": "ts", "by": "host"}),
    "by_entities": (generate_payments, {"by": "card", "entities": ["shop"], "max_keys": 2}),
    "series": (generate_single_host, {"time": "ts", "series": True}),
    "by_series": (generate_metrics, {"by": "host", "series": True}),
    "shingle": (generate_single_host, {"shingle": 4, "fields": ["cpu"]}),
}
