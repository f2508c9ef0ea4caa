"""What the recipes compute and store, checked against plain diffusers."""

import shutil
from itertools import pairwise

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from stepsafe import BadInput, JobChanged, Paused
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.tasks.recipes.families import FAMILIES
from stepsafe.tasks.recipes.fit import rate_factor
from stepsafe.tasks.specs.train import DiffusionParameters
from tests.support import tiny
from tests.support.command import invoke
from tests.tasks.recipes.helpers import TINY_UNET, attempt, parameters_for, write_images


def quick(recipe, images, model=None, **changes):
    return parameters_for(recipe, images, model, **{"total_steps": 2, "accumulate": 1, "sample_every": None} | changes)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_rise_then_follow_those_of_diffusers(schedule):
    settings = DiffusionParameters(data=".", lr_schedule=schedule, warmup_steps=4, total_steps=20)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    theirs = diffusers.optimization.get_scheduler(name, torch.optim.SGD([torch.ones(1)]), None, 4, 20).lr_lambdas[0]
    assert [rate_factor(settings, step) for step in range(4)] == [0.25, 0.5, 0.75, 1]
    assert [rate_factor(settings, step) for step in range(4, 20)] == pytest.approx([theirs(n) for n in range(4, 20)])


def test_the_ema_follows_the_weights_and_sampling_changes_neither(images, tmp_path):
    for name, every in [("sampled", 1), ("plain", None)]:
        attempt(
            tmp_path / name,
            "diffusion",
            quick("diffusion", images, total_steps=4, ema_decay=0.15, sample_every=every),
            keep_last=9,
        )
    states = [CheckpointStore(tmp_path / "sampled").load(step).state for step in range(1, 5)]
    key = "conv_in.weight"
    assert states[0]["ema"]["weights"][key].equal(states[0]["model"][key])
    for (before, after), decay in zip(pairwise(states), [0.1, 0.15, 0.15], strict=True):
        expected = decay * before["ema"]["weights"][key] + (1 - decay) * after["model"][key]
        torch.testing.assert_close(after["ema"]["weights"][key], expected)
    assert invoke("diff", tmp_path / "sampled", tmp_path / "plain").returncode == 0


