"""Flag payments that are anomalous for their card, evaluate against labels, and write a report.

The report needs the `report` extra.
"""

import random
from datetime import datetime, timedelta
from itertools import islice

from streamiforest import Detector
from streamiforest.evaluation import Evaluation
from streamiforest.report import Report


def generate_payments():
    """A thief spends many times what the card's owner does, but no more than other people."""
    rng = random.Random(0)
    typical_amounts = [rng.lognormvariate(3.3, 0.9) for _ in range(300)]
    time = datetime(2025, 3, 3)
    for number in range(20_000):
        time += timedelta(seconds=round(rng.expovariate(1 / 30)))
        card = rng.randrange(len(typical_amounts))
        is_fraud = number > 3000 and rng.random() < 0.004
        amount = (
            typical_amounts[card]
            * rng.lognormvariate(0, 0.3)
            * (rng.uniform(5, 15) if is_fraud else 1)
        )
        payment = {
            "id": f"pay-{number}",
            "time": time.isoformat(),
            "card": f"card-{card}",
            "amount": round(amount, 2),
            "channel": rng.choices(["shop", "web", "phone"], [70, 27, 3])[0],
        }
        yield payment, is_fraud


def main():
    detector = Detector(time="time", entities=["card"], alert_rate=0.005)
    evaluation, report = Evaluation(), Report("Generated card payments", detector)
    stream = generate_payments()
    while batch := list(islice(stream, 1000)):
        events, labels = zip(*batch, strict=True)
        verdicts = detector.process_many(events)  # The detector never sees the labels.
        evaluation.add(verdicts, labels)
        report.add(events, verdicts, labels)
    report.write("card_fraud.html", evaluation)

    summary = evaluation.summary()
    flagged = summary.flagged
    print(f"{flagged.alerts} alerts caught {flagged.true_alerts} of {summary.anomalies} frauds.")
    print("The reasons are in card_fraud.html.")
    return summary


if __name__ == "__main__":
    main()
