"""Repeats, grids and input pictures, each against the same calls in plain diffusers."""

import json
from unittest import mock

import diffusers as d
import numpy as np
import peft
import pytest
import torch

from stepsafe.storage.errors import BadInput, JobChanged
from stepsafe.tasks.generation import model
from stepsafe.tasks.generation.preview import plan_generation
from tests.support import tiny
from tests.support.command import invoke, stepsafe
from tests.tasks.generation.test_jobs import generators, pause, steps_computed
from tests.tasks.replay.helpers import pixels
from tests.tasks.replay.test_pipelines import add_lora


def save_lora(folder, seed):
    trained, _ = tiny.sd()
    add_lora(trained)
    noise = torch.Generator().manual_seed(seed)
    weights = peft.get_peft_model_state_dict(trained.unet)
    trained.save_lora_weights(
        folder, {name: torch.randn(each.shape, generator=noise) for name, each in weights.items()}
    )


def assert_plain(jobs, row, pipe, **arguments):
    image = pipe(row["prompt"], num_inference_steps=2, generator=generators(row["seed"])[0], **arguments).images[0]
    np.testing.assert_array_equal(pixels(jobs.outputs / row["file"]), np.asarray(image), row["file"])


def test_repeats_differ_in_seed_and_cells_do_not(sd_jobs):
    def planned(**fields):
        spec = sd_jobs.spec(prompts=[{"id": "fox", "prompt": "a fox"}, "an owl"], **fields)
        return {item["id"]: item["seed"] for item in plan_generation(spec)["items"]}

    plain, both = planned(), planned(repeat=2, grid={"Guidance Scale": [0, 3.5]})
    assert list(both)[:3] == ["fox_1_guidance_scale=0", "fox_1_guidance_scale=3.5", "fox_2_guidance_scale=0"]
    assert (len(both), len(set(both.values())), both["00001_1_guidance_scale=0"]) == (8, 4, plain["00001"])
    assert both.items() < planned(repeat=3, grid={"guidance_scale": [7, 0, 3.5]}).items()


@pytest.mark.sweep
@pytest.mark.parametrize("offload", [None, "model", "group", "sequential"])
def test_a_grid_over_loras_loads_the_base_once(offload, sd_jobs, sd_model):
    for seed, name in enumerate(("a/lora", "b/lora")):
        save_lora(sd_jobs.folder / name, seed)
    grid = {"guidance_scale": [1, 3.5], "lora": ["a/lora", None, {"source": "b/lora", "scale": 0.5}]}
    fields = {"prompts": ["a fox"], "grid": grid, "steps": 2, "resources": {"offload": offload}}
    pause(sd_jobs, 7, **fields)
    with mock.patch.object(model, "load_pipeline", side_effect=model.load_pipeline) as load:
        sd_jobs.run(**fields)
    assert (load.call_count, len({row["hash"] for row in sd_jobs.index()})) == (1, 6)
    for row in sd_jobs.index():
        pipe, lora = d.DiffusionPipeline.from_pretrained(sd_model), row["grid"]["lora"]
        if lora:
            pipe.load_lora_weights(lora if isinstance(lora, str) else lora["source"], adapter_name="it")
            pipe.set_adapters(["it"], [1 if isinstance(lora, str) else lora["scale"]])
        assert_plain(sd_jobs, row, pipe, guidance_scale=row["grid"]["guidance_scale"])
    save_lora(sd_jobs.folder / "a/lora", 2)
    with pytest.raises(JobChanged, match=r"other weights.* unet \(lora: a/lora\)"):
        sd_jobs.run(**fields | {"prompts": ["a fox", "an owl"]})


