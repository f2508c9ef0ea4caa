"""A small loop that uses every source of randomness, the faults to give it, and ways to compare its results."""

import ctypes
import os
import random
import signal
import threading

import numpy as np
import torch
from torch import nn

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.tensors.difference import differences


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size=22):
        self.size = size
        self.reads = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return index, torch.randn(4) + random.random() + float(np.random.rand()), torch.tensor([index / self.size])


def network(dropout=0.2):
    return nn.Sequential(nn.Linear(4, 7), nn.Dropout(dropout), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1))


def recipe(run, total_steps=8, learning_rate=0.01, workers=0, dropout=0.2, batch_size=4, fault=None, seen=None):
    """Returns the indices of the samples that this rank saw, by step."""
    torch.set_num_threads(1)
    inner = network(dropout)
    model = run.parallelize(inner)
    ema = {name: weight.detach().clone() for name, weight in inner.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    counters, private = {"batches": 0}, torch.Generator().manual_seed(run.rank)
    run.track(model=model, ema=ema, optimizer=optimizer, scheduler=scheduler, counters=counters, private=private)
    seen = {} if seen is None else seen
    for step in run.steps(total_steps, data=Noisy(), batch_size=batch_size, accumulate=2, workers=workers):
        losses = []
        for indices, inputs, targets in step.batches:
            jitter = dropout * (torch.rand(1, generator=private) + random.random() + np.random.rand())
            losses.append(nn.functional.mse_loss(model(inputs + jitter), targets) * step.weight / 2)
            losses[-1].backward()
            counters["batches"] += 1
            seen.setdefault(step.index, []).append(indices.tolist())
        if fault:
            inflict(run, step, *fault)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for name, weight in inner.named_parameters():
                ema[name].lerp_(weight, 0.1)
        run.log(loss=sum(losses), learning_rate=scheduler.get_last_lr()[0])
    return seen


def inflict(run, step, kind, index, rank=0, writes=1):
    if step.index != index or run.rank != rank:
        return
    if kind == "save":
        die_after_writes(run.job.files, writes)
    elif kind == "hang":
        threading.Event().wait()
    elif kind == "gil":
        ctypes.PyDLL(None).sleep(600)
    elif kind == "usr1 group":
        os.killpg(0, signal.SIGUSR1)
    elif kind == "term group":
        os.killpg(0, signal.SIGTERM)
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP}[kind])


def die_after_writes(files, count):
    """SIGKILL this process just after so many more writes to a checkpoint have reached the store."""
    left = iter(range(count - 1))

    def counted(method):
        def write(path, *arguments, **options):
            result = method(path, *arguments, **options)
            if "/streams/" in path and next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return write

    for name in ("write", "create", "publish"):
        setattr(files, name, counted(getattr(files, name)))


def train(url, options=None, **parameters):
    with stepsafe.Run(url, **{"every_steps": 2, **(options or {})}) as run:
        return recipe(run, **parameters)


def exactly(value):
    """A state as plain values that are equal only if every byte is."""
    if isinstance(value, torch.Tensor):
        return (
            str(value.dtype),
            tuple(value.shape),
            value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes(),
        )
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    return [exactly(item) for item in value] if isinstance(value, list | tuple) else value


def result(url):
    store = CheckpointStore(url)
    checkpoint = store.load()
    return {"step": checkpoint.step, "final": checkpoint.final, "state": exactly(checkpoint.state), "log": store.log()}


def assert_same_jobs(first, second):
    stores = CheckpointStore(first), CheckpointStore(second)
    assert stores[0].log() == stores[1].log()
    assert list(differences(*(store.load().state for store in stores))) == []


def damage(url, step, pattern="*"):
    """Flip a bit in one data file of a step, on disk."""
    store = CheckpointStore(url)
    entry = store.stream().find(store.history(), step)
    path = sorted(url.glob(f"state-*/streams/main/data/{entry.position.name}-{pattern}"))[0]
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def warnings_in(caplog):
    return "\n".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")
