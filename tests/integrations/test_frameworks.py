"""Trainer, DDP and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mhc_compile as mhc
from mhc_compile.kernels import ops
from tests.helpers import assert_same, converted, gradients, llama, randomise
from tests.ranks import on_ranks
from tests.zoo import tokens


def test_trainer_resumes(tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(16)["input_ids"]]

    def train(seed, resume):
        model = randomise(converted("llama"), seed)
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            report_to=[],
            use_cpu=True,
        )
        transformers.Trainer(model, settings, train_dataset=data).train(resume)
        return dict(model.named_parameters())

    want = train(1, None)
    assert_same(dict(mhc.from_pretrained(tmp_path / "checkpoint-4").named_parameters()), want, 0)
    assert_same(train(2, str(tmp_path / "checkpoint-2")), want, 1e-6)


def cpu_mesh():
    """FSDP2's default mesh is on a GPU if there is one, and these ranks and their inputs are on the CPU."""
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard(model, **settings):
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=cpu_mesh(), **settings)
    return model


def data_parallel():
    whole, ids = randomise(mhc.transform(llama(3), recompute=4, collapse="learned")), tokens(4)["input_ids"]
    want, own = gradients(whole, whole(ids, labels=ids).loss), ids.chunk(2)[dist.get_rank()]
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    for _ in range(2):
        assert_same(gradients(ddp.module, ddp(own, labels=own).loss), want)

    model, replays, write = shard(copy.deepcopy(whole)), [], ops.write_forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "write_forward", lambda x, ys, *rest: replays.append(len(ys)) or write(x, ys, *rest))
        assert_same(
            {name: grad.full_tensor() for name, grad in gradients(model, model(own, labels=own).loss).items()}, want
        )
    assert max(replays) == 3  # the group spans two sharded blocks

    low = copy.deepcopy(whole).bfloat16()
    logits = low(own).logits
    mhc.fully_shard(low, mesh=cpu_mesh())
    for model in shard(copy.deepcopy(whole), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), low:
        model.model.rotary_emb.bfloat16()
        output = model(own, labels=own)
        assert torch.equal(output.logits, logits)  # so the routing's values were not rounded
        output.loss.backward()
        assert {(p.dtype, p.grad.dtype) for _, p in mhc.routing_parameters(model)} == {(torch.float32, torch.float32)}


@pytest.mark.device
def test_ddp_and_fsdp2_on_two_ranks():
    on_ranks(2, data_parallel)
