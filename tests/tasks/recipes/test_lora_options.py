"""The options of `lora`: each resumes exactly, and computes what plain diffusers does."""

import contextlib
import json
import shutil
import weakref
from collections import Counter
from itertools import islice
from unittest import mock

import diffusers as d
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig

import stepsafe
from stepsafe import Paused
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.recipes import families, lora, tuning
from stepsafe.tasks.recipes.images import ImageFiles
from stepsafe.tasks.recipes.samples import ImageFolder, bucket_of, buckets_of
from stepsafe.tasks.specs.train import LoraParameters
from stepsafe.tasks.training.data.indexed import Catalogue, DataPosition, SampleOrder
from tests.support import tiny
from tests.support.command import invoke
from tests.tasks.recipes.helpers import EVERY_OPTION, attempt, outcome, parameters_for
from tests.tasks.recipes.test_ranks import on_two_ranks

each_family = pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])


def short(photos, model, **changes):
    return parameters_for("lora", photos, model, **{"total_steps": 3, "accumulate": 1, "random_crop": False} | changes)


@given(st.integers(300, 6000), st.integers(300, 6000), st.sampled_from([(512, 8), (1024, 16), (64, 2)]))
def test_a_bucket_keeps_nine_tenths_of_a_picture_at_about_the_resolution(width, height, model):
    (side, grain), (across, down) = model, bucket_of((width, height), *model)
    scale = max(across / width, down / height)
    assert across * down / (width * height * scale**2) >= 0.9 - 1e-9
    assert (across % grain, down % grain, 0.7 < across * down / side**2 < 1.4) == (0, 0, True)


def test_a_phone_photo_is_upright_in_its_bucket(photos):
    shapes = buckets_of(ImageFiles(photos), 32, 2)
    assert shapes["2_cat/4.jpg"] == shapes["2_cat/2.jpg"] == shapes["1_dog/1.jpg"][::-1] == (26, 40)


def test_every_epoch_has_each_sample_once_and_few_batches_of_mixed_shape():
    groups = [*"a" * 41, *"b" * 22, "c"] + ["d"] * 3
    draws = iter(SampleOrder(Catalogue(67, None, groups), 0, True, DataPosition(), None, batch_size=4))
    keys = [draw.key for draw in islice(draws, 4 * 67)]
    assert all(sorted(keys[start : start + 67]) == list(range(67)) for start in range(0, len(keys), 67))
    shapes_in_batches = Counter(len({groups[key] for key in keys[at : at + 4]}) for at in range(0, len(keys), 4))
    assert shapes_in_batches[1] >= 4 * (41 // 4 + 22 // 4)


NF4 = {"backend": "bitsandbytes_4bit", "arguments": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
ALONE = {
    "adafactor": ("sd", {"optimizer": "adafactor"}),
    "prodigy": ("sd", {"optimizer": "prodigy", "learning_rate": 1, "text_encoder_learning_rate": 0.5}),
    "a class": ("sd", {"optimizer": "torch.optim:SGD", "optimizer_arguments": {"momentum": 0.9}, "buckets": True}),
    "nf4": ("flux", {"quantization": NF4, "precision": "bf16", "gradient_checkpointing": True}),
    **{f"all on {family}": (family, EVERY_OPTION) for family in ("sd", "sdxl", "flux")},
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ALONE)
def test_it_resumes_exactly_and_may_be_extended(name, photos, base, tmp_path, monkeypatch):
    # diffusers asks for a GPU to load such layers, though they run on a CPU too.
    quantizer = "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(f"{quantizer}.update_device_map", lambda *_: {"": "cpu"})
    parameters = short(photos, base(ALONE[name][0]), lr_schedule="constant", **ALONE[name][1])
    attempt(tmp_path / "unbroken", "lora", parameters | {"total_steps": 4})
    with pytest.raises(Paused):
        attempt(tmp_path / "job", "lora", parameters, max_steps=1)
    attempt(tmp_path / "job", "lora", parameters)
    attempt(tmp_path / "job", "lora", parameters | {"total_steps": 4})
    assert outcome(tmp_path / "job") == outcome(tmp_path / "unbroken")
    assert all(".lora_" in key for key in CheckpointStore(tmp_path / "job").load().state["model"])
    assert lora.sample(str(tmp_path / "job"), parameters, "cpu") == ["outputs/samples.png"]


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "strategy", "optimizer"),
    [
        ("sdxl", "ddp", "prodigy"),
        ("flux", "fsdp", "adamw"),
        pytest.param("sd", "ddp", "adafactor", marks=pytest.mark.slow),
    ],
)
def test_two_ranks(family, strategy, optimizer, photos, base, tmp_path):
    """The drill below has the options that need bitsandbytes and torchao, which these processes cannot import."""
    changes = {"optimizer": optimizer, "optimizer_arguments": {}, "quantization": None}
    parameters = short(photos, base(family), batch_size=4, **EVERY_OPTION | changes)
    on_two_ranks(tmp_path / "unbroken", "lora", parameters, strategy=strategy)
    for reached in ([1, 1], [None, None]):
        assert on_two_ranks(tmp_path / "job", "lora", parameters, strategy=strategy, max_steps=reached[0]) == reached
    assert outcome(tmp_path / "job") == outcome(tmp_path / "unbroken")
    attempt(tmp_path / "one", "lora", parameters)
    one, two = (CheckpointStore(tmp_path / name).log()[0]["loss"] for name in ("one", "job"))
    assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.gpu
