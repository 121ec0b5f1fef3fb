"""Compiles a kernel for this CPU, and keeps its machine code on disk."""

import ctypes
import hashlib
import os
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import llvmlite
import torch
from llvmlite import binding

from mhc_compile.kernels import cache_files
from mhc_compile.kernels.spec import REVISION, Spec


class Host(NamedTuple):
    name: str
    features: str
    lanes: int
    registers: int
    has_fp16: bool


@cache
def host() -> Host:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features, is_x86 = binding.get_host_cpu_features(), binding.get_process_triple().startswith("x86")
    lanes, registers = (16, 32) if features.get("avx512bw") else (8, 16)
    return Host(binding.get_host_cpu_name(), features.flatten(), lanes, registers, features.get("f16c", not is_x86))


class Kernel(NamedTuple):
    """The sizes are not part of it, so no shape compiles anything new."""

    name: str
    """Its module and its function."""
    spec: Spec
    norm: str
    norm_eps: float
    dtypes: tuple[torch.dtype | None, ...]
    """Of its tensors. None for one that is absent."""


def source(kernel: Kernel) -> str:
    from mhc_compile.kernels.cpu import frame, ir

    module, _, name = kernel.name.partition(".")
    with ir.writing(host().lanes) as function:
        shared = frame.Frame(kernel.spec, kernel.norm, kernel.norm_eps, host().registers)
        arrays = [dtype and ir.array_argument(frame.FIRST_TENSOR + i, dtype) for i, dtype in enumerate(kernel.dtypes)]
        getattr(import_module(f"mhc_compile.kernels.cpu.{module}"), name)(shared, *arrays)
    return function.text()


def _machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(host().name, host().features, opt=2, jit=True)


def _compile(kernel: Kernel) -> bytes:
    machine, module = _machine(), binding.parse_assembly(source(kernel), binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    for name in "sroa", "instruction_combine", "aggressive_dce", "simplify_cfg", "loop_rotate":
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2)))
    return machine.emit_object(module)


def _machine_code(kernel: Kernel) -> bytes:
    """A file starts with the hash of its key and its code, so that one that is damaged or foreign is never run."""
    if not type(kernel.spec.definition).__module__.startswith("mhc_compile."):  # its code is not in the revision
        return _compile(kernel)
    key = repr((REVISION, llvmlite.__version__, host(), kernel)).encode()
    path = cache_files.cache_folder() / "cpu" / f"{hashlib.sha256(key).hexdigest()[:32]}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(key + stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = _compile(kernel)
    with suppress(OSError):
        cache_files.write(path, hashlib.sha256(key + code).digest() + code)
    return code


_lock = threading.Lock()
_loaded: dict[Kernel, tuple[Any, Any]] = {}
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(kernel: Kernel) -> Any:
    """The kernel as a function of the address of its arguments. A call lets other Python threads run."""
    with _lock:
        if kernel not in _loaded:
            code = _machine_code(kernel)
            engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[kernel] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel")), engine
        return _loaded[kernel][0]
