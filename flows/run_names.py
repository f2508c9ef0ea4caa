"""A flow run's name, such as "train nightly, steps 800 to 1600". A name that a person gave it stays."""

from __future__ import annotations

import re
from typing import Any

from coolname.data import config as word_lists
from prefect.runtime import flow_run as current_run

_STEPS = re.compile(r", steps \d+ to \d+$")


def our_name() -> str:
    parameters = current_run.get_parameters()
    name = f"{current_run.get_flow_name()} {dict(parameters['job'])['name']}"
    if share := dict(parameters.get("share") or {}):
        return f"{name}, worker {share['index'] + 1} of {share['of']}"
    return name


def run_name() -> str:
    """For `flow_run_name`, which Prefect calls at each start of a run."""
    name = current_run.get_name() or ""
    return our_name() if _is_made_up(name) else name


def with_steps(name: str, first: int, last: int) -> str:
    ours = our_name()
    is_worker = current_run.get_parameters().get("share") is not None
    is_ours = _STEPS.sub("", name) == ours
    return f"{ours}, steps {first} to {last}" if is_ours and first < last and not is_worker else name


def _is_made_up(name: str) -> bool:
    """Prefect gives a run with no name one such as "amber-otter", and keeps no other sign of that."""
    adjective, _, animal = name.partition("-")
    return _is_in(adjective, "adj_any") and _is_in(animal, "subj")


def _is_in(word: str, word_list: str) -> bool:
    found: Any = word_lists[word_list]
    return word in found.get("words", ()) or any(_is_in(word, each) for each in found.get("lists", ()))
