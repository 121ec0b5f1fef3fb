"""Converts small Transformers of timm and diffusers: `python -m benchmarks.sweep_vision [name ...]`.

Neither library is a dependency: `pip install timm diffusers`. For timm it takes a small model of each of some
families with attention or token mixing, shrunk where its constructor allows, and gives `transform` no example inputs.
"""

import sys
from contextlib import suppress

import diffusers
import timm
import torch

from benchmarks import sweeping
from mhc_compile.passes.capture.recorder import output_tensors

FAMILIES = (
    "beit_base_patch16_224 cait_xxs24_224 convit_tiny crossvit_tiny_240 davit_tiny deit3_small_patch16_224 "
    "deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 focalnet_tiny_srf gcvit_xxtiny gmlp_ti16_224 "
    "hiera_tiny_224 levit_128s maxvit_pico_rw_256 mixer_s32_224 mobilevit_xxs mvitv2_tiny nest_tiny pit_ti_224 "
    "poolformer_s12 pvt_v2_b0 resmlp_12_224 swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 tiny_vit_5m_224 "
    "tnt_s_patch16_224 twins_svt_small vit_tiny_patch16_224 vit_relpos_small_patch16_224 volo_d1_224 "
    "xcit_nano_12_p16_224 coat_lite_tiny sequencer2d_s mambaout_femto "
)


def timm_outcome(name):
    for sizes in {"depth": 3}, {"depths": (2, 2, 2, 2)}, {"num_blocks": 3}, {}:
        with suppress(TypeError, AssertionError, ValueError, IndexError):
            model = timm.create_model(name, num_classes=10, drop_path_rate=0.2, **sizes).eval()
            break
    else:
        return None

    def run(model):
        torch.manual_seed(0)
        images = torch.randn(3, *model.default_cfg["input_size"])
        more = model.forward_intermediates(images, indices=2) if hasattr(model, "forward_intermediates") else ()
        return output_tensors([model(images), more])

    return sweeping.outcome(model, None, run)


def _text(batch, width=16):
    return {"encoder_hidden_states": torch.randn(batch, 3, width), "timestep": torch.ones(batch)}


HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
PATCHES = HEADS | {"in_channels": 4, "sample_size": 8}
DIFFUSERS = {
    "DiTTransformer2DModel": (
        PATCHES | {"num_embeds_ada_norm": 8},
        lambda b: {
            "hidden_states": torch.randn(b, 4, 8, 8),
            "timestep": torch.ones(b),
            "class_labels": torch.ones(b).long(),
        },
    ),
    "PixArtTransformer2DModel": (
        PATCHES | {"cross_attention_dim": 16, "use_additional_conditions": False},
        lambda b: {"hidden_states": torch.randn(b, 4, 8, 8), **_text(b)},
    ),
    "SD3Transformer2DModel": (
        PATCHES
        | {
            "num_layers": 3,
            "joint_attention_dim": 16,
            "caption_projection_dim": 16,
            "pooled_projection_dim": 8,
            "out_channels": 4,
        },
        lambda b: {"hidden_states": torch.randn(b, 4, 8, 8), "pooled_projections": torch.randn(b, 8), **_text(b)},
    ),
    "FluxTransformer2DModel": (
        HEADS
        | {
            "in_channels": 4,
            "num_single_layers": 2,
            "joint_attention_dim": 16,
            "pooled_projection_dim": 8,
            "axes_dims_rope": (2, 2, 4),
        },
        lambda b: {
            "hidden_states": torch.randn(b, 6, 4),
            "pooled_projections": torch.randn(b, 8),
            "img_ids": torch.zeros(6, 3),
            "txt_ids": torch.zeros(3, 3),
            **_text(b),
        },
    ),
    "AuraFlowTransformer2DModel": (
        {
            "sample_size": 8,
            "num_mmdit_layers": 2,
            "num_single_dit_layers": 2,
            "attention_head_dim": 8,
            "num_attention_heads": 2,
            "joint_attention_dim": 16,
            "caption_projection_dim": 16,
            "pos_embed_max_size": 64,
        },
        lambda b: {"hidden_states": torch.randn(b, 4, 8, 8), **_text(b)},
    ),
    "SanaTransformer2DModel": (
        PATCHES
        | {
            "out_channels": 4,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 8,
            "cross_attention_dim": 16,
            "caption_channels": 16,
        },
        lambda b: {"hidden_states": torch.randn(b, 4, 8, 8), **_text(b)},
    ),
    "WanTransformer3DModel": (
        HEADS | {"attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 16, "ffn_dim": 32},
        lambda b: {"hidden_states": torch.randn(b, 4, 2, 4, 4), **_text(b)},
    ),
    "CogVideoXTransformer3DModel": (
        HEADS
        | {
            "in_channels": 4,
            "out_channels": 4,
            "time_embed_dim": 8,
            "text_embed_dim": 16,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 3,
        },
        lambda b: {"hidden_states": torch.randn(b, 2, 4, 8, 8), **_text(b)},
    ),
    "LTXVideoTransformer3DModel": (
        HEADS | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 16, "caption_channels": 16},
        lambda b: {
            "hidden_states": torch.randn(b, 8, 4),
            "encoder_attention_mask": torch.ones(b, 3),
            "num_frames": 2,
            "height": 2,
            "width": 2,
            **_text(b),
        },
    ),
    "Transformer2DModel": (
        HEADS | {"in_channels": 16, "norm_num_groups": 4, "cross_attention_dim": 16},
        lambda b: {"hidden_states": torch.randn(b, 16, 4, 4), "encoder_hidden_states": torch.randn(b, 3, 16)},
    ),
    "PriorTransformer": (
        HEADS | {"embedding_dim": 16, "num_embeddings": 3},
        lambda b: {"hidden_states": torch.randn(b, 16), "proj_embedding": torch.randn(b, 16), **_text(b)},
    ),
}


def diffusers_outcome(name):
    sizes, inputs = DIFFUSERS[name]

    def run(model):
        torch.manual_seed(0)
        return output_tensors(model(**inputs(3), return_dict=False))

    return sweeping.outcome(getattr(diffusers, name)(**sizes).eval(), inputs(2), run)


def main(chosen):
    parts = (timm, FAMILIES.split(), timm_outcome), (diffusers, DIFFUSERS, diffusers_outcome)
    return sum(
        sweeping.sweep(
            f"{library.__name__} {library.__version__}", [n for n in names if not chosen or n in chosen], attempt
        )
        for library, names, attempt in parts
    )


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