def test_accumulating_two_batches_is_one_batch_of_twice_the_size(images, tmp_path):
    losses = []
    for size, count in [(4, 1), (2, 2)]:
        parameters = quick("diffusion", images, unet=TINY_UNET, batch_size=size, accumulate=count, total_steps=3)
        attempt(tmp_path / str(size), "diffusion", parameters)
        losses.append([row["loss"] for row in CheckpointStore(tmp_path / str(size)).log()])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_gradients_are_clipped(images, tmp_path):
    attempt(tmp_path, "diffusion", quick("diffusion", images, total_steps=1, max_grad_norm=0.01))
    moments = CheckpointStore(tmp_path).load().state["optimizer"]["state"].values()
    assert torch.cat([each["exp_avg"].flatten() for each in moments]).norm() == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_training_calls_the_denoiser_as_the_pipeline_does(family, base):
    """Given the noisy latents that training makes, the pipeline must hand its denoiser the same arguments."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base(family))
    ours, calls = FAMILIES[type(pipeline).__name__](pipeline), []
    denoiser = getattr(pipeline, ours.denoiser)
    generators = [torch.Generator().manual_seed(0)]
    hook = denoiser.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    with torch.no_grad():
        latents = ours.draw_latents(ours.encode(torch.rand(1, 3, 16, 16)), generators)
        predicted, target = ours.predict(denoiser, latents, ours.embed("a cat", "cpu", False), generators)
        pipeline("a cat", height=16, width=16, num_inference_steps=1, guidance_scale=1.0)
        hook.remove()
        (args, kwargs), (_, theirs) = calls
        noisy = {name: kwargs[name] for name in ("hidden_states", "timestep") if name in kwargs}
        assert denoiser(*args[:2], **theirs | noisy)[0].equal(predicted)
    # With the right answer in hand, one step of the scheduler recovers the clean latents.
    if family == "flux":
        clean = pipeline._unpack_latents(noisy["hidden_states"] - noisy["timestep"] * target, 16, 16, 2)
    else:
        scheduler = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        clean = scheduler.step(target, args[1][0], args[0]).pred_original_sample
    torch.testing.assert_close(clean, latents, atol=1e-3, rtol=0)


def test_a_lora_job_stores_adapters_and_a_reference_and_resumes_without_text_encoders(
    images, base, tmp_path, monkeypatch
):
    model = str(shutil.copytree(base("sd"), tmp_path / "base"))
    parameters = quick("lora", images, model, precision="bf16", total_steps=3)
    with pytest.raises(Paused):
        attempt(tmp_path / "job", "lora", parameters, max_steps=1)
    checkpoint = CheckpointStore(tmp_path / "job").load()
    assert {(".lora_" in name, value.dtype) for name, value in checkpoint.state["model"].items()} == {
        (True, torch.float32)
    }
    assert checkpoint.metadata["lora"]["base"]["source"] == model

    loaded, load = [], diffusers.DiffusionPipeline.from_pretrained
    monkeypatch.setattr(
        diffusers.DiffusionPipeline, "from_pretrained", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1]
    )
    with pytest.raises(Paused):
        attempt(tmp_path / "job", "lora", parameters, max_steps=1)
    [pipeline] = loaded
    assert (pipeline.text_encoder, pipeline.unet.conv_in.weight.dtype, pipeline.vae.dtype) == (
        None,
        torch.bfloat16,
        torch.float32,
    )

    tiny.awake(tiny.text_unet()).save_pretrained(f"{model}/unet")
    with pytest.raises(JobChanged, match="not those that the training job started with"):
        attempt(tmp_path / "job", "lora", parameters)


def test_an_unconditional_model_can_learn_classes(images, tmp_path):
    model = tiny.save_ddpm(tmp_path / "base")
    attempt(tmp_path / "job", "diffusion", quick("diffusion", images, unet={}) | {"model": model})
    state = CheckpointStore(tmp_path / "job").load().state["model"]
    original = diffusers.DDPMPipeline.from_pretrained(model).unet.conv_in.weight
    assert 0 < (state["conv_in.weight"] - original).abs().max() < 0.03
    assert state["class_embedding.weight"].abs().sum(dim=1).count_nonzero() == 2


def test_files_added_edited_and_deleted_between_nights(tmp_path, caplog):
    data = tmp_path / "data"
    parameters = quick("diffusion", write_images(data), total_steps=6)
    with pytest.raises(Paused):
        attempt(tmp_path / "job", "diffusion", parameters, max_steps=1)
    shutil.copytree(tmp_path / "job", tmp_path / "twin")
    attempt(tmp_path / "twin", "diffusion", parameters)
    for index in range(7):
        tiny.picture(100 + index).save(data / f"cat/new-{index}.png")
    with pytest.raises(Paused):
        attempt(tmp_path / "job", "diffusion", parameters, max_steps=4)
    grown, same = (CheckpointStore(tmp_path / name).log() for name in ("job", "twin"))
    assert grown[:3] == same[:3]  # the first epoch's seven samples
    assert grown[3:] != same[3:5]

    (data / "cat/0.png").unlink()
    Image.fromarray(np.zeros((8, 8), np.uint8)).save(data / "dog/1.png")
    attempt(tmp_path / "job", "diffusion", parameters)
    assert "cat/0.png" in caplog.text
    assert "dog/1.png" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("diffusion", {"unet": {"layer_per_block": 1}}, 'Did you mean "layers_per_block"'),
        ("diffusion", {"unet": TINY_UNET | {"norm_num_groups": 5}}, "does not describe a UNet2DModel"),
        ("diffusion", {"resolution": 9}, "multiple of 2"),
        ("diffusion", {"noise_scheduler": {"beta_schedule": "wavy"}}, "does not describe a DDPMScheduler"),
        ("diffusion", {"unet": {}, "model": "sd"}, "use `recipe: lora`"),
        ("lora", {"model": "ddpm"}, "Use `recipe: diffusion`"),
        ("lora", {"model": "sd", "target_modules": ["to_q", "to_kk"]}, 'is called "to_kk"'),
        ("lora", {"model": "sd", "resolution": 12}, "multiple of 8"),
    ],
)
def test_bad_parameters_are_named(recipe, changes, message, images, base, tmp_path):
    if name := changes.get("model"):
        changes = changes | {"model": tiny.save_ddpm(tmp_path / name) if name == "ddpm" else base(name)}
    with pytest.raises(BadInput, match=message):
        attempt(tmp_path / "job", recipe, quick(recipe, images) | changes)
    assert not CheckpointStore(Job(tmp_path / "job")).steps()
