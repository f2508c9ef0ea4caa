"""Compare a resumed call with plain diffusers, and count the work that it does."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import stepsafe

STEPS = 6
_RESULTS = ("images", "frames", "videos", "audios", "audio")


def call(pipe, arguments, **changes):
    """Its pixels and samples, before they are rounded to bytes where the pipeline allows."""
    generator = torch.Generator().manual_seed(7)
    output = pipe(**{"num_inference_steps": STEPS, "output_type": "np", "generator": generator, **arguments, **changes})
    results = [getattr(output, name, None) for name in _RESULTS]
    return [np.asarray(each.float() if torch.is_tensor(each) else each) for each in results if each is not None]


def assert_same(got, expected):
    assert len(got) == len(expected) > 0
    for one, other in zip(got, expected, strict=True):
        assert np.isfinite(other).all()
        assert other.std() > 0
        np.testing.assert_array_equal(one, other)


@contextmanager
def counting(pipe):
    """Yields a list that grows by one each time a denoiser really computes."""
    calls = []
    models = [
        model for name, model in pipe.components.items() if name.startswith(("unet", "transformer", "controlnet"))
    ]
    hooks = [model.register_forward_pre_hook(lambda *_: calls.append(1)) for model in models if model is not None]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def pause(pipe, arguments, url, steps=3, **options):
    with pytest.raises(stepsafe.Paused) as paused:
        call(stepsafe.resumable(pipe, url, max_steps=steps, **options), arguments)
    return paused.value


def check_resumes_exactly(build, url, steps=3):
    """Pause one instance and resume in another. Together they compute each of the plain call's steps once."""
    pipe, arguments = build()
    with counting(pipe) as plain_calls:
        expected = call(pipe, arguments)
    pipe, arguments = build()
    with counting(pipe) as before:
        assert pause(pipe, arguments, url, steps).completed_steps == steps
    pipe, arguments = build()
    with counting(pipe) as after:
        assert_same(call(stepsafe.resumable(pipe, url), arguments), expected)
    assert before
    assert after
    assert len(before) + len(after) == len(plain_calls)
    with counting(pipe) as repeated:
        assert_same(call(stepsafe.resumable(pipe, url), arguments), expected)
    assert not repeated
    return expected


class HandsOverItsScales(torch.nn.Module):
    """An int8 layer that moves its weights from the parameter to a helper at first use."""

    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.detach().abs().max() / 127
        self.weight = torch.nn.Parameter((linear.weight / scale).round().to(torch.int8), requires_grad=False)
        self.weight.scale = scale
        self.kernel = SimpleNamespace(weight=None, scale=1.0)

    def forward(self, inputs):
        if self.weight.scale is not None:
            self.kernel.scale, self.weight.scale = self.weight.scale, None
        if self.kernel.weight is None:
            self.kernel.weight = self.weight.data.t()
        return inputs @ (self.kernel.weight * self.kernel.scale)


class RepacksItsWeight(torch.nn.Module):
    """Rewrites its weight at first use, and notes that in a flag."""

    def __init__(self, linear):
        super().__init__()
        self.weight, self.is_packed = linear.weight, False

    def forward(self, inputs):
        if not self.is_packed:
            self.weight.data, self.is_packed = self.weight.data.flip(0), True
        return inputs @ self.weight.flip(0).t()


def _bitsandbytes(linear):
    from bitsandbytes.nn import Linear8bitLt

    layer = Linear8bitLt(linear.in_features, linear.out_features, has_fp16_weights=False, threshold=6.0)
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu")


def quantized(pipe, kind):
    make = {"bitsandbytes": _bitsandbytes, "handing over": HandsOverItsScales, "repacking": RepacksItsWeight}[kind]
    for name, module in list(pipe.unet.named_modules()):
        if type(module) is torch.nn.Linear:
            pipe.unet.set_submodule(name, make(module).eval())
    return pipe


def pixels(path):
    return np.asarray(Image.open(path))
