"""Pipelines on gloo ranks against one process, in fp64 with random routing."""

import copy
import itertools
import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import schedules

import mhc_compile as mhc
from examples.gpt import GPT, GPTConfig
from mhc_compile.kernels import ops
from mhc_compile.passes.capture.recorder import main_output
from tests import zoo
from tests.helpers import assert_same, gradients, llama, randomise
from tests.ranks import on_ranks

SCHEDULES = ["1f1b", "interleaved", "zbv", "dualpipev"]


def plain(name, layers):
    torch.manual_seed(0)
    if name == "llama":
        return llama(layers, tie_word_embeddings=True)
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**zoo.GPT | {"n_layer": layers}))
    if name == "moe":
        config = transformers.MixtralConfig(
            **zoo.GQA | zoo.LOCAL_MOE | {"num_hidden_layers": layers}, experts_implementation="eager"
        )
        return transformers.MixtralForCausalLM(config)
    if name == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**zoo.TEXT | {"num_hidden_layers": layers}))
    if name == "gpt":
        return GPT(GPTConfig(n_layer=layers, width=16))
    model = zoo.ZOO[name].build()
    model.blocks = nn.ModuleList(
        type(model.blocks[0])() for _ in range(layers // 2 if name == "toy_looped" else layers)
    )
    return model


def converted(name, depth=4, **options):
    return randomise(mhc.transform(plain(name, depth).double().eval(), **options))


def batch(name, size=8, length=6):
    tokens, target = torch.randint(3, 90, (2, size, length), generator=torch.Generator().manual_seed(length))
    if name in ("llama", "gpt2", "moe", "bert"):
        return {
            "input_ids": tokens,
            "attention_mask": (torch.arange(length) >= torch.arange(size)[:, None] % 3).long(),
        }, target
    return {"tokens" if name == "gpt" else "input_ids": tokens}, target


def loss_fn(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def check(model, name, schedule, microbatches=4, lengths=(6,), **settings):
    model = copy.deepcopy(model)
    whole = copy.deepcopy(model)
    pipe = mhc.pipeline(
        model, batch(name)[0], schedule=schedule, microbatches=microbatches, loss_fn=loss_fn, **settings
    )
    for length in lengths:
        inputs, target = batch(name, length=length)
        want = loss_fn(main_output(whole(**inputs)), target)
        expected = gradients(whole, want)
        pipe.zero_grad()
        assert abs(pipe.step(target=target, **inputs) - want) < 1e-9, (name, schedule)
        got = {key: p.grad for key, p in pipe.named_parameters() if key in expected}
        assert_same(got, {key: expected[key] for key in got}, 1e-5)  # transformers takes its norms in fp32
        assert abs(pipe.evaluate(target=target, **inputs) - want) < 1e-9
    assert abs(pipe.clip_grad_norm_(1e-3) / nn.utils.clip_grad_norm_(whole.parameters(), 1e-3) - 1) < 1e-6
    assert_same(
        {key: model.get_parameter(key).grad for key in got}, {key: whole.get_parameter(key).grad for key in got}, 1e-5
    )
    assert dist.get_world_size() == 1 or len(got) < len(expected) or name == "toy_looped"
    return pipe


def every_schedule(name):
    model = converted(name, 2 * dist.get_world_size())
    for schedule in SCHEDULES:
        check(model, name, schedule, 2 * dist.get_world_size())


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("name", ["llama", "gpt2", "moe", "gpt"])
def test_every_schedule_matches_one_process(world, name):
    on_ranks(world, every_schedule, name)


def every_cut():
    model = converted("llama", 5)
    for cut in range(1, 5):
        check(model, "llama", "1f1b", cuts=[cut])
    for cuts in itertools.combinations(range(1, 5), 3):
        check(model, "llama", "dualpipev", cuts=cuts)


def other_models():
    for name in "toy_inline", "toy_inject", "toy_looped", "bert":
        check(converted(name), name, "1f1b")
    for options in (
        {"variant": "single-pass"},
        {"variant": "identity"},
        {"variant": "lite"},
        {"variant": "hc", "collapse": "learned"},
        {"streams": 1},
        {"layers": [1, 2]},
    ):
        check(converted("gpt2", **options), "gpt2", "1f1b" if "layers" in options else "zbv")
    check(converted("bert", variant="dual"), "bert", "1f1b")
    checkpointed = converted("llama").train()
    checkpointed.gradient_checkpointing_enable()
    check(checkpointed, "llama", "interleaved")


def changing_lengths():
    check(converted("llama"), "llama", "dualpipev", lengths=(6, 9, 4, 6))


def accumulation():
    inputs, target = batch("llama")
    pipe = check(converted("llama"), "llama", "zbv")
    pipe.zero_grad()
    pipe.step(target=target, **inputs)
    once = {name: 2 * p.grad for name, p in pipe.named_parameters()}
    pipe.step(target=target, **inputs)
    assert_same({name: p.grad for name, p in pipe.named_parameters()}, once, 1e-12)


def work_and_traffic():
    """No branch runs twice, no site's backward runs twice, and the bytes sent are the plan's."""
    for schedule in SCHEDULES:
        model, (inputs, target), seen = converted("gpt", 8, recompute=2), batch("gpt"), Counter()
        pipe = mhc.pipeline(model, inputs, schedule=schedule, microbatches=4, loss_fn=loss_fn)
        pipe.step(target=target, **inputs)
        for i, block in enumerate(model.blocks):
            block.mlp.register_forward_hook(lambda *_, i=i, seen=seen: seen.update([i]))
        with pytest.MonkeyPatch.context() as patch:
            spy(
                patch,
                schedules,
                "_batch_p2p",
                seen,
                lambda sends: sum(s.tensor.nbytes for s in sends if s.op is dist.isend),
            )
            spy(patch, ops, "read_backward", seen, lambda *_: 1)
            spy(patch, ops, "write_forward", seen, lambda x, ys, hs, after, text: after is not None)
            pipe.step(target=target, **inputs)
        stages = pipe.plan.stages
        own = [stage for stage in stages if stage.rank == dist.get_rank()]
        layers = [i for stage in own for i in stage.layers]
        assert {i: seen[i] for i in range(8) if seen[i]} == dict.fromkeys(layers, 4)
        assert seen["read_backward"] == 4 * 2 * len(layers)
        assert seen["_batch_p2p"] == 4 * sum(s.bytes_sent + stages[s.index - 1].bytes_sent for s in own)
        # One group a layer. A stage that waits for a gradient has replayed its last group by then.
        assert seen["write_forward"] == 4 * (len(layers) - sum(stage.bytes_sent > 0 for stage in own))


def spy(patch, owner, name, seen, amount):
    inner = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: seen.update({name: int(amount(*arguments))}) or inner(*arguments))


def from_the_meta_device():
    inputs, target, losses = *batch("llama"), []
    for cut in 1, 3:
        with torch.device("meta"):
            model = mhc.transform(plain("llama", 4))
        pipe = mhc.pipeline(model, inputs, microbatches=4, loss_fn=loss_fn, cuts=[cut])
        held = {i for i, layer in enumerate(model.model.layers) if not layer.mlp.up_proj.weight.is_meta}
        assert held == set(pipe.plan.stages[dist.get_rank()].layers)
        losses.append(pipe.step(target=target, **inputs))
        torch.optim.AdamW(mhc.param_groups(pipe)).step()
    assert losses[0] == losses[1]
    assert abs(losses[0] - torch.tensor(zoo.VOCAB).log()) < 0.2


@pytest.mark.parametrize(
    "scenario", [every_cut, other_models, changing_lengths, accumulation, work_and_traffic, from_the_meta_device]
)
def test_on_two_ranks(scenario):
    on_ranks(2, scenario)


def two_by_two():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    for schedule in "1f1b", "dualpipev":
        check(converted("llama"), "llama", schedule, mesh=mesh)


def test_with_data_parallelism():
    on_ranks(4, two_by_two)


def test_a_v_schedule_on_one_rank():
    on_ranks(1, every_schedule, "gpt")


def trainer(seed=1, **settings):
    (inputs, target), model = batch("llama"), randomise(converted("llama"), seed)
    pipe = mhc.pipeline(model, inputs, microbatches=4, loss_fn=loss_fn, **settings)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        loss = pipe.step(target=target, **inputs)
        optimizer.step()
        return loss.item()

    return pipe, optimizer, step


def resume(folder):
    pipe, optimizer, step = trainer(cuts=[1])
    for number in range(2):
        step()
        pipe.save(folder, optimizer, step=number, rates={"lr": [1]})
        (folder / "notes.txt").write_text("mine") if number == 0 and dist.get_rank() == 0 else None
    want = [step() for _ in range(3)]
    pipe, optimizer, step = trainer(seed=2, schedule="zbv")
    assert pipe.load(folder, optimizer) == {"step": 1, "rates": {"lr": [1]}}
    assert [step() for _ in range(3)] == pytest.approx(want, abs=1e-6)
    torch.save(want[0], folder.parent / f"loss{dist.get_rank()}")
    other = mhc.pipeline(converted("llama", sinkhorn_iters=5), batch("llama")[0], microbatches=4, loss_fn=loss_fn)
    with pytest.raises(mhc.CheckpointMismatch, match="sinkhorn_iters=20"):
        other.load(folder)


def loss_in_one_process(folder):
    model, (inputs, target) = randomise(converted("llama"), 3), batch("llama")
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    model.load_state_dict(state)
    return loss_fn(model(**inputs).logits, target).item()


def test_a_checkpoint_resumes_under_another_partition_or_in_one_process(tmp_path):
    on_ranks(2, resume, tmp_path / "checkpoint")
    assert loss_in_one_process(tmp_path / "checkpoint") == pytest.approx(torch.load(tmp_path / "loss0"), abs=1e-9)
    assert (tmp_path / "checkpoint" / "notes.txt").read_text() == "mine"


def die(folder, while_saving):
    pipe, optimizer, step = trainer()
    pipe.save(folder)
    step()
    if dist.get_rank() == 1:
        if while_saving:
            dcp.FileSystemWriter.write_data = lambda *_: os._exit(0)
        else:
            os._exit(0)  # with success, so that only the other rank's own error can end the job
    pipe.save(folder, optimizer) if while_saving else step()


@pytest.mark.parametrize("while_saving", [False, True])
def test_a_dead_rank_ends_the_job_and_spares_the_checkpoint(tmp_path, while_saving):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"(?i)connection|closed|timed out"):
        on_ranks(2, die, tmp_path / "checkpoint", while_saving)
    inputs, target = batch("llama")
    assert loss_in_one_process(tmp_path / "checkpoint") == pytest.approx(
        loss_fn(converted("llama")(**inputs).logits, target).item()
    )


def test_an_impossible_request_fails_before_any_communication(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(ValueError, match="8 stages, and the model has only 4 layers"):
        mhc.pipeline(converted("gpt"), batch("gpt")[0], loss_fn=loss_fn)
    assert not dist.is_initialized()
