"""Find the model or the training job that a job names, and build its pipeline."""

from __future__ import annotations

import contextlib
import inspect
import json
import logging
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import safetensors
import torch
from huggingface_hub import cached_assets_path
from huggingface_hub import errors as hub_errors

from stepsafe.storage import CheckpointStore, collector
from stepsafe.storage.address import parse_address
from stepsafe.storage.backends import on_hub
from stepsafe.storage.errors import BadInput, StoreError, suggestion
from stepsafe.storage.format.history import CheckpointId, position_of
from stepsafe.storage.job import JOB_FILE, Job
from stepsafe.tasks.inputs.fetch import local_copy
from stepsafe.tasks.inputs.models import ModelSource, find_model, hub_refusal, is_hub_id, is_single_file
from stepsafe.tasks.inputs.pretrained import pretrained
from stepsafe.tasks.inputs.user_code import load_function
from stepsafe.tasks.replay.pipeline import components_of
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.quantization import quantization_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    model: str
    """A local folder, or the base model of a LoRA."""
    revision: str | None
    lora: str | None
    pin: str
    """Names the checkpoint, which stays the same while training goes on."""


def trained_model(text: str, pinned: str | None = None) -> TrainedModel | None:
    """None unless the text is a job, or JOB@STEP."""
    if is_single_file(text):
        return None
    url, step = parse_address(text)
    job = Job(url)
    if JOB_FILE not in _names_in(job):
        return None
    checkpoints = CheckpointStore(job)
    identity, entry = json.loads(pinned) if pinned else (job.require().id, _choose(checkpoints, step))
    entry = CheckpointId(*entry)
    if identity != job.require().id or entry not in checkpoints.stream().listing().entries:
        raise BadInput(f"Step {entry.step} of {job.url}, which this job started with, is gone. Start a new job.")
    folder = cached_assets_path("stepsafe", "trained") / f"{identity}-{entry.position.name}"
    lora = _exported(checkpoints, entry, folder).get("lora")
    pin = json.dumps([identity, entry])
    if lora is None:
        return TrainedModel(str(folder), None, None, pin)
    from stepsafe.tasks.recipes.base_model import BaseModel

    return TrainedModel(BaseModel.at(lora["base"]).source, lora["base"]["commit"], str(folder), pin)


def trained_lora(text: str, pinned: str | None = None) -> TrainedModel | None:
    """Like `trained_model`, for a LoRA's source."""
    if is_hub_id(text) and parse_address(text)[1] is not None:
        raise BadInput(f"There is no job at {parse_address(text)[0]}. A relative path starts from the job file.")
    if is_hub_id(text) or text.startswith(("http://", "https://")) or not (trained := trained_model(text, pinned)):
        return None
    if trained.lora is None:
        raise BadInput(f"{text} trains a whole model, and no LoRA. Give it as `model`.")
    return trained


def _names_in(job: Job) -> dict[str, int]:
    return {} if "://" not in job.url and not Path(job.url).is_dir() else job.files.list()


def _choose(checkpoints: CheckpointStore, step: int | None) -> CheckpointId:
    stream = checkpoints.stream()
    found = stream.newest(lambda entry: (entry, stream.verify(entry)), step)
    if found is None or not found[1].metadata.keys() & {"pipeline", "lora"}:
        raise BadInput(
            f"{checkpoints.url} has no checkpoint of the diffusion or lora recipe, so it cannot generate. "
            "Train it first, or load your own recipe's weights with pipeline: file.py:function."
        )
    entry = found[0]
    with contextlib.suppress(StoreError):  # a store that may only be read
        if not on_hub(checkpoints.url) and entry.position not in map(position_of, collector.lasting_pins(stream)):
            collector.pin(stream, entry)
            logger.info(
                "Pinned %s, so that it is kept while training goes on.", shlex.quote(f"{checkpoints.url}@{entry.step}")
            )
    return entry


def _exported(checkpoints: CheckpointStore, entry: CheckpointId, folder: Path) -> dict[str, Any]:
    """Export the checkpoint to the folder unless its last file is there, and return the checkpoint's metadata."""
    from stepsafe.tasks.transfer.export import LORA_FILE, write_export
    from stepsafe.tasks.transfer.weights import Choice, with_weights_at

    if not any((folder / name).exists() for name in ("model_index.json", LORA_FILE)):
        with_weights_at(checkpoints, entry, Choice(), lambda each: write_export(each, str(folder), {"format": "pt"}))
    return checkpoints.manifest(entry).metadata


def locate(spec: GenerateJob, pins: Mapping[str, Any]) -> ModelSource:
    """Find the job's model, at the pinned commit or checkpoint if there is one. Downloads no Hub weights."""
    assert spec.model is not None
    model, revision, lora, found = spec.model, spec.revision, None, {}
    if not is_hub_id(model):
        if revision is not None:
            raise BadInput(f"revision is for models on the Hub, and {model} is not one. Remove it.")
        if trained := trained_model(model, pinned=pins.get("checkpoint")):
            model, revision, found = str(trained.model), trained.revision, {"checkpoint": trained.pin}
            lora = trained.lora and str(trained.lora)
    source = find_model(model, pins.get("revision") or revision, modular="Modular" in (spec.pipeline or ""))
    return replace(source, pins={**source.pins, **found}, trained_lora=lora)


