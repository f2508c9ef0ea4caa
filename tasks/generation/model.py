"""The loaded pipeline: checked against what the job began with, and given the weights that each batch needs."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from stepsafe.storage.errors import BadInput, JobChanged
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, read_attempts
from stepsafe.tasks import media
from stepsafe.tasks.generation.advice import explaining_memory
from stepsafe.tasks.generation.arguments import Parameters, with_files_opened
from stepsafe.tasks.generation.loading import (
    automatic_dtype,
    is_modular,
    load_pipeline,
    locate,
    swap_loras,
    trained_lora,
)
from stepsafe.tasks.inputs.models import ModelSource
from stepsafe.tasks.replay.loop import Loop
from stepsafe.tasks.replay.pipeline import Parts, fingerprint
from stepsafe.tasks.replay.values import describe
from stepsafe.tasks.rng import derive_seed, seed_generators
from stepsafe.tasks.specs.generate import GenerateJob, Lora
from stepsafe.tasks.specs.grid import Cell, title_of

FINGERPRINT = "fingerprint"
_DTYPE, _PINS, _WEIGHTS = "dtype", "pins", "weights"


class Model:
    def __init__(self, spec: GenerateJob, job: Job, device: str) -> None:
        _quieten_libraries()
        if device.startswith("cuda:"):
            torch.cuda.set_device(device)
        self._spec, self._job, self._device = spec, job, device
        self._base: object = None
        self._weights: Cell | None = {}
        self.pipeline: Any = None
        self.last_loop: Loop | None = None
        own, source = self._located(spec)
        self._load(own, source)
        if spec.builder:
            self._check_built()
        # A modular pipeline may take components from other repositories, which the commit does not cover.
        is_pinned = source is not None and source.commit is not None and not is_modular(type(self.pipeline))
        inputs = {f"arguments.{name}": describe(value) for name, value in with_files_opened(spec.arguments).items()}
        self._compare(FINGERPRINT, {**fingerprint(self.pipeline, hash_weights=not is_pinned), **inputs})
        self.parts = Parts.of(self.pipeline, spec.denoisers)

    def use(self, weights: Cell) -> None:
        """Take on the `model` and `lora` of a cell of the grid. The same base model is not loaded again."""
        if weights == self._weights:
            return
        self._weights = self.last_loop = None  # if this fails, the next batch starts afresh
        spec, source = self._located(self._spec.with_weights_of(weights))
        if _base_of(spec, source) != self._base:
            self._load(spec, source)
        else:
            with explaining_memory(spec):
                swap_loras(self.pipeline, spec, source, self._device)
        is_own_folder = spec.model != self._spec.model and not (source and source.pins)
        described = fingerprint(self.pipeline, hash_weights=is_own_folder).items()
        hashes = {
            name: [part.get("weights"), part.get("adapters")] for name, part in described if isinstance(part, dict)
        }
        self._compare(f"{_WEIGHTS}/{json_digest(weights)}", hashes, f" ({title_of(weights)})" * bool(weights))
        self.parts, self._weights = Parts.of(self.pipeline, spec.denoisers), weights

    def _load(self, spec: GenerateJob, source: ModelSource | None) -> None:
        if self.pipeline is not None:
            self._base = self.pipeline = self.parts = None  # type: ignore[assignment]
            gc.collect()
        dtype = self._job.records.first(_DTYPE, automatic_dtype(self._device, source))
        # A function may draw random weights, which must be the same in every child.
        seed_generators(derive_seed("load", spec.seed))
        with explaining_memory(spec):
            self.pipeline = load_pipeline(spec, source, self._device, dtype)
        self._base = _base_of(spec, source)

    def _check_built(self) -> None:
        parameters = Parameters.of(self.pipeline)
        parameters.check_names(self._spec.arguments)
        if parameters.makes_video:
            media.import_av()
        if "lora" not in self._spec.grid:
            return
        if not hasattr(self.pipeline, "load_lora_weights"):
            raise BadInput(f"{parameters.owner} takes no LoRA weights. Remove lora from the grid.")
        if len({name for names in self.pipeline.get_list_adapters().values() for name in names}) > len(self._spec.lora):
            raise BadInput(f"{self._spec.builder} loads a LoRA, which the grid would unload. Name it under `lora`.")

    def _located(self, spec: GenerateJob) -> tuple[GenerateJob, ModelSource | None]:
        """A hub id or a training job keeps the meaning that it had when this job first used it."""
        located = spec.model_copy(update={"lora": list(map(self._exported, spec.lora))})
        if spec.builder or spec.model == self._spec.model:
            return located, None if spec.builder else locate(spec, self._job.require().resolved)
        name = f"{_PINS}/{json_digest(['model', spec.model])}"
        return located, locate(
            spec, self._job.records.get(name) or self._job.records.first(name, locate(spec, {}).pins)
        )

    def _exported(self, lora: Lora) -> Lora:
        name = f"{_PINS}/{json_digest(['lora', lora.source])}"
        if trained := trained_lora(lora.source, self._job.records.get(name)):
            trained = trained_lora(lora.source, self._job.records.first(name, trained.pin))
        return lora.model_copy(update={"source": trained.lora}) if trained else lora

    def _compare(self, record: str, found: Mapping[str, Any], where: str = "") -> None:
        job = self._job
        if job.records.first(record, found) != found and _failed_with_nothing_saved(job):
            job.records.put(record, found)
        first = job.records.first(record, found)
        if changed := [name for name in {**first, **found} if first.get(name) != found.get(name)]:
            raise JobChanged(
                f"{job.url} was started with other weights, settings or input files for {', '.join(changed)}{where}, "
                "and is untouched. Put the old ones back, or give the job a new name."
            )


def _base_of(spec: GenerateJob, source: ModelSource | None) -> object:
    return (source.model, source.commit) if source else (spec.model,)


def _failed_with_nothing_saved(job: Job) -> bool:
    """Such a job has nothing to lose, and mending its weights or input files may be what it needs."""
    attempts = read_attempts(job)
    has_failed = bool(attempts) and attempts[-1].ended == "failed"
    return has_failed and not any(attempt.running for attempt in attempts) and committed_steps(job) == 0


def _quieten_libraries() -> None:
    """The job has one progress bar of its own."""
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
