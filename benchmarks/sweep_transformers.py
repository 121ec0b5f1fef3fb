"""Converts every causal-LM class of transformers that runs at a tiny size.

    python -m benchmarks.sweep_transformers [model_type ...]

`sweeping.outcome` says when a conversion counts. This sweep also wants at least one site a layer.
"""

import sys

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks import sweeping

SIZES = {
    32: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim embed_dim embedding_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank expert_ffn_hidden_size o_lora_rank",
    8: "head_dim d_head v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input kv_channels "
    "global_head_dim mamba_d_head mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "linear_num_key_heads linear_num_value_heads num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "encoder_layers zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace n_groups",
    0: "num_kv_shared_layers",
    128: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def shrink(config, keep=()):
    """The arguments of a tiny config like `config`."""
    defaults, arguments = config.to_dict(), {}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in defaults.items():
        if name in config.sub_configs and getattr(config, name, None) is not None:
            arguments[name] = getattr(config, name).to_dict() | shrink(getattr(config, name), keep)
        elif name in SMALL and name not in keep and (type(value) is int or (value is None and "size" not in name)):
            arguments[name] = SMALL[name]
        elif name.endswith("token_id") and type(value) is int and value >= 128 and "vocab_size" not in keep:
            arguments[name] = 1
        elif isinstance(value, list) and len(value) == depth and "num_hidden_layers" not in keep:
            arguments[name] = (list(dict.fromkeys(value)) * 4)[:4] if isinstance(value[0], str) else value[:4]
    return arguments


def tiny_model(cls):
    """Tries a few ways to shrink the class's default config. Returns None if none of them runs."""
    depths = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    for keep in (), ("head_dim",), depths, ("head_dim", "kv_channels", "qk_rope_head_dim", "rotary_dim", "vocab_size"):
        try:
            config = cls.config_class(**shrink(cls.config_class(), keep))
            with torch.device("meta"):
                if sum(p.numel() for p in cls(config).parameters()) > 6e7:
                    continue
            model = cls(config).eval()
            if run(model)[0].isfinite().all():
                return model
        except Exception:
            continue
    return None


@torch.no_grad()
def run(model):
    torch.manual_seed(0)
    output = model(input_ids=torch.randint(3, 100, (3, 5)), output_hidden_states=True, use_cache=False)
    return [output.logits, *(x for x in getattr(output, "hidden_states", None) or () if torch.is_tensor(x))]


def main(chosen):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    names = sorted({name for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if not chosen or kind in chosen})

    def attempt(name):
        model = tiny_model(getattr(transformers, name, None))
        return model and sweeping.outcome(model, None, run, fewest_sites=len(run(model)) - 2)

    return sweeping.sweep(f"transformers {transformers.__version__}", names, attempt)


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
