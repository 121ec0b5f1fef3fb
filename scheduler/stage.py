"""One stage of the user's own model.

The stage calls the model's forward. Until its first layer, blocks are skipped and weights that live on
other ranks give zeros, so the model's own code still makes its masks and positions. At its first layer the
received streams take the trunk's place, and at the layer after its last the call ends.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels import replay, site
from mhc_compile.kernels.private_torch import (
    forward_hooks,
    graph_behind,
    in_backward,
    in_checkpoint,
    own_children,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.draws import own_draws, seed_all
from mhc_compile.runtime.skip import Skip
from mhc_compile.runtime.training import routing_parameters
from mhc_compile.scheduler import compiling
from mhc_compile.scheduler.crossing import Carried
from mhc_compile.scheduler.layers import Layer
from mhc_compile.scheduler.losses import Change, Weighted
from mhc_compile.scheduler.payloads import Payload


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
        own_children(self).update(own_children(inner))  # for code that puts hooks on them in the meantime

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = vars(self)
        handler = state["handlers"][min(state["calls"], len(state["handlers"]) - 1)]  # a checkpoint calls again
        state["calls"] += 1
        return handler(state["inner"], *args, **kwargs)


def _run(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return inner(*args, **kwargs)


def _handed_out(model: nn.Module, entry: str, carried: list[tuple[Carried, Tensor]]) -> dict[int, Tensor]:
    """Leaves carried tensors where a skipped block would have. Returns those that are leaves of its own output."""
    outputs: dict[tuple[str, Any], dict[Any, Tensor]] = defaultdict(dict)
    for each, value in carried:
        for path, key, structure in each.outlets:
            if isinstance(key, str):
                holder = model.get_submodule(path)
                vars(vars(holder)["inner"] if isinstance(holder, _Gate) else holder)[key] = value
            else:
                outputs[path, structure][key] = value
    for (path, structure), leaves in outputs.items():
        module = model.get_submodule(path)
        for hook in list(forward_hooks(module)[1].values()) if path != entry else ():
            hook(module, (), tree_unflatten([leaves.get(i) for i in range(structure.num_leaves)], structure))
    return next((leaves for (path, _), leaves in outputs.items() if path == entry), {})


def _skipped(layer: Layer, hand_out: Callable[[], dict[int, Tensor]] = dict) -> Callable[..., Any]:
    def handle(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = tree_leaves((args, kwargs))[layer.argument]
        if isinstance(inner, Connection):
            return x, Skip(x, x, x, kwargs.get("terms", 1))
        if layer.returns is None:
            return inner(*args, **kwargs)
        position, structure = layer.returns
        leaves = hand_out() | {position: x}
        return tree_unflatten([leaves.get(i) for i in range(structure.num_leaves)], structure)

    return handle


def _followed_by(handler: Callable[..., Any], action: Callable[[], None]) -> Callable[..., Any]:
    def handle(*args: Any, **kwargs: Any) -> Any:
        result = handler(*args, **kwargs)
        action()
        return result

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


class Step(NamedTuple):
    """What all of a rank's stages need for one batch."""

    layers: list[Layer]
    payloads: list[Payload]
    """What enters each layer at which a stage starts, in the stages' order."""
    microbatches: list[tuple[Inputs, Any]]
    seeds: list[int]
    """One for each microbatch, the same in every stage."""
    changes: list[Change | None] | None
    """For the model's own loss."""
    loss: Any
    """In the last stage, a function of the model's output and the target."""


