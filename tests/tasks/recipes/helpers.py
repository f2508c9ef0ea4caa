"""Tiny models and data sets, and one attempt at a recipe with a fault at a chosen step."""

import os
import signal

import diffusers as d
import torch
import transformers as t
from PIL import ExifTags, Image

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends.files import Files
from stepsafe.storage.job import Job
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.inputs.user_code import load_function
from stepsafe.tasks.progress import listening
from stepsafe.tasks.specs.train import BUILT_IN
from tests.support import tiny

TINY_UNET = {"block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}


def write_images(folder, count=7):
    for index in range(count):
        path = folder / ("cat", "dog")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.picture(index, size=24).crop((0, 0, 24, 17 + index)).save(path)
        path.with_suffix(".txt").write_text(f"a {path.parent.name} number {index % 3}")
    return str(folder)


def save_base(family, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        clip = {"text_encoder": tiny.clip_encoder(), "tokenizer": tiny.clip_tokenizer()}
        if family == "sd":
            pipeline = d.StableDiffusionPipeline(**tiny.sd_parts())
        elif family == "sdxl":
            config = tiny.clip_encoder().config
            config.hidden_size, config.projection_dim = tiny.WIDTH // 2, tiny.WIDTH
            encoders = {
                "text_encoder": t.CLIPTextModel(config),
                "text_encoder_2": t.CLIPTextModelWithProjection(config),
            }
            pipeline = d.StableDiffusionXLPipeline(
                **tiny.sdxl_parts(), **clip | encoders, tokenizer_2=clip["tokenizer"]
            )
        else:
            parts = tiny.flux_parts() | {
                "transformer": d.FluxTransformer2DModel(**tiny.FLUX_SIZE, guidance_embeds=True)
            }
            t5 = {"text_encoder_2": t.T5EncoderModel(t.T5Config(**tiny.T5_SIZE)), "tokenizer_2": tiny.t5_tokenizer()}
            pipeline = d.FluxPipeline(**parts, **clip, **t5)
    pipeline.save_pretrained(folder)
    return str(folder)


def parameters_for(recipe, data, model=None, **changes):
    """Everything that has state is switched on."""
    common = {
        "data": data,
        "total_steps": 5,
        "batch_size": 2,
        "accumulate": 2,
        "learning_rate": 1e-2,
        "lr_schedule": "cosine",
        "warmup_steps": 2,
        "random_crop": True,
        "random_flip": True,
        "sample_every": 2,
        "sample_steps": 2,
    }
    if recipe == "diffusion":
        own = {"unet": TINY_UNET | {"dropout": 0.1}, "class_conditional": True, "sample_count": 2}
    else:
        own = {"model": model, "resolution": 16, "rank": 2, "alpha": 6, "sample_prompts": ["a cat"]}
    return common | own | changes


def attempt(url, recipe, parameters, fault=None, at=None, **options):
    """`fault` is "kill" or "term" after step `at`, or "kill in save" before that step's manifest is written."""
    built_in = BUILT_IN[recipe]

    def after_step(progress):
        if progress.step == at and fault in ("kill", "term"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGTERM)

    if fault == "kill in save":
        create = Files.create

        def die_before_the_manifest(self, path, *arguments, **keywords):
            if path.endswith(f"-step-{at}.json"):
                os.kill(os.getpid(), signal.SIGKILL)
            return create(self, path, *arguments, **keywords)

        Files.create = die_before_the_manifest
    if "mirror" not in options:
        Job(url).identify("train", {"seed": 0, "config": None}, lambda: load_function(built_in.resolve)(parameters))
    with listening(after_step), stepsafe.Run(url, **{"every_steps": 1, "device": "cpu"} | options) as run:
        load_function(built_in.train)(run, **parameters)


def outcome(url):
    """All that a training job leaves behind, in a form that compares bit for bit."""
    store = CheckpointStore(url)
    checkpoint = store.load()
    assert checkpoint.final
    state = {path: _bits(value) for path, value in leaves(checkpoint.state)}
    samples = {name: store.job.files.read(f"samples/{name}") for name in store.job.files.list("samples")}
    return {"state": state, "log": store.log(), "samples": samples}


def _bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return (value.dtype, value.shape, value.tobytes()) if hasattr(value, "tobytes") else value


EVERY_OPTION = {
    "resolution": 32,
    "random_crop": False,
    "buckets": True,
    "cache_latents": True,
    "repeats": "folder_names",
    "caption_dropout": 0.3,
    "text_encoder_learning_rate": 5e-3,
    "optimizer": "adamw8bit",
    "optimizer_arguments": {"min_8bit_size": 16, "betas": [0.9, 0.99]},
    "quantization": {"backend": "torchao", "arguments": {"quant_type": "Int8WeightOnlyConfig"}},
    "gradient_checkpointing": True,
}


def write_photos(folder):
    """As kohya's users lay them out. The last is a phone's upright photo, which is stored on its side."""
    for index, size in enumerate([(64, 64), (96, 64), (60, 90), (90, 61), (96, 64)]):
        path = folder / ("2_cat", "1_dog")[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 6 if index == 4 else 1
        tiny.picture(index, size=96).crop((0, 0, *size)).save(path, exif=exif)
        path.with_suffix(".txt").write_text(f"photo {index}")
    return str(folder)
