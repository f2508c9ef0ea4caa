import json

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import stepsafe
from stepsafe.storage.job import Job
from tests.support.command import invoke
from tests.support.processes import start
from tests.tasks.training.loops import result, train, warnings_in


def test_tensorboard_has_each_committed_step_once(url, undisturbed):
    options = {"trackers": ["tensorboard"]}
    train(url, options)
    invoke("rewind", f"{url}@4")
    with pytest.raises(stepsafe.Paused):
        train(url, options | {"max_steps": 1})
    train(url, options)
    events = [event for path in sorted(url.glob("tensorboard/*")) for event in LegacyEventFileLoader(str(path)).Load()]
    losses = [(event.step, value.simple_value) for event in events for value in event.summary.value[:1]]
    assert losses == [(row["step"], row["loss"]) for row in undisturbed["log"]]


def offline_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at = path.read_bytes(), 7  # a header, then records in LevelDB's log format, all in its first block
        while at < len(data):
            end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
            record, at = Record.FromString(data[at + 7 : end]), end
            for item in record.history.item:
                if "loss" in (item.key, *item.nested_key):
                    yield path.stem, record.history.step.num, json.loads(item.value_json)


@pytest.mark.e2e
def test_wandb_gets_one_run_with_each_committed_step_once(url, tmp_path, undisturbed, monkeypatch):
    options = {"trackers": ["wandb"]}
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for night in (1, 2):
        monkeypatch.setenv("WANDB_DIR", str(tmp_path / f"night-{night}"))
        (tmp_path / f"night-{night}").mkdir()
        start(train, url, options | {"max_steps": 5}).wait()
    history = [row for night in (1, 2) for row in offline_history(tmp_path / f"night-{night}")]
    assert history == [(f"run-{Job(url).require().id}", row["step"], row["loss"]) for row in undisturbed["log"]]


def test_a_tracker_that_fails_does_not_stop_training(url, undisturbed, caplog):
    url.mkdir()
    (url / "tensorboard").write_text("a file where the folder should be")
    train(url, {"trackers": ["tensorboard"]})
    assert result(url) == undisturbed
    assert warnings_in(caplog).count("TensorBoard could not be updated") == 1
