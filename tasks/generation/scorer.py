"""Runs the user's `score` function in a child process, and stores its numbers every second."""

from __future__ import annotations

import copy
import io
import math
import time
from collections.abc import Mapping
from typing import Any

from PIL import Image

from stepsafe.storage.attempts import Attempt
from stepsafe.storage.backends.patience import patience_with
from stepsafe.storage.cadence import SHORTEST_INTERVAL
from stepsafe.storage.errors import BadInput, JobFailed, paused
from stepsafe.storage.job import Job
from stepsafe.tasks import media
from stepsafe.tasks.generation.outputs import DAMAGED, FOLDER, Row, read_sound
from stepsafe.tasks.generation.scores import Numbers, Scores
from stepsafe.tasks.inputs.user_code import load_function
from stepsafe.tasks.process import child
from stepsafe.tasks.process.blame import explaining_bad_items
from stepsafe.tasks.rng import derive_seed, seed_generators
from stepsafe.tasks.stopping import Limits

_MOST_SCORES = 100

_attempts: dict[str, Attempt] = {}


def score(url: str, function: str, code: str, rows: list[Row], limits: dict[str, Any]) -> None:
    job = Job(url)
    if url not in _attempts:
        _attempts[url] = child.lifetime.enter_context(Attempt.begin(job))
        child.lifetime.callback(_attempts.pop, url)
    attempt, scores, unsaved, due = _attempts[url], Scores(job, code), {}, time.monotonic() + SHORTEST_INTERVAL
    seed_generators(derive_seed("scorer"))
    with explaining_bad_items(f"{function} cannot be loaded: "):
        judge = load_function(function)
    attempt.begin_steps()
    try:
        for row in rows:
            if attempt.stop_requested or Limits(**limits).reached(0):
                raise paused(
                    f"The scoring of {url}", attempt.resumed_from, "stop" if attempt.stop_requested else "budget"
                )
            output = _opened(job, row)
            seed_generators(derive_seed("score", row["hash"]))
            with explaining_bad_items(f"{function} failed on {row['file']}: "):
                given = judge(output, copy.deepcopy(row))
            unsaved[scores.key(row)] = _numbers(function, given)
            if time.monotonic() > due:
                scores.save(unsaved)
                patience_with(url).on_activity(0)  # the watchdog hears of no step here
                unsaved, due = {}, time.monotonic() + SHORTEST_INTERVAL
    finally:
        if unsaved:
            scores.save(unsaved)


def _opened(job: Job, row: Row) -> Any:
    if (data := read_sound(job, row)) is None:
        job.records.put(DAMAGED, [row["file"]])
        raise JobFailed(f"{job.files.locate(FOLDER)}/{row['file']} is damaged. Run the job again to make it again.")
    if row["file"].endswith(".wav"):
        sound = media.decode_wav(data)
        return sound.samples, sound.rate
    return media.decode_frames(data) if row["file"].endswith(".mp4") else Image.open(io.BytesIO(data))


def _numbers(function: str, given: Any) -> Numbers:
    try:
        if not isinstance(given, Mapping) or len(given) > _MOST_SCORES or str in map(type, given.values()):
            raise TypeError
        numbers = {str(name): math.nan if value is None else float(value) for name, value in given.items()}
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise BadInput(
            f"{function} returned {repr(given)[:200]}. It must return up to {_MOST_SCORES} numbers by name, "
            'such as {"sharpness": 0.8}. The outputs are kept.'
        ) from None
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}
