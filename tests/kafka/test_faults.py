"""Kills, rebalances and signals on a real broker, with both clients and both delivery modes."""

import contextlib
import json
import os
import random
import signal
import time

import pytest

from streamiforest import Detector
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.sources import RecordBatch
from tests.kafka.cluster import TIMEOUT_SECONDS, generate_payments
from tests.kafka.streams import START_TIME, generate_requests
from tests.kafka.worker_processes import QUICK_FAILOVER


@pytest.fixture
def start_worker(workers, client, exactly_once):
    options = {"client": client, "exactly_once": exactly_once}
    return lambda: workers.start_worker("--snapshot-interval", 1, **options)


def stop_and_verify(cluster, workers, exactly_once, *survivors):
    workers.wait_for_final_commit()
    workers.stop_workers(*survivors)
    cluster.assert_matches_reference_run(exactly_once)


def test_sigkill_at_random_moments(cluster, workers, start_worker, client, exactly_once):
    rng = random.Random(f"{client} {exactly_once}")
    cluster.create_topic(cluster.input, 2)
    with cluster.produce_continuously():
        for _ in range(3):
            victim = start_worker()
            workers.wait_for_takeover(victim)
            time.sleep(rng.uniform(0, 1.2))
            victim.kill()
        survivor = start_worker()
        workers.wait_for_takeover(survivor)
    stop_and_verify(cluster, workers, exactly_once, survivor)
    assert "cold start" not in workers.read_log(survivor)


def test_workers_join_and_leave_six_partitions(cluster, workers, start_worker, exactly_once):
    cluster.create_topic(cluster.input, 6)

    def wait_for_rebalance(member_count):
        workers.wait_for_members(member_count)
        workers.wait_for_progress(20)

    with cluster.produce_continuously():
        first = start_worker()
        wait_for_rebalance(1)
        second, third = start_worker(), start_worker()
        wait_for_rebalance(3)
        workers.stop_workers(first)
        wait_for_rebalance(2)
        second.kill()
        wait_for_rebalance(1)
    stop_and_verify(cluster, workers, exactly_once, third)


def test_worker_suspended_past_its_session_timeout(cluster, workers, start_worker, exactly_once):
    cluster.create_topic(cluster.input, 2)
    with cluster.produce_continuously():
        processes = start_worker(), start_worker()
        workers.wait_for_members(2)
        for process in processes:
            workers.wait_for_progress()
            process.send_signal(signal.SIGSTOP)
            workers.wait_for_members(1)
            workers.wait_for_progress()
            process.send_signal(signal.SIGCONT)
            workers.wait_for_members(2)
        workers.wait_for_progress()
    stop_and_verify(cluster, workers, exactly_once, *processes)


def test_expelled_worker_cannot_commit_its_batch(cluster, client, caplog):
    cluster.create_topic(cluster.input)
    cluster.send_events(generate_payments(500))
    options = {"client": client, "exactly_once": True}
    options["properties"] = QUICK_FAILOVER | {"max.poll.interval.ms": 4000}
    successors = []

    def stall_until_replaced(value):
        if not successors:
            successors.append(cluster.run_until_caught_up(**options))
        return json.loads(value)

    expelled = cluster.run_until_caught_up(decoder=stall_until_replaced, **options)
    assert (expelled.totals["events"], successors[0].totals["events"]) == (0, 500)
    assert "reconnecting" in caplog.text
    cluster.assert_matches_reference_run(exactly_once=True)


@pytest.mark.parametrize(
    ("incident", "client", "exactly_once"),
    [("error_rate", "kafka-python", False), ("silence", "confluent", True)],
)
def test_incident_in_intervals_pages_despite_a_kill(
    cluster, workers, incident, client, exactly_once
):
    incident_start = 3000
    events = generate_requests(incident_start + 120, incident, incident_start, rate=10)
    cluster.create_topic(cluster.input)
    cluster.send_events(events, key_field="service")
    flags = ("--time=ts", "--interval=10s", "--by=service", "--entity=client")
    options = {"client": client, "exactly_once": exactly_once, "settings": {}}
    victim = workers.start_worker(*flags, "-Xmax.poll.records=100", **options)
    workers.wait_for_progress(3000)
    victim.kill()
    assert cluster.get_committed_offsets()[0] < len(events) - 2000
    successor = workers.start_worker(*flags, "--until-caught-up", **options)
    assert successor.wait(TIMEOUT_SECONDS) == 0

    template = Detector(time="ts", by="service", entities=["client"])
    expected = StreamProcessor.from_detector(template, "10s").process_batch(
        RecordBatch(events, range(len(events)))
    )
    # The idle timeout may have closed further intervals.
    outputs = [*cluster.read_distinct_outputs(exactly_once).values()][: len(expected.verdicts)]
    assert [json.loads(record.value) for record in outputs] == expected.records.events
    assert [float(r.get_header("score")) for r in outputs] == [v.score for v in expected.verdicts]
    severities = [float(record.get_header("severity") or 0) for record in outputs]
    assert severities == [verdict.severity for verdict in expected.verdicts]
    pages = [json.loads(r.value) for r, s in zip(outputs, severities, strict=True) if s]
    assert any(0 < page["ts"] + 10 - START_TIME - incident_start <= 30 for page in pages)


@pytest.mark.parametrize(
    ("signal_number", "exactly_once"), [(signal.SIGTERM, False), (signal.SIGHUP, True)]
)
def test_signal_commits_saves_and_leaves(cluster, workers, client, signal_number, exactly_once):
    cluster.create_topic(cluster.input, 2)
    options = {"client": client, "exactly_once": exactly_once}
    timeouts = ("-Xsession.timeout.ms=600000", "-Xmax.poll.interval.ms=600000")
    first = workers.start_worker(*timeouts, **options)
    with cluster.produce_continuously():
        workers.wait_for_progress(150)
        while first.poll() is None:
            first.send_signal(signal_number)  # Supervisors such as `timeout` send it repeatedly.
            time.sleep(0.005)
        assert first.returncode == 0
    second = workers.start_worker("--until-caught-up", **options)
    assert second.wait(TIMEOUT_SECONDS) == 0
    assert workers.read_log(second).count(" 0 to replay") == 2
    cluster.assert_matches_reference_run(exactly_once=True)


def test_sigterm_during_start_up_exits_with_status_0(cluster, workers, tmp_path):
    config_path = tmp_path / "settings.toml"
    os.mkfifo(config_path)
    worker = workers.start_worker("--config", config_path)

    def open_if_being_read():
        with contextlib.suppress(OSError):
            return open(os.open(config_path, os.O_WRONLY | os.O_NONBLOCK), "w")

    with workers.wait_until(open_if_being_read, "the worker to read its settings"):
        workers.stop_workers(worker)
