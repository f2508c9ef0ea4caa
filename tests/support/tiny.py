"""Tiny random instances of diffusers' real image pipelines. A builder gives the same weights in every process."""

import functools
import string

import diffusers as d
import numpy as np
import torch
import transformers as t
from PIL import Image

WIDTH = 16  # of every text embedding


def builder(build):
    """`build` returns a pipeline and the arguments of a call."""

    @functools.wraps(build)
    def seeded(*args, **kwargs):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            pipe, arguments = build(*args, **kwargs)
        for model in pipe.components.values():
            if isinstance(model, torch.nn.Module):
                model.eval()
        pipe.set_progress_bar_config(disable=True)
        return pipe, arguments

    return seeded


def awake(model):
    """Layers that start at zero would hide their inputs from the result."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
    return model


def picture(seed=0, size=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8))


def half_mask(size=16):
    mask = Image.new("RGB", (size, size))
    mask.paste("white", (0, 0, size // 2, size))
    return mask


def modular(blocks, **components):
    """Without text encoders: the call gives embeddings."""
    blocks.sub_blocks.pop("text_encoder")
    pipe = blocks.init_pipeline()
    pipe.update_components(**components)
    return pipe


def unet_2d(**options):
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    size = {"sample_size": 8, "block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    return d.UNet2DModel(**blocks, **size, add_attention=False, **options)


def text_unet(**options):
    return d.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        **options,
    )


def vae(**options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return d.AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=4, sample_size=16, **options)


def clip_tokenizer():
    letters = string.ascii_lowercase + string.digits
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return t.CLIPTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[], model_max_length=32)


def clip_encoder(kind=t.CLIPTextModel, width=WIDTH):
    size = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(t.CLIPTextConfig(vocab_size=80, max_position_embeddings=32, projection_dim=WIDTH, **size, **special))


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.ascii_lowercase]
    return t.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=16)


T5_SIZE = {"vocab_size": 32, "d_model": WIDTH, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def embeddings(*names, length=4):
    """Named as pipelines take them."""
    return {name: torch.randn(1, WIDTH) if "pooled" in name else torch.randn(1, length, WIDTH) for name in names}


@builder
def ddpm():
    return d.DDPMPipeline(unet_2d(), d.DDPMScheduler()), {"batch_size": 2}


@builder
def consistency():
    pipe = d.ConsistencyModelPipeline(unet_2d(num_class_embeds=4), d.CMStochasticIterativeScheduler())
    return pipe, {"class_labels": 2}


def sd_parts(scheduler=None, **unet_options):
    return {
        "unet": text_unet(**unet_options),
        "vae": vae(),
        "text_encoder": clip_encoder(),
        "tokenizer": clip_tokenizer(),
        "scheduler": scheduler or d.EulerAncestralDiscreteScheduler(steps_offset=1),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }


@builder
def sd(scheduler=None):
    return d.StableDiffusionPipeline(**sd_parts(scheduler)), {"prompt": "a fox"}


@builder
def sd_image_to_image():
    return d.StableDiffusionImg2ImgPipeline(**sd_parts()), {"prompt": "a fox", "image": picture(), "strength": 0.9}


@builder
def sd_inpainting():
    arguments = {"prompt": "a fox", "image": picture(), "mask_image": half_mask(), "height": 16, "width": 16}
    return d.StableDiffusionInpaintPipeline(**sd_parts()), arguments


def controlnet_for(unet):
    return awake(d.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4)))


@builder
def sd_controlnet():
    parts = sd_parts()
    pipe = d.StableDiffusionControlNetPipeline(**parts, controlnet=controlnet_for(parts["unet"]))
    return pipe, {"prompt": "a fox", "image": picture()}


@builder
def sd_two_controlnets_guessing():
    parts = sd_parts()
    pipe = d.StableDiffusionControlNetPipeline(**parts, controlnet=[controlnet_for(parts["unet"]) for _ in range(2)])
    return pipe, {"prompt": "a fox", "image": [picture(), picture(1)], "guess_mode": True}


@builder
def sd_perturbed_attention():
    return d.StableDiffusionPAGPipeline(**sd_parts(), pag_applied_layers="mid"), {"prompt": "a fox", "pag_scale": 2.0}


@builder
def latent_consistency():
    return d.LatentConsistencyModelPipeline(**sd_parts(d.LCMScheduler(), time_cond_proj_dim=8)), {"prompt": "a fox"}


BOTH_POOLED = ("prompt_embeds", "pooled_prompt_embeds", "negative_prompt_embeds", "negative_pooled_prompt_embeds")


def without(*names):
    return dict.fromkeys(names)


def sdxl_parts():
    unet = text_unet(
        addition_embed_type="text_time", addition_time_embed_dim=2, projection_class_embeddings_input_dim=WIDTH + 12
    )
    return {"unet": unet, "vae": vae(), "scheduler": d.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++")}


@builder
def sdxl():
    encoders = {
        "text_encoder": clip_encoder(width=WIDTH // 2),
        "text_encoder_2": clip_encoder(t.CLIPTextModelWithProjection, WIDTH // 2),
        "tokenizer": clip_tokenizer(),
        "tokenizer_2": clip_tokenizer(),
    }
    return d.StableDiffusionXLPipeline(**sdxl_parts(), **encoders), {"prompt": "a fox"}


@builder
def modular_sdxl(guider=None):
    pipe = modular(d.StableDiffusionXLAutoBlocks(), **sdxl_parts(), **({"guider": guider} if guider else {}))
    return pipe, {**embeddings(*BOTH_POOLED), "height": 16, "width": 16}


def sd3_parts():
    transformer = d.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        caption_projection_dim=8,
        pooled_projection_dim=WIDTH,
        pos_embed_max_size=8,
    )
    return {"transformer": transformer, "vae": vae(shift_factor=0.1), "scheduler": d.FlowMatchEulerDiscreteScheduler()}


@builder
def sd3():
    encoders = without(*(f"{part}{n}" for part in ("text_encoder", "tokenizer") for n in ("", "_2", "_3")))
    return d.StableDiffusion3Pipeline(**sd3_parts(), **encoders), embeddings(*BOTH_POOLED)


@builder
def modular_sd3():
    pipe = modular(d.StableDiffusion3AutoBlocks(), **sd3_parts())
    return pipe, {**embeddings(*BOTH_POOLED), "height": 16, "width": 16}


FLUX_SIZE = {
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 1,
    "attention_head_dim": 8,
    "num_attention_heads": 2,
    "joint_attention_dim": WIDTH,
    "pooled_projection_dim": WIDTH,
    "axes_dims_rope": (2, 2, 4),
}
FLUX_ENCODERS = without("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")


def flux_parts():
    transformer = d.FluxTransformer2DModel(**FLUX_SIZE)
    return {"transformer": transformer, "vae": vae(shift_factor=0.1), "scheduler": d.FlowMatchEulerDiscreteScheduler()}


def flux_arguments():
    return {**embeddings("prompt_embeds", "pooled_prompt_embeds"), "height": 16, "width": 16}


@builder
def flux():
    return d.FluxPipeline(**flux_parts(), **FLUX_ENCODERS), flux_arguments()


@builder
def flux_controlnet():
    controlnet = awake(d.FluxControlNetModel(**FLUX_SIZE))
    pipe = d.FluxControlNetPipeline(**flux_parts(), **FLUX_ENCODERS, controlnet=controlnet)
    return pipe, {**flux_arguments(), "control_image": picture()}


@builder
def modular_flux():
    return modular(d.FluxAutoBlocks(), **flux_parts()), flux_arguments()


@builder
def z_image():
    """Its rotary embedding builds a table on first use, which is state in a plain attribute."""
    size = {"dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": WIDTH}
    transformer = d.ZImageTransformer2DModel(in_channels=4, axes_dims=[2, 2, 4], axes_lens=[64, 16, 16], **size)
    with torch.no_grad():
        transformer.x_pad_token.normal_()
        transformer.cap_pad_token.normal_()
    pipe = d.ZImagePipeline(d.FlowMatchEulerDiscreteScheduler(), vae(shift_factor=0.1), None, None, transformer)
    return pipe, {"prompt_embeds": [torch.randn(4, WIDTH)], "guidance_scale": 0.0, "height": 16, "width": 16}


def save_ddpm(folder):
    """A model folder for jobs with `count`."""
    ddpm()[0].save_pretrained(folder)
    return str(folder)


def save_sd(folder):
    """A model folder for jobs with `prompts`."""
    sd()[0].save_pretrained(folder)
    return str(folder)
