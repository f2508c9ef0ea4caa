"""What changes a model during a call: quantized layers at first use, callbacks, offloading and kernel switches."""

import peft
import pytest
import torch
from accelerate.hooks import CpuOffload

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.replay.values import find
from tests.support import tiny
from tests.tasks.replay.helpers import assert_same, call, check_resumes_exactly, pause, quantized
from tests.tasks.replay.test_pipelines import add_lora


@pytest.mark.parametrize("kind", ["bitsandbytes", "handing over", "repacking"])
def test_layers_that_move_their_weights_at_first_use(kind, tmp_path):
    def build():
        return quantized(tiny.ddpm()[0], kind)

    expected, paused = call(build(), {}), build()
    pause(paused, {}, tmp_path)
    assert_same(call(paused, {}), expected)
    state = CheckpointStore(tmp_path, stream="main-state").load()
    assert all(tensor.numel() == 1 for tensor in find(torch.Tensor, state and state.state)), "weights were stored"
    resumed = build()
    pause(resumed, {}, tmp_path, steps=1)
    assert_same(call(resumed, {}), expected)
    assert_same(call(stepsafe.resumable(build(), tmp_path), {}), expected)


@pytest.mark.parametrize("size", [1, 1 << 15])
def test_a_buffer_that_is_written_in_place_is_put_back_or_named(size, tmp_path, caplog):
    def count(unet, _inputs):
        unet.seen.add_(1)

    pipe, arguments = tiny.ddpm()
    pipe.unet.register_buffer("seen", torch.zeros(size))
    pipe.unet.register_forward_pre_hook(count)
    pause(pipe, arguments, tmp_path)
    assert ("cannot be undone" in caplog.text, bool(pipe.unet.seen.any())) == (size > 1, size > 1)


def at_step(when, edit):
    def callback(pipe, index, *_):
        if index == when:
            edit(pipe)
        return {}

    return {"callback_on_step_end": callback}


def with_lora():
    pipe, arguments = tiny.sd()
    add_lora(pipe)
    with torch.random.fork_rng():
        torch.manual_seed(2)
        pipe.text_encoder.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    return pipe, arguments


EDITS = {
    "b1": (tiny.sd, lambda pipe: pipe.enable_freeu(0.5, 0.5, 1.5, 1.5)),
    "scaling": (with_lora, lambda pipe: pipe.set_adapters(["default"], [0.25])),
}


@pytest.mark.parametrize("setting", EDITS)
def test_a_callbacks_edits_are_compared_and_do_not_outlast_a_pause(setting, tmp_path):
    build, edit = EDITS[setting]
    pipe, arguments = build()
    pause(pipe, arguments | at_step(1, edit), tmp_path, steps=4)
    for other in (0, 4):
        with pytest.raises(stepsafe.Diverged, match=f"unet had other settings than were recorded .*{setting}"):
            call(stepsafe.resumable(pipe, tmp_path), arguments | at_step(other, edit))
    resumed = call(stepsafe.resumable(pipe, tmp_path), arguments | at_step(1, edit))
    assert_same(resumed, call(build()[0], arguments | at_step(1, edit)))


def test_a_callback_that_resets_the_models_own_state(tmp_path):
    def count(unet, _inputs, output):
        unet.count += 1
        output[0].add_(0.01 * unet.count)

    def build():
        pipe, arguments = tiny.sd()
        pipe.unet.count = 0
        pipe.unet.register_forward_hook(count)
        return pipe, arguments | at_step(1, lambda pipe: setattr(pipe.unet, "count", 9))

    check_resumes_exactly(build, tmp_path)


def test_a_lora_that_a_callback_fused_is_not_half_undone(tmp_path):
    pipe, arguments = with_lora()
    pause(pipe, arguments | at_step(0, lambda pipe: pipe.fuse_lora()), tmp_path)
    fused, _ = with_lora()
    fused.fuse_lora()
    assert_same(call(pipe, arguments), call(fused, arguments))


def test_model_offloading_keeps_one_model_on_the_device(tmp_path, monkeypatch):
    """The CPU stands in for the device, so the hooks are followed in place of the weights."""
    on_device, together = set(), []

    def onload(hook, model, *args, **kwargs):
        if hook.prev_module_hook:
            hook.prev_module_hook.offload()
        on_device.add(model)
        together.append(len(on_device))
        return args, kwargs

    monkeypatch.setattr(CpuOffload, "pre_forward", onload)
    monkeypatch.setattr(CpuOffload, "init_hook", lambda _hook, model: on_device.discard(model) or model)
    pipe, arguments = tiny.sd()
    pipe.enable_model_cpu_offload(device="cpu")
    pause(pipe, arguments, tmp_path)
    assert not on_device
    for _ in ("the resume", "a call that is all replay"):
        call(stepsafe.resumable(pipe, tmp_path), arguments)
    assert set(together) == {1}


def test_a_changed_kernel_switch_is_named(tmp_path, monkeypatch, caplog):
    pipe, arguments = tiny.ddpm()
    pause(pipe, arguments, tmp_path, steps=1)
    pause(pipe, arguments, tmp_path, steps=1)
    assert not caplog.records
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    call(stepsafe.resumable(pipe, tmp_path), arguments)
    assert "cudnn.benchmark was False and is True" in caplog.text
    assert CheckpointStore(tmp_path).load().metadata["inexact"]


def test_an_overflow_is_named_once_and_the_output_is_the_plain_calls(tmp_path, caplog):
    pipe, arguments = tiny.sd()
    pipe.text_encoder.get_input_embeddings().weight.data.fill_(torch.inf)
    assert torch.tensor(call(stepsafe.resumable(pipe, tmp_path), arguments)[0]).isnan().all()
    assert caplog.text.count("not finite") == 1
    assert "in step 1, and its inputs held them already" in caplog.text
