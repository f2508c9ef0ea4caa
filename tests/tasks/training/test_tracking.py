"""What `track` takes, and how strictly it restores."""

import collections
import gc
import random

import numpy as np
import pytest
import torch
from diffusers.training_utils import EMAModel
from torch import nn

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import JobFailed
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.tasks.training.loops import exactly, network, result, warnings_in


def go(url, total, body=lambda: None, **objects):
    with stepsafe.Run(url, every_steps=1) as run:
        run.track(**objects)
        for _ in run.steps(total):
            body()


def learn(model, *optimizers):
    sum((weight.float() ** 2).sum() * weight.numel() for weight in model.parameters()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def test_every_kind_of_object_is_restored_in_place(tmp_path):
    def script(url, total):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizers = {"a": torch.optim.Adagrad(model[0].parameters()), "b": torch.optim.Adam(model[1].parameters())}
        schedulers = [torch.optim.lr_scheduler.MultiStepLR(each, [1, 3]) for each in optimizers.values()]
        generators = [torch.Generator(), random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
        ema, tensor, array = EMAModel(model.parameters()), torch.zeros(1), np.zeros(1)
        counters = {"seen": collections.Counter(), "best": None, "recent": [], "all": torch.zeros(0), "pair": (0, 0)}

        def body():
            model(torch.randn(3, 2))
            learn(model, *optimizers.values())
            for scheduler in schedulers:
                scheduler.step()
            ema.step(model.parameters())
            tensor.add_(torch.rand(1, generator=generators[0]))
            array[0] += sum(each.random() for each in generators[1:])
            counters["seen"]["steps"] += 1
            counters["recent"].append(tensor.clone())
            counters.update(best=tensor * 2, all=torch.cat([counters["all"], tensor]), pair=(1, 2))

        objects = {"optimizers": optimizers, "schedulers": schedulers, "generators": generators, "counters": counters}
        go(url, total, body, model=model, ema=ema, tensor=tensor, array=array, **objects)
        return exactly([model.state_dict(), ema.state_dict(), tensor, array.tolist(), counters])

    script(tmp_path / "resumed", 2)
    assert script(tmp_path / "resumed", 4) == script(tmp_path / "whole", 4)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, '"thing".*keep it in a dict'),
        (object(), '"thing".*state_dict'),
        ({"inner": [print]}, '"thing.inner.0"'),
        (torch.utils.data.DataLoader([1]), "steps"),
    ],
)
def test_anything_else_is_refused_by_name(url, value, message):
    with pytest.raises(stepsafe.BadInput, match=message):
        go(url, 1, thing=value)


def test_a_dict_that_holds_itself_is_refused(url):
    endless = {}
    endless["self"] = endless
    with pytest.raises(stepsafe.BadInput, match="holds itself"):
        go(url, 1, endless=endless)


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_step(url):
    class Odd:
        def state_dict(self):
            return {"callback": print}

        def load_state_dict(self, state):
            pass

    with pytest.raises(stepsafe.BadInput, match=r"odd\.callback"):
        go(url, 1, lambda: pytest.fail("a step ran"), odd=Odd())


def test_a_mismatch_lists_the_keys_and_leaves_the_job_alone(url):
    go(url, 1, model=nn.ModuleDict({"old": nn.Linear(1, 1, bias=False), "kept": nn.Linear(1, 2, bias=False)}))
    with pytest.raises(stepsafe.JobChanged) as caught:
        go(url, 2, model=nn.ModuleDict({"new": nn.Linear(1, 1, bias=False), "kept": nn.Linear(1, 3, bias=False)}))
    assert "Missing from the checkpoint: model.new.weight" in str(caught.value)
    assert "Unexpected in the checkpoint: model.old.weight" in str(caught.value)
    assert "model.kept.weight (was float32[2, 1], is float32[3, 1])" in str(caught.value)
    assert len(job_status(Job(url)).attempts) == 1


def test_names_must_match_over_several_calls_of_track(url):
    go(url, 1, first={"n": 1}, second={"n": 2})
    with pytest.raises(stepsafe.JobChanged, match="Unexpected in the checkpoint: second"):
        go(url, 2, first={})
    with stepsafe.Run(url) as run:
        run.track(first=(first := {}))
        run.track(second=(second := {}))
        with pytest.raises(stepsafe.JobChanged, match="Missing from the checkpoint: third"):
            run.track(third={})
    assert (first, second) == ({"n": 1}, {"n": 2})


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.time_module, self.block = nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1)


