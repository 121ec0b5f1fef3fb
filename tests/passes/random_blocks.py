"""Random models made of sites, ops on the trunk and guards, held to the rule: exact or refused.

python -m tests.passes.random_blocks [count [first seed]]
"""

import copy
import itertools
import linecache
import random
import sys
import traceback
from collections import Counter
from unittest import mock

import torch

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import output_tensors

WIDTH = 8

SITES = [
    "x = x + self.{f}(x)",
    "x = self.{f}(x) + x",
    "r = x\nx = self.{f}(x)\nx = r + x",
    "r = x\nx = self.norm(x)\nx = r + F.dropout(self.{f}(x), 0.2, self.training)",
    "y = self.{f}(x)\nx = torch.add(x, y, alpha=0.5)",
    "x = self.norm(x + self.{f}(x))",
    "x = 1.5 * x + self.{f}(x)",
    "x = x + self.{f}(x) + self.extra(x)",
    "h = self.norm(x)\nr = h if {guard} else x\nx = r + self.{f}(h)",
    "r = x\nif {guard}:\n    r = F.normalize(r, dim=-1)\nx = r + self.{f}(x)",
    "y = self.{f}(x)\nif {guard}:\n    {op}\nx = x + y",
    "y = self.{f}(x)\nif {guard}:\n    return x\nx = x + y",
    "r = x\ny = self.{f}(x)\nif {guard}:\n    x = r + 2 * y\nelse:\n    x = r + y",
    "x = x + self.{f}(x) if not {guard} else x.tanh() + self.{f}(x)",
    "x = x + self.{f}(x.tanh() if {guard} else x)",
    "x = self.gate(x + self.{f}(x))",
]
OPS = [
    "x = F.normalize(x, dim=-1)",
    "x = x - x.mean()",
    "x = x - x.mean(-1, keepdim=True)",
    "x = x / x.shape[-1] ** 0.5",
    "x = x * (x.numel() / 100)",
    "n = x.size(-1); x = x / n",
    "x = x.softmax(-1)",
    "x = x.flip(-1)",
    "x = x.roll(1, -1)",
    "x = x.cumsum(-1) / 4",
    "x = x * self.scale",
    "x = x.clamp(-1, 1)",
    "x = self.norm(x)",
    "x = self.gate(x)",
    "x = self.extra(x)",
    "x = x + self.extra(x).mean(1, keepdim=True)",
    "x = F.dropout(x, 0.3, self.training)",
    "x = x + 0.1 * torch.randn_like(x)",
    "x = x.clone(); x[..., 0] = 0",
    "x = x.clone(); x[:, 0] *= 2",
    "x = x * 1; x.mul_(0.5)",
    "x = x * 1; x -= x.detach().amax(-1, keepdim=True)",
    "x = x * 1; x.data.clamp_(-1, 1)",
    "x = x * 1; v = x[..., :2]; v.mul_(2)",
    "x = x * 1; halve(x)",
    "s = x.abs().mean(-1, keepdim=True); x = x / (1 + s)",
    "a, b = x.chunk(2, -1); x = torch.cat([b, a], -1)",
    "h = x; x = h.sort(-1).values",
    "x = Reverse.apply(x)",
    "x = rescale(x)",
    "x = self.helper(x)",
    "x = x.transpose(0, 1).contiguous().transpose(0, 1)",
    "x = torch.where(x > 0, x, x / x.shape[2])",
    "x = x.float().to(x.dtype)",
    "self.aux = self.aux + x.square().sum()",
    "x = [t.softmax(-1) for t in (x,)][0]",
    "pair = (x, 2); x = pair[0].roll(pair[1], -1)",
]
WRAPPERS = [
    "{op}",
    "if {guard}:\n    {op}",
    "if {guard}:\n    {op}",
    "if not {guard}:\n    {op}\nelse:\n    {other}",
    "if {guard}:\n    return x",
    "if {guard}:\n    return x.softmax(-1)",
    "x = F.normalize(x, dim=-1) if {guard} else x",
    "for _ in range(2 * {guard}):\n    {op}",
    "if {guard} and x.std() > 0:\n    {op}",
]
IN_THE_LOOP = [
    "pass",
    "pass",
    "if {guard}:\n    {op}",
    "if {guard}:\n    kept.append(x)",
    "if {guard}:\n    kept.append(2 * x.mean(-1))",
    "kept = [*kept, x] if {guard} else kept",
    "kept += [x.softmax(-1)]",
    "if {guard} and i == 1:\n    break",
    "if {guard} and i == 1:\n    continue",
    "if {guard} and i == 1:\n    return x.sum(-1), kept",
    "if {guard} and i == 1:\n    return self.head(x), [x]",
    "if {guard}:\n    x = block(x)",
    "if i == 0:\n    {op}",
]
CALLS = [
    "x = block(x)",
    "x = self.blocks[i](x)",
    "x = checkpoint(block, x, use_reentrant=False) if {guard} else block(x)",
    "out = block(x)\nx = out[0] if isinstance(out, tuple) else out",
]
GUARDS = ["self.flags[0]", "self.flags[1]", "self.training"]

TEMPLATE = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -g.flip(-1)


def rescale(x):
    return x / x.norm(dim=-1, keepdim=True)


def halve(x):
    x[..., 1] /= 2


