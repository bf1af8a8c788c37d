"""Throughput, latency and recovery time of `streamiforest kafka`, beside a River loop.

    python -m benchmarks.kafka_speed [--parts throughput latency recovery] [--client NAME]

Without `--bootstrap-servers` it starts a broker on this machine. In the throughput table, the
worker and the River loop are each restricted to one core, where the platform allows it.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor

import confluent_kafka
import kafka
import numpy as np
from confluent_kafka.admin import AdminClient, NewTopic
from river import anomaly, preprocessing

from benchmarks.events import generate_payments
from benchmarks.timing import print_header, print_row
from scripts.broker import Broker

CLIENTS = ("kafka-python", "confluent")
PEER_EVENT_COUNT = 30_000
REPLAY_RECORD_COUNT = 100_000
LATENCY_RATE, LATENCY_SECONDS = 1000, 5


def generate_records(count):
    return [(e["card"].encode(), json.dumps(e).encode()) for e in generate_payments(count)]


def restrict_to_one_core(process_id=0):
    """Threads that the process starts afterwards inherit the restriction."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(process_id, {max(os.sched_getaffinity(0))})


class BenchmarkCluster:
    def __init__(self, address, cleanup):
        self.address = address
        self._prefix = f"bench-{uuid.uuid4().hex[:8]}"
        self._config = {"bootstrap.servers": address, "socket.nagle.disable": True}
        self._admin = AdminClient(self._config)
        cleanup.callback(self._delete_topics)

    def create_topic(self, records=()):
        name = f"{self._prefix}.{uuid.uuid4().hex[:8]}"
        self._admin.create_topics([NewTopic(name, 1)])[name].result()
        self.send_records(name, records)
        return name

    def send_records(self, topic, records):
        producer = confluent_kafka.Producer(self._config | {"queue.buffering.max.messages": 0})
        for key, value in records:
            producer.produce(topic, value, key)
        producer.flush()

    @contextlib.contextmanager
    def run_worker(self, client, source, group, *flags):
        command = [sys.executable, "-m", "streamiforest", "kafka", "-b", self.address]
        command += ["--client", client, "--input", source, "--group", group, *flags]
        # A consumer reads the commits: librdkafka's admin call crashes while a coordinator loads.
        config = {"group.id": group, "isolation.level": "read_uncommitted"}
        self._offset_reader = confluent_kafka.Consumer(self._config | config)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.terminate()
                self._offset_reader.close()

    def wait_for_commit(self, min_offset, source, process):
        """Return the group's commit and the time, once the commit reaches `min_offset`."""
        while process.poll() is None:
            (committed,) = self._offset_reader.committed(
                [confluent_kafka.TopicPartition(source, 0)]
            )
            if committed.offset >= min_offset:
                return committed.offset, time.perf_counter()
            time.sleep(0.01)
        raise RuntimeError(process.stderr.read())

    def measure_throughput(self, client, source, count, output_flag, *flags):
        """Return events a second between the first commit and the last, snapshots included."""
        target = self.create_topic()
        with self.run_worker(client, source, target, output_flag, target, *flags) as process:
            restrict_to_one_core(process.pid)
            first_offset, start_time = self.wait_for_commit(1, source, process)
            last_offset, end_time = self.wait_for_commit(count, source, process)
        return (last_offset - first_offset) / (end_time - start_time)

    def measure_latencies(self, client, *flags):
        """Return the seconds from producing each event until a consumer has its verdict."""
        records = generate_records(2000 + LATENCY_SECONDS * LATENCY_RATE)
        source, target = self.create_topic(records[:2000]), self.create_topic()
        producer = confluent_kafka.Producer(self._config | {"linger.ms": 0})
        send_times, latencies = {}, []

        def send_at_rate():
            start_time = time.perf_counter()
            for index, (_, value) in enumerate(records[2000:]):
                time.sleep(max(0, start_time + index / LATENCY_RATE - time.perf_counter()))
                send_times[b"%d" % index] = time.perf_counter()
                producer.produce(source, value, b"%d" % index)
            producer.flush()

        producer.list_topics(source)
        consumer = confluent_kafka.Consumer(self._config | {"group.id": source})
        consumer.assign([confluent_kafka.TopicPartition(target, 0, 0)])
        with self.run_worker(client, source, target, "--scored", target, *flags) as process:
            self.wait_for_commit(2000, source, process)
            while consumer.poll(0.3):
                pass
            threading.Thread(target=send_at_rate).start()
            while len(latencies) < len(records) - 2000:
                if (key := consumer.poll(30).key()) in send_times:
                    latencies.append(time.perf_counter() - send_times[key])
        consumer.close()
        return latencies

    def measure_recovery(self, client, should_kill):
        """Return the seconds from starting a successor until it commits a new record."""
        *records, last_record = generate_records(REPLAY_RECORD_COUNT + 1)
        source, target = self.create_topic(records), self.create_topic()
        flags = ("--anomalies", target, "-Xgroup.instance.id=one")  # No session has to time out.
        with self.run_worker(client, source, target, *flags) as process:
            self.wait_for_commit(len(records), source, process)
            if should_kill:
                process.kill()
        self.send_records(source, [last_record])
        start_time = time.perf_counter()
        with self.run_worker(client, source, target, *flags) as process:
            return self.wait_for_commit(len(records) + 1, source, process)[1] - start_time

    def _delete_topics(self):
        names = [name for name in self._admin.list_topics().topics if name.startswith(self._prefix)]
        for future in self._admin.delete_topics(names).values():
            future.result()


