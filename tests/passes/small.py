"""A small model to vary, and the comparison of a conversion with its original."""

import copy

import torch
from torch import nn

import mhc_compile as mhc
from mhc_compile.passes.capture.recorder import output_tensors
from tests.helpers import assert_same

WIDTH = 8
IDS = torch.randint(32, (2, 5), generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class Block(nn.Module):
    flag = False

    def __init__(self):
        super().__init__()
        self.a, self.b = mlp(), mlp()

    def forward(self, x):
        x = x + self.a(x)
        return x + self.b(x)


class Net(nn.Module):
    def __init__(self, block=Block, layers=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, WIDTH), nn.Linear(WIDTH, 32)
        self.blocks = nn.ModuleList(block() for _ in range(layers))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def flagged(model):
    for module in model.modules():
        module.flag = True
    return model(IDS)


def behaviour(model, call):
    torch.manual_seed(0)
    outputs = output_tensors(call(model))
    own = {name: p for name, p in model.named_parameters() if "mhc" not in name}
    grads = torch.autograd.grad(sum(x.sin().sum() for x in outputs), list(own.values()), materialize_grads=True)
    return dict(enumerate(outputs)) | dict(zip(own, grads, strict=True))


def converts_exactly(plain, call=lambda model: model(IDS), inputs=None, **options):
    """Returns the converted model."""
    model = mhc.transform(copy.deepcopy(plain.double()), inputs, **options)
    assert_same(behaviour(model, call), behaviour(plain, call), 1e-9)
    return model
