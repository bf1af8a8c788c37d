"""Runs the service on loopback, in a thread or as a process."""

import contextlib
import random
import threading

import httpx
import msgspec

from benchmarks.service_load import SERVE_COMMAND, start_service
from streamiforest import Detector
from streamiforest.service.application import ServiceConfig, open_service
from tests.notifications.receivers import TIMEOUT_SECONDS, wait_until

SETTINGS = {"time": "time", "entities": ["card"], "event_id": "id"}
FLAGS = ["--time", "time", "--entity", "card", "--event-id", "id"]


def generate_payments(event_count, start_index=0):
    """Every hundredth payment from index 299 has an extreme amount."""
    payments = []
    for index in range(start_index, start_index + event_count):
        generator = random.Random(index)
        is_outlier = index >= 299 and index % 100 == 99
        amount = generator.uniform(5000, 9000) if is_outlier else generator.gauss(50, 5)
        payments.append(
            {
                "id": f"pay-{index}",
                "time": 1_700_000_000 + index,
                "card": f"card-{generator.randrange(10)}",
                "amount": round(amount, 2),
                "geo": {"country": generator.choice(["DE", "NL"])},
            }
        )
    return payments


def convert_verdicts(verdicts):
    return msgspec.json.decode(msgspec.json.encode(verdicts))


def compute_expected_verdicts(events, settings=SETTINGS):
    return convert_verdicts(Detector(**settings).process_many(events))


class ServiceClient(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(
            base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=False, **options
        )

    def get_json(self, path, **parameters):
        return self.get(path, params=parameters).raise_for_status().json()

    def post_events(self, events):
        return self.post("/v1/events", json=events).raise_for_status().json()


@contextlib.contextmanager
def run_in_thread(given_settings=SETTINGS, **options):
    """Yield a client, whose `service` attribute is the service."""
    config = ServiceConfig(given_settings, **{"port": 0} | options)
    services, errors = [], []

    def run_service():
        try:
            with open_service(config) as service:
                services.append(service)
                service.serve_requests()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run_service)
    thread.start()
    try:
        wait_until(lambda: errors or services, timeout_seconds=600)  # Kernels may compile.
        if not errors:
            with ServiceClient(services[0].url) as client:
                client.service = services[0]
                yield client
    finally:
        for service in services:
            service.request_stop()
        thread.join()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def run_process(*arguments):
    """Yield a client, whose `process` attribute is `streamiforest serve`. Then send SIGKILL."""
    command = [*SERVE_COMMAND, *map(str, arguments)]
    with start_service(command) as (process, url), ServiceClient(url) as client:
        client.process = process
        yield client
