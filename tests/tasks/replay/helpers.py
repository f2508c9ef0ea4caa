"""Compare a resumed call with plain diffusers, and count the work that it does."""

from contextlib import contextmanager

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


def pixels(path):
    return np.asarray(Image.open(path))
