"""The configs of SDXL and Flux.1-dev at full size, with no weights."""

import diffusers as d
import torch
import transformers as t

from tests.support import tiny


def _clip(kind, width, layers):
    size = {"intermediate_size": 4 * width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    return kind(t.CLIPTextConfig(hidden_size=width, projection_dim=width, **size))


def _vae(**options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return d.AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2, **options)


def _sdxl():
    unet = d.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=[320, 640, 1280],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        transformer_layers_per_block=[1, 2, 10],
        attention_head_dim=[5, 10, 20],
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    encoders = _clip(t.CLIPTextModel, 768, 12), _clip(t.CLIPTextModelWithProjection, 1280, 32)
    return d.StableDiffusionXLPipeline, [_vae(), *encoders, None, None, unet]


def _flux():
    size = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    encoders = [_clip(t.CLIPTextModel, 768, 12), None, t.T5EncoderModel(t.T5Config(**size)), None]
    return d.FluxPipeline, [_vae(latent_channels=16), *encoders, d.FluxTransformer2DModel(guidance_embeds=True)]


def save_configs(family, folder):
    """Returns the folder, and the number of weights in each model."""
    with torch.device("meta"):
        kind, parts = _sdxl() if family == "sdxl" else _flux()
    pipe = kind(*parts, d.DDIMScheduler()) if family == "sdxl" else kind(tiny.flux_parts()["scheduler"], *parts)
    pipe.save_config(folder)
    for name, part in pipe.components.items():
        if part is not None:
            (part.save_config if hasattr(part, "save_config") else part.config.save_pretrained)(folder / name)
    return str(folder), {
        name: part.num_parameters() for name, part in pipe.components.items() if hasattr(part, "num_parameters")
    }
