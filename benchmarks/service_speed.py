"""Requests a second and latency of `serve`, against FastAPI around River's HalfSpaceTrees.

python -m benchmarks.service_speed [--requests 10000] [--rounds 3]

Each server runs on one core, and the load generator on another. `serve` has a state directory. The
servers take turns, and each figure is the median over the rounds.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from itertools import batched, islice

import msgspec
import numpy as np

from benchmarks.events import generate_payments
from benchmarks.service_load import (
    CLIENT_CORE,
    SERVE_COMMAND,
    SERVER_CORE,
    get_cpu_seconds,
    post_bodies,
    start_service,
)
from benchmarks.timing import print_header, print_row

PEER_NAME = "FastAPI and River"
SERVE_FLAGS = {
    "serve": [],
    "serve, `--time --entity --event-id`": ["--time", "ts", "--entity", "card", "--event-id", "id"],
}
WARMUP_EVENT_COUNT = 20_000
# Events in a request, connections, requests a second, and requests as a share of --requests.
WORKLOADS = {
    "One event, 16 connections": (1, 16, None, 1),
    "One event, 1 connection": (1, 1, None, 0.3),
    "100 events, 4 connections": (100, 4, None, 0.04),
    "One event, 1,000 requests a second": (1, 64, 1000, 0.2),
}


def encode_bodies(events, request_count, batch_size):
    batches = islice(batched(events, batch_size, strict=False), request_count)
    return [msgspec.json.encode(batch if batch_size > 1 else batch[0]) for batch in batches]


def measure_round(process, url, bodies, connection_count, rate):
    """Return requests a second, CPU µs a request, and the p50 and p99 latency in ms."""
    start_cpu_seconds = get_cpu_seconds(process)
    seconds, latencies = post_bodies(url, bodies, connection_count, rate)
    cpu_microseconds = 1e6 * (get_cpu_seconds(process) - start_cpu_seconds) / len(bodies)
    return len(bodies) / seconds, cpu_microseconds, *(1e3 * np.quantile(latencies, [0.5, 0.99]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000, help="in a round of single events")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--closed-loop-only", action="store_true", help="omit the fixed-rate load")
    args = parser.parse_args()
    events_per_round = args.requests * sum(size * share for size, _, _, share in WORKLOADS.values())
    events = iter(generate_payments(WARMUP_EVENT_COUNT + round(args.rounds * events_per_round)))

    with contextlib.ExitStack() as stack:
        commands = {PEER_NAME: [sys.executable, "-m", "benchmarks.service_peer"]}
        for name, flags in SERVE_FLAGS.items():
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            commands[name] = [*SERVE_COMMAND, "--state-directory", directory, *flags]
        servers = {
            n: stack.enter_context(start_service(c, SERVER_CORE)) for n, c in commands.items()
        }
        os.sched_setaffinity(0, {CLIENT_CORE})
        bodies = encode_bodies(events, WARMUP_EVENT_COUNT // 100, 100)
        for _, url in servers.values():
            post_bodies(url, bodies, 1)

        print_header(
            "Load", "Server", "Requests a second", "Ratio", "CPU µs a request", "p50, ms", "p99, ms"
        )
        for workload, (batch_size, connection_count, rate, share) in WORKLOADS.items():
            if rate and args.closed_loop_only:
                continue
            rounds = []
            for _ in range(args.rounds):
                bodies = encode_bodies(events, int(share * args.requests), batch_size)
                rounds.append(
                    [measure_round(*s, bodies, connection_count, rate) for s in servers.values()]
                )
            medians = np.median(rounds, axis=0)
            for name, (throughput, cpu, p50, p99) in zip(servers, medians, strict=True):
                ratio = "" if rate else f"{throughput / medians[0, 0]:.1f}x"
                print_row(
                    (
                        workload,
                        name,
                        f"{throughput:,.0f}",
                        ratio,
                        f"{cpu:,.0f}",
                        f"{p50:.2f}",
                        f"{p99:.2f}",
                    )
                )


if __name__ == "__main__":
    main()
