"""Timing and Markdown tables, shared by the benchmarks."""

import time
from collections.abc import Callable, Iterable


def measure_min_seconds(*functions: Callable[[], object], rounds: int = 5) -> list[float]:
    """Return each function's shortest duration. Rounds interleave, so noise affects all alike."""
    durations = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start_time = time.perf_counter()
            function()
            durations[index] = min(durations[index], time.perf_counter() - start_time)
    return durations


def print_header(*titles: str) -> None:
    """Begin a Markdown table."""
    print()
    print_row(titles)
    print("|---" * len(titles) + "|")


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
