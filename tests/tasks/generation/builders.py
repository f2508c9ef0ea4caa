"""Functions for `pipeline: tests.tasks.generation.builders:name`."""

import os

import torch

from tests.support import tiny, tiny_media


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
