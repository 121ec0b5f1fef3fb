"""The routing that an adapter leaves to its base. The adapter notes its fingerprint, and keeps a copy where it must."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import own_children
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.routing import Routing

FILE = "mhc_base_routing.safetensors"


def own_routing(module: nn.Module, path: str = "") -> dict[str, Any]:
    """The base's own routing modules that have weights, also where PEFT has wrapped them."""
    own = getattr(module, "original_module", module)
    if isinstance(own, Routing):
        return {path: own} if own.bias is not None else {}
    children = [(f"{path}.{name}".lstrip("."), child) for name, child in own_children(module).items()]
    return {name: m for inner, child in children if child is not None for name, m in own_routing(child, inner).items()}


def is_in_adapter(name: str, config: Any) -> bool:
    """Whether the module, or one around it, is among those that the adapter keeps."""
    return any(f".{target}." in f".{name}." for target in getattr(config, "modules_to_save", None) or ())


def weights(model: nn.Module, config: Any) -> dict[str, Tensor]:
    """Those that the adapter does not keep. None of them if they are offloaded or sharded."""
    left = [
        module.named_parameters(name) for name, module in own_routing(model).items() if not is_in_adapter(name, config)
    ]
    found: dict[str, Tensor] = {key: x for pairs in left for key, x in pairs}
    return found if all(type(x) is nn.Parameter and x.numel() and not x.is_meta for x in found.values()) else {}


def _digests(tensors: Iterable[Tensor]) -> list[str]:
    return [hashlib.sha256(x.detach().float().cpu().contiguous().numpy().data).hexdigest() for x in tensors]


def fingerprint(found: dict[str, Tensor]) -> str | None:
    return hashlib.sha256("".join(sorted(_digests(found.values()))).encode()).hexdigest()[:16] if found else None


def save(found: dict[str, Tensor], base: str | None, folder: Path) -> None:
    """Writes the weights beside the adapter, unless the base's own folder has them."""
    from safetensors.torch import save_file

    from mhc_compile.integrations.transformers_loading import read_weights

    try:
        stored = read_weights(base, lambda key: "mhc" in key, {"local_files_only": True}) if base and found else {}
    except (OSError, ValueError):
        stored = {}
    if set(_digests(found.values())) <= set(_digests(stored.values())):
        (folder / FILE).unlink(missing_ok=True)
    else:
        save_file({key: x.detach().cpu().contiguous() for key, x in found.items()}, folder / FILE)


@torch.no_grad()
def restore(model: nn.Module, adapter: str | Path, hub: dict[str, Any]) -> None:
    from safetensors.torch import load_file

    if file := private_transformers.file_if_present(adapter, FILE, **hub):
        routing = own_routing(model)
        for key, values in load_file(file).items():
            path, _, name = key.rpartition(".")
            routing[path].fill(name, values)
