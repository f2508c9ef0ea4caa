"""Weights out of a job: a diffusers folder, a LoRA, or one safetensors file."""

from __future__ import annotations

import json
import logging
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.address import select_stream
from stepsafe.storage.backends import on_hub, open_files
from stepsafe.storage.backends.hub import HubUpload
from stepsafe.storage.collector import pinned
from stepsafe.storage.errors import BadInput, dotted, some, suggestion
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.transfer.scratch import scratch_folder
from stepsafe.tasks.transfer.trees import as_tensor, is_array, is_ema, lookup

logger = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]
Which = Literal["ema", "raw"]

_USUAL_NAMES = ("model", "state_dict", "model_state_dict", "model_params", "params", "unet", "transformer")
_AVERAGE_PREFIXES = ("", "weights.", "module.", "ema_model.", "params.")
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

LORA_FILE = "pytorch_lora_weights.safetensors"

IN_JOB = "outputs/model"
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Weights:
    tensors: Tensors
    entry: CheckpointId
    metadata: dict[str, Any]
    what: str
    """Where in the checkpoint they come from, for people."""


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
    checkpoints = select_stream(job, choice.batch)
    found = checkpoints.stream().newest(lambda entry: weights_at(checkpoints, entry, choice), step)
    if found is None:
        raise BadInput(f"{job.url} has no checkpoint yet, so there is nothing to export.")
    return found


def weights_at(checkpoints: CheckpointStore, entry: CheckpointId, choice: Choice) -> Weights:
    """Reads only the parts that it needs: an optimizer's state is twice the size of the weights."""
    with pinned(checkpoints.stream(), entry, "export"):
        outline = checkpoints.outline(entry)
        paths = [choice.key] if choice.key is not None else _weight_paths(outline.state, outline.metadata)
        average = None if choice.weights == "raw" else _average_path(outline.state, paths, choice)
        wanted = [*paths, average] if average else paths
        keys = outline.state if isinstance(outline.state, Mapping) and "" not in wanted else ()
        only = [key for key in keys if any(_overlap(str(key), path) for path in wanted)]
        state = checkpoints.read(entry, only=only if keys else None).state
    tensors: Tensors = {}
    for path in paths:
        found = _tensors_at(state, path, outline.state)
        trainable = outline.metadata.get("trainable", {}).get(path)
        if average:
            found |= _averaged(lookup(state, average), found, trainable, average)
        if choice.trainable_only:
            found = _only_trainable(found, trainable, outline.metadata)
        tensors |= {f"{path}.{name}".strip(".") if len(paths) > 1 or not name else name: t for name, t in found.items()}
    return Weights(tensors, entry, outline.metadata, average or ", ".join(paths) or "all tensors")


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


def _tensors_at(state: Any, path: str, outline: Any) -> Tensors:
    found = _arrays(lookup(state, path))
    if not found:
        known = _paths_in(outline)
        raise BadInput(f'The checkpoint has no tensors at "{path}".{suggestion(path, known)} It holds: {some(known)}.')
    return {name: as_tensor(value) for name, value in found.items()}


def _averaged(average: Any, raw: Tensors, trainable: list[str] | None, name: str) -> Tensors:
    """An average's tensors under the weights' names, with each of a tied weight's names."""
    first_names: dict[object, str] = {}
    first = {key: first_names.setdefault((each.data_ptr(), each.shape), key) for key, each in raw.items()}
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


def write_weights(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """The same tensors and metadata always give the same bytes."""
    seen: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():  # safetensors refuses tied weights
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone().contiguous() if address in seen else tensor.contiguous()
        seen.add(address)
    safetensors.torch.save_file(separate, path, dict(metadata))
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        # safetensors writes the metadata in an order that differs from one process to the next.
        header["__metadata__"] = dict(sorted(metadata.items()))
        file.seek(8)
        file.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))


