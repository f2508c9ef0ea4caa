"""`import`: find the checkpoint among what another tool left behind, and make it the first of a new job."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stepsafe.storage import CheckpointStore
from stepsafe.storage.attempts import set_goal
from stepsafe.storage.errors import BadInput, some_lines
from stepsafe.storage.job import Job
from stepsafe.storage.status import publish_latest
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.inputs.fetch import Source, open_source
from stepsafe.tasks.transfer import trees
from stepsafe.tasks.transfer.foreign import Incomplete, read_file, read_json, read_orbax
from stepsafe.tasks.transfer.scratch import scratch_folder

logger = logging.getLogger(__name__)

# In order of preference, where one state was saved in several formats.
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".msgpack", ".pkl", ".pickle", ".tar")
_NAMES_A_STEP = re.compile(r"(?:^|[^a-z])(?:global_?)?(?:step|iter)s?[-_=]?(\d+)")
_NAMES_AN_EPOCH = re.compile(r"(?:^|[-_.])(?:(?:epochs?|ep)[-_=]?|e)(\d+)(?![a-z\d])")
_NUMBERED = [_NAMES_A_STEP, re.compile(r"(?:^|[^a-z])(?:checkpoint|ckpt)[-_=]?(\d+)")]
# kohya's scripts save NAME-state/, with the step and the optimizer, beside a NAME.safetensors that has neither.
_STATE_FOLDER = "-state"
_ENDS_IN_NUMBER = re.compile(r"(?:^|[-_=])(\d+)$")
_TEMPORARY = re.compile(r"(?:^|[-_.])(tmp|temp|partial|part)(?:$|[-_.\d])")
_WEIGHTS_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "flax_model", "adapter_model")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
# What each writer saves last.
_FINISHING_FILES = ("trainer_state.json", "random_states_0.pkl", "train_state.json", "commit_success.txt")
# The Trainer pickles its arguments here. Nothing resumes from them.
_SKIPPED = ("training_args",)

# Run and the recipes give these keys of the metadata a meaning.
_RESERVED = ("run", "trainable", "pipeline", "lora")
_STAGING_BYTES = 256 << 20
_NO_JOURNAL = "a journal of the denoiser's outputs, so it can be shown and exported but not resumed"


@dataclass
class Foreign:
    source: Source
    layout: str
    state: Any
    metadata: dict[str, Any] = field(default_factory=dict)
    step: int = 0


def find_checkpoint(source: Source, step: int | None = None) -> Foreign:
    """The given step, or else the highest one that is complete."""
    candidates = _candidates(source)
    problems: list[str] = []
    for found in _readable(candidates, step, problems):
        if step in (None, found.step, _number(found.source)):
            for problem in problems:
                logger.warning("Skipped a checkpoint: %s.", problem)
            return found
    if problems:
        raise BadInput(f"Nothing complete to import from {source}:{some_lines(problems)}")
    numbers = sorted({number for number, _ in candidates if number is not None})
    raise BadInput(f"{source} has no step {step}." + (f" It has {', '.join(map(str, numbers))}." if numbers else ""))


def _readable(candidates: list[tuple[int | None, Source]], step: int | None, problems: list[str]) -> Iterator[Foreign]:
    """The checkpoints that can be read, highest step first. Each is read only when it is asked for."""

    def try_reading(number: int | None, source: Source, earlier: Source | None = None) -> list[Foreign]:
        try:
            return [_read(source, number, earlier)]
        except Incomplete as error:
            problems.append(str(error))
            return []

    numbered = sorted(((n, source) for n, source in candidates if n is not None), key=lambda pair: -pair[0])
    for number in {n for n, _ in numbered} & ({step} if step is not None else {n for n, _ in numbered[:1]}):
        if len(same := [source.name for n, source in numbered if n == number]) > 1:
            raise BadInput(f"Several checkpoints have the number {number}: {', '.join(same)}. Give the path of one.")
    unnumbered = [found for number, source in candidates if number is None for found in try_reading(None, source)]
    earlier = [source for _, source in numbered[1:]] + [None]
    # A name may count epochs or saves, so a step that no name has is looked for inside the files.
    named = any(number == step for number, _ in numbered)
    for (number, source), before in zip(numbered, earlier, strict=False):
        if not named or number == step:
            for found in try_reading(number, source, before):
                yield from sorted([found, *unnumbered], key=lambda found: -found.step)
    yield from unnumbered


def _candidates(source: Source) -> list[tuple[int | None, Source]]:
    """Each thing that may be a checkpoint, with the number in its name."""
    if not source.is_folder or _has_marker(source):
        return [(_number(source), source)]
    children = [child for child in source.children.values() if not _TEMPORARY.search(child.name.lower())]
    if states := [child for child in children if child.name.endswith(_STATE_FOLDER) and _has_marker(child)]:
        return [(_number(child), child) for child in states]
    numbered = [(_number(child), child) for child in children if _may_be_numbered_checkpoint(child)]
    last = [(None, child) for child in children if child.name in ("last.ckpt", "last.pt", "latest.pt", "latest.pth")]
    if numbered:
        return [*numbered, *last]
    if "checkpoints" in source.children:
        return _candidates(source.children["checkpoints"])
    files = _state_files(source)
    if "model_index.json" in source.children or files.keys() & _WEIGHTS_STEMS:
        return [(_number(source), source)]
    if len(files) > 1 and not last and _number(source) is None:
        names = ", ".join(parts[0].name for parts in files.values())
        raise BadInput(f"{source} holds several files with no step in their names: {names}. Give the path of one.")
    if not files and not any(_is_orbax(child) or _state_files(child) for child in children[:20] if _number(source)):
        raise BadInput(f"{source} holds no checkpoint. Give a checkpoint file, or the folder that holds numbered ones.")
    return [*last] or [(_number(source), next(iter(files.values()))[0] if len(files) == 1 else source)]


def _split(name: str) -> tuple[str, str]:
    suffix = next((suffix for suffix in _SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)], suffix


def _number(source: Source) -> int | None:
    name = _split(source.name)[0].lower()
    stem = name.removesuffix(_STATE_FOLDER)
    matches = (pattern.search(stem) for pattern in _NUMBERED)
    match = next(filter(None, matches), None)
    if match is None and not _SHARD.search(stem) and (stem.isdigit() or not source.is_folder or stem != name):
        match = _ENDS_IN_NUMBER.search(stem)
    match = match or _NAMES_AN_EPOCH.search(stem)
    return int(match[1]) if match else None


def _may_be_numbered_checkpoint(source: Source) -> bool:
    return _number(source) is not None and (source.is_folder or "." not in source.name or bool(_split(source.name)[1]))


def _is_orbax(source: Source) -> bool:
    return "_METADATA" in source.children


def _has_marker(folder: Source) -> bool:
    """Whether the folder is one checkpoint. trainer_state.json is no sign of that: a Trainer's output folder has it."""
    own = ("_METADATA", "_CHECKPOINT_METADATA", "random_states_0.pkl", "optimizer.bin", "optimizer.pt")
    return any(name in folder.children for name in own)


