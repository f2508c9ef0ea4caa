"""Samplers, streams and loaders with every kind of state, and a loop that only collects their batches."""

import contextlib
import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

import stepsafe


def plain(batch):
    return (batch["n"] if isinstance(batch, dict) else batch).tolist()


def batches(url, data, total, new_steps=None, **arguments):
    seen = []
    with contextlib.suppress(stepsafe.Paused), stepsafe.Run(url, max_steps=new_steps) as run:
        run.track(counts={})
        for step in run.steps(total, data, **arguments):
            seen += map(plain, step.batches)
    return seen


def in_attempts(url, build, total, cuts, **arguments):
    """The batches of a job that is paused after each of these numbers of steps, and built anew each time."""
    return [batch for steps in (*cuts, None) for batch in batches(url, build(), total, steps, **arguments)]


def in_torch(loader, total):
    """What an ordinary loop over epochs gets."""

    def epochs():
        for epoch in itertools.count():
            for each in (loader.sampler, loader.batch_sampler, loader.dataset):
                getattr(each, "set_epoch", lambda _: None)(epoch)
            yield from map(plain, loader)

    return list(itertools.islice(epochs(), total))


def flat(lists):
    return [item for items in lists for item in items]


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


class Numbers(Dataset):
    def __init__(self, size=11, noise=False):
        self.size, self.noise, self.reads = size, noise, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return index + (random.random() + np.random.rand() + torch.rand(1).item()) / 3 * self.noise


class OwnNoise(Numbers):
    """Its generator is made by `give_generator` in a loader worker, and at first use otherwise."""

    rng, shift = None, 0

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(9)
        return index + self.shift + self.rng.random()


def give_generator(worker):
    data = get_worker_info().dataset
    data.rng, data.shift = np.random.default_rng(worker), 100 * (worker + 1)


class Centred(Numbers):
    def __getitems__(self, indices):
        return [index - min(indices) for index in indices]


class Reshuffles:
    """A batch sampler with no length that shuffles one list again and again."""

    def __init__(self):
        self.groups, self.rng = [[0, 1, 2], [3, 4], [5], [6, 7, 8, 9]], random.Random(1)

    def __iter__(self):
        self.rng.shuffle(self.groups)
        return iter(self.groups)


class CountsEpochs:
    epoch = 0

    def __iter__(self):
        yield from np.random.RandomState(self.epoch).permutation(11)
        self.epoch += 1


class Endless:
    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __iter__(self):
        while True:
            yield int(self.rng.integers(11))


class HoldsIterator:
    def __init__(self):
        self.cycle = itertools.cycle(range(11))

    def __iter__(self):
        return itertools.islice(self.cycle, 7)


class HidesState:
    """Only its state_dict tells its epoch."""

    def __init__(self):
        state = {"epoch": 0}
        self.state_dict, self.load_state_dict = state.copy, state.update

    def __iter__(self):
        self.load_state_dict(epoch=(epoch := self.state_dict()["epoch"] + 1))
        return iter(random.Random(epoch).sample(range(11), 7))


class Lower(DistributedSampler):
    def __iter__(self):
        return (index for index in super().__iter__() if index < 7)


class ByWorker(IterableDataset):
    """Its workers get unequal shares, in an order that depends on the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def numbers(self):
        worker = get_worker_info()
        mine = range(13) if worker is None or worker.num_workers == 1 else (range(3), range(3, 13))[worker.id]
        return random.Random(self.epoch).sample(mine, len(mine))

    def __iter__(self):
        return iter(self.numbers())


class Seeks(ByWorker):
    place = reads = 0

    def __iter__(self):
        for number in self.numbers()[self.place :]:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield number
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Carries(IterableDataset):
    """Each epoch goes on from the generator, the counter and the cursor that the last one left."""

    def __init__(self):
        self.rng, self.passes, self.cursor = random.Random(4), 0, 0

    def __iter__(self):
        self.passes += 1
        for _ in range(7):
            self.cursor += 1
            yield self.rng.random() + self.cursor + 1000 * (self.passes > 2)


class ReadyMade(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(10).split(3))


class Doubles(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


class OfRank(IterableDataset):
    """Nothing but its samples shows that it is one rank's part."""

    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 24, torch.distributed.get_world_size()))


def hub_stream(size=24):
    import datasets

    return datasets.Dataset.from_dict({"n": range(size)}).to_iterable_dataset(num_shards=4)
