"""The dimensions of a pipeline's mesh. Groups are looked up when they are used, so that none outlives the job."""

import os
from math import prod
from typing import Any

import torch
import torch.distributed as dist

_SHARDED = ("fsdp", "dp_shard")


class Ranks:
    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        names = () if mesh is None else mesh.mesh_dim_names or ("pp",)[: mesh.ndim == 1]
        self.sharded = [name for name in names if name in _SHARDED]
        self.replicated = [name for name in names if name not in ("pp", "tp", *_SHARDED)]
        if mesh is not None and ("pp" not in names or len(self.sharded) > 1 or len(self.replicated) > 1):
            raise ValueError(
                f'mesh needs a dimension "pp", and may have "tp", "fsdp" and one for replicas; not {names}.'
            )
        self.names = list(names)

    def size(self, *names: str) -> int:
        if self.mesh is None and names == ("pp",):
            return dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        return prod(self.mesh.size(self.names.index(name)) for name in names if name in self.names)

    def group(self, name: str) -> Any:
        """None stands for the whole world."""
        return None if self.mesh is None else self.mesh.get_group(self.names.index(name))

    def place(self, *names: str) -> int:
        """This rank's number along these dimensions."""
        number = 0
        for name in names:
            number = number * self.size(name) + (dist.get_rank(self.group(name)) if name in ("pp", *self.names) else 0)
        return number

    @property
    def data(self) -> list[str]:
        return self.replicated + self.sharded

    @property
    def all(self) -> list[str]:
        return self.names or ["pp"]

    @property
    def tensor_mesh(self) -> Any:
        return self.mesh["tp"] if "tp" in self.names else None

    def default_device(self) -> torch.device:
        if self.mesh is not None:
            on_gpu = self.mesh.device_type == "cuda"
        else:
            on_gpu = torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in dist.get_backend_config())
        if not on_gpu:
            return torch.device("cpu")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
