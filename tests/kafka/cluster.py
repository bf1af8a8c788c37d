"""What the tests do with a cluster, whether it is a broker or the in-memory fake."""

import json
import random
import threading
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from streamiforest import Detector
from streamiforest.kafka import KafkaWorker

PASSWORD = "correct-horse-7"
TIMEOUT_SECONDS = 180
SMALL_MODEL = {"window": 256, "n_trees": 10, "sample_size": 64}


class ConsumedRecord(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list
    timestamp: int

    @property
    def source_position(self):
        return f"{self.topic}:{self.partition}:{self.offset}"

    def get_header(self, name):
        value = dict(self.headers).get(f"streamiforest.{name}")
        return None if value is None else value.decode()


def wait_until(condition, description):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)
    return result


def create_detector(**settings):
    return Detector(**SMALL_MODEL | settings)


def generate_payments(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "card": f"card-{rng.randrange(50)}",
            "amount": round(rng.lognormvariate(3, 0.5) * (100 if rng.random() < 0.01 else 1), 2),
            "items": rng.randint(1, 5),
            "geo": {"country": rng.choice(["DE", "FR", "NL"])},
        }
        for _ in range(count)
    ]


def encode_value(event):
    """Dicts are sent as JSON, and bytes and None as they are."""
    return json.dumps(event).encode() if isinstance(event, dict) else event


def list_source_offsets(records):
    return [int(record.get_header("source").rpartition(":")[2]) for record in records]


def compute_scores(events, detector=None):
    return [verdict.score for verdict in (detector or create_detector()).process_many(events)]


@contextmanager
def run_in_thread(worker):
    """Run a worker while the block runs. Its exception, if any, is raised afterwards."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(worker.run)
        try:
            yield future
        finally:
            worker.stop()
            future.result(TIMEOUT_SECONDS)


class Cluster:
    """One test's topics, which all start with `name`. Subclasses provide `read_topic`."""

    def __init__(self, address):
        self.address = address
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        suffixes = ("in", "out", "labels", "group")
        self.input, self.scored, self.labels, self.group = (f"{self.name}.{s}" for s in suffixes)
        self.dead_letter = f"{self.input}.dead-letter"
        self.state = f"{self.group}.streamiforest-state"

    def create_worker(self, detector=None, **options):
        defaults = {"bootstrap_servers": self.address, "input": self.input, "scored": self.scored}
        if detector is None and "initial_state" not in options:
            detector = create_detector()
        return KafkaWorker(detector, group=self.group, **defaults | options)

    def run_until_caught_up(self, detector=None, **options):
        worker, has_timed_out = self.create_worker(detector, **options), threading.Event()
        timer = threading.Timer(TIMEOUT_SECONDS, lambda: (has_timed_out.set(), worker.stop()))
        timer.start()
        try:
            worker.run(until_caught_up=True)
        finally:
            timer.cancel()
        assert not has_timed_out.is_set(), "the worker did not catch up"
        return worker

    def read_scores(self):
        return [float(record.get_header("score")) for record in self.read_topic(self.scored)]

    def read_distinct_outputs(self, exactly_once):
        """Return each output's first delivery by source, after checking that repeats equal it."""
        first_deliveries, outputs = {}, self.read_topic(self.scored)
        for output in outputs:
            first = first_deliveries.setdefault(output.get_header("source"), output)
            assert (first.key, first.value) == (output.key, output.value)
            assert first.headers == output.headers, "a repeat differs from the first delivery"
        if exactly_once:
            assert len(outputs) == len(first_deliveries), "records were repeated"
        return first_deliveries

    def assert_matches_reference_run(self, exactly_once=True, inputs=None, factory=create_detector):
        """Each input record came out, whole and in order, with an uninterrupted run's verdict."""
        by_partition = defaultdict(list)
        for record in inputs or self.read_topic(self.input):
            by_partition[record.topic, record.partition].append(record)
        assert by_partition
        remaining = self.read_distinct_outputs(exactly_once)
        for records in by_partition.values():
            verdicts = factory().process_many([json.loads(record.value) for record in records])
            positions = [record.source_position for record in records]
            assert [position for position in positions if position not in remaining] == []
            outputs = [remaining.pop(position) for position in positions]
            assert outputs == sorted(outputs, key=lambda output: output.offset)
            for record, output, verdict in zip(records, outputs, verdicts, strict=True):
                assert (output.key, output.value) == (record.key, record.value)
                assert output.timestamp == record.timestamp
                assert float(output.get_header("score")) == verdict.score, record.source_position
                assert float(output.get_header("p_value")) == verdict.p_value
                assert json.loads(output.get_header("is_anomaly")) == verdict.is_anomaly
        assert not remaining, "the output has records that the input does not"
