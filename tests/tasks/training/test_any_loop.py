"""Loops put together at random from what real loops do, cut at random steps, against their undisturbed runs."""

import contextlib
import random
import re

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler

import stepsafe
from tests.tasks.training import traps
from tests.tasks.training.loops import assert_same_jobs, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantize")

STEPS = 8
POINTS = torch.randn(14, 4, generator=torch.Generator().manual_seed(0))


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


def attempt(url, loop, every_steps=STEPS, cut=None, how=None):
    """Builds everything afresh, as a new process would, and is cut after `cut` steps. Returns the steps done."""
    done = []

    def watch(step):
        if len(done) == cut:
            raise Failure
        done.append(step.index)

    run = stepsafe.Run(url, every_steps=every_steps, max_steps=cut if how == "pause" else None)
    caught = Failure if how == "caught exception" else ()
    with contextlib.suppress(Failure, stepsafe.Paused), run, contextlib.suppress(caught):
        traps.train(run, **{**loop, "data": SOURCES[loop["data"]]()}, total=STEPS, after_backward=watch)
    return done


# The first seeds have each trap and each source at least once.
@pytest.mark.parametrize(
    "seed", [*range(len(traps.TRAPS)), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(100, 160))]
)
def test_a_loop_that_is_cut_ends_as_its_undisturbed_run(tmp_path, caplog, seed):
    dice = random.Random(seed)
    loop = {
        "traps": list(dict.fromkeys([traps.TRAPS[seed % len(traps.TRAPS)], *dice.sample(traps.TRAPS, 3)])),
        "data": list(SOURCES)[seed % len(SOURCES)],
        "update_every": dice.randint(1, 3),
        "clear_every": dice.randint(1, 3),
        "tensor_rate": dice.random() < 0.5,
    }
    attempt(tmp_path / "whole", loop)

    every_steps, reached = dice.randint(1, 2), 0
    for cut in (dice.randint(1, 3), dice.randint(2, 4), None):
        how = dice.choice(["pause", "exception", "caught exception"])
        done = attempt(tmp_path / "cut", loop, every_steps, cut, how)
        assert reached - every_steps < done[0] <= reached, "less than one interval is lost, and no step is skipped"
        reached = done[-1] + 1

    assert reached == STEPS
    assert_same_jobs(tmp_path / "whole", tmp_path / "cut")
    expected = re.compile("an exception left its loop|Stream has no saved position")
    assert [line for line in warnings_in(caplog).splitlines() if not expected.search(line)] == []
