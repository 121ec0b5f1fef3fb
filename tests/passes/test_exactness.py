"""What the graph alone would miss, the checks against the original, and models that real libraries have."""

import copy
import ctypes
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mhc_compile as mhc
from mhc_compile.passes import convert
from mhc_compile.passes.capture import recorder
from mhc_compile.passes.source import each
from tests import oracle
from tests.helpers import randomise
from tests.passes.small import IDS, WIDTH, Block, Net, converts_exactly, flagged, mlp

FLOATS = torch.randn(2, 5, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, as_view):
        return x.view_as(x) if as_view else x

    @staticmethod
    def backward(ctx, g):
        return -g.flip(-1), None


def raw_copy(x):
    x, y = x.contiguous(), torch.empty_like(x)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return raw_copy(x)

    @staticmethod
    def backward(ctx, g):
        return g


class EditsData(Block):
    def forward(self, x):
        x = x + self.a(x)
        x.data.clamp_(-1, 1)
        return x + self.b(x)


class EditsAnAlias(Block):
    def forward(self, x):
        x = x + self.a(x)
        x = x.contiguous()
        x[:, 0].mul_(2)
        return x + self.b(x)


class Reverses(Block):
    def forward(self, x):
        x = Reverse.apply(x + self.a(x), True)
        return Reverse.apply(x + self.b(x), False)


class LaunchesKernels(Block):
    def forward(self, x):
        x = x + self.a(Kernel.apply(x))
        return x + Kernel.apply(self.b(x))


class LaunchesRawKernels(Block):
    def forward(self, x):
        x = x + self.a(raw_copy(x))
        return x + raw_copy(self.b(x))


class Masked(Block):
    def forward(self, x, keep):
        x = x + self.a(x * keep)
        return x + self.b(x)


class MasksItsEmbedding(Net):
    def forward(self, ids):
        x = self.embed(ids)
        keep = (x.abs().sum(-1, keepdim=True) > 5).to(x.dtype)
        for block in self.blocks:
            x = block(x, keep)
        return self.head(x)


def fold(x):
    return x.flatten(0, 1), [x.shape[:2]]


class Folds(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x, sizes = fold(x)
            x = block(x).unflatten(0, sizes[0]).transpose(0, 1)
        return self.head(x)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, WIDTH))

    def forward(self, ids):
        return F.embedding(ids, self.weight)


def with_a_sparse_buffer():
    model = Net()
    model.register_buffer("chosen", torch.eye(3).bool().to_sparse())
    return model


@pytest.mark.parametrize(
    "make",
    [
        *(lambda block=block: Net(block) for block in (EditsData, EditsAnAlias, Reverses)),
        *(lambda block=block: Net(block) for block in (LaunchesKernels, LaunchesRawKernels)),
        lambda: MasksItsEmbedding(Masked),
        Folds,
        lambda: nn.Sequential(Lookup(), Block(), Block(), Block()),
        with_a_sparse_buffer,
    ],
)
def test_converts_exactly_with_every_site(make):
    report = mhc.report(converts_exactly(make()))
    assert (len(report.sites), {site.stack for site in report.sites}) == (6, {0})


class Looks(Block):
    def forward(self, x, context):
        values = self.b(context)
        return x + (self.a(x) @ values.mT).softmax(-1) @ values


