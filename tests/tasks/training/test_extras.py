"""What modules and optimizers carry outside their `state_dict` comes back, or is named in the first steps."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prodigyopt import Prodigy
from torch import nn
from torch.optim.swa_utils import SWALR

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.tasks.drill.suspects import Suspects
from stepsafe.tasks.transfer.weights import Choice, read_weights
from tests.support.command import invoke
from tests.tasks.training import traps
from tests.tasks.training.loops import assert_same_jobs, damage, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantize")


def attempt(url, train, *arguments, max_steps=None, every_steps=100, **options):
    with contextlib.suppress(stepsafe.Paused), stepsafe.Run(url, every_steps=every_steps, max_steps=max_steps) as run:
        return train(run, *arguments, **options)


def test_falling_back_from_a_damaged_checkpoint_undoes_its_shapes_and_groups(tmp_path):
    chosen = [traps.Growing, traps.Thawed, traps.Memory, traps.Pruned, traps.Lazy]
    attempt(tmp_path / "whole", traps.train, chosen)
    for steps in (1, 5):
        attempt(tmp_path / "cut", traps.train, chosen, max_steps=steps)
    damage(tmp_path / "cut", 6)
    attempt(tmp_path / "cut", traps.train, chosen)
    assert_same_jobs(tmp_path / "whole", tmp_path / "cut")


def with_changes(run, change, total=4, build=lambda model: None, prepare=lambda model: None, name="model"):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    build(model)
    run.track(**{name: model})
    prepare(model)
    for step in run.steps(total):
        change(model, step.index)
    return model


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_changes_to_stock_and_scripted_layers_come_back(url):
    def build(model):
        model.extend([torch.jit.script(nn.BatchNorm1d(2)), nn.Linear(1, 1)])
        model[0].history = []

    def change(model, index):
        model[0].history.append(index)
        if index == 0:
            model[2].eval()
            model[3].weight.data = torch.ones(3, 1)

    attempt(url, with_changes, change, build=build, max_steps=2)
    model = attempt(url, with_changes, change, build=build)
    assert (model[0].history, model[2].training, model[3].weight.shape) == ([0, 1, 2, 3], False, (3, 1))


def test_what_has_not_changed_is_not_stored(url):
    def build(model):
        model.register_buffer("mask", torch.ones(100, 100), persistent=False)
        model.table, model.generator, model.activation = {"a": [torch.ones(3)]}, torch.Generator(), torch.relu

    attempt(url, with_changes, lambda model, _: model.eval().train(), build=build)
    assert list(CheckpointStore(url).load().state) == ["model"]


@pytest.mark.parametrize(
    ("build", "change", "message"),
    [
        (None, lambda model: setattr(model, "scale", lambda x: 2 * x), "model.scale holds a new function"),
        (itertools.count(), lambda model: next(model.held), "model.held is an iterator"),
    ],
)
def test_what_cannot_be_kept_is_named_after_the_first_step_and_at_the_resume(url, caplog, build, change, message):
    said = []

    def step(model, _):
        said.append(message in warnings_in(caplog))
        change(model)

    for _ in range(2):
        caplog.clear()
        attempt(url, with_changes, step, build=lambda model: setattr(model, "held", build), max_steps=2)
    assert said == [False, True, True, True]


def test_a_state_that_turns_unsavable_is_refused_after_the_first_update(url):
    def train(run):
        model = nn.Linear(2, 2)
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
        for step in run.steps(50):
            assert step.index <= 2
            if step.index == 2:
                optimizer.state[model.weight]["helper"] = object()

    with pytest.raises(stepsafe.BadInput, match=r"optimizer\.state\.0\.helper"):
        attempt(url, train)


def test_a_fork_applies_settings_and_resets_extras(tmp_path):
    def count(model, _):
        model.count += 1

    def fork(name, *options):
        assert invoke("fork", tmp_path / "old", tmp_path / name, *options).returncode == 0
        build = lambda model: vars(model).update(count=0, built=2)  # noqa: E731
        model = attempt(tmp_path / name, with_changes, count, 6, build, lambda model: setattr(model[1], "p", 0.2))
        return model.count, model.built, model[1].p

    attempt(
        tmp_path / "old",
        with_changes,
        count,
        4,
        lambda model: vars(model).update(count=0, built=1),
        lambda model: setattr(model[1], "p", 0.1),
    )
    assert fork("kept") == (6, 2, 0.2)
    assert fork("reset", "--reset", "model") == (2, 2, 0.2)


def test_an_export_takes_a_thawed_layer_for_trainable_and_ignores_the_extras(url):
    attempt(url, traps.train, [traps.Thawed, traps.RunningMean])
    exported = read_weights(Job(url), None, Choice(trainable_only=True)).tensors
    assert sorted(exported) == ["0.layer.bias", "0.layer.weight", "2.bias", "2.weight"]


class Halved(torch.Tensor):
    """Stores its values in half precision, and supports no operation but `detach`."""

    def __new__(cls, halves, scale):
        return cls._make_wrapper_subclass(cls, halves.shape, dtype=torch.float32)

    def __init__(self, halves, scale):
        self.halves, self.scale = halves, scale

    def __tensor_flatten__(self):
        return ["halves"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, _shape, _stride):
        return Halved(tensors["halves"], scale)

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments, options=None):
        assert operation is torch.ops.aten.detach.default
        return Halved(arguments[0].halves, arguments[0].scale)


def test_sparse_and_subclass_moments_and_gradients_come_back(tmp_path):
    def train(run):
        model = nn.Embedding(10, 4, sparse=True)
        model.register_buffer("offset", Halved(torch.zeros(4).half(), 1.0))
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)))
        for step in run.steps(8):
            state = optimizer.state[model.weight]
            total = state.setdefault("total", Halved(torch.zeros(10, 4).half(), 0.5))
            loss = (
                (model(torch.randint(10, (6,))) + model.offset.halves + total.halves.mean() * total.scale)
                .square()
                .mean()
            )
            loss.backward()
            total.halves += loss.item()
            model.offset.halves += 0.1
            if step.every(2):
                optimizer.step()
                optimizer.zero_grad()
            run.log(loss=loss)

    attempt(tmp_path / "whole", train)
    for steps in (3, None):
        attempt(tmp_path / "cut", train, max_steps=steps)
    assert_same_jobs(tmp_path / "whole", tmp_path / "cut")


def test_a_rate_tensor_that_the_loop_replaces_is_not_written_to(tmp_path):
    def train(run):
        model, base = nn.Linear(2, 2), torch.tensor(0.1)
        run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters(), base)))
        for step in run.steps(4):
            optimizer.param_groups[0]["lr"] = base / (2 + step.index)
        return base.item()

    attempt(tmp_path, train, max_steps=2)
    assert attempt(tmp_path, train) == torch.tensor(0.1).item()


@pytest.mark.parametrize("first", ["cosine", "closure"])
def test_extending_keeps_the_order_of_schedules_that_took_turns(tmp_path, first):
    def train(run, total):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
        schedules = torch.optim.lr_scheduler
        early = (
            schedules.CosineAnnealingLR(optimizer, 5)
            if first == "cosine"
            else schedules.LambdaLR(optimizer, lambda n: 0.9**n)
        )
        late, rates = SWALR(optimizer, 0.02, anneal_epochs=8), []
        run.track(optimizer=optimizer, late=late, early=early)
        for step in run.steps(total):
            optimizer.step()
            (early if step.index < 3 else late).step()
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    attempt(tmp_path / "extended", train, 6)
    assert attempt(tmp_path / "extended", train, 10) == attempt(tmp_path / "whole", train, 10)[6:]


def test_the_drill_suspects_only_what_changes_and_is_not_stored(url):
    def train(run):
        model, teacher, constant = traps.Noise(), nn.Linear(1, 1), torch.ones(3)
        seen, numbers, generator = 0, itertools.count(), model.generators[0]
        run.track(model=model)
        suspects, found = Suspects(run.tracked), []
        for _ in run.steps(2):
            model(torch.rand(4, generator=generator) * constant[0])
            teacher.weight.data.add_(next(numbers))
            seen += 2
            found = suspects.after_step()
        return [each.split("`")[1] for each in found]

    with ThreadPoolExecutor() as pool:  # on a stack of its own, without the variables of whatever runs the tests
        assert sorted(pool.submit(attempt, url, train).result()) == ["numbers", "seen", "teacher"]


def test_an_omitted_weight_that_the_loop_has_cast_keeps_its_values(url):
    def train(run):
        model = nn.Linear(2, 2)
        nn.init.constant_(model.weight, 3).requires_grad_(False)
        run.track(model=model, omit="model.weight")
        for step in run.steps(4):
            if step.index == 0:
                model.double()
        return model.weight

    attempt(url, train, max_steps=2)
    torch.testing.assert_close(attempt(url, train), torch.full((2, 2), 3, dtype=torch.float64), rtol=0, atol=0)


def test_extending_keeps_what_an_optimizer_has_learnt_among_its_options(tmp_path):
    def train(run, total):
        weight = nn.Parameter(torch.ones(2))
        optimizer = Prodigy([weight])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        run.track(model=nn.ParameterList([weight]), optimizer=optimizer, schedule=schedule)
        for _ in run.steps(total):
            weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return optimizer.param_groups[0]["d"], weight.tolist()

    attempt(tmp_path / "extended", train, 6)
    assert attempt(tmp_path / "extended", train, 10) == attempt(tmp_path / "whole", train, 10)