def _state_files(folder: Source) -> dict[str, list[Source]]:
    """The files that hold each state, by its name. Large models are split over several."""
    found: dict[str, list[Source]] = {}
    for suffix in _SUFFIXES:
        group: dict[str, list[Source]] = {}
        for child in folder.children.values():
            stem, own_suffix = _split(child.name)
            if own_suffix == suffix and not child.is_folder and stem not in _SKIPPED:
                group.setdefault(_SHARD.sub("", stem), []).append(child)
        found = group | found
    # Hub repositories keep the same weights in several formats and precisions.
    weights = next((stem for stem in _WEIGHTS_STEMS if stem in found), None)
    return {stem: files for stem, files in found.items() if stem == weights or not (weights and _is_weights(stem))}


def _is_weights(stem: str) -> bool:
    return stem.partition(".")[0] in _WEIGHTS_STEMS


def _read(source: Source, number: int | None, earlier: Source | None) -> Foreign:
    found = _read_folder(source, earlier) if source.is_folder else _read_single_file(source)
    if not isinstance(found.state, dict):
        found.state = {"state": found.state}
    found.step = _step_of(found, number)
    return found


def _step_of(found: Foreign, number: int | None) -> int:
    """The step that the checkpoint records, else the number in its name, else the updates that Adam counted."""
    headers = (str(found.metadata.get(key)) for key in ("step", "ss_steps"))  # of our exports, and of kohya's
    in_header = next((int(text) for text in headers if re.fullmatch("[0-9]{1,18}", text)), None)
    recorded, counted = trees.recorded_step(found.state), trees.counted_updates(found.state)
    named = number if number is not None and _counts_steps(found, number, counted) else None
    return next((step for step in (recorded, in_header, named, counted) if step is not None), 0)


