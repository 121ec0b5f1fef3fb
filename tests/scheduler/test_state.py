"""What a pipeline starts from, what it saves, and what it holds on to."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import mhc_compile as mhc
from tests import zoo
from tests.passes.small import WIDTH, Block, Net
from tests.plans import IDS
from tests.ranks import on_ranks
from tests.scheduler.test_losses import cross_entropy


def pipeline(model, **settings):
    return mhc.pipeline(model, (IDS,), "1f1b", 2, loss_fn=cross_entropy, **settings)


class WithGain(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.full((WIDTH,), 0.5))
        self.register_buffer("mask", torch.ones(WIDTH, dtype=torch.bool))

    def reset_parameters(self):
        for name in self.resets:
            getattr(self, name).data.fill_(1)


class Scaled(Net):
    def init_weights(self):
        for block in self.blocks:
            nn.init.normal_(block.b[3].weight, std=1e-3)


def from_the_meta_device():
    weights = []
    for cut in 1, 3:
        with torch.device("meta"):
            gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**zoo.GPT | {"n_layer": 4}))
            scaled = Scaled(layers=4)
        pipes = pipeline(gpt, cuts=[cut]), pipeline(scaled, cuts=[cut])
        weights.append({key: p for pipe in pipes for key, p in pipe.named_parameters()})
        own = 3 * dist.get_rank()
        assert gpt.transformer.h[own].mlp.c_proj.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.15)
        assert scaled.blocks[own].b[3].weight.std() < 2e-3
    assert all(torch.equal(p, weights[1][key]) for key, p in weights[0].items() if key in weights[1])
    for WithGain.resets, missing in (["mask"], "gain"), (["gain"], "mask"):
        with torch.device("meta"):
            model = Net(WithGain)
        with pytest.raises(ValueError, match=rf"blocks\.0\.{missing} was built on the meta device"):
            pipeline(model)


class Normalised(Block):
    def __init__(self):
        super().__init__()
        self.a = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(6))

    def get_extra_state(self):
        return {"note": 1}

    def set_extra_state(self, state):
        assert state == {"note": 1}


def saving(folder):
    pipe = pipeline(mhc.transform(Net(Normalised, 4), (IDS,)))
    optimizer = torch.optim.AdamW(pipe.parameters(), 1e-2)
    os.chdir(folder)
    pipe.save(".", optimizer)
    assert not optimizer.state
    for _ in range(3):
        pipe.step(IDS, target=IDS)
    optimizer.step()
    optimizer.param_groups[0]["lr"], before = 1e-5, pipe.evaluate(IDS, target=IDS)
    pipe.save(".", optimizer, rank=dist.get_rank())
    again = mhc.pipeline(mhc.transform(Net(Normalised, 4), (IDS,)), (IDS,), "zbv", 4, loss_fn=cross_entropy)
    other = torch.optim.AdamW(again.parameters())
    assert again.load(folder, other) == {"rank": dist.get_rank()} and other.param_groups[0]["lr"] == 1e-5
    assert again.evaluate(IDS, target=IDS).item() == pytest.approx(before.item())
    assert folder.samefile(".") and folder.stat().st_mode & 0o77 == 0 and len(list(folder.iterdir())) == 3


def test_from_the_meta_device():
    on_ranks(2, from_the_meta_device)


def test_saving(tmp_path):
    tmp_path.chmod(0o700)
    on_ranks(2, saving, tmp_path)


def unused_weight():
    model = Net()
    model.spare = nn.Linear(2, 2)
    pipe = pipeline(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("fsdp", "pp")))
    pipe.step(IDS, target=IDS)
    assert model.spare.weight.grad is None and model.head.weight.grad is not None


def test_a_weight_that_no_replica_uses_has_no_gradient():
    on_ranks(2, unused_weight)


def ending(store):
    pipe = pipeline(Net())
    pipe.step(IDS, target=IDS)
    rank = dist.get_rank()
    dist.destroy_process_group()
    assert not any("gloo_runloop" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)


def test_a_pipeline_lets_go_of_the_process_group(tmp_path):
    on_ranks(2, ending, tmp_path / "store")
