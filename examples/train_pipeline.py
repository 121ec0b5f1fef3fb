"""Trains the example GPT in pipeline stages, on CPU ranks or one GPU each.

torchrun --standalone --nproc-per-node 2 examples/train_pipeline.py [--schedule dualpipev] [--checkpoint DIR]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from gpt import GPT, GPTConfig

import mhc_compile as mhc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--schedule", default="dualpipev")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it exists, and save to it at the end")
arguments = parser.parse_args()
text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)  # Python's own manual


def batch(step):
    """The same on every rank."""
    starts = torch.randint(len(text) - 33, (16, 1), generator=torch.Generator().manual_seed(step))
    window = text[starts + torch.arange(33)].long()
    return window[:, :-1], window[:, 1:]


def loss_fn(logits, target):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


torch.manual_seed(0)
with torch.device("meta"):  # no rank ever holds all the weights
    model = mhc.transform(GPT(GPTConfig(n_layer=8, width=64)))
pipe = mhc.pipeline(model, {"tokens": batch(0)[0]}, schedule=arguments.schedule, microbatches=8, loss_fn=loss_fn)
optimizer = torch.optim.AdamW(mhc.param_groups(pipe), lr=3e-3)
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
