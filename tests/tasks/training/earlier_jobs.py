"""Jobs that release f2d764a paused, with the batches of its undisturbed runs.

Running this file under that release made earlier-jobs.zip, in which the host's name was then replaced.
Never make it again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.tasks.training import sources as s

ARCHIVE = Path(__file__).with_name("earlier-jobs.zip")
TOTAL, PAUSED_AT = 8, 2

ALONE = {
    "stock": lambda: DataLoader(s.Numbers(noise=True), 4, shuffle=True),
    "distributed": lambda: DataLoader(data := s.Numbers(noise=True), 4, sampler=DistributedSampler(data, 1, 0)),
    "subclass": lambda: DataLoader(data := s.Numbers(), 4, sampler=s.Lower(data, 1, 0)),
    "getitems": lambda: DataLoader(s.Centred(), 4),
    "stream": lambda: DataLoader(s.ByWorker(), 4, num_workers=2),
    "seeks": lambda: DataLoader(s.Seeks(), 4),
    "shuffled": lambda: DataLoader(s.hub_stream().shuffle(seed=1, buffer_size=8), 4),
}


def split_by_node(rank):
    from datasets.distributed import split_dataset_by_node

    return DataLoader(split_dataset_by_node(s.hub_stream(64), rank, 2), 4)


ON_TWO_RANKS = {
    "halved": lambda rank: DataLoader(data := s.Numbers(), 4, sampler=DistributedSampler(data, 2, rank)),
    "by-node": split_by_node,
}


def _write(folder, scratch, name, build, rank=0):
    (folder / f"{name}.{rank}.json").write_text(json.dumps(s.batches(scratch / name, build(), TOTAL)))
    s.batches(folder / name, build(), TOTAL, PAUSED_AT)


def _write_on_rank(rank, folder, scratch):
    torch.distributed.init_process_group("gloo", (scratch / "meeting").as_uri(), rank=rank, world_size=2)
    for name, build in ON_TWO_RANKS.items():
        _write(folder, scratch, name, lambda build=build: build(rank), rank)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as jobs, tempfile.TemporaryDirectory() as others:
        torch.multiprocessing.start_processes(_write_on_rank, (Path(jobs), Path(others)), 2, start_method="fork")
        for each in ALONE.items():
            _write(Path(jobs), Path(others), *each)
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", jobs)
