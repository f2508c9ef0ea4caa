"""A step of the `lora` recipe with cached latents, against a bare loop: `python -m benchmarks.lora`."""

import itertools
import operator
import statistics
import tempfile
import time
from pathlib import Path

import diffusers as d
import torch
from peft import LoraConfig

from benchmarks.race import judge
from stepsafe.tasks.progress import listening
from tests.support import tiny
from tests.tasks.recipes.helpers import attempt, write_images

STEPS, BATCH, SIDE = 60, 2, 64


def save_model(folder):
    """A UNet whose step takes about as long on a CPU as SDXL's does on a GPU."""
    parts = tiny.sd_parts()
    parts["unet"] = d.UNet2DConditionModel.from_config(
        parts["unet"].config, block_out_channels=[96, 192], layers_per_block=2
    )
    d.StableDiffusionPipeline(**parts).save_pretrained(folder)
    return str(folder)


def bare_step(model):
    pipe = d.DiffusionPipeline.from_pretrained(model)
    unet, noising = pipe.unet.requires_grad_(False).train(), d.DDPMScheduler.from_config(pipe.scheduler.config)
    unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimizer = torch.optim.AdamW(weights := [each for each in unet.parameters() if each.requires_grad], 1e-4)
    latents, text = torch.randn(BATCH, 4, SIDE // 2, SIDE // 2), torch.randn(BATCH, 32, tiny.WIDTH)

    def step():
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (BATCH,))
        (unet(noising.add_noise(latents, noise, timesteps), timesteps, text).sample - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    """The two take turns step by step, so a drifting machine favours neither. Saves are at the default interval."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        model, stamps = save_model(Path(root, "model")), []
        step = bare_step(model)

        def in_between(_progress):
            stamps.append(time.perf_counter())
            step()
            stamps.append(time.perf_counter())

        parameters = {
            "model": model,
            "data": write_images(Path(root, "images")),
            "resolution": SIDE,
            "batch_size": BATCH,
        }
        with listening(in_between):
            attempt(f"{root}/job", "lora", parameters | {"total_steps": STEPS, "cache_latents": True}, every_steps=None)
    seconds = [end - start for start, end in itertools.pairwise(stamps)]
    bare, ours = seconds[:-1:2], seconds[1::2]
    judge(
        f"a step / a bare step of {statistics.median(bare):.2f} s",
        statistics.median(map(operator.truediv, ours, bare)),
        1.03,
    )


if __name__ == "__main__":
    main()
