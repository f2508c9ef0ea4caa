"""DataLoaders of every kind: they yield what they yield in torch, and a resume changes nothing."""

import json
import logging
import os
import random
import zipfile

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.tasks.training.branching import fork
from tests.support.ranks import on_ranks
from tests.tasks.training import earlier_jobs
from tests.tasks.training import sources as s
from tests.tasks.training.loops import warnings_in
from tests.tasks.training.test_docs import block, run_script

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WEIGHTS = [9.0, 1, 1, 1, 3, 0, 0, 1, 1, 1, 1]


def drawing_from_one_generator(**options):
    generator, data = s.seeded(), s.Numbers()
    sampler = RandomSampler(data, replacement=True, num_samples=7, generator=generator)
    return DataLoader(data, 3, sampler=sampler, generator=generator, **options)


LOADERS = {
    "weights": lambda **o: DataLoader(s.Numbers(), 3, sampler=WeightedRandomSampler(WEIGHTS, 8, True, s.seeded()), **o),
    "one generator": drawing_from_one_generator,
    "distributed": lambda **o: DataLoader(
        d := s.Numbers(), 4, sampler=DistributedSampler(d, 1, 0), drop_last=True, **o
    ),
    "subclass": lambda **o: DataLoader(d := s.Numbers(), 3, sampler=s.Lower(d, 1, 0), **o),
    "reshuffles": lambda **o: DataLoader(s.Numbers(), batch_sampler=s.Reshuffles(), **o),
    "counts epochs": lambda **o: DataLoader(s.Centred(), 4, sampler=s.CountsEpochs(), **o),
    "endless": lambda **o: DataLoader(s.Numbers(), 2, sampler=s.Endless(), **o),
    "holds an iterator": lambda **o: DataLoader(s.Numbers(), 3, sampler=s.HoldsIterator(), **o),
    "hides its state": lambda **o: DataLoader(s.Numbers(), 3, sampler=s.HidesState(), **o),
    "list of batches": lambda **o: DataLoader(s.Numbers(), batch_sampler=[[3, 1], [2], [0, 9, 8]], **o),
    "indexed by batch": lambda **o: DataLoader(torch.arange(7), None, sampler=BatchSampler(range(7), 3, False), **o),
    "own noise": lambda **o: DataLoader(s.OwnNoise(), 2, sampler=range(9), worker_init_fn=s.give_generator, **o),
    "stream": lambda **o: DataLoader(s.ByWorker(), 4, **o),
    "stream that seeks": lambda **o: DataLoader(s.Seeks(), 4, **o),
    "stream without its tail": lambda **o: DataLoader(s.Seeks(), 4, drop_last=True, **o),
    "stream that carries": lambda **o: DataLoader(s.Carries(), 3, **o),
    "ready-made": lambda **o: DataLoader(s.ReadyMade(), None, **o),
    "own loop": lambda **o: s.Doubles(s.Numbers(), 4, **o),
    "datasets": lambda **o: DataLoader(s.hub_stream().filter(lambda row: row["n"] % 5), 6, **o),
    "datasets, shuffled": lambda **o: DataLoader(s.hub_stream().shuffle(seed=1, buffer_size=8), 7, **o),
}
WORKERS = {"2": {"num_workers": 2}, "2 persistent": {"num_workers": 2, "persistent_workers": True}}
ALWAYS_WITH_WORKERS = {("own noise", "2 persistent"), ("one generator", "2"), ("stream that seeks", "2")}
ALWAYS_WITH_WORKERS |= {("stream that carries", "2 persistent")}


def cases():
    yield from (pytest.param(name, {}, id=name) for name in LOADERS)
    for name in LOADERS:
        for label, options in WORKERS.items():
            mark = pytest.mark.e2e if (name, label) in ALWAYS_WITH_WORKERS else pytest.mark.slow
            yield pytest.param(name, options, id=f"{name}, {label}", marks=mark)


@pytest.mark.parametrize(("name", "options"), list(cases()))
def test_a_loader_yields_what_it_yields_in_torch_wherever_it_is_cut(url, caplog, name, options):
    cuts = random.Random(name).choices(range(1, 5), k=3)
    seen = s.in_attempts(url, lambda: LOADERS[name](**options), 14, cuts)
    if isinstance(LOADERS[name]().dataset, s.ByWorker):  # torch's persistent workers would never learn the epoch
        options = options | {"persistent_workers": False}
    assert seen == s.in_torch(LOADERS[name](**options), 14)
    assert "not exact" not in warnings_in(caplog)