class Stage(nn.Module):
    step: Step

    def __init__(self, model: nn.Module, index: int, span: range, names: set[str], device: torch.device) -> None:
        super().__init__()
        vars(self)["model"] = model
        self.index, self.span, self.device = index, span, device
        self.routing_names = sorted(names & dict(routing_parameters(model)).keys())
        self.weight_names = sorted(names - set(self.routing_names))
        self.writer: Callable[..., Tensor] | None = None
        self.sends_away, self.is_compiled, self.lane = False, False, 0
        self.histories: dict[int, tuple[replay.History, str]] = {}
        self.runners: dict[int, Callable[..., Any]] = {}
        self.outputs: dict[str, list[Any]] = {}
        self.tapped: set[str] = set()

    def write_with_priority(self) -> None:
        self.writer = _on_stream(torch.cuda.Stream(self.device, priority=-1))

    def _trainable(self, names: list[str]) -> list[nn.Parameter]:
        """Under FSDP2 they are other objects in a step than between steps."""
        return [p for p in map(vars(self)["model"].get_parameter, names) if p.requires_grad]

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Those whose gradients a split backward may put off: all but the routing."""
        return iter(self._trainable(self.weight_names))

    def routing(self) -> list[nn.Parameter]:
        return self._trainable(self.routing_names)

    def _own(self, number: int, waiting: list[Any]) -> Callable[..., Any]:
        """Under compilation a block waits for those that follow it directly, and all run as one graph."""
        layer = self.step.layers[number]
        if not self.is_compiled or layer.returns is None:
            return _run

        def handle(inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
            waiting.append(compiling.Call.of(inner, args, kwargs, layer))
            if layer.leads_on and number + 1 < self.span.stop and not in_checkpoint() and self.may_wait():
                return _skipped(layer)(inner, *args, **kwargs)
            calls, waiting[:] = list(waiting), []
            if number not in self.runners:
                self.runners[number] = compiling.runner()
            return self.runners[number](calls)

        return handle

    def may_wait(self) -> bool:
        """Not inside a reentrant checkpoint, which turns gradients off."""
        return torch.is_grad_enabled() == self.with_grad and not in_backward()

    @contextmanager
    def _gates(self, enter: Callable[..., Any], leave: Callable[[], None], carried: list[Tensor]) -> Iterator[None]:
        model: nn.Module = vars(self)["model"]
        layers, values, waiting = self.step.layers, iter(carried), list[Any]()
        handlers: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        for i, layer in enumerate(layers[: self.span.stop + 1]):
            if i < self.span.start:
                given = list(zip(layer.carried, values, strict=False))
                own = _skipped(layer, partial(_handed_out, model, layer.entry, given))
            else:
                own = _ended(layer) if i == self.span.stop else self._own(i, waiting)
            paths = [site.name for site in layer.sites] if layer.entry == layer.sites[0].name else [layer.entry]
            for path in paths:
                handler = partial(enter, own) if i == self.span.start and path == paths[0] else own
                is_last = layer is layers[-1] and i < self.span.stop and path == paths[-1]
                handlers[path].append(_followed_by(handler, leave) if is_last else handler)
        with ExitStack() as restore:
            for path, calls in handlers.items():
                if any(handler is not _run for handler in calls):
                    inner = model.get_submodule(path)
                    gate, parent = _Gate(inner, calls), model.get_submodule(path.rpartition(".")[0])
                    for name in [name for name, child in own_children(parent).items() if child is inner]:
                        restore.callback(own_children(parent).__setitem__, name, inner)
                        own_children(parent)[name] = gate
            yield

    def _tap(self) -> None:
        """The hooks stay, since a compiled block would take new ones for another model."""

        def keep(path: str, module: nn.Module, args: Any, output: Any) -> None:
            if path in self.outputs:
                self.outputs[path].append(output)

        layers = self.step.layers[self.span.start : self.span.stop] if self.span.stop < len(self.step.layers) else []
        self.outputs.update({each.outlets[0].path: [] for layer in layers for each in layer.carried})
        for path in self.outputs.keys() - self.tapped:
            vars(self)["model"].get_submodule(path).register_forward_hook(partial(keep, path))
            self.tapped.add(path)

    def _made(self) -> list[Tensor]:
        """The carried tensors of its own layers."""
        made, calls = [], Counter[str]()
        for layer in self.step.layers[self.span.start : self.span.stop]:
            for path, key, _ in (each.outlets[0] for each in layer.carried):
                is_attribute = isinstance(key, str)
                module = vars(self)["model"].get_submodule(path)
                made.append(getattr(module, key) if is_attribute else tree_leaves(self.outputs[path][calls[path]])[key])  # type: ignore[arg-type, index]
            calls.update({each.outlets[0].path for each in layer.carried})
        return made

    def run(self, microbatch: int, received: Any, carried: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """The streams and the carried tensors for the next stage, or the loss."""
        step, model = self.step, vars(self)["model"]
        (inputs, target), entered = step.microbatches[microbatch], list[bool]()
        before_entry, after_last = ExitStack(), ExitStack()

        def enter(handler: Callable[..., Any], inner: nn.Module, *args: Any, **kwargs: Any) -> Any:
            before_entry.close()
            entered.append(True)
            seed_all(self.device, hash((step.seeds[microbatch], self.index, self.lane)) % 2**63)
            leaves, structure = tree_flatten((args, kwargs))
            if self.span.start:
                leaves[step.layers[self.span.start].argument] = received
            args, kwargs = tree_unflatten(leaves, structure)
            return handler(inner, *args, **kwargs)

        def leave() -> None:
            if step.changes is not None and not in_backward():
                after_last.enter_context(Weighted(step.changes))

        def after_last_read(connection: Connection, args: Any, output: tuple[Tensor, Skip]) -> None:
            skip = output[1]
            skip.writer = self.writer
            if output[0].requires_grad and self.sends_away:
                streams = skip.streams if skip.local_streams is None else skip.local_streams
                self.histories[microbatch] = replay.recall(streams), connection.spec.text

        self.with_grad = torch.is_grad_enabled()
        self._tap()
        connection = model.get_submodule(step.layers[self.span[-1]].sites[-1].name)
        try:
            with (
                own_draws(self.device),
                ExitStack() as hooks,
                self._gates(enter, leave, carried),
                before_entry,
                after_last,
            ):
                if not self.is_compiled:
                    hooks.enter_context(connection.register_forward_hook(after_last_read))
                seed_all(self.device, step.seeds[microbatch])
                if self.span.start:
                    before_entry.enter_context(_AbsentWeights(self.device))
                output = inputs.feed(model)
        except _Done as done:
            result, skipped = (done.args[0], [*carried, *self._made()] if entered else []), None
        else:
            skipped = self.span.stop if self.span.stop < len(step.layers) else None
            result = step.loss(output, target) if entered and skipped is None else None, []
        finally:
            self.outputs.clear()
        if skipped or (self.span.start and not entered):
            raise RuntimeError(f"The model's forward skipped layer {skipped or self.span.start}, where a stage begins.")
        return result

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        if self.index:
            replay.forget(received[0])  # a group never crosses a stage, even within one rank
        streams, carried = self.step.payloads[self.index - 1].unpack(*received) if self.index else (None, [])
        result, sent_along = self.run(int(number), streams, carried)
        if self.span.stop < len(self.step.layers):
            return self.step.payloads[self.index].pack(result, sent_along)
        if self.step.changes is not None and not number and result.requires_grad:
            self._check_used(result, carried)
        return result

    def _check_used(self, loss: Tensor, carried: list[Tensor]) -> None:
        """The model may have passed a tensor on in another way than the one in which it was handed out."""
        behind, values = set(graph_behind(loss)), iter(carried)
        for number, layer in enumerate(self.step.layers[: self.span.start]):
            given = [
                (each, x) for each, x in zip(layer.carried, values, strict=False) if x.requires_grad and each.node.users
            ]
            if given and not any(x.grad_fn in behind for _, x in given):
                raise ValueError(
                    f"The model's loss takes a tensor of layer {number} in a way that cannot cross a cut. "
                    "Return it from the block."
                )

    def replay(self, microbatch: int) -> None:
        """Rebuilds the last group's streams. Its inputs are local, so this need not wait for the gradient."""
        if microbatch in self.histories:
            history, text = self.histories.pop(microbatch)
            history.replay(text)
