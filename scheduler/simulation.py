"""Times the engine's action order with predicted costs."""

from collections import Counter, deque
from typing import TYPE_CHECKING, NamedTuple

from mhc_compile.scheduler.costs import Cost

if TYPE_CHECKING:
    from mhc_compile.scheduler.private_pipelining import Action


class Event(NamedTuple):
    rank: int
    stage: int
    kind: str
    microbatch: int
    start: float
    end: float


def stage_ranks(order: "list[list[Action]]") -> list[int]:
    ranks = {action.stage: rank for rank, actions in enumerate(order) for action in actions}
    return [ranks[stage] for stage in sorted(ranks)]


def in_flight(order: "list[list[Action]]") -> Counter[int]:
    """The most microbatches whose activations each stage holds at once."""
    now, most = Counter[int](), Counter[int]()
    for action in (action for actions in order for action in actions):
        now[action.stage] += {"F": 1, "I": 0}.get(action.kind, -1)
        most |= now
    return most


def simulate(order: "list[list[Action]]", costs: list[Cost], send_seconds: list[float]) -> list[Event]:
    """`send_seconds[s]` is the time from stage s to stage s + 1, or back. Sends overlap with compute."""
    queues, clocks, events = [deque(actions) for actions in order], [0.0] * len(order), list[Event]()
    arrives: dict[tuple[int, bool, int], float] = {}
    while any(queues):
        done = len(events)
        for rank, queue in enumerate(queues):
            while queue:
                stage, kind, microbatch = queue[0]
                is_forward, cost = kind == "F", costs[stage]
                waits = kind != "W" and stage != (0 if is_forward else len(costs) - 1)
                if waits and (stage, is_forward, microbatch) not in arrives:
                    break
                start = max(clocks[rank], arrives[stage, is_forward, microbatch] if waits else 0.0)
                parts = {"F": cost[:1], "I": cost[1:2], "W": cost[2:], "B": cost[1:]}[kind]
                clocks[rank] = start + sum(parts)
                if kind != "W":
                    neighbour = stage + (1 if is_forward else -1)
                    arrives[neighbour, is_forward, microbatch] = clocks[rank] + send_seconds[min(stage, neighbour)]
                events.append(Event(rank, *queue.popleft(), start, clocks[rank]))
        if len(events) == done:
            raise RuntimeError("The schedule's action order deadlocks.")
    return events
