"""Splits a chain of layers into stages so that the slowest stage is as fast as possible."""

from collections.abc import Callable, Sequence
from itertools import accumulate


def partition(costs: Sequence[float], stages: int, allowed: Callable[[int, int, int], bool]) -> list[int] | None:
    """The first layer of each stage, or None. `allowed(stage, start, stop)` may rule out a stage's range.

    Among the fastest partitions it prefers even ones.
    """
    total, count = [0.0, *accumulate(costs)], len(costs)
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}  # by layers placed: slowest, squares, starts
    for stage in range(stages):
        left = stages - 1 - stage
        following = {}
        for stop in range(stage + 1 if left else count, count - left + 1):
            options = [
                (max(slowest, total[stop] - total[start]), squares + (total[stop] - total[start]) ** 2, start)
                for start, (slowest, squares, _) in best.items()
                if start < stop
            ]
            if choice := next((option for option in sorted(options) if allowed(stage, option[2], stop)), None):
                following[stop] = (*choice[:2], [*best[choice[2]][2], choice[2]])
        best = following
    return best[count][2] if count in best else None
