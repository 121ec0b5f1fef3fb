"""The base of the modules that a conversion adds. Their parameters never drop below fp32."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import own_parameters
from mhc_compile.kernels.spec import routing_dtype
from mhc_compile.kernels.variants.base import START_ALPHA
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.sharded import Layout, is_dtensor, local_parameter

_NAMES = ("phi", "bias", "alpha")


class Routing(nn.Module):
    phi: nn.Parameter | None
    bias: nn.Parameter
    alpha: nn.Parameter | None
    loaded = 0
    """How often it has taken values from a checkpoint."""
    loads = 0
    """The same, over all routing of this process."""
    may_be_absent = False
    """Whether format 1 had no site here. At its starting values such a site changes nothing."""
    split_tokens = False
    """Whether a trunk that is not a DTensor holds only this rank's share of the tokens."""
    is_checked = False
    """Whether a branch has had its chance to contradict that."""
    _unset: frozenset[str] = frozenset()
    """The parameters that a loader has taken off the meta device, perhaps without giving them values."""

    def __init__(self, width: int, options: Options, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.width, self.options, self.spec = width, options, options.spec()
        if options.stream_dtype is not None:
            self.model_dtype = dtype or torch.get_default_dtype()
            """What the model's own code gets, where the streams have a dtype of their own."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("spec_text", None)  # format 1 has this beside a connection's spec, and no spec in `Streams`
        super().__setstate__({"spec": state["options"].spec()} | state)

    def add_parameters(self, shapes: dict[str, tuple[int, ...]], device: Any, dtype: torch.dtype | None) -> None:
        """Registers those of `shapes` that the options need, at their starting values."""
        dtype = routing_dtype(dtype or torch.get_default_dtype())
        for name in _NAMES:
            needed = name in shapes and self.spec.streams > 1 and (self.spec.dynamic or name == "bias")
            values = torch.empty(shapes[name], device=device, dtype=dtype) if needed else None
            self.register_parameter(name, values if values is None else nn.Parameter(values))
        self.reset_parameters()

    def start(self) -> Tensor:
        """The starting value of `bias`."""
        raise NotImplementedError

    def reset_parameters(self, names: Iterable[str] = _NAMES) -> None:
        """Sets the values at which the model computes exactly what it did before."""
        for name in names:
            if getattr(self, name) is not None and not getattr(self, name).is_meta:
                value = (
                    self.start()
                    if name == "bias"
                    else torch.tensor(START_ALPHA * (name == "alpha"), dtype=torch.float64, device="cpu")
                )
                self.fill(name, value)

    def keep(self) -> Callable[[], None]:
        """Returns a function that restores the present values. Memory that a loader left unset gets starting values."""
        self.reset_parameters(
            [name for name in self._unset if not private_transformers.was_loaded(getattr(self, name))]
        )
        self._unset = frozenset()
        saved = [(x, x.detach().clone()) for x in self.parameters(recurse=False) if not x.is_meta]

        loaded = self.loaded

        def restore() -> None:  # a method such as `init_from_checkpoint` means what it loads
            for parameter, values in saved if self.loaded == loaded else ():
                parameter.detach().copy_(values)

        return restore

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """`model.apply(initialise)` leaves the routing's values as they are."""
        restore = self.keep()
        super().apply(fn)
        restore()
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_values(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            wanted = routing_dtype(result.dtype)
            if tensor.is_meta or result is tensor:
                return result.to(wanted)
            return tensor.to(result.device, wanted)  # neither rounded nor, under `to_empty`, dropped

        if self.options.stream_dtype is not None:
            self.model_dtype = fn(torch.empty(0, dtype=self.model_dtype, device="cpu")).dtype
        without_values = [name for name, parameter in self.named_parameters(recurse=False) if parameter.is_meta]
        super()._apply(keeping_values, recurse)
        self.reset_parameters(name for name in without_values if not getattr(self, name).is_meta)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        given = [name for name in own_parameters(self) if prefix + name in state_dict]
        for key in (prefix + name for name in given):  # with assign=True the saved dtype would become ours
            state_dict[key] = state_dict[key].to(routing_dtype(state_dict[key].dtype))
        if self.may_be_absent and not given:
            state_dict.update(self.named_parameters(prefix.removesuffix("."), recurse=False))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.loaded, self._unset = self.loaded + bool(given), self._unset - set(given)
        Routing.loads += bool(given)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter):
            if hasattr(value, "full_tensor") and value.dtype.itemsize >= 4:
                self.__dict__.setdefault("_shards", {})[name] = value
            if getattr(getattr(self, name, None), "is_meta", False) and not value.is_meta:
                self._unset |= {name}
        super().__setattr__(name, value)

    def fill(self, name: str, values: Tensor) -> None:
        """Sets a parameter, whole or sharded, to `values`."""
        parameter = getattr(self, name)
        values = values.to(parameter.device, parameter.dtype).expand(parameter.shape)
        if hasattr(parameter, "full_tensor"):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(
                values.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.detach().copy_(values)

    def exact(self, streams: Tensor, layout: Layout | None = None) -> list[Any]:
        """phi, bias and alpha, or None for each that is absent, in the dtype that goes with `streams`."""
        dtype, own = routing_dtype(streams.dtype), own_parameters(self)
        found = [own[name] if name in own else getattr(self, name) for name in _NAMES]
        if layout is None and all(x is None or (x.dtype == dtype and not is_dtensor(x)) for x in found):
            return found
        if layout is not None or is_dtensor(found[1]):
            found = [x if x is None else local_parameter(x, layout, self.split_tokens) for x in found]
        return [x if x is None else self._widened(name, x, dtype) for name, x in zip(_NAMES, found, strict=True)]

    def _widened(self, name: str, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        """FSDP2's mixed precision hands a module rounded copies of its parameters.

        The values then come from the fp32 shards instead, and only the gradient goes through the copy.
        """
        widened = parameter.to(dtype)
        if parameter.dtype.itemsize < 4 and hasattr(self, "_shards"):
            if self.options.stream_dtype is not None and self.model_dtype != parameter.dtype:
                raise ValueError("Under FSDP2's mixed precision the streams have its param_dtype. Drop stream_dtype.")
            shards: Any = self._shards
            return shards[name].detach().to(parameter.device).full_tensor() + (widened - widened.detach())
        return widened
