"""Compiles the example GPT with mHC and trains it briefly, on a GPU if there is one.

python examples/train.py [--steps 100] [--fp16] [--compile]
"""

import argparse
from pydoc_data.topics import topics

import torch
from gpt import GPT, GPTConfig
from rich.progress import track

import mhc_compile as mhc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--fp16", action="store_true", help="fp16 with a gradient scaler, in place of bf16")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="by default, only on a GPU")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = mhc.transform(GPT(GPTConfig())).to(device)
print(mhc.report(model))
compiles = device == "cuda" if arguments.compile is None else arguments.compile
forward = torch.compile(model, backend="mhc") if compiles else model

text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)  # Python's own manual
optimizer = torch.optim.AdamW(mhc.param_groups(model, weight_decay=0.1, lr=3e-3), betas=(0.9, 0.95))
schedule = mhc.warm_up_then_cosine(optimizer, arguments.steps, warm_up=0.05)
scaler = torch.amp.GradScaler(device, enabled=arguments.fp16)
routing = [parameter for _, parameter in mhc.routing_parameters(model)]
dtype = torch.float16 if arguments.fp16 else torch.bfloat16

for step in track(range(arguments.steps), "training"):
    window = text[torch.randint(len(text) - 65, (16, 1)) + torch.arange(65)].to(device, torch.long)
    with torch.autocast(device, dtype, enabled=device == "cuda" or arguments.fp16):
        logits = forward(window[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), window[:, 1:].flatten())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(routing, 0.5)  # on its own first, so that it cannot crowd out the rest
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    if step % 20 == 0 or step == arguments.steps - 1:
        with torch.no_grad(), mhc.monitor(model) as watching:
            model(window[:, :-1])
        spread, gain = (watching.scalars()[f"mhc/{key}"] for key in ("spread", "composite_backward_gain"))
        print(f"step {step:4}  loss {loss.item():.3f}  spread {spread:.3f}  gain {gain:.3f}")