def unet_from(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Any:
    from diffusers import UNet2DModel

    with torch.device("meta"):
        unet = UNet2DModel(**config)
    unet.load_state_dict(tensors, assign=True)
    return unet.eval()


def write_pipeline(folder: Path, described: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """ConsistencyModelPipeline is the one in diffusers that hands class labels to a UNet2DModel, with any scheduler."""
    from diffusers import ConsistencyModelPipeline, DDIMScheduler, DDPMPipeline, DDPMScheduler

    unet, scheduler = unet_from(described["unet"], tensors), DDPMScheduler(**described["scheduler"])
    if described["classes"]:
        ConsistencyModelPipeline(unet, DDIMScheduler.from_config(scheduler.config)).save_pretrained(folder)
        (folder / "classes.json").write_text(json.dumps(described["classes"], indent=2) + "\n")
    else:
        DDPMPipeline(unet, scheduler).save_pretrained(folder)


def lora_tensors(described: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    adapters = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    return {f"{described['denoiser']}.{name.replace('.default.', '.')}": tensor for name, tensor in adapters.items()}


def lora_header(described: dict[str, Any]) -> dict[str, str]:
    """`load_lora_weights` reads the rank and alpha here. Without them it would take alpha to be the rank."""
    config = {f"{described['denoiser']}.{key}": value for key, value in described["config"].items()}
    return {"lora_adapter_metadata": json.dumps(config, sort_keys=True), "base_model": json.dumps(described["base"])}


@dataclass(frozen=True)
class Exported:
    destination: str
    form: str
    step: int
    what: str
    tensors: int
    files: list[str]


def export(
    job: Job,
    destination: str,
    step: int | None = None,
    choice: Choice | None = None,
    dtype: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Exported:
    """A destination that ends in .safetensors is one file. Any other is a folder."""
    if destination.lower().endswith((".pt", ".pth", ".ckpt", ".bin", ".pkl")):
        raise BadInput(
            f"Exports are never pickles. End the name in {_SUFFIX}, or give a folder in place of {destination}."
        )
    choice = choice or Choice()
    weights = read_weights(job, step, choice)
    if dtype is not None:
        weights = replace(weights, tensors={name: _cast(name, each, dtype) for name, each in weights.tensors.items()})
    if choice.key is not None:
        weights = replace(weights, metadata={})
    header = _header(job, weights) | dict(metadata or {})
    if "pipeline" in weights.metadata and not destination.endswith(_SUFFIX) and (metadata or choice.trainable_only):
        raise BadInput(f"--metadata and --trainable-only are for one file. End the destination in {_SUFFIX}.")
    return write_export(weights, destination, header)


def export_into_job(url: str) -> str:
    job = Job(url)
    export(job, job.files.locate(IN_JOB))
    return IN_JOB


def write_export(weights: Weights, destination: str, header: Mapping[str, str]) -> Exported:
    folder, name = destination, None
    if destination.endswith(_SUFFIX):
        folder, slash, name = destination.rpartition("/")
        folder = folder or slash or "."
    with scratch_folder() as staged:
        form = "safetensors"
        if lora := weights.metadata.get("lora"):
            form = "lora"
            write_weights(
                staged / (name or LORA_FILE), lora_tensors(lora, weights.tensors), {**lora_header(lora), **header}
            )
        elif name is None and "pipeline" in weights.metadata:
            form = "pipeline"
            write_pipeline(staged, weights.metadata["pipeline"], weights.tensors)
        else:
            write_weights(staged / (name or f"model{_SUFFIX}"), weights.tensors, header)
        files = _publish(staged, folder)
    return Exported(destination, form, weights.entry.step, weights.what, len(weights.tensors), files)


def _cast(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    cast = tensor.to(DTYPES[dtype])
    if dtype == "fp16" and (cast.isinf() & tensor.isfinite()).any():
        raise BadInput(f"{name} has values too large for fp16. Use `--dtype bf16`.")
    return cast


def _header(job: Job, weights: Weights) -> dict[str, str]:
    definition = job.require().definition
    own = definition.get("config") if isinstance(definition, dict) else None
    candidates: list[Any] = [own, weights.metadata.get("pipeline", {}).get("unet"), weights.metadata.get("config")]
    config = next((each for each in candidates if each is not None), None)
    return {"format": "pt", "step": str(weights.entry.step)} | (
        {} if config is None else {"config": json.dumps(config)}
    )


def _publish(staged: Path, folder: str) -> list[str]:
    """Each file appears whole, and the one that makes a folder a pipeline appears last."""
    names = [path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()]
    names.sort(key=lambda name: (name == "model_index.json", name))
    target = HubUpload(folder) if on_hub(folder) else open_files(folder)
    for name in names:
        with (staged / name).open("rb") as file:
            target.publish(name, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    if isinstance(target, HubUpload):
        target.commit("Export weights")
    return names
