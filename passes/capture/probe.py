"""Running a model once without leaving a trace, and inputs to run it on."""

import copy
import inspect
import random
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import own_buffers, tree_map
from mhc_compile.runtime.errors import UnsupportedModel

_BATCH, _LENGTH = 2, 7
Result = TypeVar("Result")


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example: Any) -> "Inputs":
        if isinstance(example, Inputs):
            return example
        if isinstance(example, Mapping):
            return cls((), dict(example))
        return cls(tuple(example) if isinstance(example, tuple | list) else (example,), {})

    def copy(self) -> "Inputs":
        """A model may change its inputs in place: a cache, or a float tensor."""
        return tree_map(lambda x: x.detach().clone() if isinstance(x, Tensor) else copy.deepcopy(x), self)

    def feed(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)


def without_cache(model: nn.Module, inputs: Inputs) -> Inputs:
    """A key-value cache would hold activations for nothing in training."""
    takes_it = "use_cache" in inspect.signature(model.forward).parameters
    return Inputs(inputs.args, {"use_cache": False} | inputs.kwargs) if takes_it else inputs


def attribute_snapshot(model: nn.Module) -> Callable[[], None]:
    """Returns a function that gives each module its present attributes, children and hooks again."""
    states = [vars(module) for module in model.modules()]
    inner = [value for state in states for value in state.values() if type(value) in (dict, OrderedDict, list)]
    saved = [(container, container.copy()) for container in states + inner]

    def restore() -> None:
        for container, before in saved:
            container.clear()
            container.update(before) if isinstance(container, dict) else container.extend(before)

    return restore


@contextmanager
def untouched(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Runs without gradients from a fixed seed, then restores the random state, flags, attributes and buffers."""
    restore, states = attribute_snapshot(model), [vars(module) for module in model.modules()]
    held = [x for module in model.modules() for x in (*vars(module).values(), *own_buffers(module).values())]
    tensors = {t: t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_meta}
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(list(gpus)), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            torch.default_generator.manual_seed(0)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(0)
            random.seed(0)
            numpy.random.seed(0)
            for state in states:
                state["training"] = training
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        restore()
        for tensor, values in tensors.items():
            if not torch.equal(tensor, values):
                tensor.detach().resize_as_(values).copy_(values)


def guess_inputs(model: nn.Module) -> Iterator[Inputs]:
    """Inputs that the model may accept, likeliest first."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    if not weights:
        return
    device, generator = weights[0].device, torch.Generator().manual_seed(0)
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]

    def tokens(length: int = _LENGTH) -> Tensor:
        top = min(max(sizes, default=32), 32)  # low ids, but above the usual special ones
        return torch.randint(min(3, top - 1), top, (_BATCH, length), generator=generator, device="cpu").to(device)

    def floats(*shape: int) -> Tensor:
        return torch.randn(_BATCH, *shape, generator=generator, device="cpu").to(device, weights[0].dtype)

    parameters = inspect.signature(model.forward).parameters
    if hasattr(model, "main_input_name"):
        yield from (Inputs((), kwargs) for kwargs in _transformers_inputs(model, parameters, tokens, floats))
        return
    required: list[Any] = [
        p for p in parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ] or [None]
    if sizes:
        for length in _LENGTH, 2:
            yield Inputs(tuple(tokens(length) for _ in required), {})
        yield Inputs(tuple(tokens() % min(sizes) for _ in required), {})
    yield Inputs(tuple(floats(_LENGTH, weights[0].shape[-1]) for _ in required), {})


def _transformers_inputs(
    model: Any, parameters: Mapping[str, Any], tokens: Any, floats: Any
) -> Iterator[dict[str, Any]]:
    config, text, other = model.config, {}, {}
    if "input_ids" in parameters or model.main_input_name == "input_ids":
        text["input_ids"] = tokens()
    if "decoder_input_ids" in parameters:
        text["decoder_input_ids"] = tokens()
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if "pixel_values" in parameters:
        size = getattr(vision, "image_size", 224)
        other["pixel_values"] = floats(
            getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
        )
    if "input_features" in parameters and hasattr(config, "max_source_positions"):
        other["input_features"] = floats(getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions)
    if "input_values" in parameters:
        other["input_values"] = floats(4000)
    crosses = getattr(config, "add_cross_attention", False) or getattr(config, "is_decoder", False)
    if crosses and "encoder_hidden_states" in parameters and hasattr(config, "hidden_size"):
        other["encoder_hidden_states"] = floats(_LENGTH, config.hidden_size)
    yield text | other
    if text and other:
        yield text
    yield text | {"use_cache": False}


def run_on_inputs(model: nn.Module, inputs: Inputs | None, run: Callable[[Inputs], Result]) -> Result:
    """Runs on the given inputs, or on the first guess that the model accepts."""
    failure = None
    for attempt in guess_inputs(model) if inputs is None else [inputs]:
        try:
            return run(attempt)
        except Exception as error:
            failure = failure or error
    frames = traceback.extract_tb(failure.__traceback__) if failure else []
    theirs = [frame for frame in frames if frame.name == "forward" and "/torch/" not in frame.filename]
    raise UnsupportedModel(
        f"The model did not run on {'guessed' if inputs is None else 'the example'} inputs"
        + (f" ({type(failure).__name__}: {failure})." if failure else "."),
        "Pass example_inputs that its forward accepts, as a tuple or a dict.",
        *((theirs[-1].filename, theirs[-1].lineno) if theirs else ()),
    ) from failure
