"""The order of samples, and data that changes between attempts."""

import contextlib
import logging
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import stepsafe
from tests.tasks.training.loops import Noisy, warnings_in


def consume(url, data, total, new_steps=None, batch_size=4, **options):
    seen = []
    with contextlib.suppress(stepsafe.Paused), stepsafe.Run(url, max_steps=new_steps) as run:
        run.track(counts={})
        for step in run.steps(total, data, batch_size, **{"collate": list, **options}):
            assert all(len(batch) == batch_size for batch in step.batches)
            seen += [sample for batch in step.batches for sample in batch]
    return seen


def test_resuming_at_and_inside_an_epoch_gives_the_same_order(tmp_path):
    whole = consume(tmp_path / "whole", range(40), 30)
    assert [sample for steps in (10, 4, 16) for sample in consume(tmp_path / "cut", range(40), 30, steps)] == whole
    epochs = [whole[:40], whole[40:80], whole[80:]]
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in [*epochs, range(40)]}) == 4


def test_batches_are_filled_from_the_next_epoch(url):
    assert consume(url, range(3), 2, shuffle=False) == [0, 1, 2, 0, 1, 2, 0, 1]


def test_resuming_deep_into_an_epoch_reads_no_sample_that_it_skips(url):
    consume(url, Noisy(5000), 4, 3, batch_size=500)
    seen = consume(url, data := Noisy(5000), 4, batch_size=500)
    assert data.reads == [index for index, *_ in seen]


def test_a_sample_gets_new_noise_in_each_epoch(url):
    first, second = consume(url, Noisy(1), 1, batch_size=2)
    assert not torch.equal(first[1], second[1])


class Folder:
    def __init__(self, names, edited=()):
        self.files = {name: "new" if name in edited else "old" for name in names}

    def listing(self):
        return self.files

    def __getitem__(self, name):
        if name == "broken":
            raise stepsafe.BadInput("broken is unreadable.")
        return name


def test_added_files_join_at_the_next_epoch(url, caplog):
    caplog.set_level(logging.INFO)
    seen = consume(url, Folder("bdfhjlnp"), 10, 1, batch_size=2)
    seen += consume(url, Folder("abdfhjlnp"), 10, 1, batch_size=2)
    seen += consume(url, Folder("abcdfhjlnp"), 10, batch_size=2)
    assert (sorted(seen[:8]), sorted(seen[8:18])) == (list("bdfhjlnp"), list("abcdfhjlnp"))
    assert "joining in epoch 1: a, c" in caplog.text


def test_edited_and_deleted_files_are_reported(url, caplog):
    assert consume(url, Folder("abcdef"), 4, 1, batch_size=2, shuffle=False) == list("ab")
    assert consume(url, Folder("abcef", edited="e"), 4, batch_size=2, shuffle=False) == list("cefabc")
    assert "left out from here on: d" in warnings_in(caplog)
    assert "used as they are now: e" in warnings_in(caplog)


def test_a_plain_data_set_that_grew_finishes_its_epoch_first(url, caplog):
    seen = consume(url, range(8), 5, 1) + consume(url, range(12), 5)
    assert (sorted(seen[:8]), sorted(seen[8:])) == (list(range(8)), list(range(12)))
    assert "had 8 samples and now has 12" in warnings_in(caplog)


@pytest.mark.e2e
def test_a_workers_refusal_keeps_its_message(url):
    with pytest.raises(stepsafe.BadInput, match=r"^broken is unreadable\.$"):
        consume(url, Folder(["broken"]), 1, workers=1)


class Stream(IterableDataset):
    reads = 0

    def __iter__(self):
        for number in random.sample(range(10), 10):
            self.reads += 1
            yield number + random.random()


class StatefulStream(IterableDataset):
    reads = position = 0

    def __iter__(self):
        while self.position < 8:
            self.reads, self.position = self.reads + 1, self.position + 1
            yield self.position + random.random()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("kind", "reread"), [(Stream, 2), (StatefulStream, 0)])
def test_an_iterable_resumes_and_says_what_that_costs(tmp_path, caplog, kind, reread):
    seen = consume(tmp_path / "cut", kind(), 6, 2) + consume(tmp_path / "cut", kind(), 6, 1)
    seen += consume(tmp_path / "cut", last := kind(), 6)
    assert seen == consume(tmp_path / "whole", kind(), 6)
    assert last.reads == 12 + reread
    assert ("drops them (2 now)" in warnings_in(caplog)) == bool(reread)


def test_an_iterator_that_runs_dry_is_an_error(url):
    with pytest.raises(stepsafe.BadInput, match="gave no samples in epoch 1"):
        consume(url, iter(range(6)), 2)


def test_a_loaders_own_sampler_is_not_silently_dropped(url):
    assert consume(url, DataLoader(range(4), sampler=WeightedRandomSampler([0, 0, 0, 9], 4)), 1) == [3] * 4


def test_another_batch_size_is_refused(url):
    consume(url, range(8), 4, 1)
    with pytest.raises(stepsafe.JobChanged, match="batch_size: was 4, now 2"):
        consume(url, range(8), 4, batch_size=2)
