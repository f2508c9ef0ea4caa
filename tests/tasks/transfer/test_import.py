import datetime
import enum
import functools
import json
import pathlib
import pickle
import shutil
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stepsafe import BadInput, Run
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends import open_files
from stepsafe.storage.job import Job
from tests.support.command import invoke
from tests.support.hub import Repository
from tests.tasks.transfer.conftest import SAMPLES


@pytest.fixture
def imported(tmp_path):
    def run(source, *options):
        done = invoke("import", source, tmp_path / "job", "--json", *options)
        assert done.returncode == 0, done.stderr
        store = CheckpointStore(tmp_path / "job")
        return done.json() | {"warnings": done.stderr, "log": store.log()}, store.load()

    return run


@pytest.fixture
def refused(tmp_path):
    def run(source, *options):
        done = invoke("import", source, tmp_path / "job", *options)
        assert done.returncode == 2, done.stdout
        assert Job(tmp_path / "job").identity() is None
        return done.stderr

    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_denoise_steps_can_be_shown_and_exported_but_not_resumed(imported, tmp_path):
    summary, checkpoint = imported(SAMPLES / "denoise-steps")
    assert (checkpoint.step, summary["total_steps"], checkpoint.metadata["seed"]) == (3, 8, 7)
    assert "not resumed" in summary["lacks"][0]
    status = invoke("status", tmp_path / "job", "--json").json()
    assert (status["step"], status["total_steps"]) == (3, 8)
    assert "audio_latents" in invoke("show", tmp_path / "job").stdout
    assert invoke("export", tmp_path / "job", tmp_path / "latents.safetensors").returncode == 0
    exported = load_file(tmp_path / "latents.safetensors")
    assert exported["latents"].unique().tolist() == [3.0]
    assert exported["audio_latents"].tolist() == [0, 3, 6, 9]
    with pytest.raises(BadInput, match="not resumed"), Run(tmp_path / "job") as run:
        run.track(model=torch.nn.Linear(1, 1))


def test_trainable_only(imported):
    _, checkpoint = imported(SAMPLES / "trainable-only")
    assert len(checkpoint.state) == 4
    assert not any(name.startswith("embed.") for name in checkpoint.state)
    assert checkpoint.state["head.bias"].dtype == torch.bfloat16
    assert checkpoint.state["head.bias"].tolist() == [0.5, -2.0]
    assert checkpoint.metadata["config"] == {"hidden": 4}


def test_torch_steps(imported, sample):
    source = sample("torch-steps")
    summary, checkpoint = imported(source)
    assert checkpoint.step == 1000
    assert checkpoint.state["state_dict"]["head.bias"].tolist() == [1.0, 1.0]
    assert "attention_module.weight" in checkpoint.state["state_dict"]
    assert list(checkpoint.state) == ["step", "state_dict", "optimizer", "scheduler", "scaler"]
    assert summary["log"] == [{"step": 900, "loss": 0.9}, {"step": 1000, "loss": 0.8}]
    assert summary["lacks"][0] == "random generators"
    assert contents(source) == contents(SAMPLES / "torch-steps")


def test_multi_optimizer(imported):
    summary, checkpoint = imported(SAMPLES / "multi-optimizer")
    assert (checkpoint.step, len(checkpoint.state["optimizer_state"]), summary["preemptions"]) == (20, 3, 2)
    assert summary["log"] == [{"step": 10, "loss": 1.5}, {"step": 20, "loss": 1.25}]


@pytest.mark.parametrize("layout", ["flax-msgpack", "flax-orbax"])
def test_flax(layout, imported):
    summary, checkpoint = imported(SAMPLES / layout)
    bias = checkpoint.state["params"]["dense"]["bias"]
    assert (checkpoint.step, summary["layout"], bias.dtype, bias.tolist()) == (10, layout, ml_dtypes.bfloat16, [1] * 3)
    assert checkpoint.state["ema_params1"]["dense"]["kernel"].ravel().tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


def test_pickled_encoder(imported):
    assert imported(SAMPLES / "pickled-encoder")[1].state["params"]["embed"].tolist() == [0, 1, 2, 3]


def test_lightning(imported):
    summary, checkpoint = imported(SAMPLES / "lightning")
    original = torch.load(SAMPLES / "lightning/checkpoints/epoch=1-step=12.ckpt")
    assert (summary["layout"], checkpoint.step) == ("lightning", 12)
    assert checkpoint.state["state_dict"]["net.weight"].equal(original["state_dict"]["net.weight"])
    assert checkpoint.state["lr_schedulers"][0]["milestones"] == {2: 1, 5: 1}


def test_a_chosen_step_takes_only_the_metrics_up_to_it(imported):
    summary, checkpoint = imported(SAMPLES / "torch-steps", "--step", 900)
    assert (checkpoint.step, summary["log"]) == (900, [{"step": 900, "loss": 0.9}])


