"""What users wait for on a CPU, on one thread and on two: `python -m benchmarks.cpu [PART ...]`."""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import mhc_compile as mhc
from benchmarks import loading, shapes, site, whole
from examples.gpt import GPT, GPTConfig
from mhc_compile.diagnostics import measure

CPU = torch.device("cpu")


def sites():
    for tokens, width in sorted(shapes.CPU_TUNED + shapes.CPU_UNTUNED, key=lambda shape: shape[0] * shape[1]):
        rows = site.run(tokens, width, ["backend", "eager", "inductor"], torch.float32)
        ours, eager, peer = (1e3 * row["train_wall"] for row in rows)
        yield f"{tokens} x {width}: Inductor {peer:.3g} ms, backend {peer / ours:.2f}x, eager {peer / eager:.2f}x"


def _added(steps, repeats):
    plain, *others = measure.wall_seconds(steps, CPU, repeats).values()
    added = (f"{name} {seconds / plain - 1:+.0%}" for name, seconds in zip(list(steps)[1:], others, strict=True))
    return f"plain {1e3 * plain:.3g} ms, {', '.join(added)}"


def token():
    """A model of SmolLM2-135M's sizes, generating 16 tokens."""
    import transformers

    for dtype in torch.float32, torch.bfloat16:
        plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**loading.SIZES)).to(dtype).eval()
        models, prompt = (
            {"plain": plain, "mHC": mhc.transform(copy.deepcopy(plain))},
            torch.ones(1, 4, dtype=torch.long),
        )
        settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
        yield f"{dtype}: " + _added({name: partial(m.generate, prompt, **settings) for name, m in models.items()}, 9)


def example():
    """A step of `examples/train.py`, with AdamW."""
    tokens = torch.randint(256, (16, 64))

    def stepper(model, backend):
        optimizer = torch.optim.AdamW(mhc.param_groups(model))
        run = torch.compile(model, backend=backend) if backend else model

        def step():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(run(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()

        return step

    for plain, ours in (None, None), ("inductor", "mhc"):
        steps = {"plain": stepper(GPT(GPTConfig()), plain), "mHC": stepper(mhc.transform(GPT(GPTConfig())), ours)}
        yield f"{'compiled' if ours else 'eager'}: {_added(steps, 21)}"


def _in_new_process(script, **environment):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True)
    return float(output.split()[-1]) if output.strip()[-1:].isdigit() else time.perf_counter() - start


def _first_step(converted):
    model = whole.llama(32, 128, vocab_size=256)
    start = time.perf_counter()
    compiled = torch.compile(model, backend=mhc.backend(model) if converted else "inductor")
    compiled(torch.randint(256, (1, 128)))[0].sum().backward()
    print(time.perf_counter() - start)


def first_step():
    """Converting a Llama of 32 layers and its first compiled step, with empty caches."""
    times = []
    for converted in False, True:
        with tempfile.TemporaryDirectory() as cache:
            script, threads = f"import benchmarks.cpu as b; b._first_step({converted})", str(torch.get_num_threads())
            times.append(
                _in_new_process(script, TORCHINDUCTOR_CACHE_DIR=cache, XDG_CACHE_HOME=cache, OMP_NUM_THREADS=threads)
            )
    yield f"plain {times[0]:.1f} s, mHC {times[1] / times[0]:.2f}x"


_FIRST_SITE = """
import time, torch, mhc_compile as mhc
site, x, start = mhc.Connection(64), torch.ones(9, 256, requires_grad=True), time.perf_counter()
u, skip = site(x)
skip.write(u).sum().backward()
print(time.perf_counter() - start)
"""


def start_up():
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_in_new_process(_FIRST_SITE, XDG_CACHE_HOME=cache) for _ in range(2))
    yield f"the first training step of a site: {cold:.2f} s, and {warm:.2f} s from the cache"
    scripts = {
        "import torch": "import torch",
        "import mhc_compile": "import mhc_compile",
        "--help": "import sys; from mhc_compile.cli.app import main; sys.argv[1:] = ['--help']; main()",
    }
    for name, script in scripts.items():
        yield f"{name}: {statistics.median(_in_new_process(script) for _ in range(5)):.2f} s"


PARTS = {part.__name__: part for part in (sites, token, example, first_step, start_up)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        for threads in (2,) if name == "start_up" else (1, 2):
            torch.set_num_threads(threads)
            for line in PARTS[name]():
                print(f"{name}, {threads} thread{'s' * (threads > 1)}: {line}", flush=True)
