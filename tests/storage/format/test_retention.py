import os

import pytest

from stepsafe import BadInput
from stepsafe.storage import CheckpointStore
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.retention import Best, Retention
from tests.storage.helpers import save_steps, state_of, unnamed_files

LOSSES = {10: 5.0, 20: 1.0, 30: float("nan"), 40: 1.0, 50: None, 60: 9.0, 70: 4.0}


def metrics_at(step):
    return {} if LOSSES[step] is None else {"loss": LOSSES[step]}


POLICIES = [
    ({}, [10, 20, 30, 40, 50, 60, 70]),
    ({"keep_last": 1}, [70]),
    ({"keep_last": 99}, [10, 20, 30, 40, 50, 60, 70]),
    ({"keep_every": 30}, [30, 60, 70]),
    ({"keep_last": 1, "keep_every": 20}, [20, 40, 60, 70]),
    ({"keep_last": 1, "keep_best": {"metric": "loss"}}, [20, 70]),
    ({"keep_last": 1, "keep_best": {"metric": "loss", "mode": "max", "count": 2}}, [10, 60, 70]),
    ({"keep_last": 1, "keep_every": 20, "keep_best": {"metric": "loss", "count": 2}}, [20, 40, 60, 70]),
    ({"keep_best": {"metric": "never logged"}}, [60, 70]),
]


@pytest.mark.parametrize(("policy", "kept"), POLICIES)
@pytest.mark.parametrize("saves_per_attempt", [7, 2])
def test_a_writer_keeps_what_its_policy_says(memory_url, policy, kept, saves_per_attempt):
    store, steps = CheckpointStore(memory_url), list(LOSSES)
    for first in range(0, len(steps), saves_per_attempt):
        with store.writer(**policy) as writer:
            for step in steps[first : first + saves_per_attempt]:
                writer.save(step, state_of(step, shared=True), metrics=metrics_at(step))
    assert store.steps() == kept
    assert not unnamed_files(store)


@pytest.mark.parametrize(("keep_last", "kept"), [(1, [20]), (2, [10, 20])])
def test_saves_of_one_step_do_not_crowd_out_the_step_before(memory_url, keep_last, kept):
    with (store := CheckpointStore(memory_url)).writer(keep_last=keep_last) as writer:
        for step in (5, 10, 20, 20, 20, 20):
            writer.save(step, state_of(step))
    assert (store.steps(), len(store.history())) == (kept, 2 * keep_last - 1)
    assert not unnamed_files(store)


def test_each_policy_gives_its_reason():
    history = [CheckpointId(1, sequence, step) for sequence, step in enumerate(LOSSES)]
    reasons = Retention(2, 20, Best("loss")).reasons(history, lambda entry: metrics_at(entry.step))
    assert {entry.step: reason for entry, reason in reasons.items()} == {
        20: "best loss (1), a multiple of 20",
        40: "a multiple of 20",
        60: "one of the last 2, a multiple of 20",
        70: "one of the last 2",
    }


@pytest.mark.parametrize(
    "policy",
    [
        {"keep_last": 0},
        {"keep_every": "5"},
        {"keep_best": {"name": "loss"}},
        {"keep_best": {"metric": "x", "mode": "up"}},
    ],
)
def test_a_bad_policy_is_refused_before_the_job_is_created(url, policy):
    with pytest.raises(BadInput, match=next(iter(policy))):
        CheckpointStore(url).writer(**policy)
    assert not os.path.exists(url)


def test_order_comes_from_neither_file_times_nor_spelling(url):
    store = save_steps(url, [9800, 9900], keep_last=2)
    for age, path in enumerate(sorted(store.job.files.walk())):
        os.utime(f"{url}/{path}", (10**9 - age, 10**9 - age))
    assert save_steps(url, [10000], keep_last=2).steps() == [9900, 10000]


@pytest.mark.parametrize("saves", [1, 3])
def test_forgetting_earlier_checkpoints_reaches_those_of_earlier_attempts(url, saves):
    store = save_steps(url, [1, 2])
    with store.writer() as writer:
        for step in range(3, 3 + saves):
            writer.save(step, state_of(step))
        writer.forget_earlier()
    assert store.steps() == [2 + saves]
    assert not unnamed_files(store)