def pipeline_class(spec: GenerateJob, source: ModelSource) -> Any:
    name = spec.pipeline or source.index["_class_name"]
    if name == "DiffusionPipeline":
        name = source.index["_class_name"]
    if name.startswith("AutoPipelineFor"):
        raise BadInput(f"{name} hides which arguments it takes. Name the class itself, such as FluxImg2ImgPipeline.")
    if not hasattr(diffusers, name):
        raise BadInput(
            f'{spec.model} needs "{name}", which diffusers {diffusers.__version__} does not have. '
            "Upgrade diffusers, or build the pipeline in a function of your own: pipeline: file.py:function."
        )
    return getattr(diffusers, name)


def is_modular(kind: type) -> bool:
    return hasattr(kind, "load_components")


def unloaded(kind: Any, source: ModelSource) -> Any:
    """A modular pipeline with no weights yet, or the class of a classic one."""
    if not is_modular(kind):
        return kind
    with _explaining(source.model):
        if kind is diffusers.ModularPipeline or kind.__name__ == source.index["_class_name"]:
            return diffusers.ModularPipeline.from_pretrained(source.model, revision=source.commit)
        return kind(pretrained_model_name_or_path=source.model, revision=source.commit)


def automatic_dtype(device: str, source: ModelSource | None) -> str:
    """What `dtype: auto` means. Only latent models get half precision: pixel-space ones were not trained for it."""
    components = source.index if source else {"transformer", "vae"}
    if device == "cpu" or "vae" not in components:
        return "float32"
    has_bfloat16 = device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bfloat16 and "transformer" in components else "float16"


def load_pipeline(spec: GenerateJob, source: ModelSource | None, device: str, automatic: str) -> Any:
    asked = {"default": "auto", **spec.dtype} if isinstance(spec.dtype, dict) else {"default": spec.dtype}
    dtypes = {name: getattr(torch, automatic if dtype == "auto" else dtype) for name, dtype in asked.items()}
    if source is None:
        pipeline = load_function(str(spec.builder))(**builder_arguments(spec, device, dtypes))
        if not callable(pipeline) or not hasattr(pipeline, "__dict__"):
            raise BadInput(f"{spec.builder} returned {type(pipeline).__name__}. It must return the pipeline.")
    else:
        with _explaining(source.model):
            pipeline = _from_pretrained(spec, source, dtypes)
    _set_scheduler(pipeline, spec)
    _load_loras(pipeline, spec, source)
    if spec.vae_tiling:
        if not hasattr(getattr(pipeline, "vae", None), "enable_tiling"):
            raise BadInput(f"{type(pipeline).__name__} has no VAE that can decode in tiles. Remove vae_tiling.")
        pipeline.vae.enable_tiling()
    _place(pipeline, device, spec.resources.offload)
    if hasattr(pipeline, "set_progress_bar_config"):
        pipeline.set_progress_bar_config(disable=True)
    return pipeline


def swap_loras(pipeline: Any, spec: GenerateJob, source: ModelSource | None, device: str) -> None:
    """Give a loaded pipeline this spec's LoRAs in place of those that it has."""
    # diffusers would take the offloading off too, but put it back for the first GPU.
    if is_hooked := spec.resources.offload in ("model", "sequential"):
        for part in components_of(pipeline).values():
            if isinstance(part, torch.nn.Module):
                accelerate.hooks.remove_hook_from_module(part, recurse=True)
    pipeline.unload_lora_weights()
    _load_loras(pipeline, spec, source)
    if is_hooked:
        _place(pipeline, device, spec.resources.offload)


def builder_arguments(spec: GenerateJob, device: str, dtypes: Mapping[str, torch.dtype]) -> dict[str, Any]:
    """The user's function gets those of model, device and dtype that it names."""
    names = inspect.signature(load_function(str(spec.builder))).parameters
    for name, is_set in {"model": spec.model is not None, "dtype": spec.dtype != "auto"}.items():
        if is_set and name not in names:
            raise BadInput(f"The job sets {name}, but {spec.builder} has no such parameter. Add it, or remove {name}.")
    offered = {"device": device, "dtype": dtypes if len(dtypes) > 1 else dtypes.get("default")}
    offered |= {"model": spec.model} if spec.model else {}
    for name, parameter in names.items():
        is_required = parameter.default is parameter.empty and "*" not in str(parameter)
        if is_required and name not in offered:
            raise BadInput(f'{spec.builder} needs "{name}", but can be given only {", ".join(offered)}.')
    return {name: value for name, value in offered.items() if name in names}


