"""Stages together with FSDP2, tensor parallelism and compilation, against one process."""

import logging

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import mhc_compile as mhc
from tests.helpers import assert_same
from tests.plans import IDS, assert_gradients, decoder, sequence_plan, whole
from tests.ranks import on_ranks

BATCH = {"input_ids": IDS, "labels": IDS}


def together(name, sizes, schedule, folder, local=True, compile=False):
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    settings = {"tp_plan": sequence_plan(name, local)} if "tp" in sizes else {}
    config, parts = {"tie_word_embeddings": name == "llama"}, 4 * sizes.get("fsdp", 1)

    def build():
        pipe = mhc.pipeline(decoder(name, 4, config), BATCH, schedule, 4, mesh=mesh, compile=compile, **settings)
        return pipe, torch.optim.AdamW(mhc.param_groups(pipe), 1e-2, eps=1e-3)

    (pipe, optimizer), reference = build(), decoder(name, 4, config)
    assert "fsdp" not in sizes or all(p.placements[0].dim == 0 for p in pipe.parameters())
    for _ in range(2):  # the gradients add up
        (want := sum(reference(ids, labels=ids).loss for ids in IDS.chunk(parts)) / parts).backward()
        assert abs(pipe.step(**BATCH) - want) < 1e-6
        assert_gradients(pipe.named_parameters(), reference)
    assert abs(pipe.clip_grad_norm_(0.1) / torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1) - 1) < 1e-5
    optimizer.step()
    torch.optim.AdamW(mhc.param_groups(reference), 1e-2, eps=1e-3).step()
    got = {key: whole(p) for key, p in pipe.named_parameters()}
    assert_same(got, {key: reference.get_parameter(key) for key in got}, 1e-5)
    if not compile:
        pipe.save(folder, optimizer)
        again, other = build()
        again.load(folder, other)
        for each, its_optimizer in (pipe, optimizer), (again, other):
            each.zero_grad()
            each.step(**BATCH)
            its_optimizer.step()
        assert pipe.evaluate(**BATCH) == again.evaluate(**BATCH) != want


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "schedule", "local"),
    [
        ("llama", {"pp": 2, "tp": 2}, "zbv", False),
        ("mixtral", {"pp": 2, "tp": 2}, "1f1b", True),
        ("llama", {"fsdp": 2, "pp": 2}, "dualpipev", True),
        ("mixtral", {"pp": 2, "fsdp": 2}, "interleaved", True),
        ("llama", {"pp": 2, "fsdp": 2, "tp": 2}, "1f1b", True),
    ],
)
def test_a_mesh(name, sizes, schedule, local, tmp_path):
    on_ranks(2 ** len(sizes), together, name, sizes, schedule, tmp_path, local)


def compiled(name, schedule):
    messages = []
    logging.getLogger("mhc_compile").setLevel(logging.INFO)
    logging.getLogger("mhc_compile").addFilter(lambda record: messages.append(record.args))
    together(name, {"pp": 2}, schedule, None, compile=True)
    assert name != "llama" or max(messages)[0] == (3 if schedule == "1f1b" else 1)  # boundaries in one graph


@pytest.mark.slow
@pytest.mark.parametrize(("name", "schedule"), [("llama", "1f1b"), ("mixtral", "zbv")])
def test_compiled_stages(name, schedule):
    on_ranks(2, compiled, name, schedule)
