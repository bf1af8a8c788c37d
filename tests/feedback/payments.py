"""Generated payments with two kinds of fraud, and a replay with late labels."""

import numpy as np
from sklearn.metrics import average_precision_score

from streamiforest import Detector

START_TIME = 1_700_006_400
SECONDS_PER_EVENT = 120


def generate_payments(count, seed=0, has_fraud=True):
    """Return events and labels. Frauds are 6x a card's usual amount, or at a compromised terminal.

    A terminal is compromised for 6,000 events, and its payments look like any other.
    """
    rng = np.random.default_rng(seed)
    usual_amounts = rng.uniform(20, 80, 300)
    cards, terminals = rng.integers(300, size=count), rng.integers(400, size=count)
    is_inflated = (rng.random(count) < 0.004) & has_fraud
    age = np.arange(count) // 2000 - terminals
    is_compromised = (age >= 0) & (age < 3) & has_fraud
    amounts = usual_amounts[cards] * rng.lognormal(0, 0.25, count) * np.where(is_inflated, 6, 1)
    events = [
        {
            "id": f"tx-{index}",
            "ts": START_TIME + SECONDS_PER_EVENT * index,
            "card": int(cards[index]),
            "terminal": int(terminals[index]),
            "amount": round(float(amounts[index]), 2),
        }
        for index in range(count)
    ]
    return events, is_inflated | is_compromised


def create_detector(**settings):
    return Detector(time="ts", entities=["card", "terminal"], event_id="id", **settings)


def replay_labels(detector, events, get_label, batch_size=200):
    """Score in batches. After each, give `get_label(index, verdict)` to its events, unless None."""
    verdicts = []
    for start in range(0, len(events), batch_size):
        verdicts += detector.process_many(events[start : start + batch_size])
        for index in range(start, len(verdicts)):
            if (label := get_label(index, verdicts[index])) is not None:
                assert detector.learn_label(events[index]["id"], label)
    return verdicts


def compute_precision(labels, verdicts):
    """Return the average precision over the second half."""
    half = len(labels) // 2
    return average_precision_score(labels[half:], [verdict.score for verdict in verdicts[half:]])
