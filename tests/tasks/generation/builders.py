"""Functions for `pipeline: tests.tasks.generation.builders:name`."""

import os

import torch

from tests.support import tiny, tiny_media
from tests.tasks.replay.helpers import quantized


def ddpm():
    return tiny.ddpm()[0]


def wan():
    return tiny_media.wan_22()[0]


def ltx2():
    return tiny_media.ltx2()[0]


def audio():
    return tiny_media.stable_audio()[0]


def minimax():
    pipe, arguments = tiny_media.modular_minimax_h3()

    class WithText(type(pipe)):
        def __call__(self, **given):
            return super().__call__(**arguments, **given)

    pipe.__class__ = WithText
    return pipe


def int8():
    return quantized(tiny.ddpm()[0], "bitsandbytes")


def overflowing(dtype=torch.float32):
    """OVERFLOW in the environment names a model whose last layer gives values that only float16 cannot hold."""
    pipe = tiny.sd()[0]
    if name := os.environ.get("OVERFLOW"):
        model = pipe.vae.decoder if name == "vae" else pipe.unet
        model.conv_norm_out.weight.data.fill_(6e4)
        model.conv_out.weight.data.mul_(1e-4)
    return pipe.to(dtype)


def troubled():
    """Fails as the environment says: TROUBLE is "loading", "memory" or "once"."""
    if os.environ.get("TROUBLE") == "loading":
        torch.empty(1 << 60, dtype=torch.uint8)
    pipe = tiny.sd()[0]

    def decoding(*_):
        if os.environ.get("TROUBLE") == "memory" and not pipe.vae.use_tiling:
            torch.empty(1 << 60, dtype=torch.uint8)
        if os.environ.get("TROUBLE") == "once":
            del os.environ["TROUBLE"]
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    pipe.vae.decoder.register_forward_pre_hook(decoding)
    return pipe
