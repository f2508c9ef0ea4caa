import copy
import json

import diffusers
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends import open_files
from stepsafe.tasks.generation.loading import trained_model
from tests.support import tiny
from tests.support.command import invoke
from tests.tasks.recipes.helpers import attempt, parameters_for


def export(*arguments):
    done = invoke("export", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return done.json()


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("conditional", [False, True])
def test_a_pipeline_with_ema_or_raw_weights(conditional, images, tmp_path):
    job, changes = tmp_path / "job", {"total_steps": 3, "sample_every": None, "class_conditional": conditional}
    attempt(job, "diffusion", parameters_for("diffusion", images, **changes))
    store = CheckpointStore(job)
    for arguments, expected in [
        ([job], store.load().state["ema"]["weights"]),
        ([f"{job}@2", "--weights", "raw"], store.load(2).state["model"]),
    ]:
        export(arguments[0], tmp_path / "model", *arguments[1:])
        pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "model")
        assert_same(pipeline.unet.state_dict(), expected)
    labels = {"class_labels": [0, 1]} if conditional else {}
    assert [image.size for image in pipeline(batch_size=2, num_inference_steps=2, **labels).images] == [(8, 8)] * 2
    if conditional:
        assert json.loads((tmp_path / "model/classes.json").read_text()) == ["cat", "dog"]


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_a_lora_draws_what_the_trained_adapters_draw(family, images, base, tmp_path):
    changes = {"total_steps": 2, "accumulate": 1, "sample_every": None, "learning_rate": 0.1}
    attempt(tmp_path / "job", "lora", parameters_for("lora", images, base(family), **changes))
    export(tmp_path / "job", tmp_path / "lora")

    def draw(change):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(base(family))
        change(pipeline)
        options = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
        return pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).images

    def by_hand(pipeline):
        denoiser = pipeline.transformer if family == "flux" else pipeline.unet
        denoiser.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        weights = CheckpointStore(tmp_path / "job").load().state["ema"]["weights"]
        assert not denoiser.load_state_dict(weights, strict=False).unexpected_keys

    loaded = draw(lambda pipeline: pipeline.load_lora_weights(tmp_path / "lora"))
    assert loaded.equal(draw(by_hand))
    assert not loaded.allclose(draw(lambda pipeline: None), atol=1e-4)
    trained = trained_model(str(tmp_path / "job"))
    assert trained.model == base(family)
    assert draw(lambda pipeline: pipeline.load_lora_weights(trained.lora)).equal(loaded)


def build():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[3].weight = model[2].weight
    model[0].requires_grad_(False)
    return model


def own_job(url, make_ema=None):
    with stepsafe.Run(url, config={"hidden": 2}) as run:
        model = build()
        ema = {"ema": make_ema(model)} if make_ema else {}
        initial = copy.deepcopy(model.state_dict())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer, **ema)
        for _ in run.steps(1):
            model(torch.randn(4, 2)).square().sum().backward()
            optimizer.step()
    return model, initial


def test_trainable_only_in_bf16_with_metadata_and_its_loader(tmp_path, any_url):
    model, _ = own_job(tmp_path / "job")
    file, options = f"{any_url}/predictor.safetensors", ["--trainable-only", "--dtype", "bf16"]
    options += ["--metadata", "format=predictor_v4", "--metadata", 'note=naïve="yes"']
    export(tmp_path / "job", file, *options)
    first = open_files(any_url).read("predictor.safetensors")
    export(tmp_path / "job", file, *options)
    assert open_files(any_url).read("predictor.safetensors") == first

    fresh = build()
    report = stepsafe.load_trainable(nn.DataParallel(fresh), file)
    assert report.metadata == {"format": "predictor_v4", "note": 'naïve="yes"', "config": {"hidden": 2}, "step": "1"}
    assert fresh[3].weight.equal(model[3].weight.bfloat16().float())
    assert not fresh[0].weight.equal(model[0].weight)

    other = build()[:3].requires_grad_(True)
    before = other[2].bias.clone()
    with pytest.raises(
        stepsafe.BadInput, match=r"trainable keys: 0.weight, 0.bias\n.*Unexpected keys: 3.bias, 3.weight"
    ):
        stepsafe.load_trainable(other, file)
    assert other[2].bias.equal(before)
    report = stepsafe.load_trainable(other, file, strict=False)
    assert (report.missing, report.unexpected) == (["0.weight", "0.bias"], ["3.bias", "3.weight"])
    assert other[2].bias.equal(fresh[2].bias)


@pytest.mark.parametrize(
    "make_ema",
    [copy.deepcopy, AveragedModel, lambda model: diffusers.training_utils.EMAModel(model.parameters())],
    ids=["copy", "AveragedModel", "EMAModel"],
)
def test_an_own_loops_ema_is_exported_under_the_models_names(make_ema, tmp_path):
    model, initial = own_job(tmp_path / "job", make_ema)
    assert export(tmp_path / "job", tmp_path / "ema.safetensors")["what"] == "ema"
    exported = load_file(tmp_path / "ema.safetensors")
    assert exported.keys() == initial.keys()
    assert_same(
        {name: exported[name] for name, _ in model.named_parameters()},
        {name: initial[name] for name, _ in model.named_parameters()},
    )
    export(tmp_path / "job", tmp_path / "raw", "--weights", "raw")
    assert_same(load_file(tmp_path / "raw/model.safetensors"), model.state_dict())


def test_a_generation_gives_its_newest_latents(tmp_path):
    pipeline, seen = tiny.sd()[0], []

    def call(pipe, **options):
        return pipe("a fox", num_inference_steps=4, generator=torch.Generator().manual_seed(0), **options)

    call(pipeline, callback_on_step_end=lambda pipe, step, time, values: seen.append(values["latents"]) or values)
    with pytest.raises(stepsafe.Paused):
        call(stepsafe.resumable(pipeline, tmp_path / "job", max_steps=2))
    assert export(tmp_path / "job", tmp_path / "latents.safetensors")["step"] == 2
    assert_same(load_file(tmp_path / "latents.safetensors"), {"latents": seen[1]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.pt"], "never pickles"),
        (["out.safetensors", "--weights", "ema"], "no moving average"),
        (["out.safetensors", "--key", "modle"], 'Did you mean "model"'),
        (["out.safetensors", "--metadata", "v4"], "KEY=VALUE"),
        (["out.safetensors", "--metadata", "config=@absent.json"], "cannot read absent.json"),
    ],
)
def test_bad_requests(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own_job("job")
    done = invoke("export", "job", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["job"]


def test_a_generation_keeps_the_checkpoint_that_it_started_with(images, tmp_path):
    job, parameters = tmp_path / "job", parameters_for("diffusion", images, sample_every=None, accumulate=1)
    assert trained_model(tiny.save_ddpm(tmp_path / "plain")) is None
    with pytest.raises(stepsafe.Paused):
        attempt(job, "diffusion", parameters, max_steps=1)
    first = trained_model(str(job))
    attempt(job, "diffusion", parameters, keep_last=2)
    assert CheckpointStore(job).steps() == [1, 4, 5]
    assert trained_model(str(job), first.pin) == trained_model(f"{job}@1") == first != trained_model(str(job))
