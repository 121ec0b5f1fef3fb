"""One stage of the user's own model.

The stage calls the model's forward. Until its first layer, blocks are skipped and weights that live on
other ranks give zeros, so the model's own code still makes its masks and positions. At its first layer the
received streams take the trunk's place, and at the layer after its last the call ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels import replay, site
from mhc_compile.kernels.private_torch import own_children, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.capture.recorder import main_output
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.skip import Skip
from mhc_compile.scheduler.layers import Layer


class _Done(BaseException):
    """Carries the streams out of the model's forward. Not an Exception, which the model might catch."""


class _AbsentWeights(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach().to("meta"), (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, torch.device):
            return self.device
        return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=self.device), result)


class _Gate(nn.Module):
    """Stands in for a layer's entry during one forward. Its calls go to `handlers`, in order."""

    def __init__(self, inner: nn.Module, handlers: list[Callable[..., Any]]) -> None:
        super().__init__()
        vars(self).update(inner=inner, handlers=handlers, calls=0)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = vars(self)
        handler = state["handlers"][min(state["calls"], len(state["handlers"]) - 1)]  # a checkpoint calls again
        state["calls"] += 1
        return handler(state["inner"], *args, **kwargs)


def _run(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return inner(*args, **kwargs)


def _skipped(layer: Layer) -> Callable[..., Any]:
    def handle(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = tree_leaves((args, kwargs))[layer.argument]
        if isinstance(inner, Connection):
            return x, Skip(x, x, x, kwargs.get("terms", 1))
        if layer.returns is None:
            return inner(*args, **kwargs)
        position, structure = layer.returns
        return tree_unflatten([x if i == position else None for i in range(structure.num_leaves)], structure)

    return handle


def _ended(layer: Layer) -> Callable[..., Any]:
    def handle(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        raise _Done(tree_leaves((args, kwargs))[layer.argument])

    return handle


def _on_stream(stream: torch.cuda.Stream) -> Callable[..., Tensor]:
    def write(*arguments: Any) -> Tensor:
        compute = torch.cuda.current_stream()
        stream.wait_stream(compute)
        for tensor in arguments[:3]:
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            result = site.write(*arguments)
        compute.wait_stream(stream)
        result.data_ptr()  # ends the replay's watch on it, under which the allocator would ignore the next line
        result.record_stream(compute)
        return result

    return write


class Stage(nn.Module):
    """Its registered parameters are those whose gradients a split backward may put off: all but the routing."""

    def __init__(
        self,
        model: nn.Module,
        layers: list[Layer],
        span: range,
        weights: list[nn.Parameter],
        routing: list[nn.Parameter],
        device: torch.device,
        priority_write: bool,
    ) -> None:
        super().__init__()
        vars(self)["model"] = model
        self.layers, self.span, self.device = layers, span, device
        self.weights, self.routing = nn.ParameterList(weights), routing
        self.writer = (
            _on_stream(torch.cuda.Stream(device, priority=-1)) if priority_write and device.type == "cuda" else None
        )
        self.microbatches: list[tuple[Inputs, Any]] = []
        self.loss: Callable[[Tensor, Any], Tensor] | None = None
        self.send_dtype, self.receives_gradient = torch.float32, False
        self.histories: dict[int, tuple[replay.History, str]] = {}

    @contextmanager
    def _gates(self, received: Tensor, entered: Callable[[], None]) -> Iterator[None]:
        def enter(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
            entered()
            leaves, structure = tree_flatten((args, kwargs))
            leaves[self.layers[self.span.start].argument] = received
            args, kwargs = tree_unflatten(leaves, structure)
            return inner(*args, **kwargs)

        handlers: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        for i, layer in enumerate(self.layers[: self.span.stop + 1]):
            own = _skipped(layer) if i < self.span.start else _ended(layer) if i == self.span.stop else _run
            handlers[layer.entry].append(enter if 0 < i == self.span.start else own)
            for later in layer.sites[1:] if layer.entry == layer.sites[0].name else ():  # a layer with no block
                handlers[later.name].append(own)
        model: nn.Module = vars(self)["model"]
        with ExitStack() as restore:
            for path, calls in handlers.items():
                if any(handler is not _run for handler in calls):
                    inner = model.get_submodule(path)
                    gate, parent = _Gate(inner, calls), model.get_submodule(path.rpartition(".")[0])
                    for name in [name for name, child in own_children(parent).items() if child is inner]:
                        restore.callback(own_children(parent).__setitem__, name, inner)
                        own_children(parent)[name] = gate
            yield

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        microbatch, model = int(number), vars(self)["model"]
        (inputs, target), is_last = self.microbatches[microbatch], self.span.stop == len(self.layers)

        def after_last_read(connection: Connection, args: Any, output: tuple[Tensor, Skip]) -> None:
            output[1].writer = self.writer
            if output[0].requires_grad and self.receives_gradient:
                self.histories[microbatch] = replay.recall(output[1].streams), connection.spec.text

        replay.forget(received)  # a group never crosses a stage, even within one rank
        last = model.get_submodule(self.layers[self.span[-1]].sites[-1].name)
        try:
            with (
                ExitStack() as before_entry,
                self._gates(received, before_entry.close),
                last.register_forward_hook(after_last_read),
            ):
                if self.span.start:
                    before_entry.enter_context(_AbsentWeights(self.device))
                output = inputs.feed(model)
        except _Done as done:
            streams = done.args[0].to(self.send_dtype).contiguous()
            # With everything before it frozen, the engine still wants something to send a gradient to.
            return (
                streams.detach().requires_grad_() if torch.is_grad_enabled() and not streams.requires_grad else streams
            )
        if not is_last or self.loss is None:
            raise RuntimeError(f"The model's forward skipped layer {self.span.stop}, where the next stage begins.")
        return self.loss(main_output(output), target)

    def replay(self, microbatch: int) -> None:
        """Rebuilds the last group's streams. Its inputs are local, so this need not wait for the gradient."""
        if microbatch in self.histories:
            history, text = self.histories.pop(microbatch)
            history.replay(text)
