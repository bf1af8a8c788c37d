"""Memory and disk of `serve` over a long stream, and the dashboard's speed on the stored alerts.

python -m benchmarks.service_soak [--events 10000000] [--max-alerts 200000] [--alert-rate 0.01]

Disk use is bounded once the store holds `--max-alerts` alerts. Ten million events at the default
alert rate store about 100,000.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from itertools import batched
from pathlib import Path

import msgspec
from playwright.sync_api import sync_playwright

from benchmarks.events import generate_payments
from benchmarks.service_load import (
    CLIENT_CORE,
    SERVE_COMMAND,
    SERVER_CORE,
    create_client,
    get_resident_megabytes,
    post_bodies,
    start_service,
)
from benchmarks.timing import print_header, print_row
from tests.browser import OFFLINE_ARGUMENTS

CHUNK_EVENT_COUNT = 20_000
QUERIES = (
    "/v1/status",
    "/v1/alerts?limit=50&label=none",
    "/v1/alerts?limit=50&before=100",
    "/v1/alerts?limit=50&search=no-such-text",
    "/v1/alerts?limit=50&field=no-such-field",
    "/v1/alerts/{last_id}",
    "/v1/incidents?state=open&limit=200",
)


def generate_bodies(start_index):
    events = generate_payments(CHUNK_EVENT_COUNT, seed=start_index)
    for index, event in enumerate(events, start_index):
        event["id"], event["ts"] = f"pay-{index}", 1_700_000_000 + index
    return list(map(msgspec.json.encode, batched(events, 100, strict=True)))


def measure_milliseconds(action, *arguments, repeat_count=5):
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        action(*arguments)
        durations.append(1e3 * (time.perf_counter() - start_time))
    return f"{statistics.median(durations):,.0f}"


def measure_page(url):
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        return
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_ARGUMENTS)
        page = browser.new_page()

        def open_view(name, selector):
            page.goto("about:blank")
            page.goto(f"{url}/#{name}")
            page.wait_for_selector(selector)

        def select_next_alert():
            page.keyboard.press("j")
            page.wait_for_function("() => !document.getElementById('detail').ariaBusy")

        print_row(
            (
                "Load the live view",
                measure_milliseconds(open_view, "live", "#throughput-chart .plot-container"),
            )
        )
        print_row(("Load the review view", measure_milliseconds(open_view, "review", "#detail dl")))
        print_row(("Show the next alert", measure_milliseconds(select_next_alert)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--max-alerts", default="200000")
    parser.add_argument("--alert-rate", default="0.01")
    args = parser.parse_args()
    chunk_count = max(args.events // CHUNK_EVENT_COUNT, 1)
    with tempfile.TemporaryDirectory() as directory:
        command = [*SERVE_COMMAND, "--state-directory", directory, "--max-alerts", args.max_alerts]
        command += ["--time", "ts", "--entity", "card", "--event-id", "id"]
        command += ["--alert-rate", args.alert_rate]
        with start_service(command, SERVER_CORE) as (process, url), create_client(url) as client:
            os.sched_setaffinity(0, {CLIENT_CORE})
            print_header(
                "Events",
                "Stored alerts",
                "Memory, MB",
                "Database, MB",
                "Peak of log and checkpoint, MB",
            )
            peak_bytes = 0
            for chunk in range(1, chunk_count + 1):
                post_bodies(url, generate_bodies((chunk - 1) * CHUNK_EVENT_COUNT), 2)
                sizes = get_file_sizes(Path(directory))
                database_bytes = sum(size for name, size in sizes.items() if "sqlite" in name)
                peak_bytes = max(peak_bytes, sum(sizes.values()) - database_bytes)
                if chunk % max(chunk_count // 10, 1) == 0 or chunk == chunk_count:
                    status = client.get("/v1/status").json()
                    megabytes = (
                        get_resident_megabytes(process),
                        database_bytes / 1e6,
                        peak_bytes / 1e6,
                    )
                    print_row(
                        f"{n:,.0f}"
                        for n in (status["event_count"], status["stored"]["alerts"], *megabytes)
                    )
                    peak_bytes = 0
            print_header(f"With {status['stored']['alerts']:,} stored alerts", "ms")
            for query in QUERIES:
                path = query.format(last_id=status["alert_count"])
                duration = measure_milliseconds(
                    lambda path=path: client.get(path).raise_for_status()
                )
                print_row((f"`GET {path}`", duration))
            measure_page(url)


def get_file_sizes(directory):
    try:
        return {path.name: path.stat().st_size for path in directory.iterdir()}
    except FileNotFoundError:  # A checkpoint deleted a file during the listing.
        return get_file_sizes(directory)


if __name__ == "__main__":
    main()
