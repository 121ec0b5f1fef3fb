"""Measures that are not one site's training time: a whole step, decoding, a cold start, converting and planning."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import mhc_compile as mhc
from benchmarks.chains import Chain
from benchmarks.timing import DEVICE, ON_GPU, kernel_seconds
from mhc_compile.diagnostics import measure
from mhc_compile.passes.capture.inputs import Inputs


def llama(layers, width, **config):
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": width // 128}
    return transformers.LlamaModel(
        transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes | config)
    )


def step(small=False):
    """Eight Llama-7B-shaped layers on 8,192 tokens, compiled. Off a GPU, a small model of the same form."""
    width, shape, dtype = (4096, (2, 4096), torch.bfloat16) if ON_GPU else (512, (4, 256), torch.float32)
    layers, width, shape = (1, 128, (1, 8)) if small else (8, width, shape)
    settings = {
        "plain": None,
        "recompute off": {"recompute": False},
        "recompute on": {},
        "single-pass": {"variant": "single-pass"},
    }
    inputs, steps = Inputs.of(torch.randint(256, shape, device=DEVICE)), {}

    for name, options in settings.items():
        with DEVICE:
            model = llama(layers, width, vocab_size=256).to(dtype)
        backend = "inductor" if options is None else mhc.backend(model, **options)
        steps[name] = partial(measure.training_step, torch.compile(model, backend=backend, dynamic=False), inputs)
    times = measure.wall_seconds(steps, DEVICE, repeats=9)
    return [
        {
            "name": name,
            "seconds": t,
            "added": t / times["plain"] - 1,
            "peak_bytes": measure.peak_bytes(steps[name], DEVICE),
        }
        for name, t in times.items()
    ]


class _Casts(torch.nn.Module):
    """A norm whose output is bf16, as that of a branch under autocast is."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x).bfloat16()


def autocast(tokens, width):
    """A site of a model with fp32 weights under bf16 autocast, forward and backward, on fp32 and on bf16 streams."""
    steps = {}

    def train(model, x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = model(x)
        torch.autograd.grad(out, [x, *model.parameters()], x.detach())

    torch.compiler.reset()
    for dtype in None, torch.bfloat16:
        chain = Chain(4, width, torch.float32, DEVICE, stream_dtype=dtype)
        chain.norms = torch.nn.ModuleList(map(_Casts, chain.norms))
        x = torch.randn(tokens, 4 * width, device=DEVICE, dtype=dtype, requires_grad=True)
        compiled = torch.compile(chain, backend=mhc.backend(chain), fullgraph=True, dynamic=False)
        steps |= {("backend", x.dtype): partial(train, compiled, x), ("eager", x.dtype): partial(train, chain, x)}
    return [
        {
            "name": name,
            "stream_dtype": str(dtype),
            "train_wall": seconds / len(chain.sites),
            "train_kernel": kernel_seconds(steps[name, dtype]).total() / len(chain.sites) if ON_GPU else None,
        }
        for (name, dtype), seconds in measure.wall_seconds(steps, DEVICE, repeats=9).items()
    ]


@torch.no_grad()
def decode():
    """A site at C = 4096 under CUDA graphs."""
    rows = []
    for tokens in (1, 4, 16) if ON_GPU else ():
        chain = Chain(4, 4096, torch.bfloat16, DEVICE, sites=32)
        chain = torch.compile(chain, backend=mhc.backend(chain), dynamic=False)
        x, graph = torch.randn(tokens, 4 * 4096, device=DEVICE, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
        chain(x)
        with torch.cuda.graph(graph):
            chain(x)
        rows.append(
            {"tokens": tokens, "site_seconds": measure.wall_seconds({"graph": graph.replay}, DEVICE, 50)["graph"] / 32}
        )
    return rows


def _first_step(converted):
    model = llama(4, 4096 if ON_GPU else 256, vocab_size=256).to(DEVICE, torch.bfloat16 if ON_GPU else None)
    start = measure.clock(DEVICE)
    compiled = torch.compile(model, backend=mhc.backend(model) if converted else "inductor")
    compiled(torch.randint(256, (1, 512), device=DEVICE))[0].float().sum().backward()
    print(measure.clock(DEVICE) - start)


def cold_start():
    """Converting and the first compiled step with empty caches, beyond what the plain model takes."""
    times = []
    for converted in False, True:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
            script = f"from benchmarks.whole import _first_step; _first_step({converted})"
            times.append(float(subprocess.check_output([sys.executable, "-c", script], env=environment).split()[-1]))
    return [{"plain_seconds": times[0], "added_seconds": times[1] - times[0]}]


def front_end():
    """Converting and planning on the meta device."""
    import transformers

    def timed(name, function):
        start = time.perf_counter()
        function()
        return {"name": name, "seconds": time.perf_counter() - start}

    with torch.device("meta"):
        large = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config())
        deep = {layers: llama(layers, 4096) for layers in (10, 100, 1000)}
    batch = {"input_ids": torch.ones(32, 4096, dtype=torch.long)}
    return [
        timed("convert DeepSeek-V3 671B", partial(mhc.transform, large)),
        timed("plan it for 16 ranks", partial(mhc.plan_pipeline, large, batch, 16, 32, "dualpipev")),
        *(
            timed(f"convert a Llama of {layers} layers", partial(mhc.transform, model))
            for layers, model in deep.items()
        ),
    ]
