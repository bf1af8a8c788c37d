"""Time and memory of the command on each input format, against JSON Lines with the same events.

python -m benchmarks.reader_speed [--events N]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

from streamiforest.sources import ReadOptions, open_source

USER_AGENTS = [f"Mozilla/5.0 (X11; Linux x86_64; rv:{n}.0) Gecko Firefox/{n}.0" for n in range(20)]
MESSAGES = [
    "Received block blk_{} of size {} from /10.0.0.7",
    "request {} finished in {} ms",
    "user {} opened the session {}",
]


def generate_log_lines(style: str, line_count: int):
    """Yield seeded lines of an access log, a text log, syslog or logfmt."""
    generator = random.Random(0)
    for index in range(line_count):
        moment = datetime(2024, 3, 5, tzinfo=UTC) + timedelta(seconds=index / 20)
        size = int(generator.lognormvariate(8, 1))
        message = generator.choice(MESSAGES).format(generator.getrandbits(40), size)
        path = f"/products/{generator.randrange(50)}"
        status = generator.choices((200, 304, 404), (90, 8, 2))[0]
        if style == "access":
            yield (
                f"10.0.{generator.randrange(9)}.{generator.randrange(250)} - - "
                f'[{moment:%d/%b/%Y:%H:%M:%S %z}] "GET {path} HTTP/1.1" {status} {size} '
                f'"https://example.org/" "{generator.choice(USER_AGENTS)}"\n'
            )
        elif style == "text":
            yield f"{moment:%Y-%m-%d %H:%M:%S},{index % 1000:03} [main] INFO Cart - {message}\n"
        elif style == "syslog":
            yield f"{moment:%b %d %H:%M:%S} alpha cart[{size}]: {message}\n"
        else:
            yield f'time={moment.isoformat()} path={path} status={status} msg="{message}"\n'


def read_events(path: Path):
    with open_source(str(path), ReadOptions()) as source:
        for batch in source.batches:
            yield from batch.events


def write_inputs(directory: Path, style: str, event_count: int) -> list[Path]:
    """Write a log, and its events as JSON Lines. An access log is written as tables too."""
    log_path, json_path = directory / f"{style}.log", directory / f"{style}.jsonl"
    with log_path.open("w") as file:
        file.writelines(generate_log_lines(style, event_count))
    with json_path.open("w") as file:
        file.writelines(json.dumps(event) + "\n" for event in read_events(log_path))
    if style != "access":
        return [json_path, log_path]
    csv_path, parquet_path = directory / "access.csv", directory / "access.parquet"
    with csv_path.open("w") as file:
        writer = csv.DictWriter(file, next(read_events(log_path)), lineterminator="\n")
        writer.writeheader()
        writer.writerows(read_events(log_path))
    pq.write_table(pyarrow.csv.read_csv(csv_path), parquet_path)
    return [json_path, log_path, csv_path, parquet_path]


def measure_reader(path: Path) -> float:
    """Return the CPU seconds to read `path` into batches."""
    start = time.process_time()
    with open_source(str(path), ReadOptions()) as source:
        for _ in source.batches:
            pass
    return time.process_time() - start


def measure_command(path: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of `score` on `path`. Linux only."""
    # The process reports its own peak, since `ru_maxrss` includes its parent's.
    program = (
        "import atexit, pathlib, runpy\n"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text()))\n"
        "runpy.run_module('streamiforest', run_name='__main__')"
    )
    arguments = ["score", str(path), "--time", "time", "--quiet", "-o", os.devnull]
    start = os.times()
    status = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--styles", nargs="+", default=["access", "text", "syslog", "logfmt"])
    arguments = parser.parse_args()
    print("| Input | Reader, µs an event | Command, CPU s | Against JSON Lines | Peak MB |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        measure_command(write_inputs(Path(directory), "text", 2000)[0])  # Compiles the kernels.
        for style in arguments.styles:
            json_seconds = None
            for path in write_inputs(Path(directory), style, arguments.events):
                microseconds = 1e6 * measure_reader(path) / arguments.events
                seconds, megabytes = measure_command(path)
                json_seconds = json_seconds or seconds
                print(
                    f"| {path.name} | {microseconds:.2f} | {seconds:.2f} "
                    f"| {seconds / json_seconds:.2f}x | {megabytes:.0f} |"
                )


if __name__ == "__main__":
    main()
