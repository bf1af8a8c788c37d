"""Runs `streamiforest kafka` processes, and waits for what they do."""

import os
import subprocess
import sys
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.kafka.cluster import SMALL_MODEL, TIMEOUT_SECONDS, wait_until

QUICK_FAILOVER = {
    "session.timeout.ms": 3000,
    "heartbeat.interval.ms": 300,
    "transaction.timeout.ms": 4000,
}


class WorkerProcesses:
    """A context manager that kills the processes, and prints their logs for a failed test."""

    def __init__(self, cluster, log_directory):
        self._cluster, self._log_directory, self._log_paths = cluster, log_directory, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._log_paths:
            process.kill()
            process.wait()
            print(f"--- worker {process.pid}\n{self.read_log(process)}")

    def start_worker(
        self,
        *flags,
        client="kafka-python",
        exactly_once=False,
        address=None,
        environment=None,
        settings=SMALL_MODEL,
    ):
        cluster = self._cluster
        log_path = self._log_directory / f"{cluster.name}-{len(self._log_paths)}.log"
        command = [sys.executable, "-m", "streamiforest", "kafka", "--client", client]
        command += ["--bootstrap-servers", address or cluster.address, "--group", cluster.group]
        command += ["--input", cluster.input, "--scored", cluster.scored]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command += [f"-X{name}={value}" for name, value in QUICK_FAILOVER.items()]
        command += ["--exactly-once"] * exactly_once + [str(flag) for flag in flags]
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                command, stdout=log_file, stderr=log_file, env=os.environ | (environment or {})
            )
        self._log_paths[process] = log_path
        return process

    def read_log(self, process):
        return self._log_paths[process].read_text()

    def wait_until(self, condition, description):
        """Wait, but fail at once if a worker has exited with an error."""

        def check_condition():
            assert all((process.poll() or 0) <= 0 for process in self._log_paths), "a worker failed"
            return condition()

        return wait_until(check_condition, description)

    def wait_for_progress(self, record_count=50):
        """Wait until every partition's commit has advanced by `record_count`."""
        cluster = self._cluster
        before = cluster.get_committed_offsets()
        numbers = cluster.list_topics()[cluster.input].partitions

        def has_advanced():
            offsets = cluster.get_committed_offsets()
            return all(offsets.get(n, 0) >= before.get(n, 0) + record_count for n in numbers)

        self.wait_until(has_advanced, "progress on every partition")

    def wait_for_takeover(self, process):
        self.wait_until(lambda: "assigned" in self.read_log(process), "an assignment")
        self.wait_for_progress()

    def wait_for_members(self, count):
        self.wait_until(lambda: self._cluster.count_members() == count, f"{count} members")

    def wait_for_final_commit(self):
        ends = self._cluster.get_end_offsets(self._cluster.input)
        self.wait_until(lambda: self._cluster.get_committed_offsets() == ends, "the last commit")

    def stop_workers(self, *processes):
        for process in processes:
            process.terminate()
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0] * len(processes)


def fetch_page(port, path):
    """Return the status and text of a loopback page, or (None, "") while nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


def fetch_metrics(port):
    """Return the metrics by name and `cause` or `result`, summed over partitions."""
    totals = {}
    for family in text_string_to_metric_families(fetch_page(port, "/metrics")[1]):
        for sample in family.samples:
            details = [sample.labels[name] for name in ("cause", "result") if name in sample.labels]
            name = ":".join((sample.name.removeprefix("streamiforest_"), *details))
            totals[name] = totals.get(name, 0) + sample.value
    return totals
