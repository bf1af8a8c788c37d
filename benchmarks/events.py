"""Seeded streams of raw events for the detector's benchmarks."""

import math
import random

START_TIME = 1_700_000_000


def generate_payments(event_count, seed=0, card_count=5000):
    """Nested events of eleven fields: five numbers, a boolean, two categories, ids and a time."""
    rng = random.Random(seed)
    return [
        {
            "ts": START_TIME + i,
            "id": f"pay-{i}",
            "card": f"card-{rng.randrange(card_count)}",
            "amount": rng.lognormvariate(3, 0.5),
            "quantity": rng.randrange(1, 9),
            "online": rng.random() < 0.9,
            "geo": {"country": rng.choice("ABCDE"), "lat": rng.gauss(), "lon": rng.gauss()},
            "device": {"os": rng.choice(["ios", "android"]), "age": rng.random()},
        }
        for i in range(event_count)
    ]


def generate_flat_events(event_count, width, draw_value=lambda rng: rng.gauss()):
    rng = random.Random(0)
    names = [f"field_{j}" for j in range(width)]
    return [{name: draw_value(rng) for name in names} for _ in range(event_count)]


def generate_sparse_events(event_count):
    """Ten of thirty fields in each event."""
    rng = random.Random(0)
    names = [f"field_{j}" for j in range(30)]
    return [{name: rng.gauss() for name in rng.sample(names, 10)} for _ in range(event_count)]


def generate_unique_key_events(start, stop):
    """A new key, category and entity in every event, and a field that changes name now and then."""
    rng = random.Random(start)
    return [
        {
            "ts": START_TIME + i,
            "user": f"user-{i}",
            "amount": rng.lognormvariate(3, 0.5),
            "size": rng.gauss(),
            "campaign": f"campaign-{i // 20}",
            f"key-{i}": 1,
            f"metric-{i // 20_000}": rng.gauss(),
        }
        for i in range(start, stop)
    ]


def generate_host_metrics(event_count, host_count):
    """One event a minute for each host: three seasonal gauges, a noisy one and a counter."""
    rng, totals, events = random.Random(0), [0] * host_count, []
    for index in range(event_count):
        minute, host_index = divmod(index, host_count)
        load = 100 + 60 * math.sin(2 * math.pi * minute / 1440)
        totals[host_index] += int(rng.gauss(60 * load, 100))
        events.append(
            {
                "ts": START_TIME + 60 * minute,
                "host": f"host-{host_index}",
                "cpu": rng.gauss(load / 4, 2),
                "connections": rng.gauss(3 * load, 10),
                "memory": rng.gauss(500 + load, 5),
                "latency": rng.lognormvariate(4, 0.1),
                "request_total": totals[host_index],
            }
        )
    return events