def _counts_steps(found: Foreign, number: int, counted: int | None) -> bool:
    """Whether the number in a checkpoint's name is its step. Many names count epochs or saves."""
    name = found.source.name.lower()
    if _NAMES_A_STEP.search(name):
        return True
    epochs = map(int, _NAMES_AN_EPOCH.findall(name))
    if number in epochs or (found.layout == "accelerate" and name.startswith("checkpoint_")):
        return False
    # Adam's count may lag a little behind the step, since a gradient scaler skips updates.
    return not trees.is_near_epoch(found.state, number) and (counted is None or counted < 2 * number)


def _read_single_file(source: Source) -> Foreign:
    found = Foreign(source, *read_file(source))
    keys = found.state.keys() if isinstance(found.state, dict) else set()
    if found.layout == "safetensors":
        return found
    if "pytorch-lightning_version" in keys:
        found.layout = "lightning"
    elif {"completed_step", "resume_step_index", "state"} <= keys:
        if f"{_split(source.name)[0]}.json" not in source.parent.children:
            raise Incomplete(f"{source} has no .json beside it")
        found.layout, found.metadata = "denoise-steps", found.state.get("metadata") or {}
    return found


def _read_folder(folder: Source, earlier: Source | None) -> Foreign:
    expected = {name for name in _FINISHING_FILES if earlier and name in earlier.children}
    if "optimizer.bin" in folder.children and "training_args.bin" not in folder.children:
        expected.add("random_states_0.pkl")
    if "optimizer.pt" in folder.children and "training_args.bin" in folder.children:
        expected.add("trainer_state.json")
    if missing := sorted(expected - folder.children.keys()):
        raise Incomplete(f"{folder} lacks {missing[0]}, which is written last")
    if _is_orbax(folder):
        return Foreign(folder, "flax-orbax", read_orbax(folder))
    if items := {name: read_orbax(child) for name, child in folder.children.items() if _is_orbax(child)}:
        return Foreign(folder, "flax-orbax", items["default"] if items.keys() == {"default"} else items)
    state = _read_states(folder)
    if not state:
        raise Incomplete(f"{folder} holds no weights")
    if "trainer_state.json" in folder.children:
        return Foreign(folder, "trainer", state | {"trainer_state": read_json(folder.children["trainer_state.json"])})
    if "train_state.json" in folder.children:
        state["train_state"] = read_json(folder.children["train_state.json"])
    return Foreign(folder, "accelerate" if "random_states_0" in state else "weights", state)


def _read_states(folder: Source) -> dict[str, Any]:
    """The folder's own weights are `model`, a subfolder's take its name, and other files keep theirs."""
    state = {"model" if _is_weights(stem) else stem: _join(files) for stem, files in _state_files(folder).items()}
    for name, child in folder.children.items():
        for stem, files in _state_files(child).items():
            if _is_weights(stem):
                state[name] = _join(files)
    return state