@pytest.mark.parametrize(
    ("layout", "file", "step"),
    [
        ("torch-steps", "ckpt_step_1000.pth", 900),
        ("flax-msgpack", "checkpoint_10", 5),
        ("denoise-steps", "step-003-of-008.pt", 2),
    ],
)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_half_written_step_is_skipped_aloud_unless_asked_for(layout, file, step, kept, sample, imported, refused):
    path = sample(layout) / file
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert file in refused(path)
    summary, checkpoint = imported(path.parent)
    assert checkpoint.step == step
    assert file in summary["warnings"]


def test_a_step_that_is_not_there_or_not_whole_never_falls_back(sample, refused):
    assert "It has 900, 1000" in refused(SAMPLES / "torch-steps", "--step", 950)
    folder = sample("denoise-steps")
    (folder / "step-003-of-008.json").unlink()
    assert "no .json beside it" in refused(folder, "--step", 3)


def test_temporary_and_stray_files_are_not_checkpoints(sample, imported):
    folder = sample("torch-steps")
    for name in ("ckpt_step_2000.pth.tmp", "tmp-ckpt_step_2100.pth", "._ckpt_step_2200.pth", "step_2300.png"):
        (folder / name).write_bytes(b"partial")
    summary, checkpoint = imported(folder)
    assert (checkpoint.step, summary["warnings"]) == (1000, "")


def test_only_wrappers_leave_the_names(tmp_path, imported):
    names = ["module.time_module.w", "module.module.w", "module.block._orig_mod.w", "module.block.module.w"]
    torch.save({"model": {name: torch.ones(1) for name in names}}, tmp_path / "model.pt")
    state = imported(tmp_path / "model.pt")[1].state
    assert list(state["model"]) == ["time_module.w", "module.w", "block.w", "block.module.w"]


class Averager:
    def __init__(self):
        self.shadow = [np.ones(2)]


class LeavesATrace:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return shutil.copyfile, (__file__, self.path)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_file_that_needs_a_class_is_refused_by_name_and_never_run(save, tmp_path, refused):
    (folder := tmp_path / "run").mkdir()
    save({"weights": np.ones(2)}, folder / "step_1.pt")
    for value, name in [
        (Averager(), "test_import.Averager"),
        (LeavesATrace(tmp_path / "trace"), "shutil.copyfile"),
        (np.array([{}], dtype=object), "numpy.dtype('O8')"),
    ]:
        save({"weights": np.ones(2), "extra": value}, folder / "step_2.pt")
        assert name in refused(folder)
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_keep_their_values_in_every_pickle_protocol(protocol, tmp_path, imported):
    arrays = {
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "big_endian": np.arange(3, dtype=">i4"),
        "bf16": np.array([1.5, -2], ml_dtypes.bfloat16),
        "empty": np.zeros((0, 2), bool),
        "scalar": np.float32(0.25),
    }
    (tmp_path / "arrays.pkl").write_bytes(pickle.dumps(defaultdict(list, arrays), protocol))
    state = imported(tmp_path / "arrays.pkl")[1].state
    for name, array in arrays.items():
        assert (state[name].tolist(), state[name].dtype.name) == (array.tolist(), array.dtype.name)


def test_a_tree_that_holds_itself_is_refused(tmp_path, refused):
    endless = []
    endless.append(endless)
    (tmp_path / "loop.pkl").write_bytes(pickle.dumps(endless))
    assert "nests deeper" in refused(tmp_path / "loop.pkl")


def test_what_cannot_be_stored_leaves_no_job(tmp_path, refused):
    torch.save({"graph": torch.eye(2).to_sparse()}, tmp_path / "sparse.pt")
    assert "graph" in refused(tmp_path / "sparse.pt")


def test_shards_are_joined_and_counted(tmp_path, imported, refused):
    (folder := tmp_path / "model").mkdir()
    save_file({"a": torch.ones(1)}, folder / "model-00001-of-00002.safetensors")
    assert "1 of 2 shards" in refused(folder)
    save_file({"b": torch.ones(1)}, folder / "model-00002-of-00002.safetensors")
    assert list(imported(folder)[1].state["model"]) == ["a", "b"]


def test_unclear_sources_and_used_names_are_refused(tmp_path, imported, refused):
    (folder := tmp_path / "run").mkdir()
    assert "holds no checkpoint" in refused(folder)
    for name in ("best.pt", "final.pt"):
        torch.save({"w": torch.ones(1)}, folder / name)
    assert "best.pt, final.pt" in refused(folder)
    imported(folder / "best.pt")
    again = invoke("import", folder / "final.pt", tmp_path / "job")
    assert (again.returncode, "is a job already" in again.stderr) == (2, True)


@pytest.mark.e2e
@pytest.mark.parametrize("layout", ["torch-steps", "flax-orbax"])
def test_from_s3(layout, s3_url, imported):
    for name, data in contents(SAMPLES / layout).items():
        open_files(s3_url).publish(name, data)
    assert imported(s3_url)[1].step == {"torch-steps": 1000, "flax-orbax": 10}[layout]


def test_from_a_folder_on_the_hub_fetches_only_what_it_needs(hub, imported):
    files = {f"runs/a/{name}": data for name, data in contents(SAMPLES / "torch-steps").items()}
    hub.repositories["org/repo"] = Repository(files=files | {"other.safetensors": b"large"})
    assert imported("org/repo/runs/a")[1].step == 1000
    assert set(hub.downloads) == {"runs/a/ckpt_step_1000.pth", "runs/a/metrics.json"}


