"""Trains one language model with several connections, from the same weights on the same batches."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.diagnostics.measure import clock
from mhc_compile.diagnostics.monitoring import monitor
from mhc_compile.passes.capture.recorder import main_output
from mhc_compile.runtime.record import records
from mhc_compile.runtime.training import param_groups, warm_up_then_cosine

_VALIDATION_BATCHES, _EVALUATIONS = 8, 10


@dataclass
class Trial:
    """What every variant shares. The last tenth of the tokens is held out."""

    tokens: Tensor
    steps: int
    batch: int
    length: int
    device: torch.device
    routing_lr: float | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        self.training, self.held_out = self.tokens.tensor_split([len(self.tokens) * 9 // 10])
        if len(self.held_out) <= self.length + 1:
            raise ValueError(
                f"The text has {len(self.tokens)} tokens; a length of {self.length} needs {10 * (self.length + 2)}."
            )

    def _window(self, tokens: Tensor, generator: torch.Generator) -> Tensor:
        starts = torch.randint(len(tokens) - self.length, (self.batch, 1), generator=generator)
        return tokens[starts + torch.arange(self.length + 1)].to(self.device, torch.long)

    def _logits(self, model: nn.Module, window: Tensor) -> Tensor:
        # Given no targets, a model in nanoGPT's style returns only the last position's logits.
        takes_targets = "targets" in inspect.signature(model.forward).parameters
        targets = {"targets": window[:, 1:].contiguous()} if takes_targets else {}
        logits = main_output(model(window[:, :-1].contiguous(), **targets))
        if logits.shape[:-1] != (self.batch, self.length):
            raise ValueError(
                f"The model must return logits for every position, not a tensor of shape {list(logits.shape)}."
            )
        return logits

    def loss(self, model: nn.Module, tokens: Tensor, generator: torch.Generator) -> Tensor:
        window = self._window(tokens, generator)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            logits = self._logits(model, window)
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), window[:, 1:].flatten())

    @torch.no_grad()
    def sees_ahead(self, model: nn.Module) -> bool:
        """Whether later tokens change earlier logits by more than rounding, so that the model can read its targets."""
        generator, half = torch.Generator().manual_seed(0), (self.length + 1) // 2
        one, other = (self._window(self.training, generator) for _ in range(2))
        other[:, :half] = one[:, :half]
        with torch.random.fork_rng():
            before = self._logits(model.eval(), one)
        change = (self._logits(model, other) - before).abs()
        return bool(change[:, :half].max() > max(1e-4, 4 * torch.finfo(change.dtype).eps) * change.max())

    @torch.no_grad()
    def evaluate(self, model: nn.Module) -> dict[str, float]:
        generator, gain, spread = torch.Generator().manual_seed(0), 1.0, 0.0
        model.eval()
        losses = [self.loss(model, self.held_out, generator).item() for _ in range(_VALIDATION_BATCHES)]
        if records(model):
            with monitor(model) as watching:
                self.loss(model, self.held_out, generator)
            gain = max(
                (site[f"composite_{way}_gain"] for site in watching.sites for way in ("forward", "backward")),
                default=1.0,
            )
            spread = max((site["spread"] for site in watching.sites), default=0.0)
        model.train()
        return {"validation_loss": sum(losses) / len(losses), "composite_gain": gain, "spread": spread}

    def run(self, model: nn.Module, seed: int, lr: float, advance: Callable[[], Any]) -> list[dict[str, float]]:
        """Returns the evaluations, from the start on. Their time leaves out evaluating and compiling."""
        history = [{"step": 0, "seconds": 0.0, "gradient_norm": 0.0} | self.evaluate(model)]
        forward: Any = model
        if self.compile:
            torch.compiler.reset()
            forward = torch.compile(model, backend="mhc" if records(model) else "inductor")
        self.loss(forward, self.training, torch.Generator()).backward()
        groups = param_groups(model, lr=lr, routing_lr=self.routing_lr)
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        schedule, generator = warm_up_then_cosine(optimizer, self.steps), torch.Generator().manual_seed(seed)
        seconds, norms = 0.0, []
        torch.manual_seed(seed)
        for step in range(1, self.steps + 1):
            start = clock(self.device)
            optimizer.zero_grad()
            self.loss(forward, self.training, generator).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            schedule.step()
            seconds += clock(self.device) - start
            advance()
            if step % math.ceil(self.steps / _EVALUATIONS) == 0 or step == self.steps:
                history.append(
                    {"step": step, "seconds": seconds, "gradient_norm": sum(norms) / len(norms)} | self.evaluate(model)
                )
                norms.clear()
        return history
