"""Cuts a line of ops into balanced parts, where few bytes cross."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence


def choose_cuts(
    work: Sequence[int], traffic: Sequence[int], heavy: Sequence[int], parts: int, imbalance: float
) -> list[int]:
    """The positions at which the parts after the first begin. Each part gets one of the `heavy` positions or more.

    Of the ways in which no part has over `1 + imbalance` times the least possible work, this has the least traffic.
    """
    gaps = [min(range(after, before, -1), key=traffic.__getitem__) for before, after in itertools.pairwise(heavy)]
    points = [0, *gaps, len(work)]
    sums = [0, *itertools.accumulate(work)]
    done = [sums[point] for point in points]
    limit = _least_largest_part(done, parts) * (1 + imbalance)
    # For a number of parts that end at each point: their traffic, their unevenness, and where the last one begins.
    best: list[list[tuple[float, int, int]]] = [[(0, 0, 0)] + [(math.inf, 0, 0)] * (len(points) - 1)]
    for _ in range(parts):
        row = [(math.inf, 0, 0)]
        for end in range(1, len(points)):
            sent, unevenness, begin = min(
                (best[-1][begin][0], best[-1][begin][1] + (done[end] - done[begin]) ** 2, begin)
                for begin in range(min(bisect.bisect_left(done, done[end] - limit), end - 1), end)
            )
            row.append((sent + traffic[points[end]], unevenness, begin))
        best.append(row)
    ends = [len(points) - 1]
    for row in reversed(best[2:]):
        ends.append(row[ends[-1]][2])
    return [points[end] for end in reversed(ends[1:])]


def _least_largest_part(done: Sequence[int], parts: int) -> int:
    def fits(limit: int) -> bool:
        reached = 0
        for _ in range(parts):
            reached = done[bisect.bisect_right(done, reached + limit) - 1]
        return reached == done[-1]

    low, high = 0, done[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    return low
