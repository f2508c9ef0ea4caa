"""Saves that are copied beside the next step. Each copy is held back until the loop waits for it: the worst moment."""

import copy
import ctypes
import threading

import pytest
import torch
from diffusers.training_utils import EMAModel
from torch import nn

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import JobFailed
from stepsafe.storage.store import Writer
from stepsafe.tasks.agent import overlap
from tests.support.ranks import on_ranks
from tests.tasks.training.loops import exactly, warnings_in

WIDTH, STEPS, RARE = 128, 8, 5


def hold_copies(patch):
    """Returns a list that gets the names of the tensors of each late copy."""
    late, gates, start = [], [], overlap.Deferral.start

    def start_late(deferral, fill, **options):
        late.append(set(deferral.tensors))
        gates.append(gate := threading.Event())
        return start(deferral, lambda tensors: (gate.wait(), fill(tensors)), **options)

    def opening_gates(wait):
        return lambda *given: ([gate.set() for gate in gates], wait(*given))

    patch(overlap.Deferral, "start", start_late)
    patch(overlap, "wait", opening_gates(overlap.wait))
    patch(Writer, "wait", opening_gates(Writer.wait))
    return late


@pytest.fixture
def late(monkeypatch):
    return hold_copies(monkeypatch.setattr)


class Loop:
    """`meddle` runs before each forward pass, while the last step's save is still being copied."""

    def __init__(self, run):
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
        self.model, self.device = run.parallelize(self.inner), run.device
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.ema, self.weight = EMAModel(self.inner.parameters(), decay=0.5), self.inner[0].weight
        self.address = self.weight.data_ptr()

    def backward(self):
        self.model(torch.randn(4, WIDTH, device=self.device)).square().mean().backward()

    def state(self):
        return {
            "model": self.inner.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "ema": self.ema.state_dict(),
        }


def train(url, meddle=lambda loop, step: None, steps_optimizer=lambda step: True, **options):
    """Returns the state after each step, as the loop itself saw it."""
    states = {}
    with stepsafe.Run(url, **{"every_steps": 1, "keep_last": None, "device": "cpu"} | options) as run:
        loop = Loop(run)
        run.track(model=loop.model, optimizer=loop.optimizer, ema=loop.ema)
        for step in run.steps(STEPS):
            meddle(loop, step.index)
            loop.backward()
            if steps_optimizer(step.index):
                loop.optimizer.step()
            loop.optimizer.zero_grad()
            loop.ema.step(loop.inner.parameters())
            run.log(index=step.index)
            states[step.index + 1] = exactly(copy.deepcopy(loop.state()))
    return states


def whole_steps(url, states):
    """The stored steps, each of which must be the loop's own state. No logged row may be lost or doubled."""
    store = CheckpointStore(url)
    for step in store.steps():
        assert exactly(store.load(step, only=list(states[step])).state) == states[step], f"step {step} is torn"
    assert [row["index"] for row in store.log()] == list(range(STEPS))
    return store.steps()


def swap_in_ema(loop):
    loop.ema.store(loop.inner.parameters())
    loop.ema.copy_to(loop.inner.parameters())
    loop.backward()
    loop.optimizer.zero_grad()
    loop.ema.restore(loop.inner.parameters())


def clamp(loop):
    with torch.no_grad():
        loop.weight.clamp_(-0.05, 0.05)


WRITES = {
    "an EMA is swapped in": swap_in_ema,
    "weights are clamped": clamp,
    "a write through .data": lambda loop: loop.weight.data.mul_(0.9),
    "a write through NumPy": lambda loop: loop.weight.detach().numpy().__imul__(0.9),
}


def test_weights_moments_and_averages_are_copied_late(tmp_path, late, caplog):
    assert whole_steps(tmp_path, train(tmp_path)) == list(range(1, STEPS + 1))
    assert late[:2] == [set(), set()], "the rehearsals"
    assert late[2] == late[-1] >= {"model.0.weight", "optimizer.state.0.exp_avg_sq", "ema.shadow_params.0"}
    assert not warnings_in(caplog)


@pytest.mark.parametrize("options", [{"overlap": False}, {"keep_every": 1}])
def test_nothing_is_late_if_that_is_off_or_each_step_must_be_kept(tmp_path, late, options):
    assert len(whole_steps(tmp_path, train(tmp_path, **options))) == STEPS
    assert not any(late)


@pytest.mark.parametrize("name", [*WRITES, "a write through a kept address"])
def test_what_each_step_writes_early_is_copied_at_once(tmp_path, late, caplog, name):
    write = WRITES.get(name, lambda loop: ctypes.memset(loop.address, 0, 64))
    assert len(whole_steps(tmp_path, train(tmp_path, lambda loop, _: write(loop)))) == STEPS
    assert "optimizer.state.0.exp_avg" in late[-1]
    assert "model.0.weight" not in late[-1]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", WRITES)
def test_a_rare_early_write_voids_one_save(tmp_path, late, caplog, name):
    states = train(tmp_path, lambda loop, step: step == RARE and WRITES[name](loop))
    assert set(states) - set(whole_steps(tmp_path, states)) == {RARE}
    assert warnings_in(caplog).count("model.0.weight was written to while it was being copied") == 1
    assert not late[-1]
    assert "lost" not in warnings_in(caplog)


