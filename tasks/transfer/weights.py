"""Which tensors of a checkpoint are its weights. They are chosen on its outline, and read only when they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.address import select_stream
from stepsafe.storage.collector import pinned
from stepsafe.storage.errors import BadInput, dotted, some, suggestion
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.tensors.loading import read_outlined, tie_of
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.transfer.trees import as_tensor, is_array, is_ema, lookup

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
Which = Literal["ema", "raw"]

_USUAL_NAMES = ("model", "state_dict", "model_state_dict", "model_params", "params", "unet", "transformer")
_AVERAGE_PREFIXES = ("", "weights.", "module.", "ema_model.", "params.")
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Weights:
    tensors: Tensors
    """They may be only an outline. `values` reads them."""
    entry: CheckpointId
    metadata: dict[str, Any]
    what: str
    """Where in the checkpoint they come from, for people."""
    read: Callable[[Tensors], Iterator[tuple[str, torch.Tensor]]]
    dtype: str | None = None

    def dtype_of(self, name: str) -> torch.dtype:
        tensor = self.tensors[name]
        return DTYPES[self.dtype] if self.dtype and tensor.is_floating_point() else tensor.dtype

    def values(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self.read(self.tensors):
            cast = tensor.to(self.dtype_of(name))
            if cast.dtype == torch.float16 != tensor.dtype and (cast.isinf() & tensor.isfinite()).any():
                raise BadInput(f"{name} has values too large for fp16. Use `--dtype bf16`.")
            yield name, cast


@dataclass(frozen=True)
class Choice:
    """`weights` of None means the moving average if there is one."""

    key: str | None = None
    weights: Which | None = None
    trainable_only: bool = False
    batch: int | None = None


def newest_weights(url: str) -> Weights:
    return read_weights(Job(url), None, Choice())


def read_weights(job: Job, step: int | None, choice: Choice) -> Weights:
    """With all their values in memory."""
    return with_weights(job, step, choice, lambda weights: replace(weights, tensors=dict(weights.values())))


def with_weights(job: Job, step: int | None, choice: Choice, use: Callable[[Weights], T]) -> T:
    """If `use` meets damage and no step was given, it is called again for the checkpoint before."""
    checkpoints = select_stream(job, choice.batch)
    found = checkpoints.stream().newest(lambda entry: with_weights_at(checkpoints, entry, choice, use), step)
    if found is None:
        raise BadInput(f"{job.url} has no checkpoint yet, so there is nothing to export.")
    return found


def with_weights_at(
    checkpoints: CheckpointStore, entry: CheckpointId, choice: Choice, use: Callable[[Weights], T]
) -> T:
    with pinned(checkpoints.stream(), entry, "export"):
        return use(_chosen(checkpoints, entry, choice))


def _chosen(checkpoints: CheckpointStore, entry: CheckpointId, choice: Choice) -> Weights:
    outline = checkpoints.outline(entry)
    state = outline.state
    paths = [choice.key] if choice.key is not None else _weight_paths(state, outline.metadata)
    average = None if choice.weights == "raw" else _average_path(state, paths, choice)
    tensors: Tensors = {}
    for path in paths:
        found = _tensors_at(state, path)
        trainable = outline.metadata.get("trainable", {}).get(path)
        if average:
            found |= _averaged(lookup(state, average), found, trainable, average)
        if choice.trainable_only:
            found = _only_trainable(found, trainable, outline.metadata)
        tensors |= {f"{path}.{name}".strip(".") if len(paths) > 1 or not name else name: t for name, t in found.items()}
    read = partial(read_outlined, checkpoints.stream(), checkpoints.manifest(entry).contents)
    return Weights(tensors, entry, outline.metadata, average or ", ".join(paths) or "all tensors", read)


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _paths_in(state: Any) -> list[str]:
    """The dotted names of the top two levels, leaving out a state dict's own."""
    top = state.items() if isinstance(state, Mapping) else ()
    inner = [f"{key}.{name}" for key, part in top if isinstance(part, Mapping) for name in part if "." not in str(name)]
    return [*(str(key) for key, _ in top), *inner]


def _weight_paths(state: Any, metadata: dict[str, Any]) -> list[str]:
    modules = [name for name in metadata.get("trainable", {}) if not is_ema(name) and lookup(state, name) is not None]
    if modules:
        return modules
    known = _paths_in(state)
    if metadata.get("imported", {}).get("layout") == "denoise-steps":
        return ["state"]
    if latents := [path for path in known if path.endswith("latents") and is_array(lookup(state, path))]:
        return latents
    usual = [path for path in known if path.rpartition(".")[2] in _USUAL_NAMES and not is_ema(path)]
    return usual[:1] or [""]


def _average_path(state: Any, paths: list[str], choice: Choice) -> str | None:
    found = [path for path in _paths_in(state) if is_ema(path.rpartition(".")[2]) and _arrays(lookup(state, path))]
    found = [path for path in found if not any(_overlap(path, other) or not other for other in paths)]
    found = [path for path in found if not any(path.startswith(f"{other}.") for other in found)]
    if choice.weights is None and (choice.key is not None or not found):
        return None
    if len(found) == len(paths) == 1:
        return found[0]
    if not found:
        raise BadInput("This checkpoint has no moving average of its weights. Leave out `--weights ema`.")
    raise BadInput(
        f"It is unclear which of {some(found)} averages {some(paths)}. Choose with `--key NAME`, or `--weights raw`."
    )


def _arrays(tree: Any) -> dict[str, Any]:
    return {dotted(path): value for path, value in leaves(tree) if is_array(value)}


def _tensors_at(state: Any, path: str) -> Tensors:
    found = _arrays(lookup(state, path))
    if not found:
        known = _paths_in(state)
        raise BadInput(f'The checkpoint has no tensors at "{path}".{suggestion(path, known)} It holds: {some(known)}.')
    return {name: as_tensor(value) for name, value in found.items()}


def _averaged(average: Any, raw: Tensors, trainable: list[str] | None, name: str) -> Tensors:
    """An average's tensors under the weights' names, with each of a tied weight's names."""
    first_names: dict[object, str] = {}
    first = {key: first_names.setdefault(tie_of(each), key) for key, each in raw.items()}
    found = {key: as_tensor(value) for key, value in _arrays(average).items()}
    by_name = ({key: found[prefix + key] for key in raw if prefix + key in found} for prefix in _AVERAGE_PREFIXES)
    # diffusers' EMAModel keeps a list, of all parameters or of the trainable ones.
    listed = [tensor for key, tensor in found.items() if key.startswith("shadow_params.")]
    distinct = list(first_names.values())
    orders = (
        [key for key in distinct if key in (trainable or ())],
        [key for key in distinct if not key.endswith(_BUFFERS)],
    )
    by_position = (dict(zip(keys, listed, strict=True)) for keys in orders if len(keys) == len(listed))
    for named in (*by_name, *by_position):
        if named and all(tensor.shape == raw[key].shape for key, tensor in named.items()):
            return {key: named[first[key]] for key in raw if first[key] in named} | named
    raise BadInput(
        f'"{name}" does not line up with the weights. Export it as it is with `--key {name}`, or use `--weights raw`.'
    )


def _only_trainable(tensors: Tensors, trainable: list[str] | None, metadata: dict[str, Any]) -> Tensors:
    if trainable is None:
        known = some(list(metadata.get("trainable", {}))) or "none"
        raise BadInput(f"--trainable-only needs a module that a Run tracked, and this checkpoint has: {known}.")
    return {name: tensors[name] for name in trainable if name in tensors}
