"""Trains the example GPT in pipeline stages, sharded and tensor-parallel, on CPU ranks or one GPU each.

torchrun --standalone --nproc-per-node 8 examples/train_pipeline.py --pp 2 --dp 2 --tp 2 [--compile] [--checkpoint DIR]
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from gpt import GPT, GPTConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel

import mhc_compile as mhc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pp", type=int, help="pipeline ranks; by default all that the other two leave")
parser.add_argument("--dp", type=int, default=1, help="data-parallel ranks, sharded with FSDP2")
parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks, which also split the sequence")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--schedule", default="dualpipev")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it exists, and save to it at the end")
arguments = parser.parse_args()
text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)  # Python's own manual


def batch(step):
    """The same on every rank."""
    starts = torch.randint(len(text) - 33, (16 * arguments.dp, 1), generator=torch.Generator().manual_seed(step))
    window = text[starts + torch.arange(33)].long()
    return window[:, :-1], window[:, 1:]


def loss_fn(logits, target):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


split, whole = Shard(1), Replicate()
TP_PLAN = {  # written for the plain GPT. One matrix makes q, k and v, so each rank attends with all heads.
    "blocks.0": parallel.PrepareModuleInput(input_layouts=whole, desired_input_layouts=split, use_local_output=True),
    "blocks.*.*_norm": parallel.SequenceParallel(),
    "blocks.*.attn.qkv": parallel.ColwiseParallel(input_layouts=split, output_layouts=whole),
    "blocks.*.attn.out": parallel.RowwiseParallel(input_layouts=whole, output_layouts=split),
    "blocks.*.mlp.0": parallel.ColwiseParallel(input_layouts=split),
    "blocks.*.mlp.2": parallel.RowwiseParallel(output_layouts=split),
    "norm": parallel.SequenceParallel(),
    "head": parallel.ColwiseParallel(input_layouts=split, output_layouts=whole),
}
pp = arguments.pp or int(os.environ["WORLD_SIZE"]) // (arguments.dp * arguments.tp)
sizes = {"pp": pp} | {name: size for name, size in (("fsdp", arguments.dp), ("tp", arguments.tp)) if size > 1}
device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

torch.manual_seed(0)
with torch.device("meta"):  # no rank ever holds all the weights
    model = mhc.transform(GPT(GPTConfig(n_layer=8, width=64)))
pipe = mhc.pipeline(
    model,
    {"tokens": batch(0)[0]},
    schedule=arguments.schedule,
    microbatches=8,
    loss_fn=loss_fn,
    mesh=mesh,
    tp_plan=TP_PLAN if "tp" in sizes else None,
    compile=arguments.compile,
)
optimizer = torch.optim.AdamW(mhc.param_groups(pipe, lr=3e-3))
resumes = arguments.checkpoint and arguments.checkpoint.exists()
first = pipe.load(arguments.checkpoint, optimizer)["step"] if resumes else 0
log = print if dist.get_rank() == 0 else lambda *_: None
log(pipe.plan)

for step in range(first, first + arguments.steps):
    tokens, target = batch(step)
    optimizer.zero_grad()
    loss = pipe.step(tokens=tokens, target=target)
    norm = pipe.clip_grad_norm_(1.0)
    optimizer.step()
    log(f"step {step:3}  loss {loss:.3f}  gradient norm {norm:.2f}")

if arguments.checkpoint:
    pipe.save(arguments.checkpoint, optimizer, step=first + arguments.steps)
dist.destroy_process_group()
