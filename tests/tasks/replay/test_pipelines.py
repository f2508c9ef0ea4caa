"""Every family resumes exactly, and computes no finished denoiser call again."""

import functools

import accelerate
import diffusers as d
import numpy as np
import peft
import pytest
import torch

import stepsafe
from stepsafe.storage import CheckpointStore
from tests.support import tiny, tiny_media
from tests.tasks.replay.helpers import assert_same, call, check_resumes_exactly, pause

FAMILIES = [
    tiny.ddpm,
    tiny.consistency,
    tiny.sd,
    tiny.sd_image_to_image,
    tiny.sd_inpainting,
    tiny.sd_controlnet,
    tiny.sd_two_controlnets_guessing,
    tiny.sd_perturbed_attention,
    tiny.latent_consistency,
    tiny.sdxl,
    tiny.sd3,
    tiny.flux,
    tiny.flux_controlnet,
    tiny.z_image,
    tiny_media.wan_22,
    tiny_media.cogvideox,
    tiny_media.ltx2,
    tiny_media.stable_audio,
    tiny.modular_sdxl,
    tiny.modular_sd3,
    tiny.modular_flux,
    tiny_media.modular_wan,
    tiny_media.modular_minimax_h3,
]


@pytest.mark.sweep
@pytest.mark.parametrize("build", FAMILIES, ids=lambda build: build.__name__)
def test_family(build, tmp_path):
    check_resumes_exactly(build, tmp_path)


def _always(pipe):
    return {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: pipe.current_timestep}


CACHES = {
    "first_block": (tiny.flux, lambda _: d.FirstBlockCacheConfig(threshold=10.0)),
    "taylorseer": (tiny.flux, lambda _: d.TaylorSeerCacheConfig(cache_interval=3, disable_cache_before_step=1)),
    "mag": (
        tiny.flux,
        lambda _: d.MagCacheConfig(threshold=1.0, num_inference_steps=6, mag_ratios=torch.ones(6), retention_ratio=0.2),
    ),
    "pyramid_attention_broadcast": (
        tiny_media.cogvideox,
        lambda pipe: d.PyramidAttentionBroadcastConfig(
            spatial_attention_timestep_skip_range=(-1, 1001), **_always(pipe)
        ),
    ),
    "faster": (
        tiny_media.cogvideox,
        lambda pipe: d.FasterCacheConfig(
            spatial_attention_timestep_skip_range=(-1, 1001),
            unconditional_batch_skip_range=2,
            unconditional_batch_timestep_skip_range=(-1, 1001),
            attention_weight_callback=lambda _: 0.5,
            tensor_format="BFCHW",
            **_always(pipe),
        ),
    ),
    "first_block_with_two_contexts": (tiny_media.wan_22, lambda _: d.FirstBlockCacheConfig(threshold=10.0)),
}


def with_cache(name):
    build, config = CACHES[name]
    pipe, arguments = build()
    pipe.transformer.enable_cache(config(pipe))
    return pipe, arguments


@pytest.mark.sweep
@pytest.mark.parametrize("name", CACHES)
def test_feature_cache(name, tmp_path):
    cached = check_resumes_exactly(functools.partial(with_cache, name), tmp_path)
    assert not np.array_equal(cached[0], call(*CACHES[name][0]())[0]), "the cache never took effect"


def test_only_the_newest_copies_of_a_cache_are_kept(tmp_path):
    pipe, arguments = with_cache("taylorseer")
    pause(pipe, arguments, tmp_path, steps=5, every_steps=1)
    states = CheckpointStore(tmp_path, stream="main-state")
    assert states.steps() == [3, 4, 5]
    assert_same(call(stepsafe.resumable(pipe, tmp_path), arguments), call(*with_cache("taylorseer")))
    assert [states.read(entry).state for entry in states.history()] == [{}]


