"""Tensor and sequence parallelism on gloo ranks, against one process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import mhc_compile as mhc
from tests.helpers import assert_same, randomise
from tests.passes.small import Net
from tests.plans import IDS, assert_gradients, decoder, sequence_plan, whole
from tests.ranks import on_ranks


def check(model, reference, run=None, ids=IDS):
    want, got = reference(IDS, labels=IDS).loss, (run or model)(ids, labels=ids).loss
    want.backward()
    got.backward()
    assert ids is not IDS or abs(got - want) < 1e-6
    assert_gradients(model.named_parameters(), reference)


def sequence_parallel(name):
    mesh = init_device_mesh("cpu", (2,))
    cases = [(True, False, {}), (False, False, {"collapse": "learned"}), (False, True, {"variant": "single-pass"})]
    for local, named, options in [*cases, (True, True, {"collapse": "learned", "recompute": 3})]:
        reference = decoder(name, **options)
        plan = sequence_plan(name, local) | ({"model.layers.*.*_mhc": SequenceParallel()} if named else {})
        check(parallelize_module(copy.deepcopy(reference), mesh, plan), reference)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_sequence_parallelism(name):
    on_ranks(2, sequence_parallel, name)


def small_plan(local):
    branch = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1), use_local_output=local),
    }
    return branch, {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=local),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


def small(how, local=True, **options):
    torch.manual_seed(0)
    reference, mesh = randomise(mhc.transform(Net(layers=2), **options)), init_device_mesh("cpu", (2,))
    model, (branch, ends) = copy.deepcopy(reference), small_plan(local)
    for block in model.blocks:
        if how == "by block":
            parallelize_module(block, mesh, {f"[ab].{path}": style for path, style in branch.items()})
        else:
            for part in block.a, block.b:
                parallelize_module(part, mesh, branch)
    parallelize_module(model, mesh, ends)
    reference(IDS).sin().sum().backward()
    return model, reference, mesh


def plans_in_pieces():
    model, reference, mesh = small("by block", collapse="learned")
    model(IDS).sin().sum().backward()
    assert_gradients(model.named_parameters(), reference, 1e-4)

    model, reference, mesh = small("by branch")
    with pytest.raises(mhc.UnsupportedModel, match=r"replicate_routing\(model, mesh, split_tokens=True\)"):
        model(IDS)
    mhc.replicate_routing(model, mesh, split_tokens=True)
    model(IDS).sin().sum().backward()
    assert_gradients(model.named_parameters(), reference, 1e-4)

    model, reference, mesh = small("by branch", local=False)
    plain = parallelize_module(Net(layers=2), mesh, small_plan(False)[1])
    parallelize_module(plain, mesh, {f"blocks.*.[ab].{k}": style for k, style in small_plan(False)[0].items()})
    counts = []
    for each in model, plain:
        with CommDebugMode() as seen:
            each(IDS).sin().sum().backward()
        counts.append(seen.get_comm_counts())
    assert counts[0] == counts[1]
    assert_gradients(model.named_parameters(), reference, 1e-4)


def gathered_before_the_collapse():
    reference, plan = decoder("llama", collapse="learned"), sequence_plan("llama")
    del plan["model.norm"], plan["lm_head"]
    plan = {"model.layers.1": PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())} | plan
    check(parallelize_module(copy.deepcopy(reference), init_device_mesh("cpu", (2,)), plan), reference)


def compiled():
    for local in True, False:
        model, reference, _ = small("by block", local)
        torch.compile(model, backend="mhc", fullgraph=True)(IDS).sin().sum().backward()
        assert_gradients(model.named_parameters(), reference, 1e-4)


@pytest.mark.parametrize(
    "scenario", [plans_in_pieces, gathered_before_the_collapse, pytest.param(compiled, marks=pytest.mark.slow)]
)
def test_on_two_ranks(scenario):
    on_ranks(2, scenario)


def with_fsdp(name, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def sharded():
        model = parallelize_module(decoder(name), mesh["tp"], sequence_plan(name))
        model = mhc.fully_shard(model, mesh=mesh["dp"])
        return model, torch.optim.AdamW(mhc.param_groups(model), 1e-2, eps=1e-3, foreach=name == "llama")

    (model, optimizer), reference = sharded(), decoder(name)
    own = IDS.chunk(2)[mesh["dp"].get_local_rank()]
    model(own, labels=own).loss.backward()
    (sum(reference(ids, labels=ids).loss for ids in IDS.chunk(2)) / 2).backward()
    assert_gradients(model.named_parameters(), reference)
    if name == "llama":  # the other plan leaves the experts off the mesh, which torch's clipping cannot take
        norms = [whole(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)) for each in (model, reference)]
        assert abs(norms[0] / norms[1] - 1) < 1e-5
    optimizer.step()
    torch.optim.AdamW(mhc.param_groups(reference), 1e-2, eps=1e-3).step()
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    model, optimizer = sharded()
    dcp.load(state := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    assert_same({key: whole(p) for key, p in model.named_parameters()}, dict(reference.named_parameters()), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_with_fsdp2_clipping_an_optimizer_and_a_checkpoint(name, tmp_path):
    on_ranks(4, with_fsdp, name, tmp_path)


def loaded_by_transformers(folder):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    settings = transformers.distributed.DistributedConfig(tp_size=2)
    model = mhc.from_pretrained(folder, distributed_config=settings)
    assert any(hasattr(p, "placements") for p in model.parameters())
    check(model, mhc.from_pretrained(folder))
    model.save_pretrained(folder / "again")
    assert_same(mhc.from_pretrained(folder / "again").state_dict(), mhc.from_pretrained(folder).state_dict(), 0)


def test_transformers_own_tensor_parallel_loading(tmp_path):
    decoder("llama", collapse="learned").save_pretrained(tmp_path)
    on_ranks(2, loaded_by_transformers, tmp_path)