@pytest.mark.e2e
def test_outputs_train_a_lora_whose_steps_are_then_compared(sd_jobs, sd_model):
    sd_jobs.run(name="data", output="webp", steps=1)
    parameters = {
        "model": sd_model,
        "data": "runs/data/outputs",
        "total_steps": 2,
        "resolution": 16,
        "learning_rate": 0.1,
    }
    job = {"kind": "train", "name": "lora", "store": "runs", "recipe": "lora", "parameters": parameters}
    (sd_jobs.folder / "lora.json").write_text(json.dumps(job | {"checkpoint": {"every_steps": 1}}))
    trained = stepsafe("run", sd_jobs.folder / "lora.json", "--direct", cwd=sd_jobs.folder)
    assert trained.returncode == 0, trained.stderr
    steps = ["runs/lora@1", "runs/lora@2"]
    with mock.patch.object(model, "load_pipeline", side_effect=model.load_pipeline) as load:
        sd_jobs.run(prompts=["a fox"], steps=2, grid={"lora": [None, *steps]})
        sd_jobs.run(name="models", prompts=["a fox"], steps=2, model=None, grid={"model": steps})
    hashes = [row["hash"] for row in sd_jobs.index()]
    assert (load.call_count, len(set(hashes)), [row["hash"] for row in sd_jobs.index("models")]) == (2, 3, hashes[1:])
    assert invoke("export", f"{sd_jobs.folder}/runs/lora@1", sd_jobs.folder / "first").returncode == 0
    pipe = d.DiffusionPipeline.from_pretrained(sd_model)
    pipe.load_lora_weights(sd_jobs.folder / "first")
    assert_plain(sd_jobs, sd_jobs.index()[1], pipe)
    with pytest.raises(BadInput, match="no checkpoint at step 9"):
        sd_jobs.run(name="late", grid={"lora": ["runs/lora@9"]})


def test_a_grid_over_whole_models(sd_jobs):
    other = tiny.sd()[0]
    other.unet.conv_out.bias.data += 1
    other.save_pretrained(sd_jobs.folder / "other")
    sd_jobs.run(prompts=["a fox"], steps=2, grid={"model": ["other", sd_jobs.defaults["model"]]})
    for row in sd_jobs.index():
        assert_plain(sd_jobs, row, d.DiffusionPipeline.from_pretrained(row["grid"]["model"]))


def with_pictures(jobs, sizes):
    for seed, size in enumerate(sizes):
        tiny.picture(seed, size).save(jobs.folder / f"{seed}.png")
    return {"prompts": [{"prompt": "a fox", "image": f"{seed}.png"} for seed in range(len(sizes))], "steps": 2}


@pytest.mark.parametrize("kind", ["Img2Img", "Inpaint"])
def test_pictures_of_one_size_share_a_batch(kind, sd_jobs, sd_model):
    tiny.half_mask().save(sd_jobs.folder / "mask.png")
    mask = {"mask_image": "mask.png"} if kind == "Inpaint" else {}
    name = f"StableDiffusion{kind}Pipeline"
    sd_jobs.run(**with_pictures(sd_jobs, [16, 24, 16]), pipeline=name, arguments={"strength": 1, **mask})
    assert ([row["batch"] for row in sd_jobs.index()], steps_computed(sd_jobs)) == ([0, 1, 0], [4])
    given = {"image": [tiny.picture(0), tiny.picture(2)], **{key: [tiny.half_mask()] * 2 for key in mask}}
    pipe = getattr(d, name).from_pretrained(sd_model)
    plain = pipe(["a fox"] * 2, strength=1, num_inference_steps=2, generator=generators(0, 2), **given)
    np.testing.assert_array_equal(pixels(sd_jobs.outputs / "00002.png"), np.asarray(plain.images[1]))


def test_a_pipeline_that_might_misread_a_list_of_pictures_is_called_for_each(sd_jobs):
    fields = with_pictures(sd_jobs, [16, 16])
    fields |= {"model": None, "pipeline": f"{__name__}:latent_consistency", "arguments": {"strength": 1}}
    pause(sd_jobs, 3, **fields)
    sd_jobs.run(**fields)
    assert steps_computed(sd_jobs) == [3, 1]
    for seed, row in enumerate(sd_jobs.index()):
        assert_plain(sd_jobs, row, latent_consistency(), image=tiny.picture(seed), strength=1)


def latent_consistency():
    return d.LatentConsistencyModelImg2ImgPipeline(**tiny.latent_consistency()[0].components)
