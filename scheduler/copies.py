"""Weights that several ranks hold, tied across stages or replicated: they start equal, and share one gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc_compile.runtime.sharded import is_dtensor
from mhc_compile.scheduler.meshes import Ranks
from mhc_compile.scheduler.sharding import local


class Copies:
    def __init__(self, model: nn.Module, holders: dict[str, list[int]], ranks: Ranks, device: torch.device) -> None:
        """`holders` has the pipeline ranks of each parameter."""
        self.model, self.holders, self.ranks, self.device = model, holders, ranks, device

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, p) for name, p in self.model.named_parameters() if not p.is_meta)

    def agreed(self, number: int) -> int:
        """The first rank's."""
        value = torch.tensor(number, device=self.device)
        for name in self.ranks.all:
            dist.broadcast(value, group=self.ranks.group(name), group_src=0)
        return int(value)

    def _gathered(self, tensor: Tensor, name: str) -> list[Tensor]:
        """The tensor as each holder of that parameter has it."""
        me, group = self.ranks.place("pp"), self.ranks.group("pp")
        copies = {rank: tensor if rank == me else torch.empty_like(tensor) for rank in self.holders[name]}
        ops = [
            dist.P2POp(op, value, group=group, group_peer=rank)
            for rank, copy in copies.items()
            for op, value in ((dist.isend, tensor), (dist.irecv, copy))
            if rank != me
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return list(copies.values())

    @torch.no_grad()
    def equalise(self) -> None:
        for name, parameter in self.named_parameters():
            if len(self.holders[name]) > 1:
                parameter.copy_(self._gathered(parameter.detach(), name)[0])
            for dimension in (each for each in self.ranks.all if each != "pp"):
                dist.broadcast(parameter.detach(), group=self.ranks.group(dimension), group_src=0)

    @contextmanager
    def summing(self, microbatches: int) -> Iterator[None]:
        """Adds to the gradients the mean over `microbatches`, counted over all replicas, of what is found inside.

        The losses are not scaled beforehand, because a backward pass may add a gradient of its own, as DeepSeek's
        auxiliary loss does.
        """
        ranks, trained = self.ranks, {name: p for name, p in self.named_parameters() if p.requires_grad}
        replicas = [] if ranks.sharded else ranks.replicated  # FSDP2 takes its own mean
        scale = microbatches // ranks.size(*ranks.data) if ranks.sharded else microbatches
        shared = {
            n: p for n, p in trained.items() if ranks.data or ranks.tensor_mesh is not None or len(self.holders[n]) > 1
        }
        earlier: dict[str, Any] = {name: parameter.grad for name, parameter in shared.items()}
        for name, parameter in trained.items():
            parameter.grad = None if name in shared or parameter.grad is None else parameter.grad.mul_(scale)
        try:
            yield
            self._sum(shared, replicas)
        finally:
            for name, parameter in trained.items():
                new, old = parameter.grad if parameter.grad is None else parameter.grad.div_(scale), earlier.get(name)
                parameter.grad = new if old is None else old if new is None else old.add_(new)

    @torch.no_grad()
    def _sum(self, parameters: dict[str, nn.Parameter], replicas: list[str]) -> None:
        pending, has_gradient = [], [name in parameters and parameters[name].grad is not None for name in self.holders]
        counts = torch.tensor(has_gradient, dtype=torch.int32, device=self.device)
        for dimension in self.ranks.all:
            dist.all_reduce(counts, group=self.ranks.group(dimension))
        used = {name for name, count in zip(self.holders, counts.tolist(), strict=True) if count}
        for name, parameter in (pair for pair in parameters.items() if pair[0] in used):
            grad: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
            if is_dtensor(grad):
                grad = grad.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
            parameter.grad, values = grad, local(grad)
            if len(self.holders[name]) > 1:
                first, *others = self._gathered(values, name)  # in one order, so that the sums are equal bit for bit
                for other in others:
                    first += other
                values.copy_(first)
            pending += [dist.all_reduce(values, group=self.ranks.group(each), async_op=True) for each in replicas]
        for work in pending:
            work.wait()

    def gradient_norm(self) -> Tensor:
        ranks, squares = self.ranks, torch.zeros((), dtype=torch.float64, device=self.device)
        for name, parameter in self.named_parameters():
            grad: Any = parameter.grad
            if grad is not None and self.holders[name][0] == ranks.place("pp"):
                copies = ranks.size(*ranks.all) // ranks.size("pp")
                for dimension, place in enumerate(grad.placements if is_dtensor(grad) else ()):
                    copies //= 1 if place.is_replicate() else grad.device_mesh.size(dimension)
                dtype = torch.promote_types(grad.dtype, torch.float32)
                squares += torch.linalg.vector_norm(local(grad), dtype=dtype) ** 2 / copies
        for name in ranks.all:
            dist.all_reduce(squares, group=ranks.group(name))
        return squares.sqrt()
