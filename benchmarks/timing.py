"""Timing and summary functions that the benchmarks share."""

import math
import time
from collections.abc import Callable, Iterable


def measure_best_time(function: Callable[[], object], *, repeats: int = 5, time_budget: float = 1.0) -> float:
    """Return the shortest of up to `repeats` calls of `function`, in seconds.

    No call starts once the calls so far total `time_budget` seconds.
    """
    times: list[float] = []
    while len(times) < repeats and sum(times) < time_budget:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def compute_geometric_mean(ratios: Iterable[float]) -> float:
    logarithms = [math.log(ratio) for ratio in ratios]
    return math.exp(sum(logarithms) / len(logarithms))


def format_duration(seconds: float) -> str:
    """Format `seconds` to three significant digits, in s, ms or us."""
    for unit, unit_seconds in ("s", 1), ("ms", 1e-3):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"