def test_the_example_in_the_docs_resumes_exactly(tmp_path):
    run_script(block("data.md", "WeightedRandomSampler"), tmp_path)
    assert len(CheckpointStore(tmp_path / "runs/paused").load().state["seen"]) == 9


def test_global_generators_resume_exactly_and_no_skipped_sample_is_read(tmp_path):
    def build():
        return DataLoader(s.Numbers(noise=True), 3, sampler=WeightedRandomSampler(WEIGHTS, 12))

    whole = s.batches(tmp_path / "whole", build(), 6, accumulate=2)
    before = s.batches(tmp_path / "cut", build(), 6, 3, accumulate=2)
    after = s.batches(tmp_path / "cut", last := build(), 6, accumulate=2)
    assert before + after == whole
    assert last.dataset.reads == [int(sample) for sample in s.flat(after)]
    assert len(set(s.flat(whole))) == 36  # new noise for a sample that is drawn again
    assert [int(sample) for sample in s.flat(whole[:4])] != [int(sample) for sample in s.flat(whole[4:8])]


def test_weights_that_the_loop_changes_come_back(tmp_path):
    def attempt(url, seen, new_steps=None):
        sampler = WeightedRandomSampler([1.0] * 11, 9)
        with stepsafe.Run(url, max_steps=new_steps) as run:
            run.track(counts={})
            for step in run.steps(12, DataLoader(range(11), 3, sampler=sampler)):
                sampler.weights[step.batches[0]] /= 8
                seen.append((step.epoch, step.batches[0].tolist()))

    attempt(tmp_path / "whole", whole := [])
    cut = []
    for steps in (2, 5):
        with pytest.raises(stepsafe.Paused):
            attempt(tmp_path / "cut", cut, steps)
    attempt(tmp_path / "cut", cut)
    assert cut == whole
    assert [epoch for epoch, _ in whole] == [index // 3 for index in range(12)]


@pytest.mark.e2e
def test_a_stock_loader_calls_worker_init_fn_and_keeps_each_workers_generator(url):
    def build():
        return DataLoader(s.OwnNoise(12), 2, num_workers=2, worker_init_fn=s.give_generator)

    assert s.in_attempts(url, build, 6, [3]) == s.in_torch(build(), 6)


def test_getitems_is_called_but_a_subset_keeps_the_noise_of_each_sample(tmp_path):
    assert s.batches(tmp_path / "a", DataLoader(Subset(s.Centred(), [4, 6, 7, 8]), 2), 2) == [[0, 2], [0, 1]]
    subset = Subset(data := s.Numbers(noise=True), range(11))
    assert s.batches(tmp_path / "b", DataLoader(subset, 4), 4) == s.batches(tmp_path / "c", DataLoader(data, 4), 4)


def test_a_shuffle_buffer_is_not_lost_and_the_cost_is_named(url, caplog):
    seen = s.in_attempts(url, lambda: s.hub_stream().shuffle(seed=3, buffer_size=8), 6, [2], batch_size=4)
    assert sorted(s.flat(seen)) == list(range(24))
    assert "drops them (8 now)" in warnings_in(caplog)


def test_a_stream_that_seeks_is_not_read_again(url, caplog):
    s.batches(url, DataLoader(s.Seeks(), 4), 3, 2)
    s.batches(url, last := DataLoader(s.Seeks(), 4), 3)
    assert (last.dataset.reads, warnings_in(caplog)) == (4, "")


class Unseeded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 1000))


