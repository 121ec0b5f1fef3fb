"""Kernel time, which leaves out the host, and the copy speed to hold it against."""

from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from mhc_compile.diagnostics import measure

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"


def kernel_seconds(step, repeats=5):
    """GPU time of one step, by kernel name."""
    step()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    times = Counter()
    for event in trace.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.device_time * 1e-6 / repeats
    return times


def copy_bytes_per_second():
    source = torch.ones(2**29 if ON_GPU else 2**26, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    if ON_GPU:
        return 2 * source.nbytes / kernel_seconds(lambda: target.copy_(source)).total()
    return 2 * source.nbytes / measure.wall_seconds({"copy": lambda: target.copy_(source)}, DEVICE, 9)["copy"]


def machine():
    name = torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"