GUIDERS = {
    "momentum": lambda: d.AdaptiveProjectedGuidance(adaptive_projected_guidance_momentum=-0.5),
    "zero_star": lambda: d.ClassifierFreeZeroStarGuidance(zero_init_steps=1),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", GUIDERS)
def test_guider(name, tmp_path):
    check_resumes_exactly(lambda: tiny.modular_sdxl(GUIDERS[name]()), tmp_path)


def test_guider_that_adds_hooks_at_every_step(tmp_path):
    def build():
        pipe, arguments = tiny_media.modular_wan()
        skip = d.LayerSkipConfig(indices=[1], fqn="blocks")
        pipe.update_components(guider=d.SkipLayerGuidance(skip_layer_config=skip, skip_layer_guidance_stop=0.9))
        return pipe, arguments

    check_resumes_exactly(build, tmp_path)


def add_lora(pipe):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return {"cross_attention_kwargs": {"scale": 0.7}}


def _offload_groups(pipe, **options):
    pipe.unet.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1, **options)


FEATURES = {
    "lora": lambda pipe, _: add_lora(pipe),
    "bfloat16": lambda pipe, _: pipe.to(torch.bfloat16),
    "channels_last": lambda pipe, _: pipe.unet.to(memory_format=torch.channels_last),
    "model_offload": lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential_offload": lambda pipe, _: accelerate.cpu_offload(pipe.unet, torch.device("cpu")),
    "group_offload": lambda pipe, _: _offload_groups(pipe),
    "group_offload_to_disk": lambda pipe, folder: _offload_groups(pipe, offload_to_disk_path=str(folder)),
    "float8_storage": lambda pipe, _: pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, tmp_path):
    def build():
        pipe, arguments = tiny.sd()
        more = FEATURES[name](pipe, tmp_path / "offloaded")
        return pipe, arguments | (more if isinstance(more, dict) else {})

    check_resumes_exactly(build, tmp_path / "job")


@pytest.mark.parametrize("name", ["sequential_offload", "group_offload_to_disk"])
def test_offloaded_weights_are_fingerprinted(name, tmp_path):
    pause(*tiny.sd(), tmp_path / "job")
    same, arguments = tiny.sd()
    FEATURES[name](same, tmp_path / "same")
    pause(same, arguments, tmp_path / "job", steps=1)
    other, _ = tiny.sd()
    other.unet.conv_in.weight.data += 1
    FEATURES[name](other, tmp_path / "other")
    with pytest.raises(stepsafe.JobChanged, match=r"unet\.weights"):
        call(stepsafe.resumable(other, tmp_path / "job"), arguments)


@pytest.mark.e2e
@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_denoiser(in_place, tmp_path):
    runs, graphs = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    torch.compiler.reset()
    pipe, arguments = tiny.ddpm()
    if in_place:
        pipe.unet.compile(backend=backend, fullgraph=True)
    else:
        pipe.unet = torch.compile(pipe.unet, backend=backend, fullgraph=True)
    expected = call(pipe, arguments)
    compiled = len(graphs)
    pause(pipe, arguments, tmp_path)
    assert_same(call(stepsafe.resumable(pipe, tmp_path), arguments), expected)
    assert_same(call(pipe, arguments), expected)
    assert (len(runs), len(graphs)) == (18, compiled)


def test_callback_that_changes_latents_runs_for_every_step(tmp_path):
    seen = []

    def dim(_pipe, index, _timestep, tensors):
        seen.append(index)
        return {"latents": tensors["latents"] * 0.9}

    def build():
        pipe, arguments = tiny.sd()
        return pipe, {**arguments, "callback_on_step_end": dim}

    check_resumes_exactly(build, tmp_path)
    assert seen == [*range(6), *range(3), *range(6), *range(6)]


@pytest.mark.sweep
@pytest.mark.parametrize("build", [tiny_media.ltx2, tiny_media.modular_minimax_h3], ids=lambda build: build.__name__)
def test_every_step_keeps_video_and_audio_latents(build, tmp_path):
    pipe, arguments = build()
    pause(pipe, arguments, tmp_path, every_steps=1)
    store = CheckpointStore(tmp_path)
    states = [store.load(step).state for step in (1, 2, 3)]
    for name in ("latents", "audio_latents"):
        assert not torch.equal(states[0][name], states[1][name])
        assert not torch.equal(states[1][name], states[2][name])
    assert states[2]["latents"].shape != states[2]["audio_latents"].shape


def test_controlnet_outputs_are_not_stored(tmp_path):
    pause(*tiny.sd_controlnet(), tmp_path, every_steps=1)
    controlnet, unet = CheckpointStore(tmp_path).load().state["calls"]
    assert "tensor(" not in repr(controlnet)
    assert "tensor(" in repr(unet)
