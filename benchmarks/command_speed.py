"""The command as a whole process, against a script with `json` and River on the same events."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.events import generate_flat_events, generate_payments
from benchmarks.timing import print_header, print_row

COMMAND = [sys.executable, "-m", "streamiforest"]
# River's model takes numbers only, so the script passes it the event's numbers alone.
PEER_SCRIPT = """
import json, sys
from river import anomaly, preprocessing

model = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=0)
for line in open(sys.argv[1]):
    event = json.loads(line)
    x = {features}
    score = model.score_one(x)
    model.learn_one(x)
    sys.stdout.write(json.dumps(dict(score=score, event=event)) + "\\n")
"""
PAYMENT_FEATURES = (
    'dict(amount=event["amount"], quantity=event["quantity"], lat=event["geo"]["lat"], '
    'lon=event["geo"]["lon"], age=event["device"]["age"])'
)
WORKLOADS = {
    "JSON Lines": "score events.jsonl",
    "CSV": "score events.csv",
    "Parquet": "score events.parquet",
    "CSV in and out": "score events.csv --format csv",
    "JSON Lines, `--only-anomalies`": "score events.jsonl --only-anomalies",
}
PAYMENT_WORKLOADS = {
    "JSON Lines, `--interval 5m`": "score events.jsonl --time ts --interval 5m",
    "`evaluate`, JSON Lines": "evaluate events.jsonl --label online",
}


def write_events(directory: Path, event_count: int, field_count: int | None) -> None:
    """Write the same events as JSON Lines, CSV (with dotted names) and Parquet."""
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    if field_count is None:
        events = generate_payments(event_count)
    else:
        events = generate_flat_events(event_count, field_count)
    with open(directory / "events.jsonl", "w") as file:
        file.writelines(json.dumps(event) + "\n" for event in events)
    table = pyarrow.json.read_json(directory / "events.jsonl")
    pyarrow.parquet.write_table(table, directory / "events.parquet")
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(table.flatten(), directory / "events.csv", options)


def prepare_input(directory: Path, event_count: int, field_count: int | None = None) -> None:
    # In another process, because child processes would inherit this one's peak memory.
    writer = multiprocessing.Process(
        target=write_events, args=(directory, event_count, field_count)
    )
    writer.start()
    writer.join()


def measure_process(command: list[str], directory: Path) -> tuple[float, float]:
    """Return a process's seconds and its peak memory in MB, with its output going to a file."""
    command = [str(directory / part) if part.startswith("events.") else part for part in command]
    with open(directory / "output", "wb") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        raise SystemExit(f"failed: {command}")
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure_first_verdict(path: Path, line_count: int) -> float:
    """Return the seconds from start to the first verdict after warm-up, on an open pipe."""
    with open(path, "rb") as file:
        head = b"".join(file.readline() for _ in range(line_count))
    start_time = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "score", "--quiet"], **pipes) as process:
        process.stdin.write(head)
        process.stdin.flush()
        next(line for line in process.stdout if b'"warming_up":false' in line)
        seconds = time.perf_counter() - start_time
        process.communicate()
    return seconds


def print_startup_times(directory: Path) -> None:
    prepare_input(directory, 40_000)
    for arguments in (WORKLOADS | PAYMENT_WORKLOADS).values():  # Fills the kernel cache.
        measure_process([*COMMAND, *arguments.split(), "--quiet"], directory)
    print_header("Start-up, best of 3", "Seconds")
    seconds = min(measure_process([*COMMAND, "--help"], directory)[0] for _ in range(3))
    print_row(["`--help`", f"{seconds:.2f}"])
    for title, name in (("JSON Lines", "events.jsonl"), ("CSV", "events.csv")):
        seconds = min(measure_first_verdict(directory / name, 200) for _ in range(3))
        print_row([f"First verdict, {title} on a pipe", f"{seconds:.2f}"])


def print_throughput(directory: Path, event_count: int, field_count: int | None) -> None:
    prepare_input(directory, event_count, field_count)
    kind = "nested payments" if field_count is None else f"events of {field_count:,} numbers"
    print_header(f"{event_count:,} {kind}", "Seconds", "Peak MB", "Times the script's speed")
    script = PEER_SCRIPT.format(features=PAYMENT_FEATURES if field_count is None else "event")
    workloads = WORKLOADS | PAYMENT_WORKLOADS if field_count is None else WORKLOADS
    commands = {"`json` and River script": [sys.executable, "-c", script, "events.jsonl"]}
    commands |= {title: [*COMMAND, *text.split(), "--quiet"] for title, text in workloads.items()}
    peer_seconds = None
    for title, command in commands.items():
        seconds, peak_megabytes = measure_process(command, directory)
        peer_seconds = peer_seconds or seconds
        print_row(
            [title, f"{seconds:.2f}", f"{peak_megabytes:.0f}", f"{peer_seconds / seconds:.1f}"]
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300_000, help="payments to score")
    parser.add_argument(
        "--fields",
        type=int,
        nargs="+",
        default=[],
        help="also measure events of this many numbers, with a similar total of values",
    )
    args = parser.parse_args(argv)
    if hasattr(os, "sched_setaffinity"):  # Child processes inherit the single core.
        original_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(original_cores)})
    with tempfile.TemporaryDirectory() as name:
        print_startup_times(Path(name))
        print_throughput(Path(name), args.events, None)
        for field_count in args.fields:
            print_throughput(Path(name), args.events * 5 // max(field_count, 5), field_count)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, original_cores)


if __name__ == "__main__":
    main()
