"""Tiny random instances of diffusers' real video and audio pipelines."""

import diffusers as d
import torch
import transformers as t
from diffusers.pipelines.ltx2 import LTX2TextConnectors
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder

from tests.support.tiny import T5_SIZE, WIDTH, awake, builder, embeddings, modular, t5_tokenizer

WAN_CLIP = {"height": 16, "width": 16, "num_frames": 5}


def wan_transformer():
    size = {"num_attention_heads": 2, "attention_head_dim": 12, "freq_dim": 8, "ffn_dim": 16, "num_layers": 3}
    return d.WanTransformer3DModel(text_dim=WIDTH, rope_max_seq_len=16, **size)


def wan_parts():
    return {
        "transformer": wan_transformer(),
        "vae": d.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    }


@builder
def wan_22():
    """Two denoisers, of which the second takes over halfway."""
    encoder = {"tokenizer": t5_tokenizer(), "text_encoder": t.UMT5EncoderModel(t.UMT5Config(**T5_SIZE))}
    pipe = d.WanPipeline(**wan_parts(), **encoder, transformer_2=wan_transformer(), boundary_ratio=0.6)
    return pipe, {"prompt": "a fox", "max_sequence_length": 8, **WAN_CLIP}


@builder
def modular_wan():
    return modular(d.WanBlocks(), **wan_parts()), {**embeddings("prompt_embeds", "negative_prompt_embeds"), **WAN_CLIP}


@builder
def cogvideox():
    transformer = d.CogVideoXTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=4,
        out_channels=4,
        time_embed_dim=4,
        text_embed_dim=WIDTH,
        num_layers=2,
        sample_width=2,
        sample_height=2,
        sample_frames=9,
        max_text_seq_length=4,
    )
    vae = d.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    pipe = d.CogVideoXPipeline(None, None, vae, transformer, d.CogVideoXDPMScheduler())
    return pipe, {**embeddings("prompt_embeds", "negative_prompt_embeds"), "height": 16, "width": 16, "num_frames": 9}


class LTX2FromSeededText(d.LTX2Pipeline):
    """Stands in for Gemma, whose smallest instance is slow to build."""

    def _get_gemma_prompt_embeds(self, prompt, **_):
        seeds = [sum(text.encode()) for text in ([prompt] if isinstance(prompt, str) else prompt)]
        values = torch.stack([torch.randn(4, 2 * WIDTH, generator=torch.Generator().manual_seed(n)) for n in seeds])
        return values, torch.ones(len(seeds), 4, dtype=torch.long)


@builder
def ltx2():
    heads = {"num_attention_heads": 2, "attention_head_dim": 8}
    transformer = d.LTX2VideoTransformer3DModel(
        **heads,
        **{f"audio_{name}": value for name, value in heads.items()},
        in_channels=4,
        out_channels=4,
        audio_in_channels=4,
        audio_out_channels=4,
        cross_attention_dim=16,
        audio_cross_attention_dim=16,
        caption_channels=WIDTH,
        num_layers=1,
    )
    connector = {**heads, "num_layers": 1, "num_learnable_registers": None}
    connectors = LTX2TextConnectors(
        caption_channels=WIDTH,
        text_proj_in_factor=2,
        **{f"{kind}_connector_{name}": value for kind in ("video", "audio") for name, value in connector.items()},
    )
    vae = d.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8,),
        down_block_types=("LTX2VideoDownBlock3D",),
        decoder_block_out_channels=(8,),
        layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, False),
        downsample_type=("spatiotemporal",),
        upsample_residual=(False,),
        upsample_factor=(1,),
        patch_size=2,
    )
    audio_vae = d.AutoencoderKLLTX2Audio(base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8)
    vocoder = LTX2Vocoder(16, 8, 2, [16], [8], resnet_kernel_sizes=[3], resnet_dilations=[[1]])
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    pipe = LTX2FromSeededText(scheduler, vae, audio_vae, None, None, connectors, transformer, vocoder)
    guidance = {"stg_scale": 0.0, "audio_stg_scale": 0.0, "spatio_temporal_guidance_blocks": None}
    return pipe, {"prompt": "a fox", "height": 32, "width": 32, "num_frames": 5, "frame_rate": 10, **guidance}


@builder
def modular_minimax_h3():
    transformer = d.MiniMaxH3Transformer3DModel(
        num_attention_heads=1,
        attention_head_dim=16,
        hidden_size=16,
        num_layers=1,
        num_refiner_layers=1,
        ffn_dim=16,
        in_channels=4,
        audio_in_channels=4,
        text_dim=WIDTH,
        freq_dim=8,
        time_embed_hidden_dim=8,
        time_embed_dim=8,
        rope_freq_dim=2,
    )
    vae = d.AutoencoderKLMiniMaxH3(
        latent_channels=4,
        block_out_channels=(4, 4, 4),
        layers_per_block=1,
        spatial_downsample_factors=(2, 2, 2),
        temporal_downsample_factors=(1, 2, 2),
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=1,
        decoder_attention_head_dim=16,
        latents_mean=(0.0,) * 4,
        latents_std=(1.0,) * 4,
    )
    audio_vae = d.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        encoder_rates=(2, 4),
        latent_dim=8,
        latent_channels=4,
        num_attention_heads=1,
        decoder_dim=8,
        decoder_rates=(4, 2),
        decoder_kernel_sizes=(8, 4),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        sampling_rate=320,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    schedulers = {"scheduler": d.MiniMaxH3Scheduler(), "audio_scheduler": d.MiniMaxH3Scheduler(shift=3.0)}
    pipe = modular(d.MiniMaxH3Blocks(), transformer=awake(transformer), vae=vae, audio_vae=audio_vae, **schedulers)
    text = {**embeddings("prompt_embeds"), "text_token_tags": torch.ones(4, dtype=torch.long)}
    return pipe, {**text, "height": 16, "width": 16, "num_frames": 124}


@builder
def stable_audio():
    transformer = d.StableAudioDiTModel(
        sample_size=100,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        num_key_value_attention_heads=1,
        cross_attention_dim=8,
        cross_attention_input_dim=8,
        time_proj_dim=8,
        global_states_input_dim=16,
    )
    pipe = d.StableAudioPipeline(
        vae=d.AutoencoderOobleck(8, [2, 4], [1, 2], decoder_channels=4, decoder_input_channels=4, sampling_rate=8000),
        text_encoder=t.T5EncoderModel(t.T5Config(**T5_SIZE)),
        projection_model=d.StableAudioProjectionModel(WIDTH, 8, min_value=0, max_value=1),
        tokenizer=t5_tokenizer(),
        transformer=transformer,
        scheduler=d.EDMDPMSolverMultistepScheduler(),
    )
    return pipe, {"prompt": "rain"}