@each_family
def test_all_on_a_gpu_in_4_bits(family, photos, base, tmp_path):
    parameters = short(photos, base(family), precision="bf16", **EVERY_OPTION | {"quantization": NF4})
    with pytest.raises(Paused):
        attempt(tmp_path, "lora", parameters, device="cuda", max_steps=1)
    attempt(tmp_path, "lora", parameters, device="cuda")
    assert len(CheckpointStore(tmp_path).log()) == 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("family", "processes"), [("sd", 2), ("sdxl", 1), ("flux", 1)])
def test_a_kohya_folder_passes_the_drill_with_all_on(family, processes, photos, base, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # it hides bitsandbytes and torchao
    parameters = short(photos, base(family), total_steps=12, sample_every=5, **EVERY_OPTION)
    job = {
        "kind": "train",
        "name": "a",
        "recipe": "lora",
        "parameters": parameters,
        "resources": {"processes": processes},
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    report = stepsafe.drill(tmp_path / "job.json", kills=2)
    assert report.identical, report


def plain_loss(pipe, pixels, caption, generator):
    """One sample's loss, written as diffusers' own training scripts do, with the recipe's order of random draws."""
    config = pipe.vae.config
    with torch.no_grad():
        latents = (
            pipe.vae.encode(pixels[None]).latent_dist.sample(generator) - (config.shift_factor or 0)
        ) * config.scaling_factor
    if isinstance(pipe, d.FluxPipeline):
        tokens, pooled, text_ids = pipe.encode_prompt(caption)
        level, clean = torch.randn(1, generator=generator).sigmoid(), pipe._pack_latents(latents, *latents.shape)
        noise = torch.randn(clean.shape, generator=generator)
        ids = pipe._prepare_latent_image_ids(1, latents.shape[2] // 2, latents.shape[3] // 2, "cpu", clean.dtype)
        predicted = pipe.transformer(
            (1 - level) * clean + level * noise, tokens, pooled, level, ids, text_ids, torch.ones(1)
        )
        return (predicted.sample - (noise - clean)).square().mean()
    tokens, _, *pooled = pipe.encode_prompt(
        caption, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    timestep, noise = (
        torch.randint(1000, (), generator=generator)[None],
        torch.randn(latents.shape, generator=generator),
    )
    noisy = d.DDPMScheduler.from_config(pipe.scheduler.config).add_noise(latents, noise, timestep)
    size = tuple(pixels.shape[1:])
    added = pooled and {
        "text_embeds": pooled[0],
        "time_ids": pipe._get_add_time_ids(size, (0, 0), size, torch.float32, tiny.WIDTH),
    }
    return (pipe.unet(noisy, timestep, tokens, added_cond_kwargs=added or None).sample - noise).square().mean()


@pytest.mark.sweep
@each_family
def test_a_steps_loss_and_gradients_are_those_of_plain_diffusers(family, photos, base, tmp_path):
    """With plain SGD, a step's change of the weights is its gradient. The second step has no adapter left at zero."""
    options = {"buckets": True, "cache_latents": True, "text_encoder_learning_rate": 2, "optimizer": "torch.optim:SGD"}
    plain = {"learning_rate": 1, "weight_decay": 0, "max_grad_norm": None, "warmup_steps": 0, "lr_schedule": "constant"}
    parameters = short(photos, base(family), total_steps=2, batch_size=3, random_flip=False, **options, **plain)
    drawn, draw = [], ImageFolder.__getitem__

    def noting(images, key):
        drawn.append((images.pixels(key, mirrored=False), sample := draw(images, key)))
        return sample

    with mock.patch.object(ImageFolder, "__getitem__", noting):
        attempt(tmp_path, "lora", parameters)
    before, after = (CheckpointStore(tmp_path).load(step).state["model"] for step in (1, 2))
    pipe = d.DiffusionPipeline.from_pretrained(base(family))
    models = torch.nn.ModuleDict({name: getattr(pipe, name) for name in {key.partition(".")[0] for key in before}})
    for name, model in models.items():
        layers = ["q_proj", "k_proj", "v_proj", "out_proj"] if "text" in name else ["to_q", "to_k", "to_v", "to_out.0"]
        model.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=layers))
    assert not models.load_state_dict(before, strict=False).unexpected_keys
    losses = [
        plain_loss(pipe, pixels, each["caption"], torch.Generator().manual_seed(each["seed"]))
        for pixels, each in drawn[3:6]
    ]
    (loss := torch.stack(losses).mean()).backward()
    assert CheckpointStore(tmp_path).log()[1]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    gradients = {
        name: each.grad for name, each in models.named_parameters() if name in before and each.grad is not None
    }
    assert any(name.startswith("text") and each.any() for name, each in gradients.items())
    ours = {name: (before[name] - after[name]) / (2 if "text" in name else 1) for name in gradients}
    torch.testing.assert_close(ours, gradients, atol=2e-6, rtol=1e-3)


def test_the_cache_is_shared_outlives_an_error_and_notices_edits_and_damage(photos, base, tmp_path, monkeypatch):
    monkeypatch.setattr("stepsafe.tasks.recipes.encodings.cache_folder", (tmp_path / "cache").joinpath)
    folder = shutil.copytree(photos, tmp_path / "photos")
    parameters = short(str(folder), base("sd"), total_steps=1, batch_size=5, random_flip=False, cache_latents=True)
    encode, names = families.StableDiffusion.encode, iter(range(9))

    def encodings(dies_after=None):
        with mock.patch.object(families.StableDiffusion, "encode", autospec=True) as counted:
            counted.side_effect = lambda *given: 1 / 0 if counted.call_count == dies_after else encode(*given)
            with contextlib.suppress(ZeroDivisionError):
                attempt(tmp_path / str(next(names)), "lora", parameters)
        return counted.call_count

    assert [encodings(dies_after=3), encodings(), encodings()] == [3, 3, 0]
    attempt(tmp_path / "uncached", "lora", parameters | {"cache_latents": False})
    cached, uncached = (CheckpointStore(tmp_path / name).log()[0]["loss"] for name in ("2", "uncached"))
    assert cached == pytest.approx(uncached, rel=1e-5)
    for path in (tmp_path / "cache").glob("**/pictures/*/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(stepsafe.StepsafeError, match="damaged"):
        encodings()
    assert encodings() == 5
    tiny.picture(9).save(folder / "2_cat/0.jpg")
    assert encodings() == 1


def test_only_one_frozen_model_is_loaded_for_the_device_at_a_time(photos, base, tmp_path, monkeypatch):
    monkeypatch.setattr("stepsafe.tasks.recipes.encodings.cache_folder", (tmp_path / "cache").joinpath)
    load, loaded, living = tuning.BaseModel.load, [], weakref.WeakSet()

    def noting(*arguments):
        assert not living
        pipe = load(*arguments)
        models = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
        loaded.append(sorted(models))
        living.update(models.values())
        return pipe

    monkeypatch.setattr(tuning.BaseModel, "load", noting)
    attempt(tmp_path / "job", "lora", short(photos, base("sdxl"), total_steps=1, cache_latents=True))
    assert loaded == [["text_encoder", "text_encoder_2"], ["vae"], ["unet", "vae"]]


def test_caption_dropout_empties_that_share(photos):
    files = ImageFiles(photos)
    images = ImageFolder(
        files, LoraParameters(data=".", model="a/b"), 8, captions=files.captions(None), caption_dropout=0.25
    )
    captions = Counter(torch.manual_seed(seed) and images["2_cat/0.jpg"]["caption"] for seed in range(400))
    assert (captions.keys(), 75 < captions[""] < 125) == ({"", "photo 0"}, True)


@pytest.mark.sweep
@each_family
def test_both_exports_load_back_as_the_trained_model(family, photos, base, tmp_path):
    attempt(tmp_path / "job", "lora", short(photos, base(family), text_encoder_learning_rate=0.1, ema_decay=None))
    trained = CheckpointStore(tmp_path / "job").load().state["model"]
    for form in ("diffusers", "kohya"):
        file = tmp_path / f"{form}.safetensors"
        assert invoke("export", tmp_path / "job", file, "--format", form).returncode == 0
        pipe = d.DiffusionPipeline.from_pretrained(base(family))
        pipe.load_lora_weights(file, adapter_name="it")
        for name in (name for name in trained if ".lora_A." in name):
            owner, _, path = name.partition(".lora_A.")[0].partition(".")
            expected = 6 / 2 * trained[name.replace("lora_A", "lora_B")] @ trained[name]
            torch.testing.assert_close(getattr(pipe, owner).get_submodule(path).get_delta_weight("it"), expected)
    layer = "text_model_encoder_layers_0_self_attn_q_proj"
    expected = {
        "sd": ["lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_out_0", f"lora_te_{layer}"],
        "sdxl": [f"lora_te1_{layer}", f"lora_te2_{layer}"],
        "flux": ["lora_transformer_single_transformer_blocks_0_attn_to_q", f"lora_te1_{layer}"],
    }
    wanted = {f"{stem}.{end}" for stem in expected[family] for end in ("alpha", "lora_down.weight", "lora_up.weight")}
    assert wanted <= safetensors.torch.load_file(file).keys()


REFUSED = {
    "random_crop cannot go with it": {"cache_latents": True, "random_crop": True},
    'Did you mean "adafactor"': {"optimizer": "adafacter"},
    'Did you mean "betas"': {"optimizer_arguments": {"beta": [0.9, 0.9]}},
    "install no_such_package": {"optimizer": "no_such_package.optim:Lion"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_options(message, photos, base, tmp_path):
    job = {"kind": "train", "name": "a", "recipe": "lora", "parameters": short(photos, base("sd"), **REFUSED[message])}
    (tmp_path / "job.json").write_text(json.dumps(job))
    done = invoke("plan", tmp_path / "job.json")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