@pytest.mark.parametrize(
    "build", [lambda: DataLoader(Unseeded(), 8), lambda: DataLoader(range(1000), 8, sampler=Unseeded())]
)
def test_an_order_that_cannot_be_repeated_is_reported(url, caplog, build):
    s.in_attempts(url, build, 2, [1])
    assert "did not come in the same order" in warnings_in(caplog)


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        (LOADERS["stream"](num_workers=2, in_order=False), {}, "in_order=False"),
        (LOADERS["reshuffles"](), {"batch_size": 2}, "Leave batch_size= out"),
        (LOADERS["weights"](), {"shuffle": False}, "WeightedRandomSampler chooses the order"),
        (DataLoader(range(4), 2, sampler=iter(range(4))), {}, "no batches in epoch 1"),
        (DataLoader(s.ByWorker(), 20, drop_last=True), {}, "no samples in epoch 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(url, loader, arguments, message):
    with pytest.raises(stepsafe.BadInput, match=message):
        s.batches(url, loader, 3, **arguments)


def test_another_sampler_is_refused_and_a_fork_takes_it(url, caplog):
    s.batches(url, DataLoader(s.Numbers(), 3), 4, 1)
    with pytest.raises(stepsafe.JobChanged, match="sampler: was stock, now WeightedRandomSampler"):
        s.batches(url, LOADERS["weights"](), 4)
    fork(Job(url), None, Job(url.with_name("fork")))
    assert s.batches(url.with_name("fork"), LOADERS["weights"](), 4) == s.in_torch(LOADERS["weights"](), 3)
    assert "starts epoch 0 again" in warnings_in(caplog)


def test_another_number_of_workers_is_refused_for_a_stream(url):
    s.batches(url, LOADERS["stream"](), 4, 1)
    with pytest.raises(stepsafe.JobChanged, match="workers: was 1, now 2"):
        s.batches(url, LOADERS["stream"](num_workers=2), 4)


@pytest.fixture
def earlier(tmp_path):
    with zipfile.ZipFile(earlier_jobs.ARCHIVE) as archive:
        archive.extractall(tmp_path / "earlier")
    return tmp_path / "earlier"


def rest_of_earlier_job(folder, name, rank=0):
    return json.loads((folder / f"{name}.{rank}.json").read_text())[earlier_jobs.PAUSED_AT :]


@pytest.mark.parametrize("name", earlier_jobs.ALONE)
def test_a_job_of_an_earlier_release_keeps_its_batches(earlier, caplog, name):
    seen = s.in_attempts(earlier / name, earlier_jobs.ALONE[name], earlier_jobs.TOTAL, [2])
    assert seen == rest_of_earlier_job(earlier, name)
    assert ("keeps the batches that it began with" in warnings_in(caplog)) == (name != "stock")
    assert ("lost the samples" in warnings_in(caplog)) == (name == "shuffled")


# Several ranks


def of_rank(rank, size):
    from datasets.distributed import split_dataset_by_node

    return {
        "own sampler": lambda: DataLoader(d := s.Numbers(), 2, sampler=DistributedSampler(d, size, rank)),
        "own generator": lambda: DataLoader(
            s.Numbers(), 2, sampler=WeightedRandomSampler(WEIGHTS, 5, True, s.seeded(rank))
        ),
        "own stream": lambda: DataLoader(s.OfRank(), 5, num_workers=1),
        "own by node": lambda: DataLoader(split_dataset_by_node(s.hub_stream(), rank, size), 5),
        "split sampler": LOADERS["weights"],
        "split stream": lambda: DataLoader(s.Seeks(), 5),
        "dealt stream": LOADERS["ready-made"],
        "dealt sampler": LOADERS["indexed by batch"],
    }


def prepared(name):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(LOADERS[name]())


def every_loader(folder, earlier):
    rank, found, warnings = int(os.environ["RANK"]), {}, []
    logging.getLogger("stepsafe").addHandler(handler := logging.Handler(logging.WARNING))
    handler.emit = lambda record: warnings.append(record.getMessage())
    for name, build in of_rank(rank, 2).items():
        found[name] = s.in_attempts(folder / name, build, 6, [2]), s.in_torch(build(), 12)
    for name in ("weights", "reshuffles", "stream"):
        expected = s.in_torch(LOADERS[name](), 6)[rank::2] if name == "stream" else s.in_torch(prepared(name), 3)
        found[f"own, prepared {name}"] = s.in_attempts(folder / name, lambda n=name: prepared(n), 3, [1]), expected
    found["bare"] = s.in_attempts(folder / "bare", s.OfRank, 3, [1], batch_size=4)
    s.batches(folder / "two to one", of_rank(rank, 2)["own sampler"](), 6, 1)
    found["one to two"] = s.batches(folder / "one to two", LOADERS["weights"](), 3)
    with pytest.raises(stepsafe.JobChanged, match="parts has changed from 1 to 2"):
        s.batches(folder / "one to own", of_rank(rank, 2)["own sampler"](), 6)
    with stepsafe.Run(folder / "short") as run:
        run.track(counts={})
        found["short"] = [
            (step.batches[0].tolist(), step.weight) for step in run.steps(3, LOADERS["list of batches"]())
        ]
    assert not any("not exact" in warning or "lost" in warning for warning in warnings)
    for name, build in earlier_jobs.ON_TWO_RANKS.items():
        found[name] = s.in_attempts(earlier / name, lambda build=build: build(rank), earlier_jobs.TOTAL, [2])
    return found, warnings


@pytest.mark.e2e
def test_two_ranks_split_a_loader_unless_it_is_already_their_own(tmp_path, earlier):
    s.batches(tmp_path / "one to two", LOADERS["weights"](), 3, 1)
    s.batches(tmp_path / "one to own", of_rank(0, 1)["own sampler"](), 6, 1)
    (first, warnings), (second, _) = on_ranks(2, every_loader, tmp_path, earlier)
    for name in first:
        if name.startswith("own"):
            assert [seen for seen, _ in (first[name], second[name])] == [first[name][1][:6], second[name][1][:6]], name
        elif name.startswith("split"):
            assert [a + b for a, b in zip(first[name][0], second[name][0], strict=True)] == first[name][1][:6], name
        elif name.startswith("dealt"):
            assert s.flat(zip(first[name][0], second[name][0], strict=True)) == first[name][1], name
    assert (s.flat(first["bare"]), s.flat(second["bare"])) == (list(range(0, 24, 2)), list(range(1, 24, 2)))
    assert (first["short"][1], second["short"][1]) == (([2], 0), ([2], 2))

    joined = [a + b for a, b in zip(first["one to two"], second["one to two"], strict=True)]
    assert joined == s.in_torch(LOADERS["weights"](), 3)[1:]
    with pytest.raises(stepsafe.JobChanged, match="parts has changed from 2 to 1"):
        s.batches(tmp_path / "two to one", of_rank(0, 1)["own sampler"](), 6)
    assert CheckpointStore(tmp_path / "two to one").steps() == [1]

    for rank, found in enumerate((first, second)):
        assert found["halved"] == rest_of_earlier_job(earlier, "halved", rank)
        assert found["by-node"] == s.in_torch(earlier_jobs.split_by_node(rank), 8)[earlier_jobs.PAUSED_AT :]
    assert sum("lost all but 1 in 2" in warning for warning in warnings) == 1


def on_meshes(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def inputs(name, tensor_mesh, data_mesh, data):
        with stepsafe.Run(folder / name) as run:
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
            if tensor_mesh:
                parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
            if data_mesh:
                fully_shard(model, mesh=data_mesh)
            run.track(model=model)
            return [(step.batches[0].tolist(), torch.rand(1).item()) for step in run.steps(1, data)][-1]

    torch.distributed.init_process_group("gloo")
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")), DataLoader(range(8), 4)
    layouts = {"tensor": (init_device_mesh("cpu", (4,)), None), "both": (mesh["b"], mesh["a"]), "hybrid": (None, mesh)}
    found = {name: inputs(name, *layout, whole) for name, layout in layouts.items()}
    with pytest.raises(stepsafe.BadInput, match="must get the same samples"):
        inputs("by rank", *layouts["both"], DataLoader(range(8), 2, sampler=DistributedSampler(range(8))))
    return found


@pytest.mark.e2e
def test_samples_and_seeds_follow_the_data_parallel_dimensions(tmp_path):
    found = on_ranks(4, on_meshes, tmp_path)
    expected = {
        "tensor": [[0, 1, 2, 3]] * 4,
        "both": [[0, 1], [0, 1], [2, 3], [2, 3]],
        "hybrid": [[0], [1], [2], [3]],
    }
    for name, parts in expected.items():
        samples, noise = zip(*(each[name] for each in found), strict=True)
        assert list(samples) == parts
        assert [noise.index(each) for each in noise] == [parts.index(each) for each in parts]
