"""Simulated card payments with occasional fraud, for `serve --demo`."""

import asyncio
import contextlib
import random
import time
from datetime import UTC, datetime
from typing import Any

from streamiforest.service.request_decoding import decode_request
from streamiforest.service.runner import ServiceRunner, StorageError
from streamiforest.sinks.json_lines import encode_value

DEMO_SETTINGS = {
    "time": "time",
    "entities": ["card"],
    "event_id": "id",
    "alert_rate": 0.005,
    "incident_rate": 0.001,
}

_CARD_COUNT = 400
_HISTORY_SECONDS = 300
_EVENTS_PER_SECOND = 40
_TICK_SECONDS = 0.5
_FRAUD_PROBABILITY = 0.002
_HOME_COUNTRIES = ("DE", "FR", "NL", "ES")
_FOREIGN_COUNTRIES = ("AU", "BR", "CA", "JP", "MX", "NZ", "SG", "ZA")
_MERCHANT_WEIGHTS = {"grocery": 40, "restaurant": 25, "fuel": 15, "transit": 12, "clothing": 8}


class PaymentSimulator:
    """Each card has a typical amount and a home country. Fraud is a short run on one card."""

    def __init__(self, seed: int = 0) -> None:
        self._random = generator = random.Random(seed)
        self._cards = [
            (
                f"card-{1000 + i}",
                generator.lognormvariate(3.3, 0.6),
                generator.choice(_HOME_COUNTRIES),
            )
            for i in range(_CARD_COUNT)
        ]
        self._payment_count = 0
        self._pending_fraud: list[dict[str, Any]] = []

    def generate_payment(self, event_time: float) -> dict[str, Any]:
        generator = self._random
        card, typical_amount, country = generator.choice(self._cards)
        (merchant,) = generator.choices(list(_MERCHANT_WEIGHTS), list(_MERCHANT_WEIGHTS.values()))
        self._payment_count += 1
        payment = {
            "id": f"pay-{self._payment_count}",
            "time": datetime.fromtimestamp(event_time, UTC).isoformat(timespec="milliseconds"),
            "card": card,
            "amount": round(typical_amount * generator.lognormvariate(0, 0.3), 2),
            "merchant": merchant,
            "country": country,
            "channel": "web" if generator.random() < 0.3 else "store",
        }
        if self._pending_fraud and generator.random() < 0.05:
            return payment | self._pending_fraud.pop()
        if generator.random() < _FRAUD_PROBABILITY:
            if generator.random() < 0.5:
                country = generator.choice(_FOREIGN_COUNTRIES)
            for _ in range(generator.randint(1, 3)):
                amount = round(typical_amount * generator.uniform(6, 25), 2)
                self._pending_fraud.append({"card": card, "amount": amount, "country": country})
        return payment


async def feed_demo_payments(runner: ServiceRunner) -> None:
    """Submit five minutes of backdated payments at once, and then new ones in real time."""
    simulator, generator = PaymentSimulator(), random.Random(0)
    event_time = arrival_time = time.time() - _HISTORY_SECONDS
    while True:
        # After the machine has been suspended, at most the same span is caught up.
        arrival_time = max(arrival_time, time.time() - _HISTORY_SECONDS) + _TICK_SECONDS
        event_time = max(event_time, arrival_time - _TICK_SECONDS)
        if (delay_seconds := arrival_time - time.time()) > 0:
            await asyncio.sleep(delay_seconds)
        payments = []
        while event_time < arrival_time:
            payments.append(simulator.generate_payment(event_time))
            event_time += generator.expovariate(_EVENTS_PER_SECOND)
        with contextlib.suppress(StorageError):
            runner.submit_events([decode_request(encode_value(payments))], arrival_time)
        runner.activity.publish_pending(arrival_time, runner.processor.detector.alert_threshold)
