import csv
import json
import random
import select
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import streamiforest
from streamiforest.cli import main

SPIKE_INDEX = 450
EPOCH_START = 1_700_000_000
TIMEOUT_SECONDS = 120  # The first run may have to compile.


def generate_payments(count=600):
    """Payments a minute apart, with one huge amount at index SPIKE_INDEX."""
    rng = random.Random(7)
    return [
        {
            "ts": f"2024-01-{20 + n // 1440}T{n // 60 % 24:02}:{n % 60:02}:00",
            "card": f"{rng.randrange(20):03}",
            "amount": 90_000.5 if n == SPIKE_INDEX else round(rng.gauss(50, 5), 2),
            "items": rng.randrange(1, 9),
            "city": rng.choice(["Oslo", "Zürich"]),
        }
        for n in range(count)
    ]


def write_events(name, events):
    with open(name, "w", encoding="utf-8", newline="") as file:
        if name.endswith(".csv"):
            writer = csv.DictWriter(file, events[0])
            writer.writeheader()
            writer.writerows(events)
        else:
            file.writelines(json.dumps(event) + "\n" for event in events)
    return name


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def read_output_line(process):
    """The process must have been started with `bufsize=0`."""
    assert select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0], "timed out"
    return process.stdout.readline()


def encode_json_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def generate_requests(seconds, start=0):
    """About five requests a second from two services, in time order."""
    rng = random.Random(start)
    times = sorted(start + rng.random() * seconds for _ in range(5 * seconds))
    return [
        {
            "ts": round(EPOCH_START + time, 3),
            "service": rng.choice(["cart", "search"]),
            "latency": round(rng.gauss(100, 8), 1),
        }
        for time in times
    ]


def parse_json_lines(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.split("\n") if line]


@pytest.fixture(scope="session", autouse=True)
def compile_kernels():
    """A first run says on stderr that it is compiling, and tests check what else is there."""
    streamiforest.Detector().process_many(generate_payments(2000))


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(streamiforest.__file__).parents[1]))
    monkeypatch.delenv("STREAMIFOREST_NOTIFY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capfd):
    """Runs the command in this process, which is much quicker than starting one."""

    def run_cli(*args):
        status = main(list(map(str, args)))
        out, err = capfd.readouterr()
        return SimpleNamespace(
            status=status, out=out, err=err, parse_rows=lambda: parse_json_lines(out)
        )

    return run_cli


@pytest.fixture
def start_cli():
    """Starts the command as a process of its own, with pipes unless told otherwise."""
    processes = []

    def start_cli(*args, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "streamiforest", *args]
        processes.append(subprocess.Popen(command, **(pipes | options)))
        return processes[-1]

    yield start_cli
    for process in processes:
        with process:
            process.kill()
