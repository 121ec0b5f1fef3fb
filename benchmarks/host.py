"""The Python time of a site, on a mock H100 that drops each launch: `python -m benchmarks.host`. Prints JSON.

The tensors are on the CPU and their values are never touched, so what is timed is all that a GPU would wait for,
except the driver's own launch call. The branch is left out, since it is the model's.
"""

import json
import os
import time
from statistics import median

import torch
from torch import nn

import mhc_compile as mhc

SITES, WIDTH, GROUP = 32, 64, 4


class Sites(nn.Module):
    def __init__(self):
        super().__init__()
        self.sites = nn.ModuleList(mhc.Connection(WIDTH, kernels="triton") for _ in range(SITES))
        for site in self.sites:
            site.configure(GROUP)

    def forward(self, x):
        for site in self.sites:
            u, skip = site(x)
            x = skip.write(u)
        return x


def seconds_a_site(step, repeats=200):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times[repeats // 10 :]) / SITES


def cases():
    model = Sites()
    compiled = torch.compile(model, backend=mhc.backend(model), fullgraph=True, dynamic=False)
    x = torch.empty(2, 136, 4 * WIDTH, dtype=torch.bfloat16, requires_grad=True)
    grad, token, leaves = torch.empty_like(x), x[:1, :1].detach(), [x, *model.parameters()]
    return {
        "eager training": lambda: torch.autograd.grad(model(x), leaves, grad),
        "training through the backend": lambda: torch.autograd.grad(compiled(x), leaves, grad),
        "eager decoding": torch.no_grad()(lambda: model(token)),
        "decoding through the backend": torch.no_grad()(lambda: compiled(token)),
    }


if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)
    from tests.kernels.mock_gpu import MockGPU

    MockGPU("sm_90", record=False).install()
    print(json.dumps([{"name": name, "site_seconds": seconds_a_site(step)} for name, step in cases().items()]))
