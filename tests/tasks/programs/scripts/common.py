"""What the test programs share. It knows nothing of stepsafe."""

import argparse
import hashlib
import json
import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

__all__ = ["DataLoader", "Net", "Points", "Stream", "finish", "nn", "np", "os", "random", "seed", "stepped", "torch"]


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--strategy")
    for flag in ("persistent", "resume", "stream", "callback", "reload"):
        parser.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args()


def seed():
    torch.manual_seed(0)
    random.seed(1)
    np.random.seed(2)


class Points(Dataset):
    """Each sample is augmented from all three global generators, and from one of its own."""

    def __init__(self, count=18):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand() + self.generator.random()
        return {"x": self.x[index] + 0.1 * noise, "labels": self.x[index].sum(0, keepdim=True)}


class Stream(IterableDataset):
    def __init__(self, count=18):
        self.points = Points(count)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = (
            list(range(len(self.points)))[worker.id :: worker.num_workers] if worker else list(range(len(self.points)))
        )
        random.shuffle(own)
        return (self.points[index] for index in own)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def rank():
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")))


def reach(place):
    """The test says where to die, and of which signal."""
    if os.environ.get("KILL_AT") == str(place) and rank() == 0:
        os.kill(os.getpid(), getattr(signal, os.environ.get("KILL_WITH", "SIGKILL")))


def stepped(step):
    if rank() == 0:
        with open("steps.txt", "a") as steps:
            print(step, file=steps)
    reach(step)


def finish(*results):
    """Write the bytes of these modules, tensors and numbers, and the next random numbers."""

    def plain(value):
        if isinstance(value, nn.Module):
            return value.state_dict()
        return hashlib.sha256(value.detach().cpu().numpy().tobytes()).hexdigest()[:16]

    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    reach("end")
    draws = [torch.rand(1), random.random(), np.random.rand()]
    with open(f"result-{rank()}.json", "w") as file:
        json.dump([*results, draws], file, default=plain)
