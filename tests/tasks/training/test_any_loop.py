"""Loops put together at random from what real loops do, cut at random steps, against their undisturbed runs."""

import contextlib
import random
from dataclasses import dataclass, field

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler

import stepsafe

STEPS = 10
POINTS = torch.randn(14, 4, generator=torch.Generator().manual_seed(0))


@dataclass
class Loop:
    """What the traps add to: layers of the model, other tracked objects, and work at the end of each step."""

    layers: list = field(default_factory=list)
    held_back: set = field(default_factory=set)
    tracked: dict = field(default_factory=dict)
    at_step_end: list = field(default_factory=list)
    update_every: int = 1
    optimizer: torch.optim.Optimizer = None

    def add(self, layer):
        self.layers.append(layer)
        return layer

    def once(self, when, action):
        self.at_step_end.append(lambda step: step.index == when and action())


class Applying(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def summed_gradients(loop, when):
    loop.update_every = 2 + when % 3


def thawed_layer(loop, when):
    loop.once(when, loop.add(nn.Linear(4, 4).requires_grad_(False)).requires_grad_)


def frozen_layer(loop, when):
    layer = loop.add(nn.Linear(4, 4))
    loop.once(when, lambda: layer.requires_grad_(False))


def eval_mode(loop, when):
    loop.once(when, loop.add(nn.BatchNorm1d(4)).eval)


def unsaved_buffer(loop, when):
    centre = Applying(lambda self, x: x - self.mean.lerp_(x.detach().mean(0), 0.3))
    loop.add(centre).register_buffer("mean", torch.zeros(4), persistent=False)


def growing_buffer(loop, when):
    def remember(self, x):
        self.seen = torch.cat([self.seen, x.detach()[:1]])
        return x - self.seen.mean(0)

    loop.add(Applying(remember)).register_buffer("seen", torch.zeros(0, 4))


def changed_attribute(loop, when):
    dropout = loop.add(nn.Dropout(0.5))
    loop.at_step_end.append(lambda step: setattr(dropout, "p", dropout.p * 0.8))


def new_attribute(loop, when):
    layer = loop.add(Applying(lambda self, x: x + getattr(self, "shift", 0)))
    loop.once(when, lambda: setattr(layer, "shift", torch.randn(4)))


def added_group(loop, when):
    layer = loop.add(nn.Linear(4, 4))
    loop.held_back.update(layer.parameters())
    loop.once(when, lambda: loop.optimizer.add_param_group({"params": list(layer.parameters()), "lr": 0.003}))


def master_weights(loop, when):
    layer = loop.add(Applying(lambda self, x: self.linear(x.bfloat16()).float(), linear=nn.Linear(4, 4).bfloat16()))
    loop.held_back.update(layer.parameters())
    masters = [weight.detach().float().requires_grad_() for weight in layer.parameters()]
    optimizer = loop.tracked["masters"] = torch.optim.Adam(masters, 0.01)

    def update(step):
        for master, weight in zip(masters, layer.parameters(), strict=True):
            master.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        optimizer.step()
        for master, weight in zip(masters, layer.parameters(), strict=True):
            weight.data.copy_(master.data)

    loop.at_step_end.append(update)


def sparse_momentum(loop, when):
    table = nn.Embedding(9, 4, sparse=True)
    loop.add(Applying(lambda self, x: x + self.table(torch.randint(9, (len(x),))), table=table))
    loop.held_back.update(table.parameters())
    optimizer = loop.tracked["sparse"] = torch.optim.SGD(table.parameters(), 0.1, momentum=0.9)
    loop.at_step_end += [lambda step: optimizer.step(), lambda step: optimizer.zero_grad()]


def lazy_layer(loop, when):
    loop.add(nn.LazyLinear(4))


def every_generator(loop, when):
    loop.add(Applying(lambda self, x: x * random.uniform(0.9, 1.1) + np.random.rand() + torch.rand(4)))


TRAPS = [summed_gradients, thawed_layer, frozen_layer, eval_mode, unsaved_buffer, growing_buffer, changed_attribute]
TRAPS += [new_attribute, added_group, master_weights, sparse_momentum, lazy_layer, every_generator]


class Augmented(Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return POINTS[index] + torch.rand(4) * random.random()


class ReadInBulk(Augmented):
    def __getitems__(self, indices):
        return list(POINTS[indices] - POINTS[indices].mean())


class Stream(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for point in POINTS[worker.id :: worker.num_workers] if worker else POINTS:
            yield point + torch.rand(4)


SOURCES = {
    "shuffled": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "weighted": lambda: DataLoader(Augmented(), 4, sampler=WeightedRandomSampler(range(1, 15), 12)),
    "one rank's share": lambda: DataLoader(Augmented(), 2, sampler=DistributedSampler(Augmented(), 1, 0)),
    "uneven batches": lambda: DataLoader(Augmented(), batch_sampler=[[0, 1], [5, 4, 3], [9, 8, 7, 6]]),
    "ready-made batches": lambda: DataLoader(POINTS[:12].split(3), batch_size=None),
    "read in bulk": lambda: DataLoader(ReadInBulk(), 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 3),
    "stream with workers": lambda: DataLoader(Stream(), 3, num_workers=2, drop_last=True),
}


class Failure(Exception):
    pass


def attempt(url, traps, source, every_steps, cut=None, how=None):
    """Builds everything afresh, as a new process would. Returns the loss of each step, and the last state."""
    losses, pause_after = {}, cut if how == "pause" else None
    with (
        contextlib.suppress(Failure, stepsafe.Paused),
        stepsafe.Run(url, device="cpu", every_steps=every_steps, max_steps=pause_after) as run,
    ):
        loop = Loop([nn.Linear(4, 4)])
        for trap, when in traps.items():
            trap(loop, when)
        model = nn.Sequential(*loop.layers, nn.Tanh(), nn.Linear(4, 1))
        loop.optimizer = torch.optim.Adam([each for each in model.parameters() if each not in loop.held_back], 0.01)
        run.track(model=model, optimizer=loop.optimizer, **loop.tracked)
        with contextlib.suppress(Failure if how == "caught exception" else ()):
            for step in run.steps(STEPS, SOURCES[source]()):
                loss = (model(step.batches[0]) - step.batches[0][:, :1]).square().mean()
                loss.backward()
                if len(losses) == cut:
                    raise Failure
                if step.every(loop.update_every):
                    loop.optimizer.step()
                    loop.optimizer.zero_grad()
                for action in loop.at_step_end:
                    action(step)
                losses[step.index] = loss.item()
    return losses, model.state_dict()


@settings(max_examples=30)
@example(traps=dict.fromkeys(TRAPS, 2), source="stream with workers", every_steps=2, cuts=[(5, "exception")])
@given(
    traps=st.dictionaries(st.sampled_from(TRAPS), st.integers(0, STEPS - 2), min_size=1, max_size=6),
    source=st.sampled_from(list(SOURCES)),
    every_steps=st.integers(1, 3),
    cuts=st.lists(
        st.tuples(st.integers(1, 4), st.sampled_from(["pause", "exception", "caught exception"])),
        min_size=1,
        max_size=2,
    ),
)
def test_a_loop_that_is_cut_ends_as_its_undisturbed_run(tmp_path_factory, traps, source, every_steps, cuts):
    folder = tmp_path_factory.mktemp("loop")
    expected_losses, expected_state = attempt(folder / "whole", traps, source, STEPS)

    done = 0
    for cut, how in [*cuts, (None, None)]:
        losses, state = attempt(folder / "cut", traps, source, every_steps, cut, how)
        assert done - every_steps <= min(losses) <= done, "at most one interval is lost, and no step is skipped"
        assert losses == {index: expected_losses[index] for index in losses}
        done = max(losses) + 1

    assert done == STEPS
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