def _join(shards: list[Source]) -> Any:
    count = re.search(r"-of-(\d{5})", shards[0].name)
    if count is None:
        return read_file(shards[0])[1]
    if len(shards) != int(count[1]):
        raise Incomplete(f"{shards[0].parent} has {len(shards)} of {int(count[1])} shards")
    return {key: value for shard in shards for key, value in read_file(shard)[1].items()}


def import_checkpoint(path: str, url: str, step: int | None = None) -> dict[str, Any]:
    """Returns what was imported, as the checkpoint's metadata holds it under "imported"."""
    job = Job(url)
    if (identity := job.identity()) is not None and identity.kind != "import":
        raise _name_taken(job)
    with scratch_folder() as downloads:
        found = find_checkpoint(open_source(path, downloads), step)
        if f"{job.url}/".startswith(f"{found.source}/"):
            raise BadInput(
                f"{job.url} is inside the checkpoint to import, which must stay as it is. Choose another job."
            )
        state = trees.without_wrappers(found.state)
        tensors = sum(trees.is_array(value) for _, value in leaves(state))
        if not tensors:
            raise BadInput(f"{found.source} holds no tensors or arrays, so there is nothing to import.")
        if found.step == 0 and _number(found.source):
            logger.warning("%s records no step, and its name counts no steps. The job starts at step 0.", found.source)
        rows = trees.metric_rows(state, _metrics_beside(found), found.step)
        summary = _summary(found, state) | {"tensors": tensors, "metric_rows": len(rows)}
        _commit(job, found.step, state, _as_json(found.metadata) | {"imported": summary}, rows)
    set_goal(job, summary["total_steps"])
    publish_latest(job)
    return summary


def _commit(job: Job, step: int, state: Any, metadata: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    """The same import may be repeated, since it may have been killed before or after its commit."""
    identity, checkpoints = job.identify("import", {}), CheckpointStore(job)
    history = checkpoints.history()
    if history and checkpoints.manifest(history[-1]).metadata.get("imported") != metadata["imported"]:
        raise _name_taken(job)
    newest = {name: value for row in rows[-1:] for name, value in row.items() if name != "step"}
    try:
        with checkpoints.writer(max_staging_bytes=_STAGING_BYTES) as writer:
            writer.continue_from(None)
            writer.save(step, state, metrics=newest, metadata=metadata, log=rows)
    except BadInput:  # the tree holds something that cannot be stored
        if not history:
            job.discard(identity)
        raise


def _name_taken(job: Job) -> BadInput:
    return BadInput(f"{job.url} is a job already. Import under a new name, or remove it first with `stepsafe rm`.")


def _summary(found: Foreign, state: dict[Any, Any]) -> dict[str, Any]:
    total = state.get("total_steps", trees.lookup(state, "trainer_state.max_steps"))
    return {
        "source": str(found.source),
        "layout": found.layout,
        "step": found.step,
        "total_steps": total if isinstance(total, int) and total >= found.step else None,
        "keys": [str(key) for key in state],
        "preemptions": trees.earlier_preemptions(state),
        "lacks": [_NO_JOURNAL] if found.layout == "denoise-steps" else trees.lacking(state),
    }


def _metrics_beside(found: Foreign) -> Any:
    if not found.source.is_folder and found.layout == "safetensors":
        return None
    file = found.source.parent.children.get("metrics.json") if found.step else None
    try:
        metrics = None if file is None else read_json(file)
    except Incomplete as error:
        logger.warning("The metrics were left out: %s.", error)
        return None
    if metrics and not trees.metric_rows({}, metrics, found.step):
        logger.warning('The metrics were left out: %s has no row with a "step" up to %d.', file, found.step)
    return metrics


def _as_json(metadata: Any) -> dict[str, Any]:
    """What JSON cannot hold is still in the tree."""
    items = [item for item in metadata.items() if item[0] not in _RESERVED] if isinstance(metadata, dict) else []
    plain = (str, int, float, type(None))
    return {str(key): part for key, part in items if all(isinstance(leaf, plain) for _, leaf in leaves(part))}
