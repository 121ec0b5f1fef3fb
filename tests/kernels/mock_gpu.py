"""A Triton driver with no GPU behind it, for tensors on the CPU.

Everything up to the launch is real: the binder, the compiler, the assembler, and the limits on shared and tensor
memory. The launch is recorded and dropped, so results are unset. It needs a process without the interpreter.
"""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import compiler
from triton.runtime import driver

from mhc_compile.kernels.triton import targets

SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}


class Launched(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    stream: int
    arguments: dict[str, Any]


class MockGPU:
    def __init__(self, name, record=True, shared_bytes=None):
        self.card, self.record, self.utils = targets.TARGETS[name], record, self
        self.shared_bytes = 1024 * SHARED_KIB.get(name, 64) if shared_bytes is None else shared_bytes
        self.stream, self.launched = 0, []

    def install(self):
        driver.set_active(self)
        getattr(compiler.max_shared_mem, "cache_clear", lambda: None)()
        targets.changed()
        return self

    def get_current_device(self):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_current_stream(self, device=None):
        return self.stream

    def get_current_target(self):
        return GPUTarget(self.card.backend, self.card.arch, 32 if self.card.backend == "cuda" else 64)

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_bytes, "multiprocessor_count": self.card.processors}

    def load_binary(self, *_):
        return 1, 1, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, function, packed, description, on_enter, on_exit, *values):
            assert 0 < x < 2**31 and 0 < y < 2**16 and z == 1, (source.name, x, y, z)
            arguments = dict(zip(source.signature, values, strict=True))
            for name, kind in source.signature.items():
                _check(kind, arguments[name])
            self.launched.append(Launched(source.name, (x, y, z), stream, arguments))

        return record if self.record else lambda *_: None


def _check(kind, value):
    """That an argument is what the kernel was compiled for."""
    if kind.startswith("tensordesc"):
        value.__post_init__()
        assert value.base.is_contiguous() and value.base.numel() == value.shape[0] * value.shape[1]
    elif kind.startswith("*"):
        assert type(value) is int and value > 0 and value % 16 == 0
    else:
        assert kind == "i32" and 0 <= value < 2**31


def registers_and_spills(compiled):
    if "amdgcn" in compiled.asm:
        usage, patterns = compiled.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, usage)[1]) for pattern in patterns]