def test_each_place_tried_is_listed(hub, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refused("org/absent/run").splitlines()[1:] == [
        f"  the path {tmp_path}/org/absent/run: nothing is there",
        "  the Hub repository org/absent: no such repository, or no access to it",
    ]


@pytest.mark.e2e
def test_weights_from_the_real_hub(imported):
    from diffusers import UNet2DModel
    from huggingface_hub import hf_hub_download

    name = "google/ddpm-cifar10-32"
    state = imported(name)[1].state["model"]
    expected = load_file(hf_hub_download(name, "diffusion_pytorch_model.safetensors"))
    assert state.keys() == expected.keys()
    assert all(state[key].equal(expected[key]) for key in expected)
    assert state["conv_in.weight"].equal(UNet2DModel.from_pretrained(name).conv_in.weight)


def test_a_file_with_no_number_in_its_name_has_the_step_of_its_header(imported, tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "exported.safetensors", {"step": "400"})
    assert imported(tmp_path / "exported.safetensors")[1].step == 400


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('{"step": [900.0], "loss": [0.9]}', [{"step": 900, "loss": 0.9}]),
        ('[{"step": "900", "loss": "0.9", "note": "warm"}]', [{"step": 900, "loss": 0.9}]),
        ('{"loss": [0.9]}', []),
    ],
)
def test_metrics_in_other_spellings_are_read_or_reported(imported, tmp_path, text, rows):
    shutil.copytree(SAMPLES / "torch-steps", tmp_path / "old")
    (tmp_path / "old/metrics.json").write_text(text)
    summary, _ = imported(tmp_path / "old")
    assert summary["log"] == rows
    assert ("metrics were left out" in summary["warnings"]) == (not rows)


class Settings(dict):
    pass


class Layers(list):
    pass


class Precision(enum.Enum):
    HALF = 16


class Node:
    def __init__(self):
        self.parent, self.loss_weights = self, np.ones(2)


@pytest.mark.parametrize("writer", ["torch", "legacy torch", "pickle"])
def test_objects_beside_the_weights_do_not_keep_them_from_loading(writer, tmp_path, imported):
    config = Settings(
        data=pathlib.Path("photos/train"),
        day=datetime.date(2020, 1, 1),
        widths=Layers([4, 8]),
        precision=Precision.HALF,
        activation=torch.nn.functional.relu,
        schedule=functools.partial(min, 1),
        node=Node(),
    )
    saved, file = {"weights": np.ones(2), "config": config}, tmp_path / "last.ckpt"
    if writer == "pickle":
        file.write_bytes(pickle.dumps(saved))
    else:
        torch.save(saved, file, _use_new_zipfile_serialization=writer == "torch")
    summary, checkpoint = imported(file)
    config = checkpoint.state["config"]
    assert checkpoint.state["weights"].tolist() == [1, 1]
    assert (config["data"], config["widths"], config["precision"][-13:]) == ("photos/train", [4, 8], "Precision(16)")
    assert "config.day (datetime.date)" in summary["warnings"]


def adam_after(updates):
    return {"state": {0: {"step": torch.tensor(float(updates))}}, "param_groups": [{"params": [0]}]}


@pytest.mark.parametrize(
    ("name", "beside", "step"),
    [
        ("model_epoch_3.pt", {"optimizer_state_dict": adam_after(40)}, 40),
        ("net_e3.pth", {}, 0),
        ("checkpoint_3.pth", {"epoch": 2}, 0),
        ("checkpoint_3.pth", {"opt": adam_after(40)}, 40),
        ("checkpoint_40.pth", {"optimizer": adam_after(38), "epoch": 2}, 40),
        ("epoch_3_step_7.pt", {"optimizer": adam_after(40)}, 7),
        ("epoch_3.pth", {"meta": {"iter": 40}}, 40),
    ],
)
def test_a_number_that_counts_epochs_is_not_taken_for_the_step(name, beside, step, tmp_path, imported):
    torch.save({"model": {"w": torch.ones(1)}, **beside}, tmp_path / name)
    summary, checkpoint = imported(tmp_path / name)
    assert checkpoint.step == step
    assert ("starts at step 0" in summary["warnings"]) == (step == 0)


@pytest.mark.parametrize("newest", ["fox-000002", "fox"])
def test_kohyas_state_folders_are_taken_over_the_weights_beside_them(newest, tmp_path, imported):
    for name, step in {"fox-000001": 50, newest: 100}.items():
        (state := tmp_path / "output" / f"{name}-state").mkdir(parents=True)
        for file in (state / "model.safetensors", state.with_name(f"{name}.safetensors")):
            save_file({"w": torch.ones(1)}, file)
        torch.save(adam_after(step - 1), state / "optimizer.bin")
        torch.save({"step": 0}, state / "random_states_0.pkl")
        (state / "train_state.json").write_text(json.dumps({"current_step": step}))
    checkpoint = imported(tmp_path / "output")[1]
    assert (checkpoint.step, "optimizer" in checkpoint.state) == (100, True)