def wrapped(model):
    model.block = torch.compile(nn.DataParallel(model.block), backend="eager")
    return torch.compile(nn.DataParallel(model), backend="eager")


@pytest.mark.parametrize(("before", "after"), [(wrapped, lambda model: model), (lambda model: model, wrapped)])
def test_wrappers_may_come_and_go(url, before, after, caplog):
    saved, restored = Awkward(), Awkward()
    expected = exactly(saved.state_dict())
    go(url, 1, model=before(saved))
    assert result(url)["state"]["model"] == expected
    go(url, 2, model=after(restored))
    assert exactly(list(restored.parameters())) == list(expected.values())
    assert "compiled changed" in warnings_in(caplog)


def layers(names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


def test_moments_follow_their_parameters_by_name(url):
    model = layers("ab")
    optimizer = torch.optim.Adam(model.parameters())
    go(url, 1, lambda: learn(model, optimizer), model=model, optimizer=optimizer)
    other = layers("ba")
    reordered = torch.optim.Adam(other.parameters())
    go(url, 1, model=other, optimizer=reordered)
    assert exactly(reordered.state[other["a"].weight]) == exactly(optimizer.state[model["a"].weight])


def test_a_positional_average_of_reordered_parameters_is_refused(url):
    model, other = layers("ab"), layers("ba")
    go(url, 1, model=model, ema=EMAModel(model.parameters()))
    with pytest.raises(stepsafe.JobChanged, match="the order of model's parameters, by which ema"):
        go(url, 2, model=other, ema=EMAModel(other.parameters()))


def test_float32_moments_of_bfloat16_weights_are_not_rounded(url):
    for total in (1, 2):
        model = nn.Linear(2, 2).bfloat16()
        optimizer = torch.optim.SGD(model.parameters())
        if total == 1:
            optimizer.state[model.weight]["master"] = torch.full((2, 2), 1 / 3)
        go(url, total, model=model, optimizer=optimizer)
    assert exactly(optimizer.state[model.weight]["master"]) == exactly(torch.full((2, 2), 1 / 3))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (False, False, "Not tracked, and so not restored: Adam"),
        (True, False, "Not tracked, and so not restored: optimizer"),
        (False, True, "The checkpoint has no optimizer"),
    ],
)
def test_resuming_without_the_optimizer_says_that_it_is_not_exact(url, caplog, before, after, message):
    for total, tracked in enumerate((before, after), 1):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        go(url, total, model=model, **({"optimizer": optimizer} if tracked else {}))
    assert message in warnings_in(caplog)
    assert "not exact" in warnings_in(caplog)


def test_a_whole_resume_warns_of_nothing(url, caplog, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    left_by_an_earlier_run = torch.amp.GradScaler("cpu")
    left_by_an_earlier_run.cycle = left_by_an_earlier_run
    del left_by_an_earlier_run
    for total in (1, 2):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        go(url, total, model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.ConstantLR(optimizer))
    assert warnings_in(caplog) == ""


def test_omitted_weights_are_not_stored(url):
    saved, restored = layers("ab"), layers("ab")
    base = exactly(restored["a"].state_dict())
    go(url, 1, model=saved, omit=[saved["a"]])
    assert list(result(url)["state"]["model"]) == ["b.weight", "b.bias"]
    go(url, 2, model=restored, omit="model.a")
    assert exactly([restored["a"].state_dict(), restored["b"].state_dict()]) == [base, exactly(saved["b"].state_dict())]
    with pytest.raises(stepsafe.BadInput, match=r'Did you mean "model\.a\.weight"'):
        go(url, 3, model=restored, omit="model.a.wieght")


def test_frozen_weights_are_written_once_and_must_not_change(url):
    model = layers("ab")
    go(url, 3, lambda: model["b"].weight.data.add_(1), model=model, frozen=[model["a"]])
    store = CheckpointStore(url)
    tensors = [store.manifest(entry).contents.tensors for entry in store.history()]
    assert len({each.pieces for table in tensors for each in table if each.name == "model.a.weight"}) == 1
    with pytest.raises(JobFailed, match=r"model\.a\.weight was declared frozen"):
        go(url, 6, lambda: model["a"].weight.data.add_(1), model=model, frozen=["model.a"])
