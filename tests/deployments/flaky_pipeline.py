"""A small real pipeline whose UNet notes each call in $CONTROL/calls, and fails after as many as $CONTROL/limit."""

import os
from pathlib import Path

import torch
from diffusers import DDIMScheduler, DDPMPipeline, UNet2DModel


def build():
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=16,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    ).eval()
    if "CONTROL" in os.environ:
        unet.conv_in.register_forward_pre_hook(_note_call)
    return DDPMPipeline(unet, DDIMScheduler())


def _note_call(_module, _inputs):
    calls, limit = (Path(os.environ["CONTROL"], name) for name in ("calls", "limit"))
    if limit.exists() and len(calls.read_text()) >= int(limit.read_text()):
        raise RuntimeError("CUDA error: <b>launch</b> *failure*")
    with calls.open("a") as file:
        file.write(".")
