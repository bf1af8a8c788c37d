"""The Kafka demo without Docker: a broker, simulated payments, the detector and its alerts.

python -m scripts.kafka_demo [--alerts N]
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from scripts.broker import Broker

PAYMENTS_SCRIPT = str(Path(__file__).parent.parent / "examples" / "kafka_payments.py")


def main() -> int:
    parser = argparse.ArgumentParser(description="Watch streamiforest filter a Kafka topic.")
    parser.add_argument("--alerts", type=int, default=40, help="stop after this many alerts")
    parser.add_argument("--topic", default="payments")
    parser.add_argument("--bootstrap-servers", help="use this cluster, and start no broker")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        if not (address := args.bootstrap_servers):
            print("Starting a Kafka broker on 127.0.0.1...", flush=True)
            address = cleanup.enter_context(Broker()).get_address()
        os.environ["KAFKA_BOOTSTRAP_SERVERS"] = address

        def start_process(*arguments: str) -> subprocess.Popen[bytes]:
            command = [sys.executable, *arguments]
            process = cleanup.enter_context(subprocess.Popen(command, start_new_session=True))
            cleanup.callback(process.terminate)
            return process

        topic = args.topic
        start_process(
            PAYMENTS_SCRIPT, "send", "--topic", topic, "--count", "0"
        ).wait()  # Creates the topic.
        worker_arguments = (
            f"kafka --input {topic} --group {topic}.demo --anomalies {topic}.anomalies"
        )
        worker_arguments += " --entity card --alert-rate 0.003"
        print(f"$ streamiforest {worker_arguments}", flush=True)
        detector = start_process("-m", "streamiforest", *worker_arguments.split())
        sender = start_process(PAYMENTS_SCRIPT, "send", "--topic", topic)
        watcher = start_process(
            PAYMENTS_SCRIPT, "watch", "--topic", topic, "--count", str(args.alerts)
        )
        while all(process.poll() is None for process in (detector, sender, watcher)):
            time.sleep(0.1)
        return 0 if watcher.poll() == 0 else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
