"""The inputs that a model is run on: the user's, or guessed ones."""

import copy
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import tree_leaves, tree_map, tree_map_only
from mhc_compile.passes.capture.untouched import untouched
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.places import innermost

_BATCH, _LENGTH = 2, 7
Result = TypeVar("Result")


class DidNotRun(UnsupportedModel):
    """The model itself fails on the inputs."""


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example: Any) -> Any:
        if isinstance(example, Inputs | InputsLike):
            return example
        if isinstance(example, Mapping):
            return cls((), dict(example))
        return cls(tuple(example) if isinstance(example, tuple | list) else (example,), {})

    def copy(self) -> "Inputs":
        """A model may change its inputs in place: a cache, or a float tensor."""
        return tree_map(lambda x: x.detach().clone() if isinstance(x, Tensor) else copy.deepcopy(x), self)

    def feed(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)


class InputsLike(NamedTuple):
    """Example inputs for a model that may have been built at another size. Their float widths are fitted to it."""

    example: Any


def with_labels(model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """The inputs, and then with each guess at labels, which many models need in train mode."""
    yield inputs
    parameters = list(inspect.signature(model.forward).parameters)
    tensors = [x for x in (*inputs.args, *inputs.kwargs.values()) if isinstance(x, Tensor) and x.ndim]
    for name in parameters[len(inputs.args) :]:
        if re.fullmatch(r"labels?|targets?|y", name) and name not in inputs.kwargs and tensors:
            for shape in dict.fromkeys([tensors[0].shape[:2], tensors[0].shape[:1]]):
                yield Inputs(
                    inputs.args, inputs.kwargs | {name: torch.ones(shape, dtype=torch.long, device=tensors[0].device)}
                )


def without_cache(model: nn.Module, inputs: Inputs) -> Inputs:
    """A key-value cache would hold activations for nothing in training."""
    takes_it = "use_cache" in inspect.signature(model.forward).parameters
    return Inputs(inputs.args, {"use_cache": False} | inputs.kwargs) if takes_it else inputs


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
    first = next((m for m in model.modules() if any(p.ndim > 1 and p.shape[0] > 1 for p in m.parameters(False))), None)
    if isinstance(first, nn.Conv2d) and len(required) == 1:
        yield from (Inputs((floats(first.in_channels, *size),), {}) for size in _image_sizes(model))
    yield Inputs(tuple(floats(_LENGTH, weights[0].shape[-1]) for _ in required), {})
    if not sizes:  # an embedding of the model's own making
        yield Inputs(tuple(tokens() % len(weights[0]) for _ in required), {})


def _image_sizes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    """Those that the model or its parts name, and then the usual ones."""
    holders = [*islice(model.modules(), 8), getattr(model, "config", None)]
    named = [getattr(holder, name, None) for holder in holders for name in ("img_size", "image_size")]
    named.append(dict(getattr(model, "default_cfg", None) or {}).get("input_size"))
    sizes = [
        (size, size) if isinstance(size, int) else tuple(size[-2:])
        for size in named
        if isinstance(size, int | tuple | list)
    ]
    yield from dict.fromkeys([*sizes, (224, 224), (256, 256), (32, 32)])


def _fitted(model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """The inputs, with each width of theirs in turn replaced by each width that a weight takes."""
    yield inputs
    floats = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1]
    own = list(dict.fromkeys(x.shape[-1] for x in floats))[:2]
    widths = list(dict.fromkeys(size for p in model.parameters() if p.ndim == 2 for size in p.shape[::-1]))[:6]
    for sizes in product(*([*widths, size] for size in own)) if own else ():
        new = dict(zip(own, sizes, strict=True))

        def resized(x: Tensor, new: dict[int, int] = new) -> Tensor:
            fits = x.is_floating_point() and x.ndim > 1 and x.shape[-1] in new
            return x[..., torch.arange(new[x.shape[-1]]) % x.shape[-1]] if fits else x

        yield tree_map_only(Tensor, resized, inputs)
    yield from guess_inputs(model)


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


def _runs_by_itself(model: nn.Module, inputs: Inputs) -> bool:
    try:
        with untouched(model):
            inputs.copy().feed(model)
    except Exception:
        return False
    return True


def run_on_inputs(model: nn.Module, inputs: Any, run: Callable[[Inputs], Result]) -> Result:
    """Runs on the given inputs, or on the first guess that the model accepts."""
    failure = None
    attempts = _fitted(model, Inputs.of(inputs.example)) if isinstance(inputs, InputsLike) else [inputs]
    for attempt in guess_inputs(model) if inputs is None else attempts:
        try:
            return run(attempt)
        except Exception as error:
            if _runs_by_itself(model, attempt):
                raise UnsupportedModel(
                    f"The model runs, but mhc-compile failed to record it ({type(error).__name__}: {error}).",
                    "That is a fault of mhc-compile. Trace the model with torch.export, and transform the result.",
                    *innermost(reversed(list(traceback.walk_tb(error.__traceback__)))),
                ) from error
            failure = failure or error
    frames = traceback.extract_tb(failure.__traceback__) if failure else []
    theirs = [frame for frame in frames if frame.name == "forward" and "/torch/" not in frame.filename]
    raise DidNotRun(
        f"The model did not run on {'guessed' if inputs is None else 'the example'} inputs"
        + (f" ({type(failure).__name__}: {failure})." if failure else "."),
        "Pass example_inputs that its forward accepts, as a tuple or a dict.",
        *((theirs[-1].filename, theirs[-1].lineno) if theirs else ()),
    ) from failure
