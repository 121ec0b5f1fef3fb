"""Times the engine's action order with predicted costs."""

from collections import Counter, deque
from typing import TYPE_CHECKING, Any, NamedTuple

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
        now[action.stage] += {"F": 1, "B": -1, "W": -1}.get(action.kind, 0)
        most |= now
    return most


def _message(stage: int, kind: str, microbatch: int) -> tuple[int, bool, int]:
    """The same for a send, its receive, and the action that takes it: that action's stage and direction."""
    is_forward = kind.endswith("F")
    return stage + (0 if kind[0] != "S" else 1 if is_forward else -1), is_forward, microbatch


def simulate(
    order: "list[list[Action]]", costs: list[Cost], send_seconds: list[float], one_stream: bool
) -> list[Event]:
    """`send_seconds[s]` is the time from stage s to stage s + 1, or back. Sends overlap with compute.

    With `one_stream`, a message waits until both its ends have finished the sends and receives that they posted before.
    """
    queues, clocks, events = [deque(actions) for actions in order], [0.0] * len(order), list[Event]()
    owners, links = stage_ranks(order), [0.0] * len(order)
    posted: list[deque[tuple[Any, float]]] = [deque() for _ in order]
    arrives: dict[tuple[int, bool, int], float] = {}

    def deliver(rank: int) -> None:
        while posted[rank]:
            message, start = posted[rank][0]
            ends = owners[message[0]], owners[message[0] + (-1 if message[1] else 1)]
            peer = sum(ends) - rank
            if not posted[peer] or posted[peer][0][0] != message:
                return
            start = max(start, posted[peer].popleft()[1], links[rank], links[peer])
            links[rank] = links[peer] = arrives[message] = start + send_seconds[message[0] - message[1]]
            posted[rank].popleft()

    while any(queues):
        before = len(arrives), sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                stage, kind, microbatch = queue[0]
                message = _message(stage, kind, microbatch)
                if len(kind) == 2:
                    if one_stream:
                        posted[rank].append((message, clocks[rank]))
                    elif kind[0] == "S":
                        arrives[message] = clocks[rank] + send_seconds[message[0] - message[1]]
                    queue.popleft()
                    continue
                source = stage + (-1 if kind == "F" else 1)
                waits = kind != "W" and 0 <= source < len(costs) and owners[source] != rank
                if waits and message not in arrives:
                    break
                start, cost = max(clocks[rank], arrives[message] if waits else 0.0), costs[stage]
                clocks[rank] = start + sum({"F": cost[:1], "I": cost[1:2], "W": cost[2:], "B": cost[1:]}[kind])
                events.append(Event(rank, *queue.popleft(), start, clocks[rank]))
            deliver(rank)
        if before == (len(arrives), sum(map(len, queues))):
            raise RuntimeError("The schedule's action order deadlocks.")
    return events
