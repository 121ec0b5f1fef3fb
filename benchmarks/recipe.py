"""Starts and routing rates beside the tuned plain model: `python -m benchmarks.recipe small large`."""

import sys
from functools import partial
from pydoc_data.topics import topics
from statistics import mean
from unittest import mock

import torch

import mhc_compile as mhc
from examples.gpt import GPT, GPTConfig
from mhc_compile.diagnostics.comparison import Trial
from mhc_compile.runtime import training

CPU = torch.device("cpu")
TEXT = "\n".join(topics.values())
SIZES = {"small": (4, 32, 1000, [4e-3, 8e-3, 1.6e-2]), "large": (6, 64, 600, [2e-3, 4e-3, 8e-3])}
"""Layers, width, steps of 1,024 bytes, and the rates to try."""
RECIPES = [(1, 0.1, False), (10, 0.1, False), (1, 1, False), (10, 10, False), (10, 0.1, True)]
"""The rates of `bias` and `alpha` beside the model's, and whether to start at read 0.7, mix 3 I and alpha 0.3."""


@torch.no_grad()
def open_up(model):
    for number, site in enumerate(mhc.report(model).sites):
        eye = torch.eye(4)
        site.connection.bias.copy_(
            torch.cat([(0.1 + 0.6 * eye[number % 4]).logit(), torch.zeros(4), 3 * eye.flatten()])
        )
        site.connection.alpha.fill_(0.3)


def losses(trial, build, lr, recipe=None):
    found = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = build()
        if recipe:
            mhc.transform(model)
            open_up(model) if recipe[2] else None
        with mock.patch.dict(training.RATES, zip(("bias", "alpha"), recipe or (), strict=False)):
            found.append(trial.run(model, seed, lr, lambda: None)[-1]["validation_loss"])
    return found


def main(size):
    layers, width, steps, rates = SIZES[size]
    trial = Trial(torch.frombuffer(bytearray(TEXT.encode()), dtype=torch.uint8), steps, 16, 64, CPU)
    build, plain = partial(GPT, GPTConfig(n_layer=layers, width=width, n_head=width // 16, context=64)), {}
    for lr in rates:
        plain[lr] = losses(trial, build, lr)
        print(f"{size}: plain at {lr:g}:", *(f"{x:.4f}" for x in plain[lr]), flush=True)
    best = min(rates, key=lambda lr: mean(plain[lr]))
    for recipe in RECIPES:
        print(f"{size}: {recipe} at {best:g}:", *(f"{x:.4f}" for x in losses(trial, build, best, recipe)), flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        main(argument)
