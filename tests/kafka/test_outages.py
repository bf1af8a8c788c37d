"""Broker crashes. Each test has a broker of its own, so that it cannot disturb other tests."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.broker import KAFKA_VERSION, Broker, find_free_port
from streamiforest.kafka.clients import load_client, timeout
from streamiforest.kafka.clients.protocols import NO_TIMESTAMP, Commit, Partition
from streamiforest.kafka.errors import RetriableKafkaError
from tests.kafka.broker_cluster import BrokerCluster
from tests.kafka.cluster import TIMEOUT_SECONDS, generate_payments, wait_until
from tests.kafka.worker_processes import WorkerProcesses, fetch_page

pytestmark = pytest.mark.usefixtures("java")

CLIENTS = ("kafka-python", "confluent")
# Kafka 4.3 and 4.4 can lose a transaction's markers in a restart (KAFKA-20734).
TRANSACTION_RESTART_VERSION = "4.1.2"


@pytest.mark.parametrize(
    ("version", "exactly_once"), [(KAFKA_VERSION, False), (TRANSACTION_RESTART_VERSION, True)]
)
def test_broker_restart_while_records_flow(version, exactly_once, tmp_path):
    with Broker(version=version) as broker, contextlib.ExitStack() as cleanup:
        runs = []
        with contextlib.ExitStack() as producers:
            for client in CLIENTS:
                cluster = BrokerCluster(broker.get_address())
                cluster.create_topic(cluster.input, 2)
                workers = cleanup.enter_context(WorkerProcesses(cluster, tmp_path))
                options = {"client": client, "exactly_once": exactly_once}
                runs.append(
                    (cluster, workers, workers.start_worker("--snapshot-interval=1", **options))
                )
                producers.enter_context(cluster.produce_continuously())
            for _, workers, _ in runs:
                workers.wait_for_progress()
            broker.kill()
            broker.start()
            for cluster, workers, _ in runs:
                cluster.reconnect_clients()
                workers.wait_for_progress(300)
        for cluster, workers, process in runs:
            workers.wait_for_final_commit()
            workers.stop_workers(process)
            cluster.assert_matches_reference_run(exactly_once)


def test_outage_shows_in_health_and_does_not_block_sigterm(tmp_path):
    with Broker() as broker:
        cluster = BrokerCluster(broker.get_address())
        cluster.create_topic(cluster.input)
        cluster.send_events(generate_payments(300))
        with WorkerProcesses(cluster, tmp_path) as workers:
            ports = {client: find_free_port() for client in CLIENTS}
            processes = [
                workers.start_worker("--metrics-port", port, client=client)
                for client, port in ports.items()
            ]

            def get_statuses():
                return {fetch_page(port, "/health")[0] for port in ports.values()}

            workers.wait_for_final_commit()
            workers.wait_until(lambda: get_statuses() == {200}, "health")
            broker.kill()
            workers.wait_until(lambda: get_statuses() == {503}, "the outage to be reported")
            for process in processes:
                process.terminate()
            for process in processes:
                # Status 1 is the forced exit, for a worker that is blocked in its client.
                status = process.wait(TIMEOUT_SECONDS)
                expected = {0: "stopped after", 1: "exiting without a snapshot"}[status]
                assert expected in workers.read_log(process)


def test_confluent_transaction_after_an_unnoticed_restart_never_hangs(monkeypatch):
    with Broker(version=TRANSACTION_RESTART_VERSION) as broker:
        cluster = BrokerCluster(broker.get_address())
        cluster.create_topic(cluster.input)
        partition = Partition(cluster.input, 0)
        with cluster.open_consumer() as consumer:
            group_metadata = consumer.consumer_group_metadata()

        def open_producer(name, properties):
            client = load_client("confluent", {"bootstrap.servers": cluster.address} | properties)
            return contextlib.closing(client.open_producer(1000, f"{cluster.name}-{name}"))

        def run_transaction(producer, offset):
            producer.begin_transaction()
            producer.send_messages({partition: [(None, b"{}", [], NO_TIMESTAMP)]})
            producer.commit_transaction({partition: Commit(offset)}, group_metadata)

        # With this setting librdkafka can keep a dead group coordinator in its cache.
        rebootstrap = {"metadata.recovery.strategy": "rebootstrap"}
        with open_producer("default", {}) as default, open_producer("stale", rebootstrap) as stale:
            run_transaction(default, 1)
            run_transaction(stale, 1)
            broker.kill()
            broker.start()
            cluster.reconnect_clients()
            assert cluster.get_committed_offsets() == {0: 1}
            run_transaction(default, 2)
            wait_until(lambda: cluster.get_committed_offsets() == {0: 2}, "the commit")

            monkeypatch.setattr(timeout, "REQUEST_TIMEOUT_SECONDS", 2)
            error = (
                ThreadPoolExecutor(1).submit(run_transaction, stale, 3).exception(TIMEOUT_SECONDS)
            )
            if error is None:
                wait_until(lambda: cluster.get_committed_offsets() == {0: 3}, "the last commit")
            else:
                assert type(error) is RetriableKafkaError
