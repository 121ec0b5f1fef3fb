"""The loss that a pipeline computes: the model's own, or the user's function of its output."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels.private_torch import tree_map_only
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.recorder import main_output, own_loss
from mhc_compile.runtime.sharded import is_dtensor
from mhc_compile.scheduler import batches
from mhc_compile.scheduler.layers import Chain
from mhc_compile.scheduler.losses import Denominators, Weighted, denominators_of, takes_outputs


def _scalar(loss: Any) -> Tensor:
    return (loss.full_tensor() if is_dtensor(loss) else loss).double()


class Objective:
    def __init__(self, loss_fn: Callable[..., Tensor] | None) -> None:
        self.loss_fn, self.takes_outputs = loss_fn, takes_outputs(loss_fn)
        self.recorded: tuple[Any, Denominators | None] = None, None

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

    def _more(self, output: Any) -> dict[str, Any]:
        return {"outputs": output} if self.takes_outputs else {}

    def for_batch(self, chain: Chain, microbatches: Sequence[Any]) -> tuple[Any, Callable[[Any, Any], Tensor]]:
        """The denominators for the model's own code, and the loss of an output and a target.

        `microbatches` are those of all replicas. A rank without the last stage passes none.
        """
        loss_fn, last = self.loss_fn, chain.layers[-1]
        if not microbatches:
            return None, lambda output, target: output
        if loss_fn is None:
            found = Denominators.among([node for node in last.nodes if facts(node).index >= last.end], chain.run.graph)
            return found.over([inputs for inputs, _ in microbatches]), lambda output, _: _scalar(own_loss(output))

        example = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), microbatches[0][1])
        if self.recorded[0] != (key := (id(chain), batches.signature(example))):
            output = chain.run.output
            self.recorded = key, denominators_of(loss_fn, main_output(output), example, self._more(output))
        denominators = self.recorded[1].over([target for _, target in microbatches]) if self.recorded[1] else []

        def loss(output: Any, target: Any) -> Tensor:
            with Weighted(denominators):
                return _scalar(loss_fn(main_output(output), target, **self._more(output)))

        return None, loss
