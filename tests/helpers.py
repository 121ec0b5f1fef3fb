"""Small things that many tests need."""

import torch
import transformers

import mhc_compile as mhc
from tests import oracle
from tests.zoo import GQA, ZOO

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENGINES = ["torch", "triton"] + ["cpu"] * (DEVICE == "cpu")
FAMILIES = {"llama": "AutoModelForCausalLM", "bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}
"""A decoder, an encoder and an encoder-decoder, with the Auto class of each."""


@torch.no_grad()
def randomise(model, seed=1):
    """Moves the routing far from its start, where a fault that loses streams cannot hide."""
    generator = torch.Generator().manual_seed(seed)
    connections = dict.fromkeys(site.connection for site in mhc.report(model).sites)
    for module in [*connections, *(m for m in model.modules() if isinstance(m, mhc.Streams))]:
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator).to(parameter)
            spread = 0.3 if module.options.variant == "hc" else 1
            parameter.copy_(
                {"phi": noise / parameter.shape[-1] ** 0.5, "bias": spread * noise, "alpha": 0.5 + 0.1 * noise}[name]
            )
    return model


def build(name, seed=0):
    torch.manual_seed(seed)
    return ZOO[name].build().eval()


def converted(name, **options):
    return randomise(mhc.transform(build(name), **options))


def llama(layers=2, **config):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**GQA | {"num_hidden_layers": layers} | config))


def gradients(model, loss):
    """The gradient of `loss` for each trainable parameter, by name."""
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same(got, want, tolerance=1e-4):
    """Compares two dicts of tensors. A tensor that is tiny beside the others is judged on their scale."""
    assert got.keys() == want.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in want.values())
    errors = {name: oracle.error(got[name], tensor) * min(1, tensor.norm() / floor) for name, tensor in want.items()}
    assert all(error <= tolerance for error in errors.values()), max(errors.items(), key=lambda item: item[1])
