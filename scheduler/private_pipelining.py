"""The seam to `torch.distributed.pipelining`. Every private name of it that we use is in this file."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

NAMES = [
    f"torch.distributed.pipelining.{name}"
    for name in (
        "PipelineStage._get_init_p2p_neighbors_ops",
        "PipelineStage.backward_maybe_with_nosync",
        "schedules._Action",
        "schedules._PipelineScheduleRuntime._prepare_schedule_with_comms",
    )
]
"""Those that importing this file does not try. A test names any that a new torch has dropped."""


class Action(NamedTuple):
    stage: int
    kind: str
    """F forward; B backward; I and W its input and weight halves."""
    microbatch: int


class _OneForwardOneBackward(schedules._PipelineScheduleRuntime):
    """1F1B on the engine's action runtime, like the other schedules, where there is a hook before each wait."""

    def __init__(self, stages: list[Any], microbatches: int, **settings: Any) -> None:
        super().__init__(stages, microbatches, **settings)
        for rank in range(self.pp_group_size):
            ahead = self.pp_group_size - 1 - rank
            steps = [(schedules.FORWARD, i) for i in range(ahead)]
            for i in range(microbatches):
                steps += [(schedules.FORWARD, i + ahead)] * (i + ahead < microbatches) + [(schedules.FULL_BACKWARD, i)]
            self.pipeline_order[rank] = [schedules._Action(rank, kind, i) for kind, i in steps]
        self._prepare_schedule_with_comms(self.pipeline_order)


_SCHEDULES: dict[str, Any] = {
    "1f1b": _OneForwardOneBackward,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}
_FORWARD = (schedules.RECV_F, schedules.FORWARD, schedules.SEND_F)
_KINDS = {
    schedules.FORWARD: "F",
    schedules.FULL_BACKWARD: "B",
    schedules.BACKWARD_INPUT: "I",
    schedules.BACKWARD_WEIGHT: "W",
}


def action_order(schedule: str, ranks: int, microbatches: int) -> list[list[Action]]:
    """What each rank computes, in the engine's order. Needs no process group."""
    if schedule not in _SCHEDULES:
        raise ValueError(f"schedule must be one of {', '.join(_SCHEDULES)}, not {schedule!r}.")
    per_rank = 1 if schedule == "1f1b" else 2
    fewest = ranks * (2 if schedule == "dualpipev" else 1)
    if microbatches < fewest:
        raise ValueError(f"{schedule} on {ranks} ranks needs at least {fewest} microbatches, not {microbatches}.")
    stages = [
        SimpleNamespace(stage_index=i, num_stages=ranks * per_rank, group_size=ranks, group_rank=0, submod=nn.Module())
        for i in range(per_rank)
    ]
    order_only = type("OrderOnly", (_SCHEDULES[schedule],), {"_prepare_schedule_with_comms": lambda *_: None})
    order = order_only(stages, microbatches).pipeline_order
    return [
        [
            Action(a.stage_index, _KINDS[a.computation_type], a.microbatch_index)
            for step in order[rank]
            if step
            for a in step.sub_actions or [step]
            if a.computation_type in _KINDS
        ]
        for rank in range(ranks)
    ]


class _Stage(pipelining.PipelineStage):
    submod: Any

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """In a V, torch 2.11 warms up by sending to its own rank, which gloo refuses."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def backward_maybe_with_nosync(self, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False) -> Any:
        """The fused backward gives the routing's gradients along with the streams'.

        So they are taken in the input half, and the weight half does not run it a second time.
        """
        if backward_type != "input":
            return super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        payload, routing = bwd_kwargs["input_values"][:1], self.submod.routing
        before = [parameter.grad for parameter in routing]
        for parameter in routing:
            parameter.grad = None
        grads, groups = super().backward_maybe_with_nosync(
            "input", bwd_kwargs | {"input_values": [*payload, *routing]}, last_backward
        )
        for parameter, old in zip(routing, before, strict=True):
            if old is not None:
                parameter.grad = old if parameter.grad is None else old + parameter.grad
        return grads[:1], groups


class _BeforeWait(dict[tuple[int, int], Any]):
    """The engine takes a gradient's receive out of this table just before it waits for it."""

    def __init__(self, hook: Callable[[int, int], None]) -> None:
        super().__init__()
        self.hook = hook

    def pop(self, key: Any, *default: Any) -> Any:
        self.hook(*key)
        return super().pop(key, *default)


class RankSchedule:
    """One rank's stages under a schedule, for one shape of microbatch.

    A stage module is called with its payload and the microbatch's number. The last one returns the loss.
    """

    def __init__(
        self,
        schedule: str,
        modules: dict[int, Any],
        payloads: list[Tensor],
        microbatches: int,
        device: torch.device,
        group: Any,
        backward: bool,
    ) -> None:
        """`payloads` are meta tensors: what enters each stage, then the loss."""
        count = len(payloads) - 1
        stages = [
            _Stage(module, i, count, device, payloads[i], payloads[i + 1], group=group) for i, module in modules.items()
        ]
        self.schedule = _SCHEDULES[schedule](stages, microbatches, loss_fn=lambda loss, _: loss, scale_grads=False)
        self.schedule.bwd_recv_ops = _BeforeWait(lambda stage, microbatch: modules[stage].replay(microbatch))
        self.backward = backward
        if not backward:  # the engine's own eval trips over the backward actions of a V
            order = self.schedule.pipeline_order_with_comms
            for rank, steps in order.items():
                order[rank] = [
                    a for step in steps for a in step.sub_actions or [step] if a.computation_type in _FORWARD
                ]
        self.numbers, self.is_first = torch.arange(microbatches, device="cpu"), 0 in modules
        self.start = torch.zeros(microbatches, device=device, dtype=payloads[0].dtype)

    def run(self) -> list[Tensor]:
        """The microbatches' losses, on the rank that has the last stage."""
        losses: list[Tensor] = []
        step = self.schedule.step if self.backward else self.schedule.eval
        step(
            *[self.start] * self.is_first, target=self.numbers, losses=losses, return_outputs=False, number=self.numbers
        )
        for stage in self.schedule._stages:
            stage.clear_runtime_states()
        return losses
