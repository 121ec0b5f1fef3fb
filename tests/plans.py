"""Tiny decoders, and tensor-parallel plans in torchtitan's style that were written for the plain ones."""

import torch
import transformers
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
)
from transformers.models.mixtral import modeling_mixtral

import mhc_compile as mhc
from tests.helpers import assert_same, randomise

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
IDS = torch.randint(32, (8, 6), generator=torch.Generator().manual_seed(0))


def decoder(name, layers=2, config=None, **options):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": layers, "use_cache": False, "attn_implementation": "eager"} | (config or {})
    if name == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    else:
        experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
        settings = transformers.MixtralConfig(**sizes | experts, experts_implementation="eager")
        model = modeling_mixtral.MixtralForCausalLM(settings)
    return randomise(mhc.transform(model.double(), **options))


def sequence_plan(name, local=True):
    split, whole, out = Shard(1), Replicate(), {"use_local_output": local}
    block = {
        "input_layernorm": SequenceParallel(),
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": split}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(output_layouts=split, **out),
        "post_attention_layernorm": SequenceParallel(),
    }
    if name == "llama":
        block["mlp"] = PrepareModuleInput(input_layouts=split, desired_input_layouts=whole)
        block |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
        block["mlp.down_proj"] = RowwiseParallel(output_layouts=split, **out)
    else:
        block["mlp"] = PrepareModuleInputOutput(
            input_layouts=split,
            desired_input_layouts=whole,
            use_local_input=True,
            output_layouts=whole,
            desired_output_layouts=split,
            **out,
        )
    return {
        "model.embed_tokens": RowwiseParallel(input_layouts=whole),
        "model.layers.0": PrepareModuleInput(input_layouts=whole, desired_input_layouts=split, **out),
        **{f"model.layers.*.{path}": style for path, style in block.items()},
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=split, output_layouts=whole),
    }


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def assert_gradients(named_parameters, reference, tolerance=1e-5):
    """transformers takes its norms in fp32."""
    got = {name: whole(p.grad) for name, p in named_parameters}
    assert not (missing := [name for name, grad in got.items() if grad is None]), missing
    assert_same(got, {name: reference.get_parameter(name).grad for name in got}, tolerance)
