"""The base of the modules that a conversion adds. Their parameters never drop below fp32."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from mhc_compile.kernels.spec import routing_dtype


class Routing(nn.Module):
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            wanted = routing_dtype(result.dtype)
            return result if result.dtype == wanted else tensor.to(result.device, wanted)

        return super()._apply(keep_precision, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in (prefix + name for name in self._parameters):
            if key in state_dict:  # with assign=True the saved dtype would become ours
                state_dict[key] = state_dict[key].to(routing_dtype(state_dict[key].dtype))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) and hasattr(value, "full_tensor"):
            self.__dict__.setdefault("_shards", {})[name] = value
        super().__setattr__(name, value)

    def fill(self, name: str, values: Tensor) -> None:
        """Sets a parameter, whole or sharded, to `values`."""
        parameter = getattr(self, name)
        values = values.to(parameter.device, parameter.dtype)
        if hasattr(parameter, "full_tensor"):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.detach().copy_(values)

    def exact(self, name: str, like: Tensor) -> Any:
        """The parameter `name`, or None, in the dtype that goes with the streams `like`.

        FSDP2's mixed precision hands a module rounded copies of its parameters. The values then come from
        the fp32 shards instead, and only the gradient goes through the copy.
        """
        parameter, dtype = getattr(self, name), routing_dtype(like.dtype)
        if parameter is None or parameter.dtype == dtype:
            return parameter
        widened = parameter.to(dtype)
        if parameter.dtype.itemsize < 4 and hasattr(self, "_shards"):
            shards: Any = self._shards
            return shards[name].detach().to(like.device).full_tensor() + (widened - widened.detach())
        return widened