def mlp(width={width}):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))


class Gate(nn.Module):
    flags = (False, False)

    def forward(self, x):
        if self.flags[1]:
            x = F.normalize(x, dim=-1)
        return {gate}


class Parts(nn.Module):
    flags, aux = (False, False), 0

    def __init__(self):
        super().__init__()
        self.a, self.b, self.extra, self.norm, self.gate = mlp(), mlp(), mlp(), nn.LayerNorm({width}), Gate()
        self.scale = nn.Parameter(1 + torch.rand({width}))

    def helper(self, x):
        return x * x.shape[-1] ** -0.5


class Block(Parts):
    def forward(self, x):
{block}
        return x


class Net(Parts):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, {width}), nn.Linear({width}, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens):
        x, kept = self.embed(tokens), []
        for i, block in enumerate(self.blocks):
{loop}
        return self.head(x), kept

    def features(self, tokens):
        x, kept = self.embed(tokens), []
        for i, block in enumerate(self.blocks):
{other}
        return x[0, -1] @ x[1, -1], x, kept
"""


def source(seed):
    rng = random.Random(seed)

    def fill(pattern, **names):
        def op():
            separator = "; " if rng.random() < 0.1 else "\n" + "    " * (pattern != "{op}")
            return rng.choice(OPS).replace("; ", separator)

        return pattern.format(guard=rng.choice(GUARDS), op=op(), other=op(), **names)

    def indented(parts, depth):
        return "\n".join("    " * depth + line for part in parts for line in part.split("\n"))

    def loop():
        parts = [fill(rng.choice(CALLS)), *(fill(rng.choice(IN_THE_LOOP)) for _ in range(rng.randint(1, 2)))]
        return indented(rng.sample(parts, len(parts)), 3)

    block = [fill(rng.choice(SITES), f=name) for name in "ab"]
    for _ in range(rng.randint(1, 3)):
        block.insert(rng.randint(0, len(block)), fill(rng.choice(WRAPPERS)))
    gate = rng.choice(["x", "x * 0.9"])
    text = TEMPLATE.format(width=WIDTH, gate=gate, block=indented(block, 2), loop=loop(), other=loop())
    return text, rng.choice(
        [{}, {}, {}, {"layers": [0, 1]}, {"layers": [1, 2]}, {"variant": "single-pass"}, {"streams": 2}]
    )


def in_logical_order(draw):
    """PyTorch lays random numbers out by strides, and a site does not keep those of a transposed trunk."""
    return lambda x, *args, **kwargs: draw(x.contiguous(), *args, **kwargs)


@mock.patch("torch.randn_like", in_logical_order(torch.randn_like))
@mock.patch("torch.nn.functional.dropout", in_logical_order(torch.nn.functional.dropout))
def behaviour(model, method, flags, training):
    for module in model.modules():
        module.flags, module.aux = flags, 0
    torch.manual_seed(0)
    outputs = output_tensors(getattr(model.train(training), method)(torch.randint(32, (2, 5))))
    outputs += [module.aux for module in model.modules() if torch.is_tensor(module.aux)]
    own = [parameter for name, parameter in model.named_parameters() if "mhc" not in name]
    grads = torch.autograd.grad(sum(x.sin().sum() for x in outputs), own, materialize_grads=True)
    return [*outputs, torch.cat([grad.flatten() for grad in grads])]


def model_of(seed):
    """A function that builds the model, and the options to convert it with."""
    (text, options), name = source(seed), f"random_block_{seed}.py"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    namespace = {"__name__": f"random_block_{seed}"}
    exec(compile(text, name, "exec"), namespace)
    return lambda: namespace["Net"]().double(), options


def outcome(seed):
    """ "exact", "partly refused" or "refused". Anything else raises."""
    (build, options), name = model_of(seed), f"random_block_{seed}.py"
    torch.manual_seed(seed)
    plain, result = build(), "exact"
    try:
        model = mhc.transform(copy.deepcopy(plain), **options)
    except mhc.UnsupportedModel as error:
        assert error.file == name and error.line, error
        return "refused"
    except ValueError as error:  # the blocks' own early returns leave fewer layers than were chosen
        assert "does not fit this model" in str(error)
        return "refused"
    flag_sets = itertools.product([False, True], repeat=2)
    for case in itertools.product(["forward", "features"], flag_sets, [False, True]):
        try:
            want = behaviour(plain, *case)
        except RuntimeError:  # the model is at fault, as when it edits in place what a backward pass needs
            continue
        try:
            got = behaviour(model, *case)
        except mhc.UnsupportedModel as error:
            assert error.file == name and error.line, f"{case}: {error}"
            result = "partly refused"
            continue
        assert [x.shape for x in got] == [x.shape for x in want], case
        for ours, theirs in zip(got, want, strict=True):  # some ops round to fp32
            assert not theirs.isfinite().all() or (ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-9, case
    return result


def main(count=5000, first=0):
    counts = Counter()
    for seed in range(first, first + count):
        try:
            counts[outcome(seed)] += 1
        except Exception as error:
            counts["WRONG" if isinstance(error, AssertionError) else "CRASHED"] += 1
            print(f"seed {seed}: {traceback.format_exception_only(error)[-1][:200]}".rstrip(), flush=True)
    print(dict(counts))
    return counts["WRONG"] + counts["CRASHED"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