def create_river_scorer():
    """River's model takes numbers only, so it gets the event's numbers alone."""
    model = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=0)

    def score_value(value):
        event = json.loads(value)
        x = {"amount": event["amount"], "quantity": event["quantity"]}
        x |= {"lat": event["geo"]["lat"], "lon": event["geo"]["lon"], "age": event["device"]["age"]}
        score = model.score_one(x)
        model.learn_one(x)
        return score

    return score_value


def measure_peer_throughput(address, client, source, target, count, forwards_all):
    """Time a plain loop with the library's defaults, which saves no state and checks no send."""
    restrict_to_one_core()
    scores = [*map(create_river_scorer(), (value for _, value in generate_records(3000)))]
    threshold = -1 if forwards_all else float(np.quantile(scores, 0.99))
    score_value = create_river_scorer()
    if client == "confluent":
        config = {"bootstrap.servers": address}
        producer = confluent_kafka.Producer(config)
        consumer = confluent_kafka.Consumer(
            config | {"group.id": target, "auto.offset.reset": "earliest"}
        )
        consumer.subscribe([source])
        messages = (message for _ in iter(int, 1) for message in consumer.consume(1000, 1))
        records, send = ((m.key(), m.value()) for m in messages), producer.produce
    else:
        producer = kafka.KafkaProducer(bootstrap_servers=address)
        consumer = kafka.KafkaConsumer(
            source, group_id=target, auto_offset_reset="earliest", bootstrap_servers=address
        )
        records, send = ((m.key, m.value) for m in consumer), producer.send
    next(records)
    start_time = time.perf_counter()
    for _, (key, value) in zip(range(count - 1), records, strict=False):
        if (score := score_value(value)) > threshold:
            send(target, value, key, headers=[("score", str(score).encode())])
    producer.flush()
    rate = (count - 1) / (time.perf_counter() - start_time)
    consumer.close()
    return rate


def print_throughput(cluster, args):
    source = cluster.create_topic(generate_records(args.events))
    print_header("Client", "Forwarding", "Events/s", "River loop, same client", "Ratio")
    for client in args.clients:
        for flag, label in (("--anomalies", "anomalies"), ("--scored", "everything")):
            topics, count = (source, cluster.create_topic()), min(args.events, PEER_EVENT_COUNT)
            with ProcessPoolExecutor(1) as pool:
                arguments = (cluster.address, client, *topics, count, flag == "--scored")
                peer_rate = pool.submit(measure_peer_throughput, *arguments).result()
            for flags in ((), ("--exactly-once",)):
                rate = cluster.measure_throughput(client, source, args.events, flag, *flags)
                mode = f"{label}, exactly once" if flags else label
                rates = (f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.1f}x")
                print_row((client, mode, *rates))


def print_latency(cluster, args):
    print_header("Client", f"At {LATENCY_RATE:,} events/s", "Median, ms", "99th percentile, ms")
    for client in args.clients:
        for label, flags in (("at least once", ()), ("exactly once", ("--exactly-once",))):
            median, tail = np.percentile(cluster.measure_latencies(client, *flags), [50, 99]) * 1000
            print_row((client, label, f"{median:.1f}", f"{tail:.1f}"))


def print_recovery(cluster, args):
    after_kill = f"After SIGKILL, replaying {REPLAY_RECORD_COUNT:,} records, s"
    print_header("Client", "Restart after SIGTERM, s", after_kill)
    for client in args.clients:
        seconds = [cluster.measure_recovery(client, should_kill) for should_kill in (False, True)]
        print_row((client, *(f"{value:.1f}" for value in seconds)))


def main():
    parts = {"throughput": print_throughput, "latency": print_latency, "recovery": print_recovery}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bootstrap-servers")
    parser.add_argument("--parts", nargs="+", choices=parts, default=["throughput"])
    parser.add_argument("--client", dest="clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--events", type=int, default=240_000)
    args = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        address = args.bootstrap_servers or cleanup.enter_context(Broker()).get_address()
        cluster = BenchmarkCluster(address, cleanup)
        for name in args.parts:
            parts[name](cluster, args)


if __name__ == "__main__":
    main()
