"""Times functions beside each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_SECONDS = 3
_LEAST_ROUNDS = 7


def median_seconds(prepare: Mapping[str, Callable[[], Callable[[], Any]]]) -> dict[str, float]:
    """Each entry prepares one run, which is then timed. They take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in prepare}
    for prepared in prepare.values():
        jax.block_until_ready(prepared()())
    end, rounds = time.perf_counter() + _SECONDS, 0
    while rounds < _LEAST_ROUNDS or time.perf_counter() < end:
        rounds += 1
        for name, prepared in prepare.items():
            run, start = prepared(), time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(row) for name, row in times.items()}
