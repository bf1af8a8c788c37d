"""A one-node Apache Kafka broker on 127.0.0.1, for the tests, the demo and the benchmark.

    python -m scripts.broker [--port 9092]

It needs Java 25, and Maven the first time, to fetch the broker from Maven Central.
"""

import argparse
import contextlib
import hashlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

POM_PATH = Path(__file__).with_name("broker-pom.xml")
CACHE_DIRECTORY = POM_PATH.parent.parent / ".broker"
KAFKA_VERSION = "4.4.0"
START_TIMEOUT_SECONDS = 180
# These trade peak throughput for less CPU time and memory.
JVM_OPTIONS = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")

SINGLE_NODE_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    # Groups form, and dead members and their transactions are noticed, without long waits.
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    "log.cleaner.backoff.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 8 * 2**20,
}


def find_missing_tool() -> str | None:
    """Return the name of a required program that is not installed, or None."""
    if not shutil.which("java"):
        return "Java 25"
    return None if _get_jar_directory(KAFKA_VERSION).exists() or shutil.which("mvn") else "Maven"


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Broker:
    """A broker whose data lasts until the `with` block ends, through any restarts.

    `protocols` adds listeners, such as SASL_SSL. `properties` override the broker's.
    """

    def __init__(
        self,
        port: int | None = None,
        protocols: tuple[str, ...] = (),
        properties: Mapping[str, object] | None = None,
        version: str = KAFKA_VERSION,
    ) -> None:
        self.ports = {name: find_free_port() for name in ("CONTROLLER", *protocols)}
        self.ports["PLAINTEXT"] = port or find_free_port()
        self._properties = properties or {}
        self._version = version
        self._processes: list[subprocess.Popen[bytes]] = []

    def get_address(self, protocol: str = "PLAINTEXT") -> str:
        return f"127.0.0.1:{self.ports[protocol]}"

    def __enter__(self) -> Broker:
        if tool := find_missing_tool():
            raise SystemExit(f"a local Kafka broker needs {tool}, which is not installed")
        self._java_command = ["java", *JVM_OPTIONS, "-cp", str(_fetch_jars(self._version) / "*")]
        self._directory = Path(tempfile.mkdtemp(prefix="streamiforest-broker-"))
        self._config = self._directory / "server.properties"
        try:
            self._format_storage()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._directory)

    def start(self) -> None:
        log = self._directory / "broker.log"
        with log.open("wb") as output:
            # In its own session, so that Ctrl-C lets clients finish before the broker exits.
            java = subprocess.Popen(
                [*self._java_command, "kafka.Kafka", self._config],
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        # If this process is killed, the watchdog's stdin closes and it kills the broker.
        watchdog_command = ["sh", "-c", f"read _; kill -9 {java.pid}"]
        watchdog = subprocess.Popen(watchdog_command, stdin=subprocess.PIPE, start_new_session=True)
        self._processes = [java, watchdog]
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in log.read_bytes():
            if java.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the broker did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)

    def kill(self) -> None:
        while self._processes:
            with self._processes.pop() as process:
                process.kill()

    def _format_storage(self) -> None:
        listeners = {name: f"{name}://{self.get_address(name)}" for name in self.ports}
        protocols = {name: name for name in self.ports} | {"CONTROLLER": "PLAINTEXT"}
        properties = {
            **SINGLE_NODE_PROPERTIES,
            "listeners": ",".join(listeners.values()),
            "advertised.listeners": ",".join(listeners.values()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.quorum.bootstrap.servers": self.get_address("CONTROLLER"),
            "log.dirs": (self._directory / "data").as_posix(),
            **self._properties,
        }
        self._config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        tool = ["kafka.tools.StorageTool", "format", "--standalone", "-c", self._config]
        _run_command([*self._java_command, *tool, "-t", uuid.uuid4().hex[:21] + "A"])


def _get_jar_directory(version: str) -> Path:
    return CACHE_DIRECTORY / f"{version}-{hashlib.sha256(POM_PATH.read_bytes()).hexdigest()[:12]}"


def _fetch_jars(version: str) -> Path:
    jars = _get_jar_directory(version)
    if not jars.exists():
        print("Fetching Apache Kafka from Maven Central...", file=sys.stderr)
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
            download_path = Path(temporary_directory, "jars")
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime"]
            goal.append(f"-Dkafka.version={version}")
            _run_command(
                ["mvn", "-q", "-B", "-f", POM_PATH, *goal, f"-DoutputDirectory={download_path}"]
            )
            with contextlib.suppress(OSError):  # Another process finished the download first.
                download_path.rename(jars)
    return jars


def _run_command(command: list[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a temporary Kafka broker on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Broker(port) as broker:
        print(f"Kafka is listening on {broker.get_address()}. Ctrl-C stops it.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
