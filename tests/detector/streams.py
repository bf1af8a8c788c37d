"""Seeded streams, and ways to summarize verdicts."""

import numpy as np

START_TIME = 1_700_006_400  # a midnight, UTC
DAY = 86_400


def convert_to_events(rows):
    return [{f"x{j}": value for j, value in enumerate(row)} for row in np.asarray(rows).tolist()]


def generate_gaussian_events(event_count, width=5, seed=0, center=0.0, spread=1.0):
    return convert_to_events(
        np.random.default_rng(seed).normal(center, spread, (event_count, width))
    )


def generate_payments(event_count, seed=0, cards=100, step_seconds=60):
    """Nested events with every kind of field. Each card has its own usual amount."""
    random = np.random.default_rng(seed)
    median_amounts = np.random.default_rng(99).lognormal(3.5, 1.0, cards)
    events = []
    for i in range(event_count):
        card = int(random.integers(cards))
        events.append(
            {
                "id": random.bytes(8).hex(),
                "ts": START_TIME + i * step_seconds,
                "card": f"card-{card}",
                "shop": f"shop-{random.integers(3)}",
                "amount": round(float(median_amounts[card] * random.lognormal(0, 0.2)), 2),
                "total": 5 * i + int(random.integers(5)),
                "geo": {"country": ["NL", "DE", "FR"][random.integers(3)], "km": random.gamma(3)},
                "items": [int(random.integers(1, 5)) for _ in range(random.integers(1, 4))],
                "online": bool(random.random() < 0.6),
            }
        )
    return events


def compute_alert_rate(verdicts):
    return np.mean([verdict.is_anomaly for verdict in verdicts])


def get_scores(verdicts):
    return np.array([verdict.score for verdict in verdicts])


def generate_fleet_events(event_count, hosts, seed=0):
    noise = np.random.default_rng(seed).normal(size=event_count)
    return [
        {"host": f"h{i % hosts}", "cpu": 20 * (i % hosts) + noise[i]} for i in range(event_count)
    ]


def add_times(events, step_seconds, start=START_TIME):
    return [{**event, "ts": start + i * step_seconds} for i, event in enumerate(events)]


def generate_purchases(event_count, cards=100):
    """Ten seconds apart on average. Each card has its own usual amount."""
    random = np.random.default_rng(0)
    median_amounts, owners = (
        random.uniform(20, 200, cards),
        random.integers(cards, size=event_count),
    )
    amounts = median_amounts[owners] * random.normal(1, 0.05, event_count)
    times = START_TIME + random.exponential(10, event_count).cumsum()
    return [
        {"card": f"c{owner}", "amount": amount, "ts": ts}
        for owner, amount, ts in zip(owners, amounts.tolist(), times.tolist(), strict=True)
    ]
