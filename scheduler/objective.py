"""The loss that a pipeline computes: the model's own, or the user's function of its output."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from mhc_compile.kernels.private_torch import tree_leaves, tree_map_only, unsafe_view
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.capture.recorder import Capture, capture, main_output, own_loss
from mhc_compile.runtime.sharded import is_dtensor
from mhc_compile.scheduler import batches
from mhc_compile.scheduler.layers import Chain, chain_of
from mhc_compile.scheduler.losses import OpaqueCounts, Reductions, Weighted


def takes_outputs(loss_fn: Callable[..., Any] | None) -> bool:
    try:
        return loss_fn is not None and "outputs" in inspect.signature(loss_fn).parameters
    except ValueError:  # a builtin
        return False


def _scalar(loss: Any) -> Tensor:
    if loss.is_meta:
        raise ValueError("The loss uses a weight that lives on another rank. Use the optimizer's weight decay.")
    return unsafe_view((loss.full_tensor() if is_dtensor(loss) else loss).double(), loss.shape)


def _on_meta(value: Any, batch: int, times: int) -> Any:
    def grown(x: Tensor) -> Tensor:
        shape = (batch * times, *x.shape[1:]) if x.shape[:1] == (batch,) else x.shape
        return torch.empty(shape, dtype=x.dtype, device="meta")

    return tree_map_only(Tensor, grown, value)


class _Call(nn.Module):
    """For recording a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["function"] = function

    def forward(self, *args: Any) -> Any:
        with OpaqueCounts():
            return vars(self)["function"](*args)


def _after_the_layers(chain: Chain) -> list[Node]:
    return [node for node in chain.layers[-1].nodes if facts(node).index >= chain.layers[-1].end]


class Objective:
    def __init__(self, loss_fn: Callable[..., Tensor] | None, weightless: nn.Module) -> None:
        self.loss_fn, self.takes_outputs, self.weightless = loss_fn, takes_outputs(loss_fn), weightless
        self.recorded: tuple[Any, Reductions | str] = None, ""

    def check(self, chain: Chain, target: Any) -> None:
        if self.loss_fn is None and (chain.loss is None or target is not None):
            raise ValueError(
                "Without loss_fn, the model must return its own loss. Pass labels= among its inputs, and no target=."
            )
        if self.loss_fn is not None and chain.side_losses and not self.takes_outputs:
            file, line = facts(chain.side_losses[-1]).where or ("", 0)
            raise ValueError(
                f"The model returns an auxiliary loss, made at {file}:{line}, which loss_fn would drop. Leave loss_fn "
                "out and pass labels=, or write loss_fn(logits, target, outputs) to get all that the model returns."
            )

    def _loss(self, target: Any, output: Any) -> Tensor:
        assert self.loss_fn is not None
        return self.loss_fn(main_output(output), target, **{"outputs": output} if self.takes_outputs else {})

    def _reductions(self, chain: Chain, inputs: Inputs, target: Any, training: bool) -> Reductions | str:
        """Or why `loss_fn` could not be recorded."""
        batch = batches.size(inputs)

        def run(times: int) -> Capture:
            output = chain.run.output if self.takes_outputs else main_output(chain.run.output)
            return capture(_Call(self._loss), Inputs(_on_meta((target, output), batch, times), {}))

        def record(times: int) -> list[Node]:
            if self.loss_fn is None:
                return _after_the_layers(
                    chain_of(self.weightless, _on_meta(inputs, batch, times), training, OpaqueCounts)
                )
            nodes = list(run(times).graph.nodes)
            given = [node for node in nodes if node.meta.get("is_input")]
            for node in given[sum(isinstance(leaf, Tensor) for leaf in tree_leaves(target)) :]:
                node.meta["is_output"] = True
            return [node for node in nodes if node.op == "call_function"]

        if self.loss_fn is None:
            return Reductions.of(_after_the_layers(chain), record)
        try:
            return Reductions.of(record(1), record)
        except Exception as error:
            return f"loss_fn does not run on the meta device ({type(error).__name__}: {error})"

    def for_batch(self, chain: Chain, microbatches: Sequence[Any], training: bool) -> tuple[Any, Callable[..., Tensor]]:
        """The changes for the model's own code, and the loss of an output and a target.

        `microbatches` are those of all replicas.
        """

        @cache
        def changes() -> tuple[list[Any], str]:
            key = batches.signature(microbatches[0]), training
            if self.recorded[0] != key:
                self.recorded = key, self._reductions(chain, microbatches[0][0], microbatches[0][1], training)
            if isinstance(found := self.recorded[1], str):
                return [], found
            return found.over([pair[self.loss_fn is not None] for pair in microbatches]), ""

        def loss(output: Any, target: Any) -> Tensor:
            with Weighted(*changes()):  # only now are the attributes there that loss_fn may read
                result = self._loss(target, output)
            return _scalar(result)

        return (None, loss) if self.loss_fn else (changes()[0], lambda output, _: _scalar(own_loss(output)))