def check_scheduler_arguments(spec: GenerateJob, kind: type | None) -> None:
    """Refuse an unknown argument, which `from_config` would silently drop."""
    known = list(inspect.signature(kind).parameters) if kind else spec.scheduler_arguments
    for name in sorted(set(spec.scheduler_arguments) - set(known)):
        hint = suggestion(name, known) or f" It takes: {', '.join(known)}."
        raise BadInput(f'{kind and kind.__name__} has no argument "{name}".{hint}')


@contextmanager
def _explaining(model: str) -> Iterator[None]:
    """Turn errors that a retry would repeat into BadInput. A lost connection or a full device is not among them."""
    try:
        yield
    except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError) as error:
        raise hub_refusal(model, None, error) from None
    except (OSError, ValueError, TypeError, KeyError, ImportError, safetensors.SafetensorError) as error:
        if isinstance(error, OSError) and is_hub_id(model):
            raise
        raise BadInput(f"Cannot load {model}: {str(error)[:1000]}") from None
    except RuntimeError as error:
        if "quantiz" not in str(error):
            raise
        raise BadInput(f"Cannot quantize {model}: {str(error)[:1000]}") from None


def _from_pretrained(spec: GenerateJob, source: ModelSource, dtypes: Mapping[str, torch.dtype]) -> Any:
    kind = pipeline_class(spec, source)
    options: dict[str, Any] = {"dtype": dict(dtypes), "variant": spec.variant}
    if not is_modular(kind):
        return pretrained(kind, source, quantization_config(spec.quantization, source.index), **options)
    if spec.quantization or source.configs:
        raise BadInput("To quantize a modular pipeline or load it from one file, use pipeline: file.py:function.")
    pipeline = unloaded(kind, source)
    own = [
        name
        for name in pipeline.pretrained_component_names
        if pipeline.get_component_spec(name).pretrained_model_name_or_path == source.model
    ]
    options["revision"] = dict.fromkeys(own, source.commit) if source.commit else None
    pipeline.load_components(**{name: value for name, value in options.items() if value is not None})
    return pipeline


def _set_scheduler(pipeline: Any, spec: GenerateJob) -> None:
    if spec.scheduler is None and not spec.scheduler_arguments:
        return
    if (own := getattr(pipeline, "scheduler", None)) is None:
        raise BadInput(f"{type(pipeline).__name__} has no scheduler to change. Remove scheduler and its arguments.")
    kind = getattr(diffusers, spec.scheduler) if spec.scheduler else type(own)
    check_scheduler_arguments(spec, kind)
    try:
        scheduler = kind.from_config(own.config, **spec.scheduler_arguments)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        raise BadInput(f"{kind.__name__} cannot be built for this model: {str(error).strip()}") from None
    if is_modular(type(pipeline)):
        pipeline.update_components(scheduler=scheduler)
    else:
        pipeline.scheduler = scheduler


def _load_loras(pipeline: Any, spec: GenerateJob, source: ModelSource | None) -> None:
    trained: list[tuple[str, dict[str, Any], float]]
    trained = [(source.trained_lora, {}, 1.0)] if source and source.trained_lora else []
    named = [(lora.source, lora.model_dump(include={"weight_name", "revision"}), lora.scale) for lora in spec.lora]
    scales = {}
    for number, (location, options, scale) in enumerate([*trained, *named]):
        name = f"lora_{number}"
        with _explaining(location):
            path = location if is_hub_id(location) else local_copy(location)
            pipeline.load_lora_weights(path, adapter_name=name, **options)
        if not any(name in adapters for adapters in pipeline.get_list_adapters().values()):
            raise BadInput(f"No weight in {location} fits {type(pipeline).__name__}. It is a LoRA for another model.")
        scales[name] = scale
    if scales:
        pipeline.set_adapters(list(scales), list(scales.values()))


def _place(pipeline: Any, device: str, offload: str | None) -> None:
    models = [part for part in components_of(pipeline).values() if isinstance(part, torch.nn.Module)]
    is_classic = not is_modular(type(pipeline))
    if offload == "group":
        for model in models:
            diffusers.hooks.apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
    elif offload == "sequential" and is_classic and device != "cpu":  # diffusers' own fails on a CPU
        pipeline.enable_sequential_cpu_offload(device=device)
    elif offload == "sequential":
        for model in models:
            accelerate.cpu_offload(model, torch.device(device))
    elif offload == "model" and is_classic:
        pipeline.enable_model_cpu_offload(device=device)
    elif offload == "model":
        raise BadInput("A modular pipeline does not say in which order its models run. Use offload: group.")
    elif hasattr(pipeline, "to") and not any(map(_is_offloaded, models)):
        pipeline.to(device)


def _is_offloaded(model: torch.nn.Module) -> bool:
    """Whether the user's function has set up offloading itself."""
    return any(
        hasattr(module, "_hf_hook") or "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ())
        for module in model.modules()
    )