class Queries(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.looks = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.ModuleList(Looks() for _ in range(3))

    def forward(self, context):
        x = self.query.expand(len(context), -1, -1)
        for look in self.looks:
            x = look(x, context)
        return x


def test_a_trunk_that_starts_as_a_parameter_keeps_its_first_site():
    assert len(mhc.report(converts_exactly(Queries(), lambda model: model(FLOATS), FLOATS)).sites) == 3


class ReadsOnlyAtTheEnd(Block):
    def forward(self, a, b):
        if self.flag:  # noqa: SIM108
            q = self.b(b)
        else:
            q = self.b(b)
        a = a + self.a(a) * q.mean(1, keepdim=True)
        if self.flag:
            return a, None
        return a, b + q


class AttendsJointly(Block):
    def forward(self, a, b):
        both = self.a(torch.cat([a, b], 1))
        a = a + both[:, : a.shape[1]]
        b = b + both.flip(1)[:, : b.shape[1]]
        return a, b


class TwoTrunks(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.blocks[-1].flag = True

    def forward(self, a, b):
        for block in self.blocks:
            a, b = block(a, b)
        return a, b


@pytest.mark.parametrize(("block", "sites"), [(ReadsOnlyAtTheEnd, 5), (AttendsJointly, 6)])
def test_two_trunks(block, sites):
    inputs = FLOATS, FLOATS[:, :3].flip(0)
    report = mhc.report(converts_exactly(TwoTrunks(block), lambda model: model(*inputs), inputs))
    assert len({site.connection for site in report.sites}) == sites


@pytest.mark.parametrize("blend", [torch.lerp, lambda x, y, gate: gate * y + (1 - gate) * x])
def test_a_blend_that_is_no_site_is_listed(blend):
    class Blends(Block):
        def forward(self, x):
            x = x + self.a(x)
            return blend(x, self.b(x), x.sigmoid())

    assert "not as `x + F(x)`" in str(mhc.report(converts_exactly(Net(Blends))))


def test_image_inputs_are_inferred_from_the_first_layer():
    class Patches(Net):
        image_size = 12

        def __init__(self):
            nn.Module.__init__(self)
            self.patch, self.position = nn.Conv2d(2, WIDTH, 4, 4), nn.Parameter(torch.randn(1, 9, WIDTH))
            self.blocks = nn.Sequential(Block(), Block())

        def forward(self, image):
            return self.blocks(self.patch(image).flatten(2).mT + self.position)

    assert len(mhc.report(mhc.transform(Patches())).sites) == 4


EDITED = """from tests.passes.small import Block
class Edited(Block):
    def forward(self, x):
        x = x + self.a(x)
        if self.flag:
            x = x * 1.0
        return x + self.b(x)
"""


def test_source_that_differs_from_the_loaded_code_is_refused_until_it_is_loaded_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited_since.py"
    path.write_text(EDITED)
    module = importlib.import_module(path.stem)
    path.write_text(EDITED.replace("1.0", "3.25"))
    with pytest.raises(mhc.UnsupportedModel, match="differs from the code that is loaded"):
        mhc.transform(Net(module.Edited))
    path.write_text(EDITED.replace("1.0", "0.125"))
    converts_exactly(Net(importlib.reload(module).Edited), flagged)


def test_the_probe_leaves_no_trace_in_weights_caches_or_generators():
    class Cache:
        def __init__(self):
            self.keys, self.total = [], torch.zeros(())

    class Quantises(Net):
        def forward(self, ids):
            logits = super().forward(ids)
            self.cache.keys.append(logits)
            self.cache.total += torch.rand((), generator=self.generator)
            if self.training:
                self.code.weight.data.lerp_(logits.detach()[0, :4, :WIDTH], 0.5)
                self.code.bias.data = self.code.bias.data + 1
            return logits

    model = Quantises()
    model.code, model.cache, model.generator = nn.Linear(WIDTH, 4), Cache(), torch.Generator()
    model.embed.max_norm = 0.5
    before, random_state = copy.deepcopy(model.state_dict()), model.generator.get_state()
    mhc.transform(model)
    assert all(torch.equal(model.state_dict()[name], value) for name, value in before.items())
    assert (model.cache.keys, model.cache.total) == ([], 0) and torch.equal(model.generator.get_state(), random_state)
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


def test_a_fault_of_the_probe_is_not_blamed_on_the_inputs(monkeypatch):
    monkeypatch.setattr(recorder, "describe", None)
    with pytest.raises(mhc.UnsupportedModel, match="The model runs, but mhc-compile failed"):
        mhc.transform(Net())


def test_a_mistake_that_both_rewrites_share_is_caught_by_the_original(monkeypatch):
    monkeypatch.setattr(recorder, "as_one_op", lambda cls, apply, args: apply(*args))
    monkeypatch.setattr(each, "_may_differ", lambda *_: False)

    class Loses(Block):
        def forward(self, x):
            x = Reverse.apply(x + self.a(x), True)
            return x + self.b(x)

    with pytest.raises(mhc.UnsupportedModel, match="gradients differ from the original's"):
        mhc.transform(Net(Loses))


def test_on_the_meta_device_the_ops_and_constants_are_compared(monkeypatch):
    class Counts(Block):
        def forward(self, x):
            x = x + self.a(x)
            x = x * (x.nbytes / 1000)
            return x + self.b(x)

    with torch.device("meta"):
        models = Net(Counts), Net(Counts)
    assert "without values, on the meta device" in str(mhc.report(mhc.transform(models[0])))
    monkeypatch.setattr(each, "_may_differ", lambda *_: False)
    monkeypatch.setattr(convert, "guard_unseen_code", lambda conversion: conversion)
    monkeypatch.setattr("mhc_compile.runtime.connection.check_caller", lambda: None)
    with pytest.raises(mhc.UnsupportedModel, match="shape and constants"):
        mhc.transform(models[1])


class PostNorm(Block):
    def forward(self, x):
        x = self.a[0](x + self.a[1:](x))
        return self.b[0](x + self.b[1:](x))


class Parallel(Block):
    def forward(self, x):
        return x + self.a(x) + self.b(x)


class Injects(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for i, block in enumerate(self.blocks):
            x = block(x + self.embed(ids.flip(1)) * i)
        return self.head(x)


class Crosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = mlp(), mlp()

    def forward(self, a, b):
        p = self.a(a)
        q = self.b(b)
        a = a + p * q.mean(1, keepdim=True)
        b = b + q * p.mean(1, keepdim=True)
        return a, b


def opened(connection, x):
    """The branch's input, and the function that closes the site."""
    read, write, mix = oracle.coefficients(x, connection.phi, connection.bias, connection.alpha)
    return oracle.weighted(read, x), lambda y: oracle.write(x, y, write, mix)


def expanded(x):
    return torch.stack([x] * 4, -2)


def post_norm_by_hand(model):
    x = expanded(model.embed(IDS))
    for block in model.blocks:
        for branch, connection in (block.a, block.a_mhc), (block.b, block.b_mhc):
            u, close = opened(connection, x)
            x = branch[0](close(branch[1:](u)))
    return model.head(x.mean(-2))


def parallel_by_hand(model):
    x = expanded(model.embed(IDS))
    for block in model.blocks:
        u, close = opened(block.a_mhc, x)
        x = close(block.a(u) + block.b(u))
    return model.head(x.mean(-2))


def injected_by_hand(model):
    x = expanded(model.embed(IDS))
    for i, block in enumerate(model.blocks):
        x = x + i * model.embed(IDS.flip(1)).unsqueeze(-2)
        for branch, connection in (block.a, block.a_mhc), (block.b, block.b_mhc):
            u, close = opened(connection, x)
            x = close(branch(u))
    return model.head(x.mean(-2))


def two_trunks_by_hand(model):
    a, b = expanded(FLOATS), expanded(FLOATS[:, :3])
    for block in model.blocks:
        (u, close_a), (v, close_b) = opened(block.a_mhc, a), opened(block.b_mhc, b)
        p, q = block.a(u), block.b(v)
        a, b = close_a(p * q.mean(1, keepdim=True)), close_b(q * p.mean(1, keepdim=True))
    return a.mean(-2), b.mean(-2)


@pytest.mark.parametrize(
    ("make", "inputs", "by_hand"),
    [
        (lambda: Net(PostNorm), (IDS,), post_norm_by_hand),
        (lambda: Net(Parallel), (IDS,), parallel_by_hand),
        (Injects, (IDS,), injected_by_hand),
        (lambda: TwoTrunks(Crosses), (FLOATS, FLOATS[:, :3].clone()), two_trunks_by_hand),
    ],
)
def test_whole_models_match_their_oracles_under_random_routing(make, inputs, by_hand):
    model, results = randomise(mhc.transform(make().double(), inputs)), []
    for output in model(*inputs), by_hand(model):
        outputs = recorder.output_tensors(output)
        results.append([*outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), list(model.parameters()))])
    assert all(torch.allclose(got, want, 1e-8, 1e-10) for got, want in zip(*results, strict=True))
