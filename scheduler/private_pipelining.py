"""The seam to `torch.distributed.pipelining`. Every private name of it that we use is in this file."""

import copy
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
        "PipelineStage._prepare_backward_infra",
        "PipelineStage._prepare_forward_infra",
        "PipelineStage.backward_maybe_with_nosync",
        "schedules._Action",
        "schedules._add_send_recv",
        "schedules._batch_p2p",
        "schedules._PipelineScheduleRuntime._prepare_schedule_with_comms",
    )
]
"""Those that importing this file does not try. A test names any that a new torch has dropped."""


class Action(NamedTuple):
    stage: int
    kind: str
    """F forward; B backward; I and W its input and weight halves; SF, RF, SB and RB the sends and receives."""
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
    schedules.SEND_F: "SF",
    schedules.RECV_F: "RF",
    schedules.SEND_B: "SB",
    schedules.RECV_B: "RB",
}
ONE_STREAM = torch.__version__ < "2.13"
"""Whether NCCL runs all of a rank's sends and receives one after the other."""


def action_order(schedule: str, ranks: int, microbatches: int) -> list[list[Action]]:
    """What each rank does, in the engine's order. Needs no process group."""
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
    computed = order_only(stages, microbatches).pipeline_order
    computed = {rank: [step for step in computed[rank] if step] for rank in range(ranks)}
    owners = {
        a.stage_index: rank for rank, steps in computed.items() for step in steps for a in step.sub_actions or [step]
    }
    order: Any = schedules._add_send_recv(computed, owners.__getitem__, len(owners))
    return [
        [
            Action(a.stage_index, _KINDS[a.computation_type], a.microbatch_index)
            for step in order[rank]
            for a in step.sub_actions or [step]
            if a.computation_type in _KINDS
        ]
        for rank in range(ranks)
    ]


def _with_buffers(infos: Any) -> list[Any]:
    return [info for info in infos if getattr(info, "buffer", None) is not None]


class _Stage(pipelining.PipelineStage):
    """The engine keeps a buffer for each microbatch, and each send until the step ends. Here both go once used."""

    submod: Any
    group: Any

    def _unallocated(self, table: dict[int, Any], count: int, direction: str) -> None:
        self.forms = getattr(self, "forms", {})
        self.forms[direction] = [(info.buffer.shape, info.buffer.dtype) for info in _with_buffers(table[0])]
        self._release(table[0])
        table.update({i: tuple(map(copy.copy, table[0])) for i in range(1, count)})
        self.sending: dict[Any, Any] = {}

    def _release(self, infos: Any) -> None:
        for info in _with_buffers(infos):
            info.buffer = torch.empty(0)

    def _allocate(self, infos: Any, direction: str) -> None:
        for info, (shape, dtype) in zip(_with_buffers(infos), self.forms[direction], strict=True):
            info.buffer = torch.empty(shape, dtype=dtype, device=self.device)

    def _prepare_forward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        result = super()._prepare_forward_infra(1, *args, **kwargs)
        self._unallocated(self.args_recv_info, num_microbatches, "forward")
        return result

    def _prepare_backward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        result = super()._prepare_backward_infra(1, *args, **kwargs)
        self._unallocated(self.grad_recv_info, num_microbatches, "backward")
        self.chunks = num_microbatches
        return result

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[Any]:
        self._allocate(self.args_recv_info[fwd_chunk_id], "forward")
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[Any]:
        self._allocate(self.grad_recv_info[bwd_chunk_id], "backward")
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        for info in _with_buffers(self.args_recv_info[fwd_chunk_id]):
            info.buffer.requires_grad_(self.has_backward)
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        self._release(self.args_recv_info[fwd_chunk_id])
        if not self.has_backward and not self.submod.sends_away:
            del self.fwd_cache[fwd_chunk_id]
        return output

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self.finish_send(("forward", bwd_chunk_id))
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        self._release(self.grad_recv_info[bwd_chunk_id])

    def finish_send(self, key: Any) -> None:
        """This cannot deadlock: the peer's receive follows only actions that came before the send."""
        for work in self.sending.pop(key, ()):
            work.wait()

    def _send(self, key: Any, ops: list[Any]) -> list[Any]:
        self.finish_send(key)
        self.sending[key] = schedules._batch_p2p(ops)
        return []

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[Any]:
        ops = super().get_fwd_send_ops(fwd_chunk_id)
        if not self.has_backward:
            del self.fwd_cache[fwd_chunk_id]
        return self._send(("forward", fwd_chunk_id) if self.has_backward else "forward", ops)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[Any]:
        return self._send("backward", super().get_bwd_send_ops(bwd_chunk_id))

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """In a V, torch 2.11 warms up by sending to its own rank, which gloo refuses."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def backward_maybe_with_nosync(self, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False) -> Any:
        """The fused backward gives the routing's gradients along with the streams'.

        So they are taken in the input half, and the weight half does not run it a second time. A compiled backward
        pass cannot be split at all, so the input half does all of it.
        """
        if self.submod.is_compiled and backward_type == "weight":
            return (), None
        if self.submod.is_compiled and backward_type == "input":
            backward_type, bwd_kwargs = "full", bwd_kwargs | ({"output_grads": (None,)} if self.is_last else {})
        if backward_type != "input":
            return super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        payload, routing = bwd_kwargs["input_values"][:-1], self.submod.routing()
        before = [parameter.grad for parameter in routing]
        for parameter in routing:
            parameter.grad = None
        grads, groups = super().backward_maybe_with_nosync(
            "input", bwd_kwargs | {"input_values": [*payload, *routing]}, last_backward
        )
        for parameter, old in zip(routing, before, strict=True):
            if old is not None:
                parameter.grad = old if parameter.grad is None else old + parameter.grad
        return grads[: len(payload)], groups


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
        payloads: list[tuple[Tensor, ...]],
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
        self._hold(None)
        if not backward:  # the engine's own eval trips over the backward actions of a V
            order = self.schedule.pipeline_order_with_comms
            for rank, steps in order.items():
                order[rank] = [
                    a for step in steps for a in step.sub_actions or [step] if a.computation_type in _FORWARD
                ]
        self.numbers, self.is_first = torch.arange(microbatches, device="cpu"), 0 in modules
        self.start = torch.zeros(microbatches, device=device, dtype=payloads[0][0].dtype)

    def _hold(self, group: Any) -> None:
        """While anything holds a process group, its threads outlive `destroy_process_group` and may abort the exit."""
        for stage in self.schedule._stages:
            stage.group = group

    def run(self, group: Any) -> list[Tensor]:
        """The microbatches' losses, on the rank that has the last stage."""
        losses: list[Tensor] = []
        step = self.schedule.step if self.backward else self.schedule.eval
        self._hold(group)
        try:
            start = [self.start] * self.is_first
            step(*start, target=self.numbers, losses=losses, return_outputs=False, number=self.numbers)
        finally:
            self._hold(None)
        for stage in self.schedule._stages:
            for key in list(stage.sending):
                stage.finish_send(key)
            stage.clear_runtime_states()
        return losses