@pytest.mark.parametrize("skipped", [{1, 2}, {RARE}, set(range(1, STEPS))])
def test_skipped_optimizer_steps_tear_nothing(tmp_path, late, skipped):
    """With no step to wait before, the EMA's update meets the copy."""
    states = train(tmp_path, steps_optimizer=lambda step: step not in skipped)
    assert set(states) - set(whole_steps(tmp_path, states)) == (skipped if skipped == {RARE} else set())
    assert any(late)


def test_new_memory_for_a_weight_leaves_the_copy_whole(tmp_path, late):
    def replace(loop, step):
        if step == RARE:
            loop.weight.data = loop.weight.data * 2

    assert len(whole_steps(tmp_path, train(tmp_path, replace))) == STEPS
    assert "model.0.weight" in late[-1]


def test_a_resume_after_a_void_save_is_exact(tmp_path, late):
    def clamp_once(loop, step):
        if step == RARE:
            clamp(loop)

    def crash(loop, step):
        clamp_once(loop, step)
        if step == RARE:
            raise MemoryError

    with pytest.raises(MemoryError):
        train(tmp_path / "job", crash)
    assert CheckpointStore(tmp_path / "job").steps()[-1] == RARE - 1
    assert train(tmp_path / "job", clamp_once)[STEPS] == train(tmp_path / "plain", clamp_once, overlap=False)[STEPS]


@pytest.mark.parametrize("poisoned", ["0.weight", "0.bias"])
def test_nan_is_never_stored(tmp_path, late, poisoned):
    def poison(loop, step):
        if step == RARE - 1:
            loop.inner.get_parameter(poisoned).register_hook(lambda gradient: gradient * torch.nan)

    with pytest.raises(JobFailed, match=f"NaN or infinite weights.*last good checkpoint is step {RARE - 1}"):
        train(tmp_path, poison)
    assert CheckpointStore(tmp_path).steps()[-1] == RARE - 1
    assert any(late)


def test_the_passes_in_a_closure_run_beside_the_copy(tmp_path, late):
    with stepsafe.Run(tmp_path, every_steps=1, device="cpu") as run:
        loop, stored = Loop(run), []
        run.track(model=loop.model, optimizer=loop.optimizer)
        for _ in run.steps(4):
            loop.optimizer.step(lambda: (loop.backward(), stored.append(CheckpointStore(tmp_path).steps())))
            loop.optimizer.zero_grad()
    assert "model.0.weight" in late[-1]
    assert 3 not in stored[-1]
    assert CheckpointStore(tmp_path).steps() == [2, 3, 4]


LAYERS = {
    "convolution": lambda: (nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last), torch.randn(2, 32, 4, 4)),
    "transposed convolution": lambda: (nn.ConvTranspose3d(32, 32, 3), torch.randn(1, 32, 2, 2, 2)),
    "attention": lambda: (nn.TransformerEncoderLayer(WIDTH, 4, WIDTH), torch.randn(3, 2, WIDTH)),
    "embedding with a norm": lambda: (nn.Embedding(WIDTH, WIDTH, max_norm=1.0), torch.arange(9)),
    "embedding bag": lambda: (nn.EmbeddingBag(WIDTH, WIDTH), torch.arange(9).view(3, 3)),
    "LSTM": lambda: (nn.LSTM(WIDTH, WIDTH), torch.randn(3, 2, WIDTH)),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), torch.randn(WIDTH)),
    "bfloat16": lambda: (nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16), torch.randn(WIDTH, dtype=torch.bfloat16)),
    "compiled": lambda: (torch.compile(nn.Linear(WIDTH, WIDTH), backend="aot_eager"), torch.randn(WIDTH)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_flags_change_no_result(tmp_path, late, name):
    def checkpoints(url, **options):
        with stepsafe.Run(url, every_steps=1, keep_last=None, device="cpu", **options) as run:
            layer, inputs = LAYERS[name]()
            optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
            run.track(layer=layer, optimizer=optimizer)
            for _ in run.steps(5):
                optimizer.zero_grad()
                layer(inputs)[0].sum().backward()
                optimizer.step()
        return [exactly(CheckpointStore(url).load(step).state) for step in range(1, 6)]

    assert checkpoints(tmp_path / "overlapped") == checkpoints(tmp_path / "plain", overlap=False)
    assert any(late)


def _one_rank_writes_early(url):
    hold_copies(setattr)

    def meddle(loop, step):
        if step == RARE and torch.distributed.get_rank() == 1:
            for moments in loop.optimizer.state.values():
                moments["exp_avg"].mul_(1)

    return train(url, meddle)


@pytest.mark.e2e
def test_a_write_on_any_rank_voids_the_save_for_all(tmp_path):
    states, _ = on_ranks(2, _one_rank_writes_early, tmp_path)
    assert set(states) - set(whole_steps(tmp_path, states)) == {RARE}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["an EMA is swapped in", "weights are clamped", "a write through .data"])
def test_clones_on_a_gpu_are_never_torn(tmp_path, late, name):
    states = train(tmp_path, lambda loop, _: WRITES[name](loop), device="cuda", overlap=True)
    assert len(whole_steps(tmp_path, states)) == STEPS
    assert "model.0.weight" in late[0]


@pytest.mark.gpu
def test_a_gpu_overlaps_only_when_asked(tmp_path, late):
    assert len(whole_steps(tmp_path, train(tmp_path, device="cuda"))) == STEPS
    assert not any(late)
