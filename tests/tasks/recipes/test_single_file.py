"""One .safetensors file as the `model`, against the same weights in a diffusers folder."""

import re
import shutil

import diffusers as d
import pytest
import safetensors.torch
import torch

from stepsafe import BadInput
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.inputs.models import find_model
from tests.tasks.generation.jobs import Jobs
from tests.tasks.recipes.helpers import EVERY_OPTION, attempt
from tests.tasks.recipes.test_lora_options import short

# From diffusers' names to those of the original Stable Diffusion, for models of two levels with one layer each.
UNET_NAMES = {
    r"^time_embedding.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).conv1": r"\1.in_layers.2",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"(resnets.\d).conv2": r"\1.out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"^down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"^up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"^down_blocks.(\d).(\w)\w+.0": lambda found: f"input_blocks.{2 * int(found[1]) + 1}.{int(found[2] == 'a')}",
    r"^up_blocks.(\d).(\w)\w+.(\d)": lambda found: (
        f"output_blocks.{2 * int(found[1]) + int(found[3])}.{int(found[2] == 'a')}"
    ),
    r"^mid_block.(\w)\w+.(\d)": lambda found: f"middle_block.{1 if found[1] == 'a' else 2 * int(found[2])}",
}
VAE_NAMES = {
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
    r"up_blocks.(\d).resnets": lambda found: f"up.{1 - int(found[1])}.block",
    r"up_blocks.0.upsamplers.0": "up.1.upsample",
    r"mid_block.resnets.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
    r"conv_norm_out": "norm_out",
}


def renamed(model, prefix, names):
    tensors = {}
    for key, tensor in model.state_dict().items():
        for pattern, replacement in names.items():
            key = re.sub(pattern, replacement, key)
        tensors[prefix + key] = tensor[..., None, None] if "mid.attn_1" in key and tensor.ndim == 2 else tensor
    return tensors


def one_file(family, folder, file, **more):
    """Stable Diffusion comes whole. Flux comes as its denoiser alone, so its folder must keep the other models."""
    pipe = d.DiffusionPipeline.from_pretrained(folder)
    configs = shutil.copytree(folder, file.with_suffix(""))
    for weights in configs.glob(f"{'transformer' if family == 'flux' else '*'}/*.safetensors"):
        weights.unlink()
    tensors = (
        pipe.transformer.state_dict()
        if family == "flux"
        else {
            **renamed(pipe.unet, "model.diffusion_model.", UNET_NAMES),
            **renamed(pipe.vae, "first_stage_model.", VAE_NAMES),
            **renamed(pipe.text_encoder, "cond_stage_model.transformer.text_model.", {"^text_model.": ""}),
        }
    )
    safetensors.torch.save_file(tensors | more, file)
    return str(file)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["sd", "flux"])
def test_it_trains_and_generates_as_its_folder_does(family, photos, base, tmp_path):
    jobs = Jobs(tmp_path, prompts=["a fox"], steps=2, arguments={"height": 16, "width": 16})
    option = {"quantization": EVERY_OPTION["quantization"]} if family == "flux" else {"precision": "bf16"}
    for name, model in {
        "file": one_file(family, base(family), tmp_path / "mine.safetensors"),
        "folder": base(family),
    }.items():
        attempt(tmp_path / name, "lora", short(photos, model, total_steps=2, **option))
        jobs.run(name=name, model=str(tmp_path / name))
    assert CheckpointStore(tmp_path / "file").log() == CheckpointStore(tmp_path / "folder").log()
    assert jobs.files("file") == jobs.files("folder")


def test_a_file_that_predicts_velocity_says_so(base, tmp_path):
    from stepsafe.tasks.recipes.base_model import BaseModel

    file = one_file("sd", base("sd"), tmp_path / "mine.safetensors", v_pred=torch.zeros(0))
    assert BaseModel(file).load(torch.float32).scheduler.config.prediction_type == "v_prediction"


@pytest.mark.parametrize(("cut", "message"), [(None, "give it as `lora`"), (-1, "Download it again")])
def test_another_kind_of_file_is_refused(cut, message, tmp_path):
    (tmp_path / "a.safetensors").write_bytes(safetensors.torch.save({"lora_unet_x.alpha": torch.ones(1)})[:cut])
    with pytest.raises(BadInput, match=message):
        find_model(str(tmp_path / "a.safetensors"))
