"""Both ends of the Kafka demo: `send` simulates card payments, and `watch` prints the alerts."""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import time

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

SERVERS = os.environ.get("KAFKA_BOOTSTRAP_SERVERS", "127.0.0.1:9092")
COUNTRIES = ["DE", "FR", "NL", "ES"]


def generate_payments(rng):
    """Each card has its own typical amount and country. One payment in 400 is a fraud."""
    cards = [
        (f"card-{n:03}", rng.lognormvariate(3.2, 0.6), rng.choice(COUNTRIES)) for n in range(200)
    ]
    for number in itertools.count():
        card, typical_amount, country = rng.choice(cards)
        amount = typical_amount * rng.lognormvariate(0, 0.25)
        is_fraud = number > 1000 and rng.random() < 1 / 400
        if is_fraud and rng.random() < 0.7:
            amount *= rng.uniform(10, 40)
        elif is_fraud:
            amount, country = amount * 3, rng.choice(["BR", "NZ", "JP", "ZA", "CA"])
        event = {"card": card, "amount": round(amount, 2), "items": rng.randint(1, 4)}
        yield event | {"shop": {"country": country}}, is_fraud


def send_payments(args):
    with KafkaAdminClient(bootstrap_servers=SERVERS) as admin:
        admin.create_topics({args.topic: {"num_partitions": 2}}, raise_errors=False)
    with KafkaProducer(bootstrap_servers=SERVERS, linger_ms=5) as producer:
        start_time = time.monotonic()
        stream = itertools.islice(generate_payments(random.Random(0)), args.count)
        for number, (event, is_fraud) in enumerate(stream):
            # The label is in a header, which the worker forwards and never reads.
            headers = [("simulated", b"fraud" if is_fraud else b"normal")]
            producer.send(args.topic, json.dumps(event).encode(), event["card"].encode(), headers)
            time.sleep(max(0, start_time + number / args.rate - time.monotonic()))


def print_alerts(args):
    consumer = KafkaConsumer(
        f"{args.topic}.anomalies",
        bootstrap_servers=SERVERS,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        metadata_max_age_ms=1000,
    )
    print(f"{'card':10}{'amount':>9}  {'p-value':9}{'label':8}reason", flush=True)
    with consumer:
        for record in itertools.islice(consumer, args.count):
            event, headers = json.loads(record.value), dict(record.headers)
            reasons = json.loads(headers["streamiforest.reasons"])
            print(
                f"{event['card']:10}{event['amount']:9.2f}  "
                f"{float(headers['streamiforest.p_value']):<9.1g}{headers['simulated'].decode():8}"
                f"{reasons[0]['text'] if reasons else ''}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["send", "watch"])
    parser.add_argument("--topic", default="payments")
    parser.add_argument("--count", type=int, help="stop after this many records")
    parser.add_argument("--rate", type=float, default=1000, help="payments a second")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        {"send": send_payments, "watch": print_alerts}[arguments.action](arguments)
