"""A run that other code began goes on under stepsafe with the losses that it would have had."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

from stepsafe import BadInput, Paused, Run
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.transfer.importing import import_checkpoint
from tests.support.processes import free_port, start
from tests.tasks.transfer.conftest import SAMPLES

DATA = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention_module, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, inputs):
        return {"loss": self.head(self.attention_module(self.embed(inputs)).tanh()).square().mean()}


def build():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def update(model, batch, *steppers):
    model.zero_grad()
    loss = model(batch)["loss"]
    loss.backward()
    for stepper in steppers:
        stepper.step()
    return loss.item()


def batch_at(step):
    return DATA[2 * step % 10 :][:2]


def go_on(url, mapping, build_tracked):
    """Pauses once, so that the first checkpoint after the import is resumed too."""

    def attempt(**budget):
        with Run(url, mapping=mapping, **budget) as run:
            tracked = build_tracked()
            run.track(**tracked)
            steppers = tracked.get("steppers") or {name: tracked[name] for name in ("optimizer", "scheduler")}
            for step in run.steps(7, data=DATA, batch_size=2, shuffle=False):
                run.log(loss=update(tracked["model"], step.batches[0], *steppers.values()))

    with pytest.raises(Paused):
        attempt(max_steps=1)
    attempt()
    return [row["loss"] for row in CheckpointStore(url).log()]


def named(model, optimizer, scheduler):
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def test_torch_steps(tmp_path):
    model, optimizer, scheduler = build()
    losses = [update(model, batch_at(step), optimizer, scheduler) for step in range(3)]
    wrapped = {f"_orig_mod.module.{name}": value for name, value in model.state_dict().items()}
    saved = {"state_dict": wrapped, "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save({"step": 3, **saved, "scaler": {}}, tmp_path / "ckpt_step_3.pth")
    (tmp_path / "metrics.json").write_text(f'{{"step": [1, 2, 3], "loss": {losses}}}')
    losses += [update(model, batch_at(step), optimizer, scheduler) for step in range(3, 7)]

    import_checkpoint(str(tmp_path / "ckpt_step_3.pth"), tmp_path / "job")
    assert go_on(tmp_path / "job", {"state_dict": "model"}, lambda: named(*build())) == losses


def go_on_sharded(rank, port, url):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with Run(url, mapping={"state_dict": "model"}, strategy="fsdp", device="cpu") as run:
        model = run.parallelize(Net())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(1002, data=DATA, batch_size=2, shuffle=False):
            run.log(loss=update(model, step.batches[0], optimizer))


@pytest.mark.e2e
def test_an_import_goes_on_under_fsdp(tmp_path):
    saved = torch.load(SAMPLES / "torch-steps/ckpt_step_1000.pth")
    model, optimizer, _ = build()
    model.load_state_dict({name.split(".", 2)[2]: value for name, value in saved["state_dict"].items()})
    optimizer.load_state_dict(saved["optimizer"])
    losses = [update(model, batch_at(step), optimizer) for step in (1000, 1001)]

    import_checkpoint(str(SAMPLES / "torch-steps"), tmp_path)
    port = free_port()
    for rank in [start(go_on_sharded, rank, port, tmp_path) for rank in range(2)]:
        rank.result()
    assert [row["loss"] for row in CheckpointStore(tmp_path).log()[-2:]] == pytest.approx(losses, rel=1e-5)


def test_several_optimizers_and_counters(tmp_path):
    def build_two():
        model = Net()
        body, head = torch.optim.AdamW(model.embed.parameters()), torch.optim.SGD(model.head.parameters(), 0.1, 0.9)
        return model, {"body": body, "head": head, "scheduler": torch.optim.lr_scheduler.StepLR(body, 2)}

    model, steppers = build_two()
    for step in range(3):
        update(model, batch_at(step), *steppers.values())
    saved = {"model_params": model.state_dict(), "optimizer_state": {k: v.state_dict() for k, v in steppers.items()}}
    torch.save({**saved, "train_state": {"best": 0.5}, "global_step": 3}, tmp_path / "checkpoint_3")
    losses = [update(model, batch_at(step), *steppers.values()) for step in range(3, 7)]

    import_checkpoint(str(tmp_path / "checkpoint_3"), tmp_path / "job")
    mapping, counters = {"model_params": "model", "optimizer_state": "steppers", "train_state": "counters"}, {"best": 9}
    assert (
        go_on(tmp_path / "job", mapping, lambda: dict(zip(mapping.values(), [*build_two(), counters], strict=True)))
        == losses
    )
    assert counters == {"best": 0.5}


@pytest.mark.parametrize("automatic_names", [False, True])
def test_accelerate(automatic_names, tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(tmp_path / "run"), automatic_checkpoint_naming=automatic_names)
    accelerator = Accelerator(cpu=True, project_config=project)
    model, optimizer, scheduler = accelerator.prepare(*build())
    losses = []
    for step in range(7):
        losses.append(update(model, batch_at(step), optimizer, scheduler))
        if step in (0, 2, 3):
            last = accelerator.save_state(None if automatic_names else tmp_path / f"run/checkpoint-{step + 1}")
    (last / "random_states_0.pkl").unlink()  # as if killed in its last save

    summary = import_checkpoint(str(tmp_path / "run"), tmp_path / "job")
    assert (summary["layout"], summary["step"]) == ("accelerate", 3)
    assert go_on(tmp_path / "job", None, lambda: named(*accelerator.prepare(*build()))) == losses[3:]


@pytest.mark.e2e
def test_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        tmp_path / "run",
        max_steps=7,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        max_grad_norm=0,
        save_steps=3,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    model, *steppers = build()
    trainer = Trainer(model, arguments, train_dataset=[{"inputs": row} for row in DATA], optimizers=steppers)
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    for step in (6, 7):
        (tmp_path / f"run/checkpoint-{step}/trainer_state.json").unlink()

    summary = import_checkpoint(str(tmp_path / "run"), tmp_path / "job")
    assert (summary["layout"], summary["step"], summary["total_steps"]) == ("trainer", 3, 7)
    assert go_on(tmp_path / "job", None, lambda: named(*build())) == pytest.approx(losses, rel=1e-6)


def test_lightning_by_prefix_and_position(tmp_path):
    import_checkpoint(str(SAMPLES / "lightning"), tmp_path)
    original = torch.load(SAMPLES / "lightning/checkpoints/epoch=1-step=12.ckpt")
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    mapping = {"state_dict.net": "model", "optimizer_states.0": "optimizer", "lr_schedulers.0": "scheduler"}
    with Run(tmp_path, mapping=mapping) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        assert run.step == 12
    assert model.weight.equal(original["state_dict"]["net.weight"])
    assert optimizer.state[model.bias]["exp_avg"].equal(original["optimizer_states"][0]["state"][1]["exp_avg"])
    assert scheduler.last_epoch == 2


def ema_model(model):
    from diffusers.training_utils import EMAModel

    return EMAModel(model.parameters())


@pytest.mark.parametrize(
    ("make", "last_bias"),
    [
        (copy.deepcopy, lambda ema: ema.head.bias),
        (AveragedModel, lambda ema: ema.module.head.bias),
        (ema_model, lambda ema: ema.shadow_params[-1]),
        (lambda model: copy.deepcopy(model.state_dict()), lambda ema: ema["head.bias"]),
    ],
)
def test_a_missing_ema_starts_from_the_weights(make, last_bias, tmp_path, caplog):
    import_checkpoint(str(SAMPLES / "torch-steps"), tmp_path)
    model = Net()
    ema = make(model)
    with Run(tmp_path, mapping={"state_dict": "model"}) as run:
        run.track(ema=ema, model=model)
    assert last_bias(ema).tolist() == [1.0, 1.0]
    assert last_bias(ema).data_ptr() != model.head.bias.data_ptr()
    assert 'no moving average for "ema"' in caplog.text


def test_missing_keys_are_listed_and_nothing_is_loaded(tmp_path):
    import_checkpoint(str(SAMPLES / "trainable-only"), tmp_path)
    model = Net()
    before = model.head.bias.tolist()
    with pytest.raises(BadInput, match=r"model\.embed\.weight, model\.embed\.bias"):  # noqa: SIM117
        with Run(tmp_path, mapping={"": "model"}) as run:
            run.track(model=model)
    assert model.head.bias.tolist() == before

    model.embed.requires_grad_(False)
    with Run(tmp_path, mapping={"": "model"}) as run:
        run.track(model=model)
    expected = load_file(SAMPLES / "trainable-only/predictor.safetensors")["head.weight"]
    assert model.head.weight.equal(expected.float())


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (None, "not in the import: model\nThe import holds: step, state_dict"),
        ({"statedict": "model"}, 'Did you mean "state_dict"'),
        ({"state_dict": "modle"}, 'Did you mean "model"'),
    ],
)
def test_a_wrong_mapping_says_what_there_is(mapping, message, tmp_path):
    import_checkpoint(str(SAMPLES / "torch-steps"), tmp_path)
    with pytest.raises(BadInput, match=message), Run(tmp_path, mapping=mapping) as run:
        run.track(model=Net())


def test_objects_may_be_tracked_one_call_at_a_time(tmp_path):
    import_checkpoint(str(SAMPLES / "torch-steps"), tmp_path)
    model, optimizer, _ = build()
    ema = copy.deepcopy(model)
    with Run(tmp_path, mapping={"state_dict": "net", "optimizer": "adam"}) as run:
        run.track(net=model)
        run.track(adam=optimizer, ema=ema)
    assert optimizer.state[model.head.bias]["step"] == 2
    assert ema.head.bias.tolist() == [1.0, 1.0]
