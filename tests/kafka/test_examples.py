import os
import subprocess
import sys
from pathlib import Path

from tests.kafka.cluster import TIMEOUT_SECONDS

ROOT = Path(__file__).parents[2]


def run_python(cluster, *arguments):
    environment = os.environ | {"KAFKA_BOOTSTRAP_SERVERS": cluster.address}
    options = {"cwd": ROOT, "env": environment, "text": True, "timeout": TIMEOUT_SECONDS}
    return subprocess.check_output([sys.executable, *arguments], **options)


def test_filter_example_catches_the_simulated_fraud(cluster):
    topic = cluster.input
    send_arguments = ("send", "--topic", topic, "--count", "8000", "--rate", "1e6")
    run_python(cluster, "examples/kafka_payments.py", *send_arguments)
    assert "'events': 8000" in run_python(cluster, "examples/kafka_filter.py", topic)
    flagged, passed = (
        [dict(record.headers)["simulated"] for record in cluster.read_topic(f"{topic}.{name}")]
        for name in ("anomalies", "clean")
    )
    assert len(flagged) + len(passed) == 8000
    assert flagged.count(b"fraud") > 3 * passed.count(b"fraud")


def test_demo_shows_alerts(cluster):
    output = run_python(
        cluster,
        "-m",
        "scripts.kafka_demo",
        "--alerts",
        "3",
        "--bootstrap-servers",
        cluster.address,
        "--topic",
        cluster.input,
    )
    assert sum(line.startswith("card-") for line in output.splitlines()) == 3
